"""Fills the database of a stopped server with copies of a real run."""

import hashlib

from tests.support.rows import on_postgres, tables, transaction


def prefix(run):
    """A copy's id is this and seven digits. Copies sort before the runs that the server makes."""
    return f"run_00{run['id'][-17:]}"


def copy_id(run, number):
    return f"{prefix(run)}{number:07d}"


def clone(server, run, count, journal=False, search=False, **results):
    """Copies the rows that index the run and, if asked, its events and its words. A number for
    `journal` gives events to only the first so many. `results` has SQL for columns of run_results,
    in which `n` is the copy's number."""
    columns, old = tables(server), f"'{run['id']}'"
    new = f"'{prefix(run)}' || substr(CAST(10000000 + n AS TEXT), 2)"

    def copy_row(table, condition=f"run = {old}", times=count, **values):
        names = [name for name in columns[table] if name not in values]
        original = f"SELECT {', '.join(names)} FROM {table} WHERE {condition}"
        for row in execute(original):
            for name, value in zip(names, row, strict=True):
                if run["id"] in str(value):
                    values[name] = f"replace({name}, {old}, {new})"
        values = {name: name for name in names} | values
        execute(
            "WITH RECURSIVE copies (n) AS "
            f"(SELECT 0 UNION ALL SELECT n + 1 FROM copies WHERE n + 1 < {times}), "
            f"original AS MATERIALIZED (SELECT * FROM {table} WHERE {condition}) "
            f"INSERT INTO {table} ({', '.join(values)}) "
            f"SELECT {', '.join(values.values())} FROM original CROSS JOIN copies"
        )

    columns["run_search"] = ["request", "outcome", "findings"]
    with transaction(server) as execute:
        if not on_postgres(server):
            execute("PRAGMA journal_mode = OFF")
            execute("PRAGMA synchronous = OFF")
            execute("BEGIN")
        ((first,),) = execute("SELECT max(number) + 1 FROM runs")
        copy_row("runs", f"id = {old}", number=f"{first} + n")
        copy_row("run_heads")
        copy_row("run_results", **results)
        copy_row("run_labels")
        if search:
            original = f"rowid = (SELECT number FROM runs WHERE id = {old})"
            copy_row(
                "run_search", original, rowid=f"{first} + n", request="request || ' ticket' || n"
            )
        if journal:
            journals = count if journal is True else journal
            copy_events(execute, run, journals)
            copy_row("run_steps", times=journals)
            copy_row("run_calls", times=journals)
        if on_postgres(server):
            execute(f"SELECT setval(pg_get_serial_sequence('runs', 'number'), {first + count})")
        else:
            execute("COMMIT")
            execute("PRAGMA journal_mode = WAL")


def copy_events(execute, run, count):
    columns = "seq, type, at, in_ledger, data"
    events = execute(f"SELECT {columns} FROM events WHERE run = ? ORDER BY seq", run["id"])
    insert = f"INSERT INTO events ({columns}, run, hash) VALUES (?, ?, ?, ?, ?, ?, ?)"
    for number in range(count):
        name, digest = copy_id(run, number), ""
        for seq, kind, at, in_ledger, original in events:
            data = original.replace(run["id"], name)
            digest = hashlib.sha256(
                f"{digest}\n{name}\n{seq}\n{kind}\n{at}\n{data}".encode()
            ).hexdigest()
            execute(insert, seq, kind, at, in_ledger, data, name, digest)
