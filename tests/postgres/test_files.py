"""Blobs in the database: storing, reading, sweeping, checking and restoring them."""

import random
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest

from tests.support import stores
from tests.support.database_proxy import DatabaseProxy
from tests.support.directory import writing
from tests.support.durability import answer, failure, reason, saved_steps
from tests.support.exports import export_of
from tests.support.files import artifacts, content, digest, upload
from tests.support.postgres import find_binaries, query
from tests.support.server import BINARY, PATIENCE, clean_environment, eventually
from tests.support.waiting import ended, parked, post, signal

MIB = 1024 * 1024
PIECE = 192 * 1024
# A step that is quick to run again need not get a checkpoint.
COSTLY = "import time; time.sleep(1); "
HASH = "import hashlib; final_answer(hashlib.sha256(open('/inputs/a', 'rb').read()).hexdigest())"


def noise(size, seed=1):
    return random.Random(seed).randbytes(size)


def blobs(database, where="true"):
    return {name for (name,) in query(database, f"SELECT digest FROM blobs WHERE {where}")}


def stored(database, name):
    pieces = query(
        database, "SELECT bytes FROM blob_pieces WHERE digest = %s ORDER BY number", name
    )
    return b"".join(piece for (piece,) in pieces)


def age(database, interval, where="true", column="stored_at"):
    query(database, f"UPDATE blobs SET {column} = now() - interval '{interval}' WHERE {where}")


def add_stray(database, data, size=None):
    """With a larger `size`, what a crash leaves of a blob."""
    arguments = digest(data), size or len(data), PIECE, data
    query(database, "SELECT store_blob_part(%s, %s, %s, 0, %s)", *arguments)
    return digest(data)


def delete(server, run):
    response = server.request("DELETE", f"/v1/runs/{run['id']}")
    assert response.status == 200, response.body


def sweep(server):
    """A deletion starts a pass."""
    delete(server, server.script("final_answer(1)"))


def local_files(server):
    return [path for path in (server.data / "blobs").rglob("*") if path.is_file()]


def command(database, *args, **env):
    env = clean_environment(HOME="/nonexistent", **{stores.VARIABLE: database}, **env)
    return subprocess.run(
        [BINARY, *args], env=env, capture_output=True, text=True, timeout=PATIENCE, check=False
    )


def waiters(database):
    text = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type"
    return query(database, text + " = 'Lock' AND query LIKE '%blob%'")


def test_a_file_is_stored_under_its_digest_and_outlives_its_server(servers, database):
    (first,) = servers(1)
    sizes = (0, 1, PIECE, PIECE + 1, 8 * PIECE, 8 * PIECE + 1, 16 * PIECE)
    inputs = [upload(first, str(size), noise(size)) for size in sizes]
    for size, entry in zip(sizes, inputs, strict=True):
        assert entry["file"] == digest(noise(size))
        assert stored(database, entry["file"]) == noise(size)
    made = first.script(writing("made") + "; final_answer(1)")
    eventually(lambda: not local_files(first))
    first.stop()

    (second,) = servers(1)
    copy = "import shutil; shutil.copytree('/inputs', '/outputs/c', copy_function=shutil.copyfile)"
    run = second.run(script=[copy + "; final_answer(1)"], inputs=inputs)
    copies = {item["path"]: content(second, item) for item in artifacts(second, run)}
    assert copies == {f"c/{size}": noise(size) for size in sizes}
    assert content(second, artifacts(second, made)[0]) == b"made"


@pytest.mark.long
def test_a_checkpoint_is_restored_on_another_server(servers, database):
    (first,) = servers(1)
    state = COSTLY + "import random; data = random.Random(1).randbytes(3 << 20)"
    end = "import hashlib; final_answer(hashlib.sha256(data).hexdigest())"
    run = first.script(state, "wait_for_signal('go')", end, tools=["wait_for_signal"])
    parked(first, run, "signal")
    parts = {part["digest"] for part in saved_steps(first, run)[1]["parts"]}
    assert parts and parts <= blobs(database, "whole")
    first.stop()

    (second,) = servers(1)
    signal(second, run, "go")
    assert answer(ended(second, run)) == digest(noise(3 * MIB))
    resumed = [event["data"] for event in second.events(run) if event["type"] == "run.resumed"]
    assert (resumed[-1]["way"], resumed[-1]["checkpoint_step"]) == ("restored", 1), resumed


@pytest.mark.long
def test_servers_store_one_file_at_once(servers, database):
    both = servers(2, projects={"other": {}})
    data = noise(6 * MIB)

    def send(number):
        project = {"Reprise-Project": ("default", "other")[number % 2]}
        return both[number // 2].request("POST", "/v1/files", data, project).status

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(send, range(4))) == [201] * 4
    assert blobs(database, "whole") == {digest(data)} and stored(database, digest(data)) == data


@pytest.mark.long
def test_the_largest_file_takes_little_memory(servers):
    (server,) = servers(1)
    part, count = noise(4 * MIB), 256

    def peak():
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024

    before = peak()
    sent = server.post("/v1/uploads", {"size": count * len(part)}, 201)
    for number in range(count):
        path = f"/v1/uploads/{sent['id']}?offset={number * len(part)}"
        reply = server.request("PUT", path, part)
        assert reply.status == 200, reply.body
    if b"__asan_init" not in BINARY.read_bytes():
        assert peak() - before < 64 * MIB
    checked = server.cli("check", timeout=None)
    assert checked.returncode == 0 and "files: 1." in checked.stdout, checked


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE blob_pieces SET bytes = set_byte(bytes, 0, 255 - get_byte(bytes, 0)) "
        "WHERE number = 9",
        pytest.param("DELETE FROM blob_pieces WHERE number = 9", marks=pytest.mark.long),
        pytest.param("UPDATE blob_pieces SET bytes = bytes || 'x'::bytea", marks=pytest.mark.long),
        pytest.param("UPDATE blobs SET size = size - 1", marks=pytest.mark.long),
        pytest.param("DELETE FROM blobs", marks=pytest.mark.long),
    ],
)
def test_damage_is_found_and_mended(servers, database, tmp_path, damage):
    (server,) = servers(1)
    data = noise(2 * MIB)
    body = {"script": [HASH], "inputs": [upload(server, "a", data)]}
    run = server.run(**body)
    assert "No damage was found" in server.cli("check").stdout

    query(database, damage)
    checked = server.cli("check")
    assert checked.returncode == 1 and f"{run['id']}: HURT" in checked.stderr, checked
    assert server.cli("verify", run["id"]).returncode == 1
    assert failure(server.run(**body)) == "blob_damaged"
    upload(server, "a", data)
    assert answer(server.run(**body)) == digest(data)

    query(database, damage)
    (tmp_path / "backup/blobs").mkdir(parents=True)
    for copy, status in ((data[:-1], 1), (data, 0)):
        (tmp_path / "backup/blobs" / digest(data)).write_bytes(copy)
        mended = server.cli("check", "--mend", tmp_path / "backup")
        assert mended.returncode == status and f"mended: {1 - status}." in mended.stdout, mended


@pytest.mark.long
@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE events SET data = replace(data, '41', '42')",
        "UPDATE seals SET signature = reverse(signature)",
        "DELETE FROM run_steps",
    ],
)
def test_check_reads_journals_seals_and_indexes(servers, database, damage):
    (server,) = servers(1)
    run = server.script("final_answer(41)")
    server.stop()
    sound = command(database, "check")
    assert sound.returncode == 0 and "Runs: 1," in sound.stdout, sound
    assert "REPRISE_API_KEY is not set" in sound.stdout
    query(database, "SET session_replication_role = replica; " + damage)
    checked = command(database, "check")
    assert checked.returncode == 1 and f"{run['id']}: HURT" in checked.stderr, checked


@pytest.mark.long
def test_a_check_that_is_cut_off_reports_no_damage(servers, database):
    (server,) = servers(1)
    server.script(writing("a") + "; final_answer(1)")
    with psycopg.connect(database) as holder, ThreadPoolExecutor(1) as pool:
        holder.execute("LOCK TABLE blob_pieces")
        checking = pool.submit(server.cli, "check")
        query(
            database, "SELECT pg_terminate_backend(%s)", *eventually(lambda: waiters(database))[0]
        )
        checked = checking.result()
    assert checked.returncode == 2 and "DAMAGE" not in checked.stderr, checked


@pytest.mark.parametrize(
    "moment",
    ["output", *(pytest.param(name, marks=pytest.mark.long) for name in ("checkpoint", "input"))],
)
def test_a_run_waits_while_its_files_are_out_of_reach(servers, database, moment):
    data = noise(2 * MIB)
    make = COSTLY + "import random; data = random.Random(1).randbytes(2 << 20)"
    script = {
        "output": [make + "; open('/outputs/a', 'wb').write(data); final_answer(1)"],
        "checkpoint": [make, "wait_for_signal('go')", "final_answer(1)"],
        "input": [HASH],
    }[moment]
    with DatabaseProxy(int(psycopg.conninfo.conninfo_to_dict(database)["port"])) as proxy:
        (server,) = servers(1, env={stores.VARIABLE: proxy.url(database)})
        inputs = [upload(server, "a", data)] if moment == "input" else []
        with psycopg.connect(database) as holder:
            holder.execute("LOCK TABLE blob_pieces")
            run = server.submit(script=script, inputs=inputs, agent={"tools": ["wait_for_signal"]})
            eventually(lambda: waiters(database))
            proxy.cut()
            eventually(lambda: "Cannot " in server.log)
        proxy.restore()
        eventually(lambda: server.request("GET", f"/v1/runs/{run['id']}").status == 200)
        if moment == "checkpoint":
            eventually(lambda: blobs(database, "whole"))
            eventually(lambda: post(server, run, "signals", {"name": "go"}, "once").status == 200)
        assert answer(ended(server, run)) == (digest(data) if moment == "input" else 1)
        if moment == "output":
            assert content(server, artifacts(server, run)[0]) == data
        assert blobs(database, "whole") and not blobs(database, "NOT whole")
        assert server.cli("check").returncode == 0
        server.stop()


@pytest.mark.long
def test_a_crash_midway_leaves_nothing(servers, database):
    (server,) = servers(1)
    data = noise(4 * MIB)
    stall = """
        CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN PERFORM pg_advisory_xact_lock(7); RAISE ''late''; END';
        CREATE TRIGGER stall BEFORE INSERT ON blob_pieces
        FOR EACH ROW WHEN (new.number = 10) EXECUTE FUNCTION stall()"""
    query(database, stall)
    with psycopg.connect(database) as holder, ThreadPoolExecutor(1) as pool:
        holder.execute("SELECT pg_advisory_xact_lock(7)")
        pool.submit(upload, server, "a", data)
        eventually(lambda: waiters(database))
        assert answer(server.script("final_answer(1)")) == 1
        server.kill()
    assert blobs(database, "NOT whole") == {digest(data)} and local_files(server)
    age(database, "2 hours")
    server.start()
    assert not local_files(server)
    eventually(lambda: not blobs(database))
    assert query(database, "SELECT count(*) FROM blob_pieces") == [(0,)]


@pytest.mark.long
def test_only_old_blobs_that_nothing_names_are_freed(servers, database, tmp_path):
    (tmp_path / "corpus").mkdir()
    (tmp_path / "corpus/a.txt").write_text("corpus")
    (server,) = servers(1)
    servers(1, corpora={"notes": {"path": str(tmp_path / "corpus")}}, args=["--paused"])
    end = "final_answer(1)"
    server.run(script=[writing("shared"), end], inputs=[upload(server, "in", b"input")])
    run = server.script(writing("shared"), writing("own"), end)
    stale = upload(server, "in", b"stale")
    stray = add_stray(database, b"stray")
    # As if a run had used the corpus, and been deleted.
    query(database, "INSERT INTO released_blobs VALUES (%s)", digest(b"corpus"))
    age(database, "2 days")
    age(database, "12 hours", f"digest = '{upload(server, 'in', b'recent')['file']}'")
    arriving = add_stray(database, noise(8 * PIECE), 9 * PIECE)

    delete(server, run)
    kept = {digest(text) for text in (b"shared", b"input", b"recent", b"corpus")} | {arriving}
    eventually(lambda: blobs(database) == kept | {stray})
    assert blobs(database, "doomed_at IS NOT NULL") == {stray}
    released = query(database, "SELECT digest FROM released_blobs")
    assert set(released) == {(digest(b"shared"),), (digest(b"corpus"),)}
    assert server.request("POST", "/v1/runs", {"script": ["1"], "inputs": [stale]}).status == 400

    age(database, "8 days", "doomed_at IS NOT NULL", "doomed_at")
    sweep(server)
    eventually(lambda: blobs(database) == kept)


def test_the_sweep_waits_for_the_slowest_server(servers, database):
    (server,) = servers(1)
    end = "final_answer(1)"
    names = {text: digest(text.encode()) for text in ("old", "stored", "named", "again")}
    run = server.script(*map(writing, names), end)
    keeper = server.script(end)
    age(database, "5 hours")
    age(database, "2 hours", f"digest = '{names['stored']}'")
    # One that is making a run, and whose step has been storing files for three hours.
    slow = """
        WITH s AS (INSERT INTO servers (node, expires_at) VALUES ('slow', 'tomorrow'::timestamptz
                   + interval '1 day') RETURNING epoch),
             f AS (INSERT INTO fences (epoch) SELECT epoch FROM s)
        INSERT INTO blob_horizons SELECT epoch, now(), now() - interval '3 hours' FROM s
        RETURNING epoch"""
    ((epoch,),) = query(database, slow)

    delete(server, run)
    doomed = set(names.values()) - {names["stored"]}
    eventually(lambda: blobs(database, "doomed_at IS NOT NULL") == doomed)
    passed = "SELECT 1 FROM blob_horizons WHERE made_before > (SELECT max(doomed_at) FROM blobs)"
    eventually(lambda: query(database, passed))
    server.script(writing("again"), end)
    assert blobs(database) == set(names.values())

    query(database, "INSERT INTO run_blobs VALUES (%s, %s)", keeper["id"], names["named"])
    query(database, "UPDATE blob_horizons SET made_before = now() WHERE epoch = %s", epoch)
    eventually(lambda: blobs(database) == set(names.values()) - {names["old"]})
    assert not blobs(database, "doomed_at IS NOT NULL")

    query(database, "UPDATE servers SET state = 'stopped' WHERE epoch = %s", epoch)
    sweep(server)
    eventually(lambda: blobs(database) == {names["named"], names["again"]})


@pytest.mark.long
def test_a_full_database_pauses_runs_and_shows_in_the_metrics(servers, database):
    (server,) = servers(1)

    def metric(name):
        lines = server.request("GET", "/metrics").body.decode().splitlines()
        return next(float(line.split()[1]) for line in lines if line.startswith(f"reprise_{name} "))

    before = metric("database_size_bytes")
    upload(server, "a", noise(2 * MIB))
    assert metric("database_size_bytes") - before >= 2 * MIB and metric("disk_full") == 0
    full = """
        CREATE FUNCTION no_room() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END';
        CREATE TRIGGER no_room BEFORE INSERT ON blob_pieces EXECUTE FUNCTION no_room();
        CREATE TRIGGER no_room BEFORE INSERT ON files EXECUTE FUNCTION no_room()"""
    query(database, full)
    assert server.request("POST", "/v1/files", b"x").status == 507
    run = server.submit(script=[writing("late") + "; final_answer(1)"])
    eventually(lambda: "Cannot store" in server.log)
    query(database, "DROP TRIGGER no_room ON blob_pieces")
    assert answer(ended(server, run)) == 1
    assert content(server, artifacts(server, run)[0]) == b"late"
    eventually(
        lambda: server.request("POST", "/v1/files", b"x").status == 507 and metric("disk_full")
    )
    query(database, "DROP TRIGGER no_room ON files")
    upload(server, "a", b"x")
    assert metric("disk_full") == 0


@pytest.mark.long
def test_an_export_is_imported_with_its_files(servers, serve, database):
    source = serve(env={stores.VARIABLE: None})
    run = source.script(writing("moved") + "; final_answer(1)")
    (server,) = servers(1)
    path = source.directory / "run.jsonl"
    path.write_bytes(export_of(source, run))
    imported = server.cli("import", path)
    assert imported.returncode == 0, imported
    assert content(server, artifacts(server, run)[0]) == b"moved"
    assert server.cli("check").returncode == 0


def test_commands_for_a_directory_name_the_way(database, tmp_path):
    data = ("--data", tmp_path / "data")
    for args, words in (
        (("backup", tmp_path / "copy"), "pg_dump"),
        (("restore", tmp_path / "copy"), "serve --restored"),
        (("check", "--accept-loss"), "is for a data directory"),
        (("check",), "no server has used this database"),
        (("verify", "--all", "--config", "/dev/null"), "set REPRISE_URL"),
    ):
        done = command(database, *args, *data)
        assert done.returncode == 2 and words in done.stderr, done
    assert not (tmp_path / "copy").exists() and not (tmp_path / "data").exists()


def dump_and_restore(source, target):
    tools = find_binaries()
    dump = subprocess.run([tools / "pg_dump", "-Fc", source], capture_output=True, check=True)
    restore = [tools / "pg_restore", "--single-transaction", "-d", target]
    subprocess.run(restore, input=dump.stdout, check=True)


@pytest.mark.long
def test_a_dump_is_restored_and_its_runs_are_marked_once(servers, database, tools, tmp_path):
    (original,) = servers(1)
    data = noise(MIB)
    done = original.run(script=[HASH], inputs=[upload(original, "a", data)])
    script = "wait_for_signal('go')", "final_answer(charge(cents=5))"
    unfinished = original.script(*script, tools=["wait_for_signal", "charge"])
    parked(original, unfinished, "signal")
    copy = stores.database_of(tmp_path / "copy")
    dump_and_restore(database, copy)
    original.stop()

    (first,) = servers(1, env={stores.VARIABLE: copy}, args=["--restored"])
    assert first.cli("check").returncode == 0
    eventually(lambda: first.request("POST", "/v1/files", b"").status == 201)
    assert answer(first.replay(done)) == digest(data)
    (second,) = servers(1, env={stores.VARIABLE: copy}, args=["--restored"])
    assert second.get("/v1/restored") == {"runs": 2, "unfinished": 1}
    signal(second, unfinished, "go")
    assert reason(parked(second, unfinished, "effect_in_doubt")) == "effect_in_doubt"
    assert not tools.received("charge")

    again = stores.database_of(tmp_path / "again")
    first.stop()
    second.stop()
    dump_and_restore(copy, again)
    (third,) = servers(1, env={stores.VARIABLE: again}, args=["--restored"])
    assert third.get("/v1/restored")["runs"] == 3
