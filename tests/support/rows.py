"""Reading and damaging a server's rows behind its back, in SQLite or in PostgreSQL."""

import contextlib
import itertools
import json
import re
import sqlite3
from pathlib import Path

import psycopg

from tests.support.server import PATIENCE


def on_postgres(store):
    return not isinstance(store, Path) and bool(store.database)


@contextlib.contextmanager
def transaction(store, read_only=False):
    """Gives `execute(statement, *values)`, which returns rows. Parameters are ? or ?N. `store` is a
    server, or the path of a SQLite file."""
    if on_postgres(store):
        with psycopg.connect(store.database, cursor_factory=psycopg.RawCursor) as connection:

            def execute(statement, *values):
                numbers = itertools.count(1)
                statement = re.sub(r"\?(\d*)", lambda m: f"${m[1] or next(numbers)}", statement)
                cursor = connection.execute(statement, values or None)
                return cursor.fetchall() if cursor.description else []

            yield execute
        return
    path = store if isinstance(store, Path) else store.data / "reprise.db"
    address = path.absolute().as_uri() + "?mode=ro" * read_only
    with contextlib.closing(sqlite3.connect(address, PATIENCE, uri=True)) as db, db:
        yield lambda statement, *values: db.execute(statement, values).fetchall()


def sql(store, statement, *values):
    with transaction(store) as execute:
        return execute(statement, *values)


def tables(server):
    """The names of each table's columns."""
    listing = (
        "SELECT table_name, column_name FROM information_schema.columns "
        "JOIN information_schema.tables USING (table_schema, table_name) "
        "WHERE table_schema = current_schema() AND table_type = 'BASE TABLE'"
        if on_postgres(server)
        else "SELECT t.name, c.name FROM sqlite_schema t, pragma_table_info(t.name) c "
        "WHERE t.type = 'table'"
    )
    found = {}
    for table, column in sql(server, listing):
        found.setdefault(table, []).append(column)
    return found


def all_stored(server):
    """Every byte of its data directory and, in PostgreSQL, of its rows."""
    pieces = [path.read_bytes() for path in server.data.rglob("*") if path.is_file()]
    for table in tables(server) if on_postgres(server) else ():
        for row in sql(server, f"SELECT * FROM {table}"):
            pieces += (value if isinstance(value, bytes) else str(value).encode() for value in row)
    return b"\n".join(pieces)


@contextlib.contextmanager
def commits_held(server):
    """No event is stored meanwhile, and all can still be read."""
    with transaction(server) as execute:
        execute("LOCK events IN EXCLUSIVE MODE" if on_postgres(server) else "BEGIN IMMEDIATE")
        yield
        if on_postgres(server) and not server.process:
            # PostgreSQL would go on with the commit that a killed server had sent whole.
            execute(
                "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity "
                "WHERE pg_backend_pid() = ANY (pg_blocking_pids(pid))"
            )


def refuse_events(server, condition="true", error="raise_exception"):
    """Fails each commit that has an event, `new`, of which the condition holds. `error` is a name
    that PostgreSQL has for one."""
    accept_events(server)
    action = "BEGIN SELECT raise(ABORT, 'refused'); END"
    if on_postgres(server):
        body = f"LANGUAGE plpgsql AS $$ BEGIN RAISE {error}; END $$"
        sql(server, f"CREATE FUNCTION refusal() RETURNS trigger {body}")
        action = "EXECUTE FUNCTION refusal()"
    moment = "BEFORE INSERT ON events FOR EACH ROW"
    sql(server, f"CREATE TRIGGER refusal {moment} WHEN ({condition}) {action}")


def accept_events(server):
    function = "FUNCTION IF EXISTS refusal CASCADE"
    sql(server, f"DROP {function if on_postgres(server) else 'TRIGGER IF EXISTS refusal'}")


def holds_no_snapshot(server):
    if on_postgres(server):
        return not sql(
            server,
            "SELECT pid FROM pg_stat_activity WHERE datname = current_database() "
            "AND pid != pg_backend_pid() AND backend_xmin IS NOT NULL",
        )
    return sql(server, "PRAGMA wal_checkpoint(TRUNCATE)") == [(0, 0, 0)]


def stored_events(server, kind):
    """The data of every run's events of that type."""
    return [
        json.loads(data) for (data,) in sql(server, "SELECT data FROM events WHERE type = ?", kind)
    ]
