"""Two releases on one database: today's, and a next one that is built from it."""

import threading
from datetime import UTC, datetime, timedelta

import psycopg
import pytest

from tests.support import server as server_module
from tests.support.directory import try_start
from tests.support.durability import answer
from tests.support.exports import export_of
from tests.support.postgres import query
from tests.support.releases import build_next
from tests.support.server import Server, eventually
from tests.support.stores import VARIABLE

ADDS = "-- Oldest: 1\nALTER TABLE runs ADD colour text"
BREAKS = "ALTER TABLE runs ADD colour text"


@pytest.fixture(scope="module")
def next_binary(tmp_path_factory):
    return build_next(tmp_path_factory.mktemp("next"))


@pytest.fixture
def release(tmp_path, database, next_binary):
    """Makes servers on `database`, and does not start them."""
    made = []

    class NextServer(Server):
        def start(self):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(server_module, "BINARY", next_binary)
                return super().start()

    def make(which, folder=None, **env):
        kind = {"this": Server, "next": NextServer}[which]
        folder = tmp_path / (folder or f"node{len(made)}")
        made.append(kind(folder, {}, {VARIABLE: database} | env))
        return made[-1]

    yield make
    for server in made:
        server.stop()


def in_use(database):
    return query(database, "SELECT in_use FROM formats")[0][0]


def deferred(server):
    """A run that needs the event `run.due`, once it has ended."""
    soon = (datetime.now(UTC) + timedelta(seconds=2)).isoformat()
    run = server.submit(script=["final_answer(1)"], start_at=soon)
    path = f"/v1/runs/{run['id']}"
    eventually(lambda: server.get(path)["status"] in ("succeeded", "failed"))
    return server.get(path)


@pytest.mark.long
def test_a_format_is_written_only_once_every_server_reads_it(release, database):
    new = release("next")
    old = release("this").start()
    old.stop()
    # It stands for a server that holds no project, and is frozen.
    query(database, "SELECT register_server('other', 1, 1)")
    query(database, "UPDATE servers SET expires_at = 'infinity' WHERE node = 'other'")
    assert answer(new.start().script("final_answer(1)")) == 1
    # This release does not ask format_in_use() first, as a real one would.
    assert "cannot yet read its format" in deferred(new)["error"]["message"]
    assert in_use(database) == 1
    assert old.start().script("final_answer(2)")["answer"] == 2
    query(database, "SELECT depose(epoch, true) FROM servers WHERE node = 'other'")
    assert new.script("final_answer(3)")["answer"] == 3 and in_use(database) == 1

    old.stop()
    eventually(lambda: "every server reads format 2" in new.log)
    assert answer(deferred(new)) == 1
    assert query(database, "SELECT data FROM events WHERE type = 'run.due'") == [('{"format":2}',)]
    assert "it holds format 2, and this Reprise reads up to 1" in try_start(old)


def test_a_server_that_joins_is_either_counted_or_refused(servers, database):
    servers(1)[0].stop()
    [(epoch,)] = query(database, "SELECT register_server('new', 1, 2)")
    query(database, "UPDATE servers SET state = 'live' WHERE epoch = %s", epoch)
    joining = "SELECT register_server('old', 1, 1)"
    with psycopg.connect(database) as new, psycopg.connect(database) as old:
        new.execute(f"SET reprise.epoch = {epoch}")
        old.execute(joining)
        assert new.execute("SELECT raise_format()").fetchone() == (1,)
        old.rollback()

        assert new.execute("SELECT raise_format()").fetchone() == (2,)
        waits = "SELECT 1 FROM pg_locks WHERE pid = %s AND NOT granted"
        pid = old.info.backend_pid
        committer = threading.Thread(
            target=lambda: (eventually(lambda: query(database, waits, pid)), new.commit())
        )
        committer.start()
        with pytest.raises(psycopg.Error, match="it holds format 2"):
            old.execute(joining)
        committer.join()


@pytest.mark.long
def test_after_a_downgrade_on_sqlite_a_newer_run_is_kept(release):
    new = release("next", "one", **{VARIABLE: None}).start()
    run = deferred(new)
    exported = export_of(new, run)
    new.stop()
    old = release("this", "one", **{VARIABLE: None}).start()
    assert answer(old.get(f"/v1/runs/{run['id']}")) == 1
    assert old.request("DELETE", f"/v1/runs/{run['id']}").json["code"] == "journal_too_new"
    assert old.request("POST", "/v1/imports", exported).json["code"] == "export_too_new"
    checked = old.cli("check", "--data", old.data)
    assert checked.returncode == 0 and "seals were checked: 1." in checked.stdout


@pytest.mark.long
def test_a_schema_that_allows_it_is_applied_beside_older_servers(release, database):
    old = release("this").start()
    new = release("next", NEXT_SCHEMA=ADDS).start()
    assert query(database, "SELECT version, oldest FROM reprise_schema") == [(2, 1)]
    assert answer(old.script("final_answer(1)")) == 1
    late = release("this").start()
    new.stop()
    assert answer(late.script("final_answer(2)")) == 2
    assert query(database, "SELECT version, oldest FROM reprise_schema") == [(2, 1)]


@pytest.mark.long
def test_any_other_schema_waits_until_older_servers_are_gone(release, database):
    old = release("this").start()
    new = release("next", NEXT_SCHEMA=BREAKS)
    assert "is too old to run beside this release's schema" in try_start(new)
    assert query(database, "SELECT version FROM reprise_schema") == [(1,)]
    assert answer(old.script("final_answer(1)")) == 1

    old.kill()
    backends = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database()"
    eventually(lambda: len(query(database, backends)) == 1)
    query(database, "UPDATE servers SET expires_at = now()")
    assert answer(new.start().script("final_answer(2)")) == 2
    assert query(database, "SELECT closed FROM fences ORDER BY epoch") == [(True,), (False,)]
    assert "the database has version 2, from a newer Reprise" in try_start(old)
