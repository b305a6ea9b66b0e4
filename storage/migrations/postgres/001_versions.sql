-- How servers of different releases share the database. See docs/contributing/upgrades.md. Every
-- later schema must keep these functions working for older servers.

ALTER TABLE servers
    ADD schema_version bigint NOT NULL DEFAULT 1, -- The newest that its release has.
    ADD newest_format  bigint NOT NULL DEFAULT 1; -- The newest that it reads.

-- One row: the newest format that may have been written. It never falls.
CREATE TABLE formats (in_use bigint NOT NULL);
INSERT INTO formats VALUES (1);

-- The servers that can still commit, or may come to. A lease that has lapsed may yet be renewed.
CREATE VIEW present_servers AS
SELECT epoch, url, expires_at, schema_version, newest_format FROM servers
WHERE state IN ('starting', 'live', 'leaving');

-- Joining, raising the format and migrating take turns. It is the lock that a migration takes.
CREATE FUNCTION lock_versions() RETURNS void LANGUAGE sql RETURN pg_advisory_xact_lock(1380995667);

-- Fails if a server of that release must not run here.
CREATE FUNCTION check_release(own_schema bigint, own_format bigint) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    oldest bigint := (SELECT max(oldest) FROM reprise_schema);
    in_use bigint := (SELECT max(in_use) FROM formats);
BEGIN
    IF own_schema < oldest THEN
        RAISE 'its schema needs version % or later, and this Reprise has %. Upgrade Reprise',
            oldest, own_schema USING ERRCODE = 'RP003';
    END IF;
    IF own_format < in_use THEN
        RAISE 'it holds format %, and this Reprise reads up to %. Upgrade Reprise',
            in_use, own_format USING ERRCODE = 'RP003';
    END IF;
    IF EXISTS (SELECT FROM transfer WHERE NOT finished) THEN
        RAISE 'run `reprise migrate` again, and it goes on where it stopped' USING ERRCODE = 'RP004';
    END IF;
END $$;

-- Returns a new epoch. It holds no lease until it has been renewed.
CREATE FUNCTION register_server(own_node text, own_schema bigint, own_format bigint) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    new_epoch bigint;
BEGIN
    PERFORM lock_versions();
    PERFORM check_release(own_schema, own_format);
    INSERT INTO servers (node, expires_at, schema_version, newest_format)
    VALUES (own_node, clock_timestamp() + interval '1 minute', own_schema, own_format)
    RETURNING epoch INTO new_epoch;
    INSERT INTO fences (epoch) VALUES (new_epoch);
    RETURN new_epoch;
END $$;

-- Raises the format as far as every server reads, and returns it. A server that is joining is either
-- counted, or sees the new format. This waits for no lock, since renewals wait for it.
CREATE FUNCTION raise_format() RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM servers WHERE epoch = own_epoch() AND state = 'live') AND
       (SELECT in_use FROM formats) < (SELECT min(newest_format) FROM present_servers) THEN
        IF pg_try_advisory_xact_lock(1380995667) THEN
            UPDATE formats
            SET in_use = greatest(in_use, (SELECT min(newest_format) FROM present_servers));
        END IF;
    END IF;
    RETURN (SELECT in_use FROM formats);
END $$;
