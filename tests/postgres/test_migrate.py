"""`reprise migrate`, from the data directories of a release and of today's server."""

import contextlib
import json
import os
import pty
import resource
import signal
import subprocess
from urllib.parse import quote

import psycopg
import pytest

from tests.e2e.storage.test_released_data import restricted_to
from tests.support.directory import contents, try_start
from tests.support.durability import answer, charged
from tests.support.exports import export_of
from tests.support.files import artifacts, content, digest, upload
from tests.support.postgres import query
from tests.support.rows import sql, tables
from tests.support.server import BINARY, KEY, PATIENCE, ROOT, Server, clean_environment, eventually
from tests.support.stores import VARIABLE

SQLITE = {VARIABLE: None}
TOKEN = "token-of-a-user"
# Its own rows differ by design, and searches stand for the other two.
UNLIKE = {"meta", "run_search", "finding_search"}


def unpack(name, tmp_path):
    (tmp_path / "old").mkdir()
    archive = ROOT / "tests/e2e/formats" / f"{name}.tar.gz"
    subprocess.run(["tar", "-C", tmp_path / "old", "-xf", archive], check=True)
    return tmp_path / "old/data"


def begin(data, url, *args, stderr=subprocess.PIPE, **options):
    return subprocess.Popen(
        [BINARY, "migrate", "--data", data, *args],
        env=clean_environment(**{VARIABLE: url, "REPRISE_API_KEY": KEY, "TMPDIR": data.parent}),
        stdout=subprocess.PIPE,
        stderr=stderr,
        text=True,
        **options,
    )


def migrate(data, url, *args, status=0):
    """Gives all that it printed. It must leave no trace in the directory, or beside it."""
    before = contents(data.parent)
    with begin(data, url, *args) as process:
        printed = "".join(process.communicate(timeout=PATIENCE))
    assert process.returncode == status, printed
    assert contents(data.parent) == before
    return printed


def tables_of(file):
    listing = "SELECT name FROM pragma_table_list WHERE type IN ('table', 'virtual')"
    return {name for (name,) in sql(file, listing) if not name.startswith("sqlite_")}


def assert_same_rows(file, url):
    for table in tables_of(file) - UNLIKE:
        names = sql(file, "SELECT name FROM pragma_table_info(?)", table)
        select = f"SELECT {', '.join(name for (name,) in names)} FROM {table}"
        assert sorted(query(url, select), key=repr) == sorted(sql(file, select), key=repr), table


def test_a_released_directory_verifies_wakes_and_replays(tmp_path, database, servers, tools):
    data = unpack("database-1", tmp_path)
    printed = migrate(data, database)
    assert "No damage was found" in printed and f"Never serve {data} again" in printed
    assert "Verifying journals and seals: " in printed and "\r" not in printed
    server, other = servers(2)
    for path, old in json.loads((data.parent / "shown.json").read_text()).items():
        assert restricted_to(old, other.items(path)) == old, path
    runs = {run["metadata"]["name"]: run for run in server.items("/v1/runs")}
    assert [content(server, artifact) for artifact in artifacts(server, runs["done"])] == [b"paid"]
    assert server.replay(runs["done"])["replay"]["verdict"] == "identical"
    mended = server.fork(runs["failed"], code="final_answer(charge(cents=7)['receipt'])")
    assert answer(mended) == 2
    assert answer(other.decide(runs["waiting"], "answer", answer="yes")) == [3, "yes"]
    assert charged(tools) == [] and server.cli("verify", "--all").returncode == 0
    # With it as a server's directory, one start without the URL would serve both copies.
    before = contents(data)
    assert "holds runs" in try_start(Server(data.parent, {}, {VARIABLE: database}))
    assert contents(data) == before
    assert "has been migrated already" in migrate(data, database)


@pytest.mark.long
def test_released_forks_and_doubts_keep_their_writes(tmp_path, database, servers, tools):
    data = unpack("database-1-writes", tmp_path)
    old_keys = json.loads((data.parent / "keys.json").read_text())
    migrate(data, database)
    [server] = servers(1)
    listed = [run for run in server.items("/v1/runs") if run["kind"] != "child"]
    runs = {run["metadata"]["name"]: server.wait(run) for run in listed}
    fork = server.decide(runs["fork of doubt"], "approve")
    assert fork["waiting"]["earlier"]["key"] == old_keys["80"]
    assert answer(server.decide(runs["held retry"], "retry"))["echo"]["cents"] == 22
    assert [sent.headers["Idempotency-Key"] for sent in tools.requests] == [old_keys["22"]]
    assert server.replay(runs["manager"])["replay"]["verdict"] == "identical"
    assert server.cli("verify", "--all").returncode == 0


def fill_the_rest(file):
    """Makes up a row for each table that has none, so that a new table is tested too."""
    samples = {"TEXT": 'a\\u0000 "é"\n', "INTEGER": 2**62 + 1, "REAL": 0.1 + 0.2}
    for table in tables_of(file):
        if not sql(file, f"SELECT 1 FROM {table}"):
            row = [
                samples[kind]
                for (kind,) in sql(file, "SELECT type FROM pragma_table_info(?)", table)
            ]
            sql(file, f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", *row)


def test_every_table_of_todays_directory(serve, servers, database, tools, model):
    config = {
        "tools": {
            "charge": tools.config("charge", parameters={"properties": {"cents": {}}}),
            "mine": tools.config("mine", headers={"Authorization": {"credential": "token"}}),
        }
    }
    old, elsewhere = serve(env=SQLITE, **config), serve(env=SQLITE)
    key = old.post("/v1/keys", {"name": "reader", "scopes": ["read"]}, 201)["key"]
    rule = {"name": "sum", "tool": "charge", "action": "deny"}
    rule["total"] = {"of": "cents", "over": 10, "per": "project"}
    agent = {"tools": ["charge"], "rules": [rule]}
    steps = ["x = os.urandom(99999)", "open('/outputs/a', 'w').write('paid')", "charge(cents=7.1)"]
    steps = ["import os", *steps, "print('\\0' + 'y' * 99999)", "final_answer('重复扣费 zebras')"]
    file = upload(old, "in", b"input")
    body = {"script": steps, "agent": agent, "inputs": [file], "metadata": {"team": "blue"}}
    done = old.request("POST", "/v1/runs?wait=60", body, {"Idempotency-Key": "k"}).json
    assert done.get("status") == "succeeded", done
    old.post(f"/v1/runs/{done['id']}/findings", {"text": "striped horses 订单号"}, 201)
    old.post(f"/v1/artifacts/{artifacts(old, done)[0]['id']}/promote")
    first = old.run(task=model.task("```python\nfinal_answer(1)\n```"))
    old.post(f"/v1/runs/{first['id']}/follow_up?wait=60", {"task": "More."}, 201)
    failed = old.script("1 / 0")
    old.post("/v1/retries", {"runs": [failed["id"]]}, 201)
    old.post("/v1/dismissals", {"filter": {"cause": failed["cause"]}, "note": "Known"})
    old.post("/v1/imports", export_of(elsewhere, elsewhere.script("1")), 201)
    schedule = {"cron": "0 9 1 1 *", "run": {"script": ["1"], "inputs": [file]}}
    assert old.request("PUT", "/v1/schedules/yearly", schedule).status == 200
    assert old.request("POST", "/v1/schedules/yearly/run?wait=60", {}).status in (200, 201)
    waiting = old.run(
        script=["wait_for_signal('go')", "mine()"],
        agent={"tools": ["mine", "wait_for_signal"]},
        credentials={"token": TOKEN},
    )
    searches = ["zebra", "扣费", "horse", '"striped horses"', "订单", "absent"]
    paths = [
        f"/v1/{kind}?search={quote(words)}" for kind in ("runs", "findings") for words in searches
    ]
    paths += [f"/v1/runs/{done['id']}/{part}" for part in ("steps", "events", "calls")]
    shown = {path: old.items(path) for path in paths}
    assert sum(map(bool, shown.values())) == 11
    assert "a server is using" in "".join(begin(old.data, database).communicate())
    old.stop()
    fill_the_rest(old.data / "reprise.db")

    printed = migrate(old.data, database)
    assert "Upgrading" not in printed
    assert_same_rows(old.data / "reprise.db", database)
    [server] = servers(1, **config)
    assert {path: server.items(path) for path in paths} == shown
    assert server.request("GET", "/v1/runs", key=key).status == 200
    assert (
        server.request("POST", "/v1/runs", body, {"Idempotency-Key": "k"}).json["id"] == done["id"]
    )
    server.post(f"/v1/runs/{waiting['id']}/signals", {"name": "go", "value": 1})
    eventually(lambda: server.get(f"/v1/runs/{waiting['id']}")["status"] == "succeeded")
    assert tools.received("mine")[0].headers["Authorization"] == TOKEN
    # The total has been kept, numbers go on after the last, and triggers work again.
    assert server.run(script=["charge(cents=7)"], agent=agent)["status"] == "failed"
    assert charged(tools) == [7.1]
    server.post(f"/v1/runs/{done['id']}/findings", {"text": "again"}, 201)
    assert not query(database, "SELECT tgname FROM pg_trigger WHERE tgenabled = 'D'")
    assert server.cli("verify", "--all").returncode == 0


@pytest.fixture
def crashed(serve):
    """A directory whose last commits are only in its log, and whose events take several batches."""
    server = serve(env=SQLITE)
    for _ in range(3):
        server.run(script=["1"], variables={"x": os.urandom(600_000).hex()})
    server.script("open('/outputs/a', 'w').write('kept')")
    # So that it needs a scratch copy.
    sql(server, "INSERT INTO unindexed (run) SELECT max(id) FROM runs")
    server.kill()
    assert (server.data / "reprise.db-wal").stat().st_size
    return server


@contextlib.contextmanager
def held_at_last_events(data, url):
    """Gives a migration that has copied some events, and waits. Also its backend."""
    with psycopg.connect(url) as holder:
        holder.execute("INSERT INTO events VALUES ('', 0, '', 0, '', 0, '', %s)", [30])
        with begin(data, url) as process:
            waits = "SELECT pid FROM pg_stat_activity WHERE %s = ANY (pg_blocking_pids(pid))"
            [(backend,)] = eventually(lambda: query(url, waits, holder.info.backend_pid))
            yield process, backend
        holder.rollback()


@pytest.mark.long
def test_it_goes_on_after_a_kill_and_an_outage(crashed, database, servers, tmp_path):
    data, before = crashed.data, contents(crashed.directory)
    assert "Run this command again" in migrate(data, database, "--scratch", "/dev/null", status=2)
    with held_at_last_events(data, database) as (process, _):
        process.kill()
    with held_at_last_events(data, database) as (process, backend):
        query(database, "SELECT pg_terminate_backend(%s)", backend)
        assert "Run this command again" in process.communicate()[1] and process.returncode == 2
    assert contents(crashed.directory) == before
    copied = query(database, "SELECT rowid, xmin::text FROM events")
    assert 0 < len(copied) < 30
    early = Server(tmp_path / "early", {}, {VARIABLE: database})
    assert "only a part of a data directory" in try_start(early)

    query(database, "UPDATE events SET at = at + 1 WHERE rowid = 2")
    assert "the table events: the database's rows differ" in migrate(data, database, status=2)
    assert "only a part of a data directory" in try_start(early)
    query(database, "UPDATE events SET at = at - 1 WHERE rowid = 2")
    terminal, its_end = pty.openpty()
    with begin(data, database, stderr=its_end) as process:
        os.close(its_end)
        shown = b""
        with contextlib.suppress(OSError), open(terminal, "rb", 0) as screen:
            while piece := screen.read(4096):
                shown += piece
        assert "Runs: 4, files: " in process.stdout.read()
    assert process.returncode == 0 and b"\r\x1b[KCopying rows: " in shown and b"(100%)" in shown
    assert len(set(copied) - set(query(database, "SELECT rowid, xmin::text FROM events"))) == 1
    assert "4 of 4 runs are valid" in servers(1)[0].cli("verify", "--all").stderr


@pytest.mark.long
def test_a_kill_leaves_no_scratch_copy(crashed, database, tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    os.utime(scratch, (0, 0))

    def kill_in_the_middle():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    with begin(
        crashed.data, database, "--scratch", scratch, preexec_fn=kill_in_the_middle
    ) as process:
        assert process.communicate()[1].endswith("Upgrading a scratch copy\n")
    assert process.returncode == -signal.SIGXFSZ
    assert scratch.stat().st_mtime > 0 and not any(scratch.iterdir())
    assert "Upgrading a scratch copy" in migrate(crashed.data, database, "--scratch", scratch)


@pytest.mark.long
def test_it_refuses_a_changed_source_and_a_used_target(crashed, database, servers, tmp_path):
    data = crashed.data
    assert "set REPRISE_DATABASE_URL" in migrate(data, None, status=2)
    migrate(data, database, "--scratch", "/dev/null", status=2)
    other = unpack("database-1", tmp_path)
    assert "a part of another data directory" in migrate(other, database, status=2)
    crashed.start().script("2")
    crashed.stop()
    assert "has changed since this migration began" in migrate(data, database, status=2)

    query(database, "DROP SCHEMA public CASCADE; CREATE SCHEMA public; CREATE TABLE orders ()")
    assert "was not made by Reprise" in migrate(data, database, status=2)
    query(database, "DROP TABLE orders")
    [server] = servers(1)
    assert "the database has been used" in migrate(data, database, status=2)
    assert answer(server.script("final_answer(1)")) == 1


@pytest.mark.long
def test_damage_is_reported_and_kept(serve, database, servers):
    old = serve(env=SQLITE)
    sound, garbled, changed, lost = (
        old.script(f"open('/outputs/a', 'w').write('{text}')") for text in "abcd"
    )
    old.stop()
    bad = b'{"a\xff\0":1}'
    sql(
        old,
        "UPDATE events SET data = CAST(? AS TEXT) WHERE run = ? AND seq = 3",
        bad,
        garbled["id"],
    )
    (old.data / "blobs" / digest(b"c")).unlink()
    (old.data / "blobs" / digest(b"c")).write_bytes(b"x")
    (old.data / "blobs" / digest(b"d")).unlink()

    printed = migrate(old.data, database, status=1)
    assert all(f"{run['id']}: HURT" in printed for run in (garbled, changed, lost))
    assert sound["id"] not in printed and "had that damage already" in printed
    kept = query(database, "SELECT * FROM transfer_damage")
    assert kept == [("events", "data", f"{garbled['id']} 3", bad, garbled["id"])]
    assert query(database, "SELECT bytes FROM blob_pieces WHERE digest = %s", digest(b"c")) == [
        (b"x",)
    ]
    [server] = servers(1)
    assert "1 of 4 runs are valid" in server.cli("verify", "--all").stderr

    late = "INSERT INTO late_writes SELECT %s, 'write', epoch FROM servers"
    query(database, late, garbled["id"])
    assert server.request("DELETE", f"/v1/runs/{garbled['id']}").status == 200
    for table in tables(server):
        assert garbled["id"] not in repr(query(database, f"SELECT * FROM {table}")), table
