-- The ledger of writes, an index of the journal. See server/journal/ledger.h.

CREATE TABLE ledger (
    number       INTEGER PRIMARY KEY, -- In the order of their first sends.
    family       TEXT NOT NULL,
    id           TEXT NOT NULL,       -- The effect id.
    project      TEXT NOT NULL,
    sender       TEXT NOT NULL,       -- The run that first sent it, or that has a copy.
    line         TEXT NOT NULL,       -- That run, or the one at the top of its parents.
    call         INTEGER NOT NULL,
    request      INTEGER NOT NULL,    -- The `seq` of its call.requested; 0 if its run is not here.
    is_copy      INTEGER NOT NULL,
    target       TEXT NOT NULL,       -- A JSON string.
    place        TEXT NOT NULL,       -- The digests of server/policy/identity.h.
    exact        TEXT NOT NULL,
    content      TEXT NOT NULL,
    shape        TEXT NOT NULL,
    declared     TEXT NOT NULL,
    key          TEXT NOT NULL,
    outcome      INTEGER NOT NULL,    -- 0 for unknown or in flight, 1 for done, 2 for refused.
    sends        INTEGER NOT NULL DEFAULT 0,
    first_at     INTEGER NOT NULL,
    flight_run   TEXT,                -- The run that is sending it now,
    flight_at    INTEGER,             -- and since when; NULL if the run's caller has it.
    reply_run    TEXT,                -- The event that says what came back.
    reply        INTEGER,
    UNIQUE (family, id)
) STRICT;

CREATE INDEX ledger_by_content ON ledger (family, content) WHERE outcome = 1;
CREATE INDEX ledger_in_doubt ON ledger (family, place) WHERE outcome = 0;
CREATE INDEX ledger_by_declared ON ledger (project, declared) WHERE declared != '' AND outcome != 2;
CREATE INDEX ledger_by_key ON ledger (family, key) WHERE key != '';

-- In each line, the call that last sent or took a write's record.
CREATE TABLE ledger_holds (
    line    TEXT NOT NULL,
    id      TEXT NOT NULL,
    holder  TEXT NOT NULL,    -- A run of the line. What a sub-agent held passes to its parent.
    step    INTEGER NOT NULL,
    call    INTEGER NOT NULL,
    copied  INTEGER NOT NULL, -- Whether that step is another run's.
    freedom INTEGER NOT NULL, -- An enum freedom.
    wording TEXT NOT NULL,    -- That call's `exact`. After the decision `same` it is not the write's.
    wording_content TEXT NOT NULL, -- Likewise its `content`.
    PRIMARY KEY (line, id)
) STRICT, WITHOUT ROWID;

CREATE INDEX ledger_holds_by_step ON ledger_holds (holder, step);
CREATE INDEX ledger_holds_free ON ledger_holds (line) WHERE freedom > 0;

-- The runs that wait on a write whose doubt another run could end.
CREATE TABLE ledger_waits (
    run    TEXT PRIMARY KEY,
    wait   TEXT NOT NULL,
    family TEXT NOT NULL,
    id     TEXT NOT NULL -- '' if it waits because of a restore.
) STRICT, WITHOUT ROWID;

-- The runs that came from a backup, until the operator says that no later write was lost.
CREATE TABLE restored_runs (
    run TEXT PRIMARY KEY
) STRICT, WITHOUT ROWID;

-- Nothing reads events.in_ledger. Dropping the column would write the whole journal again.
DROP INDEX events_in_ledger;

ALTER TABLE run_calls ADD COLUMN write_outcome INTEGER NOT NULL DEFAULT 0;

INSERT OR IGNORE INTO unindexed (run) SELECT id FROM runs;
