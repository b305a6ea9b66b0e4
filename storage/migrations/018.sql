-- The interactive runs that E2B's SDKs hold as sandboxes. See storage/fronts/e2b_sandboxes.h.

CREATE TABLE e2b_sandboxes (
    run        TEXT PRIMARY KEY,
    project    TEXT NOT NULL,
    template   TEXT NOT NULL,
    author     TEXT NOT NULL,    -- The key that last changed it, in whose name it ends.
    ends_at    INTEGER NOT NULL, -- 0 once it has been killed, or its end has begun.
    paused     INTEGER NOT NULL,
    auto_pause INTEGER NOT NULL  -- At `ends_at` it pauses, and does not end.
) STRICT, WITHOUT ROWID;

CREATE INDEX e2b_sandboxes_by_project ON e2b_sandboxes (project, run);
CREATE INDEX e2b_sandboxes_ending ON e2b_sandboxes (ends_at) WHERE NOT paused AND NOT auto_pause;
