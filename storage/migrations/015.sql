-- Schedules. See storage/jobs/schedules.h.

CREATE TABLE schedules (
    project    TEXT NOT NULL,
    name       TEXT NOT NULL,
    author     TEXT NOT NULL,    -- The key that last stored it, whose runs it makes.
    created_at INTEGER NOT NULL,
    updated_at INTEGER NOT NULL,
    revision   INTEGER NOT NULL, -- Drawn anew when it is stored, paused or resumed.
    paused_by  TEXT,
    handled_at INTEGER NOT NULL, -- Its times up to this one are in the past, whatever the calendar says.
    due_at     INTEGER,          -- When to look at it next.
    last_run   TEXT,
    error      TEXT,             -- Why it last failed to make a run, until it makes one. A JSON object.
    definition TEXT NOT NULL,    -- The members of the API's schedule that the caller gives.
    PRIMARY KEY (project, name)
) STRICT;

CREATE INDEX schedules_due ON schedules (due_at, project) WHERE due_at IS NOT NULL;

-- What became of each schedule's latest times.
CREATE TABLE schedule_history (
    number  INTEGER PRIMARY KEY,
    project TEXT NOT NULL,
    name    TEXT NOT NULL,
    at      INTEGER NOT NULL,
    through INTEGER NOT NULL, -- The last of several that were missed, or 0.
    outcome TEXT NOT NULL,
    run     TEXT,
    asker   TEXT,             -- The key that asked for a run at once.
    error   TEXT
) STRICT;

CREATE INDEX schedule_history_by_name ON schedule_history (project, name);
CREATE INDEX schedule_history_by_run ON schedule_history (run) WHERE run IS NOT NULL;

-- The uploads that each names as inputs, which must be kept.
CREATE TABLE schedule_files (
    project TEXT NOT NULL,
    name    TEXT NOT NULL,
    digest  TEXT NOT NULL,
    PRIMARY KEY (project, name, digest)
) STRICT, WITHOUT ROWID;

CREATE INDEX schedule_files_by_digest ON schedule_files (digest);

-- A schedule's credentials are a row of `credentials`, under the name that these give it.
CREATE TRIGGER schedule_removed AFTER DELETE ON schedules BEGIN
    DELETE FROM schedule_history WHERE (project, name) = (old.project, old.name);
    DELETE FROM schedule_files WHERE (project, name) = (old.project, old.name);
    DELETE FROM credentials WHERE run = 'schedule ' || old.project || ' ' || old.name;
END;

CREATE TRIGGER schedule_key_revoked AFTER UPDATE OF revoked_at ON keys BEGIN
    DELETE FROM credentials WHERE run IN (
        SELECT 'schedule ' || project || ' ' || name FROM schedules
        WHERE project = new.project AND author = new.name);
END;
