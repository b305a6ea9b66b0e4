-- Browsers that have signed in, and links that let one sign in once. A server that is alone keeps
-- these only in memory.
CREATE TABLE tickets (
    number     bigint GENERATED ALWAYS AS IDENTITY,
    digest     text COLLATE "C" PRIMARY KEY, -- SHA-256 of its token, which is 256 random bits.
    is_link    bigint NOT NULL,
    key        text COLLATE "C" NOT NULL,    -- The digest of the key that it stands for, encrypted.
    expires_at bigint NOT NULL
);
