-- The state of Python after a step. See storage/tables/checkpoints.h.

CREATE TABLE checkpoints (
    family   TEXT NOT NULL,
    name     TEXT NOT NULL,
    complete INTEGER NOT NULL,
    hash     TEXT NOT NULL, -- The SHA-256 of `data`.
    data     TEXT NOT NULL,
    PRIMARY KEY (family, name)
) STRICT, WITHOUT ROWID;

-- The blobs that each names, which must be kept.
CREATE TABLE checkpoint_parts (
    family TEXT NOT NULL,
    name   TEXT NOT NULL,
    digest TEXT NOT NULL,
    size   INTEGER NOT NULL,
    PRIMARY KEY (family, name, digest)
) STRICT, WITHOUT ROWID;

CREATE INDEX checkpoint_parts_by_digest ON checkpoint_parts (digest);

CREATE TRIGGER checkpoint_removed AFTER DELETE ON checkpoints BEGIN
    DELETE FROM checkpoint_parts WHERE family = old.family AND name = old.name;
END;
