-- Each run's place in the queue, and who holds a concurrency key. See storage/index/queue.h.

ALTER TABLE runs ADD COLUMN priority INTEGER NOT NULL DEFAULT 0;
ALTER TABLE runs ADD COLUMN due_at INTEGER NOT NULL DEFAULT 0; -- Its start_at, or when it was created.
ALTER TABLE runs ADD COLUMN stage INTEGER NOT NULL DEFAULT 1;  -- An enum queue_stage.
ALTER TABLE runs ADD COLUMN concurrency_key TEXT;

CREATE INDEX runs_queued_and_due ON runs (id) WHERE status = 'queued' AND stage > 0;
CREATE INDEX runs_by_key ON runs (project, concurrency_key, stage, priority DESC, due_at, id)
WHERE concurrency_key IS NOT NULL AND status IN ('queued', 'running', 'waiting');

DROP INDEX runs_by_wake_at;
CREATE INDEX runs_by_wake_at ON runs (project, sign(priority), wake_at) WHERE wake_at IS NOT NULL;
