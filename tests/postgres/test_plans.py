"""No request, and no background work, reads through all the runs that are stored."""

import os

import pytest

from tests.bench.clone import clone, copy_id
from tests.support.rows import sql
from tests.support.server import eventually

RUNS = int(os.environ.get("REPRISE_STORED_RUNS", "20000"))
TOOLS = ["charge", "lookup"]
BACKENDS = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database()"
ROWS_READ = (
    "SELECT relname, seq_tup_read FROM pg_stat_user_tables UNION ALL "
    "SELECT indexrelname, idx_tup_read FROM pg_stat_user_indexes"
)
# A row that an index passes over is not counted as read, but its page is.
PAGES_READ = (
    "SELECT indexrelname, idx_blks_hit + idx_blks_read, idx_scan "
    "FROM pg_statio_user_indexes JOIN pg_stat_user_indexes USING (indexrelname, indexrelid) "
    "WHERE pg_relation_size(indexrelid) > 20 * 8192"
)


def use(server, old):
    run = server.run(script=["lookup(1)", "charge(1)", "1 / 0"], agent="rare", metadata={"n": 1})
    server.fork(run)
    server.replay(run)
    server.run(script=["import time; time.sleep(0.01)"], concurrency_key="key")
    server.cancel(server.script("1", policy={"approval": "every_step"}))
    server.post(f"/v1/runs/{run['id']}/findings", {"text": "walrus"}, 201)
    for part in ("", "/steps", "/calls", "/events", "/findings"):
        server.get(f"/v1/runs/{old}{part}")
    filters = [
        *("", "status=succeeded", "status=failed", "status=queued", "kind=run", "kind=replay"),
        *("agent=clerk", "agent=rare", f"family={old}", "waiting_for=decision", "cause=none"),
        *("metadata.shop=a", "metadata.n=1", "metadata.shop=a&status=succeeded", "tool=charge"),
        *("write_outcome=unknown", "search=walrus", "search=ticket77", "kind=run&status=failed"),
    ]
    for query in filters:
        page = server.get(f"/v1/runs?limit=5&{query}")
        if page["next_cursor"]:
            server.get(f"/v1/runs?limit=5&{query}&cursor={page['next_cursor']}")
    for path in ("failures", "failures?metadata.n=1", "findings", "findings?search=walrus"):
        server.get(f"/v1/{path}")
    assert server.request("DELETE", f"/v1/runs/{old}?family=true").status < 300


def stop(server):
    """A connection reports its counts as it ends."""
    server.stop()
    eventually(lambda: len(sql(server, BACKENDS)) == 1)


def excess(server, old):
    """The tables and indexes of which too much is read."""
    sql(server, "SELECT pg_stat_reset()")
    use(server.start(), old)
    stop(server)
    rows = dict(sql(server, ROWS_READ))
    assert rows["runs_id_key"] > 0
    by_rows = [(name, count) for name, count in rows.items() if count > RUNS / 4]
    return by_rows + [row for row in sql(server, PAGES_READ) if row[1] > 100 + 20 * row[2]]


@pytest.mark.long
def test_work_does_not_grow_with_the_stored_runs_whatever_the_statistics(serve):
    server = serve()
    for (table,) in sql(server, "SELECT relname FROM pg_stat_user_tables"):
        sql(server, f"ALTER TABLE {table} SET (autovacuum_enabled = false)")
    for name in ("clerk", "rare"):
        assert server.request("PUT", f"/v1/agents/{name}", {"tools": TOOLS}).status == 200
    run = server.run(script=["lookup(1)"], agent="clerk", metadata={"shop": "a"})
    stop(server)
    sql(server, "ANALYZE")
    clone(server, run, RUNS, journal=10, search=True)
    stop(server)

    found = {"of one run": excess(server, copy_id(run, 1))}
    ours = "SELECT relid FROM pg_stat_user_tables UNION SELECT indexrelid FROM pg_stat_user_indexes"
    sql(server, f"DELETE FROM pg_statistic WHERE starelid IN ({ours})")
    sql(server, f"UPDATE pg_class SET reltuples = -1, relpages = 0 WHERE oid IN ({ours})")
    found["none"] = excess(server, copy_id(run, 2))
    sql(server, "ANALYZE")
    found["of all runs"] = excess(server, copy_id(run, 3))
    assert not any(found.values()), repr(found)
