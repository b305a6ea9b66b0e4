-- Batches of retries. See storage/jobs/retry_batches.h.

CREATE TABLE retry_batches (
    id           TEXT PRIMARY KEY,
    project      TEXT NOT NULL,
    author       TEXT NOT NULL,
    status       TEXT NOT NULL,
    request      TEXT NOT NULL,              -- A digest of the body that asked for it.
    at           INTEGER NOT NULL,
    ended_at     INTEGER NOT NULL DEFAULT 0,
    cancelled_by TEXT,
    next_us      INTEGER NOT NULL DEFAULT 0, -- When its rate allows another retry, in microseconds.
    settings     TEXT NOT NULL,              -- The members of the API's batch that never change.
    retry_body   TEXT NOT NULL
) STRICT;

CREATE INDEX retry_batches_listed ON retry_batches (project, id);
CREATE INDEX retry_batches_by_request ON retry_batches (project, request, id);
CREATE INDEX retry_batches_running ON retry_batches (id) WHERE status = 'running';

CREATE TABLE retry_items (
    batch    TEXT NOT NULL,
    position INTEGER NOT NULL,
    run      TEXT NOT NULL,
    will_ask INTEGER NOT NULL, -- The forecast was that a write would wait.
    retry    TEXT,             -- Once it has started.
    error    TEXT,             -- Or why it never will, as a JSON object.
    PRIMARY KEY (batch, position)
) STRICT, WITHOUT ROWID;

CREATE INDEX retry_items_by_run ON retry_items (run);

-- A batch is kept for as long as one of its runs is.
CREATE TRIGGER retry_item_removed AFTER DELETE ON retry_items BEGIN
    DELETE FROM retry_batches
    WHERE id = old.batch AND NOT EXISTS (SELECT 1 FROM retry_items WHERE batch = old.batch);
END;
