-- How often a run that had ended has changed, as the API shows it. While this stays the same, so
-- does every such run, and the server may answer from memory.
INSERT INTO meta VALUES ('revisions', '0');

CREATE TRIGGER ended_run_changed AFTER UPDATE ON runs
WHEN old.status = 'succeeded' OR old.status = 'failed' OR old.status = 'cancelled' BEGIN
    UPDATE meta SET value = value + 1 WHERE name = 'revisions';
END;

CREATE TRIGGER run_removed AFTER DELETE ON runs BEGIN
    UPDATE meta SET value = value + 1 WHERE name = 'revisions';
END;

CREATE TRIGGER head_changed AFTER UPDATE ON run_heads BEGIN
    UPDATE meta SET value = value + 1 WHERE name = 'revisions';
END;

CREATE TRIGGER result_changed AFTER UPDATE ON run_results BEGIN
    UPDATE meta SET value = value + 1 WHERE name = 'revisions';
END;

CREATE TRIGGER run_dismissed AFTER INSERT ON dismissals BEGIN
    UPDATE meta SET value = value + 1 WHERE name = 'revisions';
END;

-- Few runs are here, so showing any other costs no page of run_results.
CREATE INDEX run_results_shown ON run_results (run, cause, resolved_by)
WHERE cause IS NOT NULL OR resolved_by IS NOT NULL;
