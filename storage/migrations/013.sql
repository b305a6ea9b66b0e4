-- Indexes by which nothing reads all the runs that wait, however many they are.

DROP INDEX runs_by_wake_at;
CREATE INDEX runs_by_wake_at ON runs (project, wake_at) WHERE wake_at IS NOT NULL;

-- Of a waiting run: 'decision' if one can end its wait, and otherwise the wait's reason.
ALTER TABLE runs ADD COLUMN waiting_for TEXT;

UPDATE runs SET waiting_for = iif(awaited_model IS NULL, 'decision', 'outage') WHERE status = 'waiting';

CREATE INDEX runs_listed_by_wait ON runs (project, waiting_for, at, id) WHERE waiting_for IS NOT NULL;

-- How many of a project's runs have each status that is not an end.
CREATE TABLE run_counts (
    project TEXT NOT NULL,
    status  TEXT NOT NULL,
    count   INTEGER NOT NULL,
    PRIMARY KEY (project, status)
) STRICT, WITHOUT ROWID;

INSERT INTO run_counts
SELECT project, status, count(*) FROM runs WHERE status IN ('queued', 'running', 'waiting')
GROUP BY project, status;

CREATE TRIGGER run_counted AFTER INSERT ON runs WHEN new.status IN ('queued', 'running', 'waiting') BEGIN
    INSERT INTO run_counts VALUES (new.project, new.status, 1)
    ON CONFLICT (project, status) DO UPDATE SET count = count + 1;
END;

CREATE TRIGGER run_recounted AFTER UPDATE OF status ON runs WHEN new.status != old.status BEGIN
    UPDATE run_counts SET count = count - 1 WHERE project = old.project AND status = old.status;
    INSERT INTO run_counts SELECT new.project, new.status, 1
    WHERE new.status IN ('queued', 'running', 'waiting')
    ON CONFLICT (project, status) DO UPDATE SET count = count + 1;
END;

CREATE TRIGGER run_uncounted AFTER DELETE ON runs BEGIN
    UPDATE run_counts SET count = count - 1 WHERE project = old.project AND status = old.status;
END;
