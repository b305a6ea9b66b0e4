-- Indexes of the turns that a run refers to. See server/journal/turns.h.

-- A row for each run whose run.created has `earlier_turn`.
CREATE TABLE run_turns (
    run     TEXT PRIMARY KEY,
    earlier TEXT NOT NULL,    -- The turn before it,
    head    TEXT NOT NULL,    -- and that turn's last hash.
    skip    TEXT NOT NULL,    -- A turn further back, by which a long conversation is searched.
    steps   INTEGER NOT NULL, -- How many of the run's steps, calls and events are earlier turns'.
    calls   INTEGER NOT NULL,
    events  INTEGER NOT NULL,
    stored_events INTEGER NOT NULL, -- The size of those turns' journals.
    bytes   INTEGER NOT NULL
) STRICT, WITHOUT ROWID;

-- The events of the turn just before a run that the run shows, in ranges.
CREATE TABLE run_earlier_events (
    run    TEXT NOT NULL,
    number INTEGER NOT NULL, -- Of the range's last event, among those of all the earlier turns.
    seq    INTEGER NOT NULL, -- Of that event, in its own journal.
    count  INTEGER NOT NULL,
    PRIMARY KEY (run, number)
) STRICT, WITHOUT ROWID;
