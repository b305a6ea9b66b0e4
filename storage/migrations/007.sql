-- Text is indexed through searchable(), which storage/db.c defines, so that a word is found in a
-- language that is written without spaces.

UPDATE run_search
SET request = searchable(request), outcome = searchable(outcome), findings = searchable(findings)
WHERE request != searchable(request) OR outcome != searchable(outcome)
    OR findings != searchable(findings);

DROP TRIGGER finding_added;
DROP TRIGGER finding_removed;

CREATE TRIGGER finding_added AFTER INSERT ON findings BEGIN
    INSERT INTO finding_search (rowid, text) VALUES (new.number, searchable(new.text));
END;

CREATE TRIGGER finding_removed AFTER DELETE ON findings BEGIN
    INSERT INTO finding_search (finding_search, rowid, text)
    VALUES ('delete', old.number, searchable(old.text));
END;

INSERT INTO finding_search (finding_search) VALUES ('delete-all');
INSERT INTO finding_search (rowid, text) SELECT number, searchable(text) FROM findings;
