-- What `reprise migrate` has copied from a data directory. See storage/transfer/.

-- At most one row. No server may join until it is finished.
CREATE TABLE transfer (
    instance    text NOT NULL, -- The directory's identity,
    fingerprint text NOT NULL, -- and a digest of its database's bytes.
    finished    boolean NOT NULL DEFAULT false
);

-- How many of each table's first rows are here. It is written in their transaction.
CREATE TABLE transfer_progress (
    name   text PRIMARY KEY,
    copied bigint NOT NULL DEFAULT 0
);

-- The bytes of each damaged text that PostgreSQL cannot hold. Its row has U+FFFD for the bad ones.
CREATE TABLE transfer_damage (
    table_name  text NOT NULL,
    column_name text NOT NULL,
    row_start   text NOT NULL, -- The row's first values, which as a rule are its key.
    bytes       bytea NOT NULL,
    owner       text COLLATE "C" -- The run or family with which it is deleted, if any.
);
