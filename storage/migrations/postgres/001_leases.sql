-- Which server runs which project. Times are the database's own.

-- A row for each start of a server. Its epoch is never used again.
CREATE TABLE servers (
    epoch      bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    node       text NOT NULL,            -- Its machine and data directory, which it has locked.
    url        text NOT NULL DEFAULT '', -- Where other servers reach it, once it listens.
    tls_key    text NOT NULL DEFAULT '', -- The digest of its certificate's key, if it has one.
    state      text NOT NULL DEFAULT 'starting', -- Then 'live', 'leaving', 'deposed' or 'stopped'.
    paused     boolean NOT NULL DEFAULT false, -- It starts no run.
    projects   text[] NOT NULL DEFAULT '{}',   -- Those of its configuration.
    live_at    timestamptz,              -- When it first offered to hold projects.
    expires_at timestamptz NOT NULL      -- Of all its leases. After this, another may depose it.
);

-- The row that each of a server's commits updates. It is apart, so that no renewal waits for one.
CREATE TABLE fences (
    epoch   bigint PRIMARY KEY REFERENCES servers ON DELETE CASCADE,
    closed  boolean NOT NULL DEFAULT false, -- Set before its leases are taken. It then commits nothing.
    session bigint NOT NULL DEFAULT 0,      -- Raised when a reply is lost, so that connection cannot commit.
    commits bigint NOT NULL DEFAULT 0       -- By which a commit whose reply was lost is looked up.
);

CREATE TABLE leases (
    project text COLLATE "C" PRIMARY KEY,
    epoch   bigint NOT NULL REFERENCES servers,
    leaving boolean NOT NULL DEFAULT false -- It is being handed over, so no more work starts.
);

-- Each connection of a server sets reprise.epoch.
CREATE FUNCTION own_epoch() RETURNS bigint LANGUAGE sql STABLE
RETURN nullif(current_setting('reprise.epoch', true), '')::bigint;

CREATE FUNCTION held(name text) RETURNS boolean LANGUAGE sql STABLE
RETURN EXISTS (SELECT FROM leases WHERE project = name AND epoch = own_epoch() AND NOT leaving);
