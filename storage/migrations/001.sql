-- Permanent records. Times are Unix milliseconds.

CREATE TABLE meta (
    name  TEXT PRIMARY KEY,
    value TEXT NOT NULL
) STRICT;

INSERT INTO meta VALUES ('instance', lower(hex(randomblob(8))));

-- The journal. Rows are only added, until their family is deleted.
CREATE TABLE events (
    run       TEXT NOT NULL,
    seq       INTEGER NOT NULL, -- From 1, without gaps.
    type      TEXT NOT NULL,
    at        INTEGER NOT NULL,
    hash      TEXT NOT NULL,    -- Covers this event and the hash before it.
    in_ledger INTEGER NOT NULL, -- Concerns a write that was, or may have been, sent.
    data      TEXT NOT NULL,    -- A JSON object. Last, so other columns are read without it.
    PRIMARY KEY (run, seq)
) STRICT;

CREATE INDEX events_in_ledger ON events (run, seq) WHERE in_ledger;

-- Signatures of a finished run's last hash. An imported run has its origin's and ours.
CREATE TABLE seals (
    run        TEXT NOT NULL,
    public_key TEXT NOT NULL,
    signature  TEXT NOT NULL,
    PRIMARY KEY (run, public_key)
) STRICT, WITHOUT ROWID;

-- API keys. Rows are never removed, so that a name in a record stands for one key.
CREATE TABLE keys (
    project    TEXT NOT NULL,
    name       TEXT NOT NULL,
    digest     TEXT NOT NULL UNIQUE, -- SHA-256 of the key, which is 256 random bits.
    scopes     INTEGER NOT NULL,     -- The sum of read 1, run 2, review 4 and admin 8.
    author     TEXT NOT NULL,
    at         INTEGER NOT NULL,
    revoked_by TEXT,
    revoked_at INTEGER,
    PRIMARY KEY (project, name)
) STRICT, WITHOUT ROWID;

CREATE TABLE idempotency_keys (
    project TEXT NOT NULL,
    key     TEXT NOT NULL,
    request TEXT NOT NULL, -- A digest of the route and the body.
    run     TEXT NOT NULL,
    PRIMARY KEY (project, key)
) STRICT, WITHOUT ROWID;

CREATE INDEX idempotency_keys_by_run ON idempotency_keys (run);

-- The blobs that a caller may name by digest. Their bytes are in the directory `blobs`.
CREATE TABLE files (
    digest  TEXT NOT NULL,
    project TEXT NOT NULL,
    size    INTEGER NOT NULL,
    author  TEXT NOT NULL, -- Who brought it to the project first, and when.
    at      INTEGER NOT NULL,
    PRIMARY KEY (digest, project)
) STRICT, WITHOUT ROWID;

-- The artifacts that may be other runs' inputs.
CREATE TABLE promotions (
    run      TEXT NOT NULL,
    artifact TEXT NOT NULL,
    digest   TEXT NOT NULL,
    size     INTEGER NOT NULL,
    author   TEXT NOT NULL, -- Who promoted it, and when.
    at       INTEGER NOT NULL,
    PRIMARY KEY (run, artifact)
) STRICT, WITHOUT ROWID;

CREATE TABLE agents (
    project    TEXT NOT NULL,
    name       TEXT NOT NULL,
    version    INTEGER NOT NULL, -- From 1.
    author     TEXT NOT NULL,
    at         INTEGER NOT NULL,
    definition TEXT NOT NULL,    -- A request's "agent", with the agents that it names filled in.
    PRIMARY KEY (project, name, version)
) STRICT;

CREATE TABLE findings (
    number  INTEGER PRIMARY KEY,
    id      TEXT NOT NULL UNIQUE,
    project TEXT NOT NULL,
    run     TEXT NOT NULL,
    step    INTEGER,
    author  TEXT NOT NULL,
    at      INTEGER NOT NULL,
    text    TEXT NOT NULL
) STRICT;

CREATE INDEX findings_by_project ON findings (project);
CREATE INDEX findings_by_run ON findings (run);

CREATE VIRTUAL TABLE finding_search USING fts5 (
    text, content = findings, content_rowid = number, columnsize = 0, tokenize = 'porter unicode61'
);

CREATE TRIGGER finding_added AFTER INSERT ON findings BEGIN
    INSERT INTO finding_search (rowid, text) VALUES (new.number, new.text);
END;

CREATE TRIGGER finding_removed AFTER DELETE ON findings BEGIN
    INSERT INTO finding_search (finding_search, rowid, text) VALUES ('delete', old.number, old.text);
END;

-- Runs that another server made.
CREATE TABLE imports (
    run        TEXT PRIMARY KEY,
    author     TEXT NOT NULL,
    at         INTEGER NOT NULL,
    public_key TEXT NOT NULL -- Of the first seal that the run came with.
) STRICT, WITHOUT ROWID;

-- Indexes of the journal, written in the same transaction as the events that they follow from.

CREATE TABLE runs (
    number  INTEGER PRIMARY KEY, -- In order of arrival; the run's row in run_search.
    id      TEXT NOT NULL UNIQUE,
    project TEXT NOT NULL,       -- Not in the journal: an imported run is in its importer's.
    at      INTEGER NOT NULL,    -- When it was created.
    agent   TEXT,                -- The name of its stored agent.
    family  TEXT NOT NULL,       -- All of a family is in one project.
    kind    TEXT NOT NULL,
    status  TEXT NOT NULL,
    wake_at INTEGER,      -- When a waiting run's approval expires.
    state   TEXT NOT NULL -- The members of the API's run that change.
) STRICT;

CREATE INDEX runs_by_status ON runs (status, id);
CREATE INDEX runs_by_family ON runs (family, id);
CREATE INDEX runs_by_wake_at ON runs (wake_at) WHERE wake_at IS NOT NULL;

CREATE INDEX runs_listed ON runs (project, at, id);
CREATE INDEX runs_listed_by_status ON runs (project, status, at, id);
CREATE INDEX runs_listed_by_kind ON runs (project, kind, at, id);
CREATE INDEX runs_listed_by_agent ON runs (project, agent, at, id) WHERE agent IS NOT NULL;

-- Each string, number and boolean at the top of a run's metadata, as text.
CREATE TABLE run_labels (
    project TEXT NOT NULL,
    name    TEXT NOT NULL,
    value   TEXT NOT NULL,
    at      INTEGER NOT NULL,
    run     TEXT NOT NULL,
    PRIMARY KEY (project, name, value, at, run)
) STRICT, WITHOUT ROWID;

CREATE INDEX run_labels_by_run ON run_labels (run);

-- The members that never change, kept apart so that a commit does not write the task again.
CREATE TABLE run_heads (
    run  TEXT PRIMARY KEY,
    head TEXT NOT NULL
) STRICT;

-- The blobs that each run's events name, which must be kept.
CREATE TABLE run_blobs (
    run    TEXT NOT NULL,
    digest TEXT NOT NULL,
    PRIMARY KEY (run, digest)
) STRICT, WITHOUT ROWID;

CREATE INDEX run_blobs_by_digest ON run_blobs (digest);

CREATE VIRTUAL TABLE run_search USING fts5 (
    request, outcome, findings, columnsize = 0, tokenize = 'porter unicode61'
);

-- Webhook messages that are still to be delivered, each written with the event that it announces.
CREATE TABLE outbox (
    id       TEXT PRIMARY KEY, -- The header webhook-id.
    run      TEXT NOT NULL,
    webhook  TEXT NOT NULL,    -- Its name in the configuration.
    url      TEXT NOT NULL,    -- The run's own, or '' for the configured one.
    body     TEXT NOT NULL,
    failures INTEGER NOT NULL,
    due_at   INTEGER NOT NULL
) STRICT;

CREATE INDEX outbox_by_due_at ON outbox (webhook, due_at);
CREATE INDEX outbox_by_run ON outbox (run);

-- For people with an SQL prompt.
CREATE VIEW steps AS
SELECT run,
       json_extract(data, '$.step') AS number,
       max(iif(type = 'model.replied', json_extract(data, '$.text'), NULL)) AS model_output,
       max(iif(type = 'step.proposed', json_extract(data, '$.code'), NULL)) AS proposed_code,
       max(iif(type = 'step.started', json_extract(data, '$.code'), NULL)) AS executed_code,
       max(json_extract(data, '$.stdout')) AS stdout,
       max(json_extract(data, '$.stderr')) AS stderr,
       max(json_extract(data, '$.result')) AS result,
       max(json_extract(data, '$.error.message')) AS error
FROM events
WHERE type IN ('model.replied', 'step.proposed', 'step.started', 'step.finished')
GROUP BY run, number;
