-- What calls have added to the totals of rules. Rows outlive their runs, so that deleting those
-- lowers no total, and they hold nothing of a call but its amount.

CREATE TABLE rule_amounts (
    project TEXT NOT NULL,
    counter TEXT NOT NULL,    -- Where the rule stands, its name, and the argument that it sums.
    family  TEXT NOT NULL,
    line    TEXT NOT NULL,    -- As in the ledger.
    subject TEXT NOT NULL,    -- A digest, or ''.
    effect  TEXT NOT NULL,    -- The write's id; '' for a read.
    at      INTEGER NOT NULL,
    amount  REAL NOT NULL,
    refused INTEGER NOT NULL DEFAULT 0
) STRICT;

CREATE INDEX rule_amounts_by_family ON rule_amounts (family, effect);
CREATE INDEX rule_amounts_by_subject ON rule_amounts (project, counter, subject, at, amount, refused);
CREATE INDEX rule_amounts_by_time ON rule_amounts (project, counter, at, amount, refused);

CREATE TRIGGER write_refused AFTER UPDATE OF outcome ON ledger
WHEN (new.outcome = 2) != (old.outcome = 2) AND NOT new.is_copy AND
     NOT EXISTS (SELECT 1 FROM imports WHERE run = new.reply_run)
BEGIN
    UPDATE rule_amounts SET refused = new.outcome = 2 WHERE family = new.family AND effect = new.id;
END;
