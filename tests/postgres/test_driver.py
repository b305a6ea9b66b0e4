"""The driver's statements, transactions and commits, on a network and a database that fail."""

import contextlib
import re
from pathlib import Path

import psycopg
import pytest

from tests.support.database_proxy import DatabaseProxy
from tests.support.postgres import Postgres, query
from tests.support.server import eventually
from tests.support.store_shell import REFUSE, StoreShell

AWAY = "database_unavailable"
NUMBERS = {"query": "SELECT n FROM numbers ORDER BY n"}


def insert(number):
    return f"INSERT INTO numbers VALUES ({number})"


def stored(url):
    return [n for (n,) in query(url, NUMBERS["query"])]


def backends(url, condition="true"):
    """The process ids of servers' connections."""
    found = query(
        url,
        "SELECT pid FROM pg_stat_activity WHERE datname = current_database() "
        f"AND application_name ~ '^reprise ' AND {condition}",
    )
    return [pid for (pid,) in found]


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def launch(tmp_path, stack):
    made = []

    def start(url, **env):
        made.append(StoreShell(tmp_path / f"store{len(made)}", url, **env))
        stack.callback(made[-1].close)
        return made[-1]

    return start


@pytest.fixture
def open_store(launch):
    def start(url, **env):
        store = launch(url, **env).await_open()
        assert store.write("CREATE TABLE IF NOT EXISTS numbers (n bigint PRIMARY KEY)") == []
        return store

    return start


@pytest.fixture
def proxy(database, stack):
    return stack.enter_context(DatabaseProxy(int(re.search(r":(\d+)/", database)[1])))


@pytest.fixture
def store(open_store, proxy, database):
    return open_store(proxy.url(database))


@pytest.fixture
def user(database):
    """An ordinary one, who owns the database."""
    name = database.rpartition("/")[2]
    query(database, f"CREATE USER {name}; ALTER DATABASE {name} OWNER TO {name}")
    return name


def test_stores_that_start_together_make_one_schema(launch, database):
    stores = [launch(database) for _ in range(3)]
    assert sorted(store.await_open().epoch for store in stores) == [1, 2, 3]
    assert query(database, "SELECT count(*) FROM reprise_schema") == [(1,)]
    assert query(
        database, "SELECT count(DISTINCT node) FROM servers JOIN fences USING (epoch)"
    ) == [(3,)]


def test_connections_are_made_as_they_are_needed(store, database):
    assert len(backends(database)) == 1
    assert [store.read(NUMBERS) for _ in range(5)] == [[]] * 5
    assert len(backends(database)) == 2


def test_a_database_with_no_room_for_a_reader_is_not_away(open_store, database, user):
    store = open_store(database.replace("reprise@", f"{user}@"))
    query(database, f"ALTER USER {user} CONNECTION LIMIT 1")
    assert store.read(NUMBERS) == AWAY
    assert store.write(insert(1)) == []


def test_a_commit_takes_one_round_trip(store, proxy):
    before = proxy.round_trips
    assert store.write(*map(insert, range(20))) == []
    assert proxy.round_trips - before == 1


def test_a_job_fails_alone(store, database):
    outcomes = store.group(
        [insert(1)],
        [insert(2), insert(1), insert(3)],
        [insert(4), REFUSE],
        [insert(5), NUMBERS],
        [insert(6), {"query": "SELECT 1 / 0", "ignored": True}],
        [insert(7), insert(7), REFUSE],
        [insert(8), {"scan": "SELECT 1 / (9 - n) FROM generate_series(1, 20) n"}],
        [insert(9), "no statement"],
        [insert(2), {"scan": NUMBERS["query"], "limit": 1}],
        ["SELECT convert_from('\\xff', 'UTF8')"],
        ["DO $$ BEGIN RAISE SQLSTATE '54000'; END $$"],
    )
    failed = "storage_error"
    assert outcomes[:4] == [[], failed, "refused", [["1"], ["5"]]]
    assert outcomes[4:] == [failed] * 4 + [[["1"]], "invalid_utf8", "too_large"]
    assert stored(database) == [1, 2, 5]


def test_a_statement_that_failed_to_be_prepared_works_later(store, database):
    assert store.write(insert(1), "INSERT INTO later VALUES (1)", insert(2)) == "storage_error"
    assert store.write(insert(3), REFUSE) == "refused"
    query(database, "CREATE TABLE later (n bigint)")
    assert store.write(insert(1), "INSERT INTO later VALUES (1)", insert(2)) == []
    assert stored(database) == [1, 2]


def test_a_long_transaction_is_whole_or_absent(store, database):
    many = [insert(n) for n in range(700)]
    assert store.write(*many, insert(0)) == "storage_error"
    assert stored(database) == []
    assert store.write(*many) == []
    assert stored(database) == list(range(700))


def test_a_full_disk_fails_the_whole_group(store, database):
    full = "DO $$ BEGIN RAISE disk_full; END $$"
    assert store.group([insert(1)], [full], [insert(2)]) == ["disk_full"] * 3
    assert store.write(insert(3)) == []
    assert stored(database) == [3]


def test_a_scan_gives_every_row_whatever_runs_within_it(store):
    def series(count):
        return f"SELECT generate_series(1, {count})"

    for count in (0, 1, 3, 4, 5, 20, 21, 2000):
        assert store.read({"scan": series(count)}) == [[str(n + 1)] for n in range(count)]
    inner = {"scan": series(30), "limit": 2}
    expected = [row for n in range(30) for row in (["1"], ["2"], [str(n + 1)])]
    assert store.read({"scan": series(30), "nested": inner}) == expected
    assert store.read(*[inner] * 100) == [["1"], ["2"]] * 100
    grow = {"run": "INSERT INTO numbers SELECT count(*) FROM numbers"}
    assert len(store.write({"scan": series(30), "nested": grow}, NUMBERS)) == 60


def test_a_scan_that_is_left_early_computes_little(store):
    late_fault = "SELECT 1 / (100 - n) FROM generate_series(1, 200) n"
    assert store.read({"scan": late_fault, "limit": 10}) == [["0"]] * 10
    assert store.read({"scan": late_fault}) == "storage_error"


@pytest.mark.long
def test_a_scan_holds_little_though_its_rows_grow(open_store, database):
    store = open_store(database, ASAN_OPTIONS="quarantine_size_mb=1")

    def peak_mib():
        status = Path(f"/proc/{store.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) >> 10

    before = peak_mib()
    rows = "SELECT repeat('x', CASE WHEN n > 90 THEN 1 << 20 END) FROM generate_series(1, 190) n"
    assert store.read({"scan": rows}) == [[None]] * 90 + [[1 << 20]] * 100
    assert peak_mib() - before < 50


def test_a_deadlock_fails_one_commit_which_can_be_made_again(open_store, database):
    a, b = open_store(database), open_store(database)
    with psycopg.connect(database) as gate:
        gate.execute("SELECT pg_advisory_xact_lock(1)")
        wait = "SELECT pg_advisory_xact_lock_shared(1)"
        jobs = [insert(1), wait, insert(2)], [insert(2), wait, insert(1)]
        a.send(jobs[0])
        b.send(jobs[1])
        eventually(lambda: len(backends(database, "wait_event = 'advisory'")) == 2)
    outcomes = a.receive() + b.receive()
    assert outcomes in ([[], AWAY], [AWAY, []])
    assert stored(database) == [1, 2]
    assert (a, b)[outcomes.index(AWAY)].write(insert(3)) == []


def test_a_closed_fence_stops_every_commit(store, database):
    query(database, "UPDATE fences SET closed = true")
    assert store.write(insert(1)) == "deposed"
    query(database, "UPDATE fences SET closed = false")
    assert store.write(insert(2)) == "deposed"
    assert stored(database) == []


def test_a_run_changes_only_under_its_projects_lease(open_store, servers, database):
    (server,) = servers(1)
    server.script("final_answer(1)")
    server.stop()
    a, b = open_store(database), open_store(database)
    query(database, "DELETE FROM leases")
    assert a.write("DELETE FROM runs") == "not_held"
    query(database, "INSERT INTO leases (project, epoch) SELECT project, %s FROM runs", a.epoch)
    change = "UPDATE runs SET priority = priority + 1"
    assert b.group([change], [insert(1)], ["DELETE FROM runs"]) == ["not_held", [], "not_held"]
    assert b.write(change) == "not_held"
    assert a.write(change) == []
    assert query(database, "SELECT priority FROM runs") == [(1,)]


def test_a_commit_whose_reply_is_lost_is_looked_up(store, proxy, database):
    lost = proxy.lose_commit_reply()
    assert store.write(insert(1)) == []
    assert lost.is_set()
    lost = proxy.lose_commit()
    assert store.write(insert(2), NUMBERS) == AWAY
    assert lost.is_set()
    assert store.write(insert(2)) == []
    assert stored(database) == [1, 2]


def test_the_lookup_outlasts_an_outage(store, proxy, database):
    proxy.lose_commit_reply(then=proxy.cut)
    store.send([insert(1)])
    eventually(lambda: "work is paused" in store.log)
    proxy.restore()
    assert store.receive() == [[]]
    assert stored(database) == [1]


def test_the_lookup_tells_a_deposed_server_the_truth(store, proxy, database):
    proxy.lose_commit_reply(then=lambda: query(database, "UPDATE fences SET closed = true"))
    assert store.write(insert(1)) == []
    assert store.write(insert(2)) == "deposed"


def test_a_commit_that_arrives_after_its_lookup_is_refused(store, proxy, database):
    ((session, commits),) = query(database, "SELECT session, commits FROM fences")
    proxy.lose_commit()
    assert store.write(insert(1)) == AWAY
    late = f"SET reprise.epoch = {store.epoch}; SELECT pass_fence({session}, {commits})"
    with pytest.raises(psycopg.Error) as refusal:
        query(database, late)
    assert refusal.value.sqlstate == "RP001"


@pytest.mark.long
def test_a_lookup_that_is_given_up_claims_nothing(store, proxy):
    lost = proxy.lose_commit_reply(then=proxy.cut)
    store.send([insert(1)])
    assert lost.wait(60)
    store.process.terminate()
    assert store.receive() == ["commit_unknown"]
    proxy.restore()
    assert store.write(insert(2)) == "deposed"


def test_jobs_fail_while_the_database_is_away_and_then_go_on(store, proxy, database):
    assert store.read(NUMBERS) == []
    proxy.cut()
    assert store.read(NUMBERS | {"ignored": True}) == AWAY
    assert store.write(insert(1)) == AWAY
    proxy.restore()
    eventually(lambda: store.write(insert(2)) == [])
    assert store.read(NUMBERS) == [["2"]]
    assert store.log.count("work is paused") == store.log.count("can be reached again") == 1


def test_a_connection_that_was_closed_while_idle_fails_no_job(open_store, database):
    store = open_store(database)
    store.read(NUMBERS)
    for pid in backends(database):
        query(database, "SELECT pg_terminate_backend(%s::int, 60000)", pid)
    assert store.read(NUMBERS) == []
    assert store.write(insert(1)) == []


@pytest.mark.long
def test_a_connection_that_goes_silent_is_replaced(store, proxy, database):
    store.read(NUMBERS)
    old = backends(database)
    proxy.forget_connections()
    assert store.read(NUMBERS) == []
    assert store.write(insert(1)) == []
    eventually(lambda: not set(old) & set(backends(database)))
    proxy.forget_connections()
    assert store.write(insert(2)) == AWAY
    assert stored(database) == [1]


@pytest.mark.long
def test_no_read_hangs_in_a_black_hole(store, proxy):
    store.read(NUMBERS)
    proxy.blackhole()
    assert store.read(NUMBERS) == AWAY
    assert store.write(insert(1)) == AWAY
    proxy.restore()
    eventually(lambda: store.read(NUMBERS) == [])


@pytest.mark.long
def test_long_work_is_not_cut(open_store, database, user):
    """Even for a user who takes another role, from which its own backends are hidden."""
    query(database, f"CREATE USER {user}_login IN ROLE {user}")
    query(database, f"ALTER USER {user}_login SET role = {user}")
    store = open_store(database.replace("reprise@", f"{user}_login@"))
    assert store.write("SELECT pg_sleep(9)", insert(1)) == []
    assert "looking up" not in store.log


def test_commits_are_durable_unless_the_url_says_otherwise(open_store, database):
    name = database.rpartition("/")[2]
    show = {"query": "SHOW synchronous_commit"}
    query(database, f"ALTER DATABASE {name} SET synchronous_commit = off")
    assert open_store(database).write(show) == [["on"]]
    assert open_store(f"{database}?options=-csynchronous_commit%3Doff").write(show) == [["off"]]
    query(database, f"ALTER DATABASE {name} SET synchronous_commit = remote_apply")
    assert open_store(database).write(show) == [["remote_apply"]]


@pytest.mark.long
def test_a_failover_that_loses_commits_deposes_the_server(stack, open_store):
    with Postgres() as primary:
        url = primary.new_database()
        proxy = stack.enter_context(DatabaseProxy(primary.port))
        store = open_store(proxy.url(url))
        standby = Postgres(standby_of=primary)
        stack.callback(standby.close)
        assert store.write(insert(1)) == []
    standby.start().promote()
    proxy.target_port = standby.port
    assert store.write(insert(2)) == "deposed"
    assert (
        "the database has lost commits: it acknowledged 2 of this server's, and has 1" in store.log
    )


@pytest.mark.long
def test_a_commit_counts_only_once_the_synchronous_standby_has_it(stack, open_store):
    primary = stack.enter_context(Postgres())
    url = primary.new_database()
    standby = stack.enter_context(Postgres(standby_of=primary))
    # The standby comes first, and is passed over while it is one.
    store = open_store(url.replace("@", f"@127.0.0.1:{standby.port},"))
    primary.configure(synchronous_standby_names="*")
    eventually(lambda: query(url, "SELECT sync_state FROM pg_stat_replication") == [("sync",)])
    standby.stop()
    store.send([insert(1)])
    (pid,) = eventually(lambda: backends(url, "wait_event = 'SyncRep'"))
    query(url, "SELECT pg_cancel_backend(%s::int)", pid)
    eventually(lambda: backends(url, "wait_event = 'SyncRep' AND query ~ 'greatest'"))
    standby.start()
    assert store.receive() == [[]]
    primary.stop("immediate")
    standby.promote()
    eventually(lambda: store.write(insert(2)) == [])
    assert store.read(NUMBERS) == [["1"], ["2"]]
