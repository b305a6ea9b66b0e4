-- The MCP calls that a client may send again. See storage/fronts/mcp_calls.h.

CREATE TABLE mcp_calls (
    identity  TEXT PRIMARY KEY, -- A digest, which covers the project.
    arguments TEXT NOT NULL,    -- A digest of the tool's name and arguments.
    run       TEXT NOT NULL,
    step      INTEGER NOT NULL, -- The step of a session that it means to be, or 0.
    after     INTEGER NOT NULL  -- How many events the run had when it waited for that step.
) STRICT, WITHOUT ROWID;

CREATE INDEX mcp_calls_by_run ON mcp_calls (run);
