-- How runs ended, and what they called. See storage/tables/failures.h.

-- A permanent record: the failures that someone has said need no retry.
CREATE TABLE dismissals (
    run    TEXT PRIMARY KEY,
    author TEXT NOT NULL,
    at     INTEGER NOT NULL,
    note   TEXT NOT NULL
) STRICT, WITHOUT ROWID;

-- The rest are indexes of the journal. This one has a row for each run that has ended.
CREATE TABLE run_results (
    run         TEXT PRIMARY KEY,
    project     TEXT NOT NULL,
    agent       TEXT NOT NULL,    -- The name of its stored agent, or ''.
    at          INTEGER NOT NULL, -- When it was created,
    ended_at    INTEGER NOT NULL,
    original    TEXT NOT NULL,    -- The run that its chain of forks and replays began with, or itself.
    cause       TEXT,             -- See server/journal/cause.h.
    replaceable INTEGER NOT NULL, -- It has a cause, or was cancelled.
    replaces    INTEGER NOT NULL, -- A fork that could write, succeeded, and has no cause.
    counted     INTEGER NOT NULL, -- It is in agent_days: no replay, import or sub-agent's run.
    failure     INTEGER NOT NULL, -- It was among the failures when it ended,
    open        INTEGER NOT NULL, -- and has been neither resolved nor dismissed.
    resolved_by TEXT,
    cost        INTEGER NOT NULL, -- In billionths of a dollar.
    ms          INTEGER NOT NULL  -- Spent running.
) STRICT, WITHOUT ROWID;

CREATE INDEX run_results_by_cause ON run_results (project, cause, at, run) WHERE cause IS NOT NULL;
-- Has all that grouping reads.
CREATE INDEX open_failures ON run_results (project, cause, ended_at, run, at, agent, open) WHERE open;

CREATE TABLE agent_days (
    project  TEXT NOT NULL,
    day      INTEGER NOT NULL, -- On which the runs ended, in days since 1970, in UTC.
    agent    TEXT NOT NULL,
    runs     INTEGER NOT NULL,
    failures INTEGER NOT NULL,
    cost     REAL NOT NULL,
    ms       REAL NOT NULL,
    PRIMARY KEY (project, day, agent)
) STRICT, WITHOUT ROWID;

CREATE TRIGGER result_added AFTER INSERT ON run_results WHEN new.counted BEGIN
    INSERT INTO agent_days
    VALUES (new.project, new.ended_at / 86400000, new.agent, 1, new.failure, new.cost, new.ms)
    ON CONFLICT DO UPDATE
    SET runs = runs + 1, failures = failures + new.failure, cost = cost + new.cost, ms = ms + new.ms;
END;

CREATE TRIGGER result_removed AFTER DELETE ON run_results WHEN old.counted BEGIN
    UPDATE agent_days
    SET runs = runs - 1, failures = failures - old.failure, cost = cost - old.cost, ms = ms - old.ms
    WHERE (project, day, agent) = (old.project, old.ended_at / 86400000, old.agent);
    DELETE FROM agent_days
    WHERE (project, day, agent, runs) = (old.project, old.ended_at / 86400000, old.agent, 0);
END;

-- Where a list of runs by tool or by write outcome is read from. A tag is a call's target, as a
-- JSON string, or the number of an outcome that a write has had. run_calls says if it still has it.
CREATE TABLE run_tags (
    project TEXT NOT NULL,
    tag     TEXT NOT NULL,
    at      INTEGER NOT NULL,
    run     TEXT NOT NULL,
    PRIMARY KEY (project, tag, at, run)
) STRICT, WITHOUT ROWID;

CREATE INDEX run_tags_by_run ON run_tags (run);

CREATE TRIGGER call_indexed AFTER INSERT ON run_calls BEGIN
    INSERT INTO run_tags
    SELECT project, wanted.tag, at, id
    FROM runs, (SELECT new.target AS tag UNION ALL
                SELECT CAST(new.write_outcome AS TEXT) WHERE new.write AND new.outcome) AS wanted
    WHERE id = new.run AND NOT EXISTS (
        SELECT 1 FROM run_tags AS has
        WHERE (has.project, has.tag, has.at, has.run) = (runs.project, wanted.tag, runs.at, id));
END;

INSERT OR IGNORE INTO unindexed (run) SELECT id FROM runs;
