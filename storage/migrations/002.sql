-- More indexes of the journal, by which a request reads only the events that it shows.

CREATE TABLE run_steps (
    run        TEXT NOT NULL,
    number     INTEGER NOT NULL,
    first_call INTEGER NOT NULL, -- How many calls came before it; -1 until the step begins.
    calls      INTEGER NOT NULL,
    writes     INTEGER NOT NULL, -- 1 if one of its calls is a write, and 2 if one was sent.
    artifacts  INTEGER NOT NULL,
    events     TEXT NOT NULL,    -- Its own, each as ' SEQ', or ' SEQ:CALL' for a call's decision.
    PRIMARY KEY (run, number)
) STRICT, WITHOUT ROWID;

CREATE TABLE run_calls (
    run          TEXT NOT NULL,
    number       INTEGER NOT NULL,
    step         INTEGER NOT NULL,
    request      INTEGER NOT NULL, -- The `seq` of its call.requested,
    outcome      INTEGER NOT NULL, -- and of its latest call.finished, or 0.
    status       INTEGER NOT NULL, -- An enum call_status.
    write        INTEGER NOT NULL,
    from_journal INTEGER NOT NULL,
    effect_id    TEXT NOT NULL,
    sub_agent    TEXT NOT NULL,
    target       TEXT NOT NULL,    -- A JSON string.
    PRIMARY KEY (run, number)
) STRICT, WITHOUT ROWID;

-- Of each event that holds a large value, the rest. See server/journal/outline.h.
CREATE TABLE outlines (
    run  TEXT NOT NULL,
    seq  INTEGER NOT NULL,
    size INTEGER NOT NULL, -- Of the event's data.
    hash TEXT NOT NULL,    -- As the event's, but after that hash, and over this `data`.
    data TEXT NOT NULL,
    PRIMARY KEY (run, seq)
) STRICT;

-- The runs whose rows in those three tables the server builds at its start.
CREATE TABLE unindexed (
    run     TEXT PRIMARY KEY,
    problem TEXT -- The damage that stopped the last try.
) STRICT, WITHOUT ROWID;

INSERT INTO unindexed (run) SELECT id FROM runs;

-- The project, the webhook and, of a run's own URL, the host and port, with spaces between.
ALTER TABLE outbox ADD COLUMN receiver TEXT NOT NULL DEFAULT '';

UPDATE outbox
SET receiver = ifnull((SELECT project FROM runs WHERE id = run), '') || ' ' || webhook || ' ' ||
               substr(url, instr(url, '//') + 2, instr(substr(url, instr(url, '//') + 2) || '/', '/') - 1);

DROP INDEX outbox_by_due_at;
CREATE INDEX outbox_by_receiver ON outbox (receiver, due_at);
