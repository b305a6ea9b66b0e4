-- Stored files, by their SHA-256. See storage/blobs/pieces.h, and storage/blobs/unused.h.

CREATE TABLE blobs (
    digest    text COLLATE "C" PRIMARY KEY,
    size      bigint NOT NULL,
    whole     boolean NOT NULL,     -- Until then, it is absent to readers.
    stored_at timestamptz NOT NULL, -- When a piece of it was last stored.
    doomed_at timestamptz           -- Since when no new run can name it. Storing it clears this.
);

CREATE INDEX blobs_by_doomed_at ON blobs (doomed_at) WHERE doomed_at IS NOT NULL;

-- A piece's bytes follow from its key, so any number of servers may store one blob at once.
CREATE TABLE blob_pieces (
    digest text COLLATE "C" NOT NULL REFERENCES blobs ON DELETE CASCADE,
    number bigint NOT NULL, -- From 0.
    bytes  bytea NOT NULL,
    PRIMARY KEY (digest, number)
);

-- Compressing would take longer than all else in storing a checkpoint.
ALTER TABLE blob_pieces ALTER bytes SET STORAGE EXTERNAL;

-- Stores the part of a blob that begins at `start`, and mends the pieces that differ. After the
-- last part, returns whether every piece is there.
CREATE FUNCTION store_blob_part(name text, total bigint, piece bigint, start bigint, part bytea)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    pieces bigint := (total + piece - 1) / piece;
BEGIN
    -- First, since this row's lock keeps out the sweep and other writers.
    INSERT INTO blobs VALUES (name, total, length(part) = total, clock_timestamp())
    ON CONFLICT (digest) DO UPDATE
    SET size = total, whole = blobs.whole OR excluded.whole, stored_at = clock_timestamp(),
        doomed_at = NULL;

    INSERT INTO blob_pieces
    SELECT name, (start + place) / piece, substring(part FROM place + 1 FOR piece::integer)
    FROM generate_series(0, length(part) - 1, piece::integer) place
    ON CONFLICT (digest, number) DO UPDATE SET bytes = excluded.bytes
    WHERE blob_pieces.bytes != excluded.bytes;

    IF start = 0 OR start + length(part) < total THEN
        RETURN true;
    END IF;
    UPDATE blobs SET whole = true WHERE digest = name AND pieces =
        (SELECT count(*) FROM blob_pieces WHERE digest = name AND number < pieces);
    RETURN FOUND;
END $$;

-- How far each server has got with naming blobs. The sweep goes no further than the slowest.
CREATE TABLE blob_horizons (
    epoch         bigint PRIMARY KEY,
    made_before   timestamptz NOT NULL, -- The runs that it began to make before this are committed.
    stored_before timestamptz NOT NULL  -- Its steps have named what they stored before this.
);

-- The files of the corpora in each server's configuration.
CREATE TABLE corpus_blobs (
    digest text COLLATE "C" NOT NULL,
    epoch  bigint NOT NULL REFERENCES blob_horizons ON DELETE CASCADE,
    PRIMARY KEY (digest, epoch)
);

CREATE INDEX corpus_blobs_by_epoch ON corpus_blobs (epoch);

CREATE FUNCTION to_microseconds(moment timestamptz) RETURNS bigint LANGUAGE sql STABLE
RETURN (extract(epoch FROM moment) * 1000000)::bigint;

CREATE FUNCTION from_microseconds(moment bigint) RETURNS timestamptz LANGUAGE sql STABLE
RETURN timestamptz 'epoch' + moment * interval '1 microsecond';
