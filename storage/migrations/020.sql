-- The chat completions whose reply has not been delivered. See storage/fronts/chats.h.

CREATE TABLE chats (
    run         TEXT PRIMARY KEY,
    identity    TEXT NOT NULL,   -- A digest of the API key, the project and the request.
    server      TEXT NOT NULL,   -- The start of a server at which a client waits, or ''.
    client_left INTEGER NOT NULL -- It hung up.
) STRICT, WITHOUT ROWID;

CREATE INDEX chats_by_identity ON chats (identity);
