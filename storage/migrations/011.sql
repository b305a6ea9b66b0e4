-- The credentials of a run and its sub-agents. They are no part of its journal.

CREATE TABLE credentials (
    run       TEXT NOT NULL PRIMARY KEY,
    encrypted TEXT NOT NULL, -- Under a key that is not in the database.
    ended_at  INTEGER        -- When the run ended, which starts their retention.
) STRICT;

CREATE INDEX credentials_by_end ON credentials (ended_at) WHERE ended_at IS NOT NULL;
