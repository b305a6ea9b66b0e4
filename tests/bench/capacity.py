"""What one server sustains on each store, for docs/operations/scale.md."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests.bench.clone import clone, copy_id
from tests.bench.harness import Figure, median_ms, serving, solve
from tests.bench.postgres import DISK, sharing
from tests.bench.speed import warm_up
from tests.support.processes import children_cpu_seconds, cpu_seconds, processes
from tests.support.rows import on_postgres, sql

RUNS, STEPS, ROUNDS = 40, 50, 5
STORED = 100_000


def database_seconds(server):
    """The processor time of PostgreSQL's processes."""
    if not on_postgres(server):
        return 0
    ((writer,),) = sql(server, "SELECT pid FROM pg_stat_activity WHERE backend_type = 'walwriter'")
    return children_cpu_seconds(int(processes()[writer][1]))


def stored_bytes(server):
    if on_postgres(server):
        return sql(server, "SELECT pg_database_size(current_database())")[0][0]
    return sql(server, "PRAGMA page_count")[0][0] * sql(server, "PRAGMA page_size")[0][0]


def describe_steps(server):
    def totals():
        return cpu_seconds(server.process.pid), database_seconds(server), stored_bytes(server)

    def steps_a_second():
        began = time.monotonic()
        with ThreadPoolExecutor(RUNS) as clients:
            list(clients.map(partial(solve, server), [STEPS] * RUNS))
        return RUNS * STEPS / (time.monotonic() - began)

    warm_up(server)
    steps_a_second()
    before = totals()
    rate = statistics.median(steps_a_second() for _ in range(ROUNDS))
    own, database, size = (
        (now - then) / (RUNS * STEPS * ROUNDS) for then, now in zip(before, totals(), strict=True)
    )
    theirs = f", {database * 1000:.2f} ms of the database" if on_postgres(server) else ""
    cost = f"{own * 1000:.2f} ms of the server{theirs} and {size:,.0f} bytes"
    return f"{rate:,.0f} steps a second. A step takes {cost}"


def capacity(model):
    with serving(model, DISK) as server:
        yield Figure(f"{RUNS} runs of {STEPS} steps at once, on SQLite", describe_steps(server))
    with sharing(model, 1) as (server,):
        yield Figure("The same on PostgreSQL", describe_steps(server))


def postgres_reads(model):
    def load(path, expected):
        reply = server.request("GET", path)
        assert reply.status == 200 and expected in reply.body.decode(), reply.body[:2000]

    with sharing(model, 1) as (server,):
        run = solve(server, 3)
        server.stop()
        clone(server, run, STORED, search=True)
        sql(server, "ANALYZE")
        server.start()
        last, old = copy_id(run, STORED - 1), copy_id(run, 7)
        for measure, path, expected in (
            (f"Reading a run on PostgreSQL, with {STORED:,} stored", f"/v1/runs/{old}", old),
            ("The browser's list there", "/runs", last),
            ("A search that one old run matches", "/runs?search=bench+ticket7", old),
            ("A search that every run matches", "/runs?search=bench+task", last),
        ):
            took = median_ms(partial(load, path, expected), 11)
            yield Figure(measure, f"{took:.1f} ms", "Under 50 ms", took < 50)
