-- The signing key and the key for credentials, encrypted. See storage/shared_keys.h.

-- One copy for each pair of a cluster's secret and an administrator's key that opens them.
CREATE TABLE key_envelopes (
    id         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    salt       text NOT NULL,
    encrypted  bytea NOT NULL,
    superseded boolean NOT NULL DEFAULT false -- It is removed once no server depends on it.
);

-- What each server started with.
CREATE TABLE key_users (
    epoch          bigint PRIMARY KEY REFERENCES servers ON DELETE CASCADE,
    envelope       bigint NOT NULL REFERENCES key_envelopes ON DELETE CASCADE,
    credential_key text NOT NULL -- A digest of the one that it uses, keyed with the stored one.
);
