-- A run that waits for its model to come back, and when it may next try.

ALTER TABLE runs ADD COLUMN awaited_model TEXT;
ALTER TABLE runs ADD COLUMN retry_at INTEGER;

CREATE INDEX runs_by_awaited_model ON runs (awaited_model, retry_at) WHERE awaited_model IS NOT NULL;
