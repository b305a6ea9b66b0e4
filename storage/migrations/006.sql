-- Evidence for what the server would otherwise have to guess.

-- See storage/directory/last_commit.h.
INSERT INTO meta VALUES ('commits', '0');

-- The blobs whose names were deleted on purpose. Only these are removed outright once nothing names
-- them; any other goes to the trash. See server/archive/sweep.h.
CREATE TABLE released_blobs (
    digest TEXT PRIMARY KEY
) STRICT, WITHOUT ROWID;

CREATE TRIGGER run_blob_released AFTER DELETE ON run_blobs BEGIN
    INSERT OR IGNORE INTO released_blobs VALUES (old.digest);
END;

CREATE TRIGGER upload_released AFTER DELETE ON files BEGIN
    INSERT OR IGNORE INTO released_blobs VALUES (old.digest);
END;

CREATE TRIGGER checkpoint_part_released AFTER DELETE ON checkpoint_parts BEGIN
    INSERT OR IGNORE INTO released_blobs VALUES (old.digest);
END;

-- The runs whose journals could not be read when they were needed. See storage/tables/damaged_runs.h.
CREATE TABLE damaged_runs (
    run    TEXT PRIMARY KEY,
    family TEXT NOT NULL
) STRICT, WITHOUT ROWID;
