"""Fills the database of a stopped server with copies of a real run."""

import hashlib
import sqlite3
from contextlib import closing


def prefix(run):
    """A copy's id is this and seven digits. Copies sort before the runs that the server makes."""
    return f"run_00{run['id'][-17:]}"


def copy_id(run, number):
    return f"{prefix(run)}{number:07d}"


def clone(server, run, count, journal=False, search=False, **results):
    """Copies the rows that index the run and, if asked, its events and its words. A number for
    `journal` gives events to only the first so many. `results` has SQL for columns of run_results,
    in which `n` is the copy's number."""
    with closing(sqlite3.connect(server.data / "reprise.db")) as db:
        db.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")
        names = {"old": run["id"], "prefix": prefix(run), "count": count}
        (names["first"],) = db.execute("SELECT max(number) + 1 FROM runs").fetchone()
        copy_row(db, "runs", "id = :old", names, number=":first + n")
        copy_row(db, "run_heads", "run = :old", names)
        copy_row(db, "run_results", "run = :old", names, **results)
        copy_row(db, "run_labels", "run = :old", names)
        if search:
            original = "rowid = (SELECT number FROM runs WHERE id = :old)"
            words = "request || ' ticket' || n"
            copy_row(db, "run_search", original, names, rowid=":first + n", request=words)
        if journal:
            names["count"] = count if journal is True else journal
            copy_events(db, run, names["count"])
            for table in "run_steps", "run_calls":
                copy_row(db, table, "run = :old", names)
        db.commit()
        db.execute("PRAGMA journal_mode = WAL")


def copy_row(db, table, condition, names, **values):
    for _, column, kind, *_ in db.execute(f"PRAGMA table_info({table})").fetchall():
        renamed = f"replace({column}, :old, printf('%s%07d', :prefix, n))"
        values.setdefault(column, renamed if kind == "TEXT" else column)
    db.execute(
        "WITH RECURSIVE copies (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM copies LIMIT :count), "
        f"original AS MATERIALIZED (SELECT * FROM {table} WHERE {condition}) "
        f"INSERT INTO {table} ({', '.join(values)}) "
        f"SELECT {', '.join(values.values())} FROM original CROSS JOIN copies",
        names,
    )


def copy_events(db, run, count):
    found = db.execute("SELECT * FROM events WHERE run = ? ORDER BY seq", [run["id"]])
    columns = [column[0] for column in found.description]
    events = [dict(zip(columns, row, strict=True)) for row in found]

    def copies():
        for number in range(count):
            name, digest = copy_id(run, number), ""
            for event in events:
                data = event["data"].replace(run["id"], name)
                covered = (
                    f"{digest}\n{name}\n{event['seq']}\n{event['type']}\n{event['at']}\n{data}"
                )
                digest = hashlib.sha256(covered.encode()).hexdigest()
                yield event | {"run": name, "data": data, "hash": digest}

    db.executemany(f"INSERT INTO events VALUES (:{', :'.join(columns)})", copies())
