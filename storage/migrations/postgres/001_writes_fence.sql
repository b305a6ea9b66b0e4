-- What keeps a server from writing where it no longer may. The codes are read in
-- storage/drivers/postgres/errors.c.

-- The last statement before each COMMIT. The server says which of its connections this is, and how
-- many commits it has made.
CREATE FUNCTION pass_fence(own_session bigint, own_commits bigint) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE fences SET commits = commits + 1
    WHERE epoch = own_epoch() AND NOT closed AND session = own_session AND commits = own_commits;
    IF NOT FOUND THEN
        RAISE 'its fence is closed, or is not as it left it' USING ERRCODE = 'RP001';
    END IF;
END $$;

-- A connection with no epoch is not a server's, but an operator's or that of `reprise migrate`.
-- The lease needs no lock: it ends only in a commit of this same writer, or behind a closed fence.
CREATE FUNCTION check_lease() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF own_epoch() IS NOT NULL AND NOT EXISTS (
        SELECT FROM leases WHERE project = coalesce(new.project, old.project) AND epoch = own_epoch()
    ) THEN
        RAISE 'it has no lease on it' USING ERRCODE = 'RP002';
    END IF;
    RETURN NULL;
END $$;

CREATE TRIGGER lease_checked AFTER INSERT OR UPDATE OR DELETE ON runs
FOR EACH ROW EXECUTE FUNCTION check_lease();
