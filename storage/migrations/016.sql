-- The runs that a callback URL reaches, by the digest of its token.
CREATE INDEX events_by_callback ON events (iif(json_valid(data), json_extract(data, '$.digest'), NULL))
WHERE type = 'callback.opened';

-- For the rules that trust what a caller has said.
CREATE INDEX events_with_messages ON events (run) WHERE type = 'message.received';
