-- The chat completions whose reply has not been delivered. See storage/fronts/chats.h.

CREATE TABLE chats (
    run      TEXT PRIMARY KEY,
    identity TEXT NOT NULL,    -- A digest of the API key, the project and the request.
    server   TEXT NOT NULL,    -- The start of a server at which a client waits, or ''.
    left_at  INTEGER NOT NULL, -- When the client hung up, or 0.
    epoch    INTEGER NOT NULL  -- How many later requests have taken the run over.
) STRICT, WITHOUT ROWID;

CREATE INDEX chats_by_identity ON chats (identity);
