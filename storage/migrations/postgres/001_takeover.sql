-- How a project changes hands. Each change is one statement, so that a server which freezes while
-- it makes one holds no lock.

-- The writes that were in flight when their server was deposed. Until it is known to have stopped,
-- they may yet arrive.
CREATE TABLE late_writes (
    family text COLLATE "C" NOT NULL,
    id     text COLLATE "C" NOT NULL,
    epoch  bigint NOT NULL REFERENCES servers ON DELETE CASCADE,
    PRIMARY KEY (family, id, epoch)
);

-- The projects that need a holder: those that a server is configured for, or that have stored work.
CREATE VIEW wanted_projects AS
WITH RECURSIVE with_runs (project) AS (
    SELECT min(project) FROM runs
    UNION ALL
    SELECT (SELECT min(project) FROM runs WHERE project > w.project)
    FROM with_runs w WHERE project IS NOT NULL
), with_schedules (project) AS (
    SELECT min(project) FROM schedules
    UNION ALL
    SELECT (SELECT min(project) FROM schedules WHERE project > w.project)
    FROM with_schedules w WHERE project IS NOT NULL
)
SELECT project FROM with_runs WHERE project IS NOT NULL
UNION SELECT project FROM with_schedules WHERE project IS NOT NULL
UNION SELECT unnest(projects) COLLATE "C" FROM servers WHERE state IN ('live', 'leaving');

-- Takes the project if it is free. No write of it is then in flight, whatever the clock of its
-- last holder said.
CREATE FUNCTION take_lease(name text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM servers WHERE epoch = own_epoch() AND state = 'live' FOR SHARE;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    INSERT INTO leases (project, epoch) VALUES (name, own_epoch()) ON CONFLICT DO NOTHING;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    UPDATE ledger SET flight_at = 1
    WHERE outcome = 0 AND project = name AND flight_run IS NOT NULL AND flight_at > 1;
    RETURN true;
END $$;

-- Frees the projects of a server whose lease has run out, or which has stopped. Its row is locked
-- first, so a renewal comes either before this or too late.
CREATE FUNCTION depose(victim bigint, has_stopped boolean) RETURNS boolean LANGUAGE plpgsql
SET lock_timeout = '1s' AS $$
BEGIN
    UPDATE servers SET state = CASE WHEN has_stopped THEN 'stopped' ELSE 'deposed' END
    WHERE epoch = victim AND state != 'stopped'
      AND (has_stopped OR (state != 'deposed' AND expires_at < clock_timestamp()));
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    -- They may hold locks, and a frozen server would never let go.
    BEGIN
        PERFORM pg_terminate_backend(pid) FROM pg_stat_activity
        WHERE datname = current_database() AND application_name = 'reprise ' || victim
          AND victim IS DISTINCT FROM own_epoch();
    EXCEPTION WHEN insufficient_privilege THEN
        NULL; -- It connects as another user. The fence holds all the same.
    END;
    -- This waits for a commit that has passed the fence, so what follows sees its writes.
    UPDATE fences SET closed = true WHERE epoch = victim;
    IF has_stopped THEN
        DELETE FROM late_writes WHERE epoch = victim;
    ELSE
        INSERT INTO late_writes
        SELECT family, id, victim FROM ledger JOIN leases USING (project)
        WHERE outcome = 0 AND flight_run IS NOT NULL AND flight_at > 1 AND epoch = victim;
    END IF;
    DELETE FROM leases WHERE epoch = victim;
    RETURN true;
END $$;
