"""Files wait for room, the reserve keeps a full disk manageable, and deleting gives space back."""

import re
import subprocess

import pytest

from tests.support import server as support
from tests.support.disk import assert_intact
from tests.support.durability import TOOLS, UNRECORDED, Gate, answer, charged, events
from tests.support.exports import export_of
from tests.support.files import artifacts, content, digest
from tests.support.rows import on_postgres, sql
from tests.support.server import PATIENCE, ROOT, clean_environment, eventually
from tests.support.services import block

MIB = 1 << 20
LARGE = {"script": ["1"], "variables": {"v": "x" * 300_000}}


def gauge(server, name):
    text = server.request("GET", "/metrics").body.decode()
    return float(re.search(rf"^reprise_disk_{name} (\S+)$", text, re.MULTILINE)[1])


def delay(server, run):
    return eventually(lambda: server.get(f"/v1/runs/{run['id']}").get("sandbox_delay"))


def test_an_artifact_waits_for_room_in_its_sandbox_while_smaller_work_goes_on(disk, server, tools):
    disk.fill(leave=2 * MIB)
    code = f"x = {UNRECORDED}\ncharge(1, x)\nopen('/outputs/a', 'w').write(x * 100_000)\nx"
    run = server.submit(script=[code], agent={"tools": TOOLS})
    doomed = server.submit(script=["open('/outputs/a', 'w').write('x' * 3_000_000)"])
    assert f"files: the disk that holds {server.data}" in delay(server, run)
    assert f"(mounted at {server.data}) is full" in delay(server, doomed)
    assert answer(server.script("1")) == 1
    assert server.cancel(doomed)["status"] == "cancelled"

    disk.free()
    drawn = answer(server.wait(run))
    assert content(server, artifacts(server, run)[0]) == drawn.encode() * 100_000
    assert len(events(server, run, "sandbox.started")) == 1 and charged(tools) == [1]
    assert_intact(disk, server)


def test_a_checkpoint_waits_for_room(disk, server, model):
    def sizes():
        if on_postgres(server):
            return [size for (size,) in sql(server, "SELECT size FROM blobs WHERE whole")]
        return [file.stat().st_size for file in (disk.path / "blobs").iterdir()]

    def once_it_is_stored(exchange):
        eventually(lambda: any(size > 3_000_000 for size in sizes()))
        exchange.say(block("final_answer(len(x))"))

    disk.fill(leave=2 * MIB)
    first = block("x = open('/dev/urandom', 'rb').read(3_000_001)")
    run = server.submit(task=model.task(first, once_it_is_stored))
    assert "Cannot store a checkpoint: the disk" in delay(server, run)
    disk.free()
    assert answer(server.wait(run)) == 3_000_001
    assert_intact(disk, server)
    copy = server if on_postgres(server) else server.directory / "copy/reprise.db"
    assert sql(copy, "SELECT max(size) > 3e6 FROM checkpoint_parts") == [(1,)]


def test_a_run_keeps_its_sandbox_while_it_cannot_commit(database_disk, server, tools):
    tools.handlers["charge"] = gate = Gate()
    run = server.submit(script=[f"x = {UNRECORDED}\ncharge(1, x)\nx"], agent={"tools": TOOLS})
    gate.wait()
    database_disk.fill()
    gate.open()
    eventually(lambda: "cannot commit" in server.log)
    database_disk.free()
    assert answer(server.wait(run)) == tools.received("charge")[0].json["note"]


def test_uploads_and_imports_go_on_when_there_is_room(disk, serve, tmp_path):
    server, other = serve(), serve()
    exported = other.script("open('/outputs/a', 'w').write('a')")
    (tmp_path / "run.jsonl").write_bytes(export_of(other, exported))
    path = f"/v1/uploads/{server.post('/v1/uploads', {'size': 20_001}, 201)['id']}"
    assert server.request("PUT", f"{path}?offset=0", b"a").status == 200
    disk.fill(leave=8192)
    assert server.request("PUT", f"{path}?offset=1", b"b" * 20_000).json["code"] == "disk_full"
    assert server.get(path)["received"] == 1

    disk.fill()
    env = clean_environment(**server.env, REPRISE_URL=server.url)
    command = [support.BINARY, "import", tmp_path / "run.jsonl"]
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as importing:
        waiting = importing.stderr.readline()
        disk.free()
        assert "waiting for the server: the disk" in waiting and importing.wait(PATIENCE) == 0
    assert content(server, artifacts(server, exported)[0]) == b"a"
    last = server.request("PUT", f"{path}?offset=1", b"c" * 20_000).json
    assert last["digest"] == digest(b"a" + b"c" * 20_000)


def test_a_full_disk_can_be_started_on_read_cancelled_and_deleted_from(disk, server):
    ended = [server.script("1") for _ in range(12)]
    waiting = server.script("ask_user('Go?')", tools=["ask_user"])
    server.post("/v1/keys", {"name": "leaked", "scopes": ["read"]}, 201)
    assert gauge(server, "full") == 0 and gauge(server, "size_bytes") == 8 * MIB
    disk.fill(leave=MIB // 2)
    assert gauge(server, "free_bytes") == MIB // 2
    server.stop()
    disk.fill()
    server.start()

    assert "its disk is full" in server.request("GET", "/readyz").json["detail"]
    assert gauge(server, "full") == 1 and len(server.items("/v1/runs")) == 13
    assert server.cancel(waiting)["status"] == "cancelled"
    assert server.request("DELETE", "/v1/keys/leaked").status == 200
    for run in ended:
        disk.fill()  # As a log that keeps growing would.
        assert server.request("DELETE", f"/v1/runs/{run['id']}").status == 200
    disk.fill()
    assert str(server.data) in server.post("/v1/runs", {"script": ["1"]}, 507)["detail"]
    disk.free()
    assert answer(server.script("1")) == 1 and gauge(server, "full") == 0
    assert (disk.path / "reserve").stat().st_blocks * 512 == MIB
    assert_intact(disk, server)


def test_doctor_warns_of_a_disk_that_is_nearly_full(disk, tmp_path):
    def verdict():
        command = [support.BINARY, "doctor", "--data", tmp_path / "server0/data", "--config", "/"]
        text = subprocess.run(command, capture_output=True, text=True, check=False).stdout
        return re.search(r"^(\w+) +disk .*server0/data", text, re.MULTILINE)[1]

    verdicts = [verdict()]
    for left in (MIB // 2, 0):
        disk.fill(leave=left)
        verdicts.append(verdict())
    assert verdicts == ["ok", "warn", "FAIL"]


@pytest.mark.parametrize("released", [False, True])
def test_deleting_shrinks_the_database(serve, tmp_path, released):
    if released:
        (tmp_path / "server0").mkdir()
        archive = ROOT / "tests/e2e/formats/database-1.tar.gz"
        subprocess.run(["tar", "-C", tmp_path / "server0", "-xf", archive], check=True)
    server = serve()
    runs = [server.run(script=["1"], variables={"v": "x" * 3 * MIB}) for _ in range(2)]
    database = server.data / "reprise.db"
    eventually(lambda: database.stat().st_size > 6 * MIB)
    for run in runs:
        assert server.request("DELETE", f"/v1/runs/{run['id']}").status == 200
    eventually(lambda: database.stat().st_size < MIB)
    assert ("rewriting the database" in server.log) == released
    assert server.cli("verify", "--all").returncode == 0


def test_deleting_from_a_disk_that_runs_have_filled_lets_work_go_on(disk, server):
    stored = server.script("open('/outputs/a', 'w').write('x' * 2_000_000)")
    while server.request("POST", "/v1/runs?wait=0.2", LARGE).status == 201:
        pass
    free = gauge(server, "free_bytes")
    assert server.request("DELETE", f"/v1/runs/{stored['id']}").status == 200
    eventually(lambda: not (disk.path / "blobs" / digest(b"x" * 2_000_000)).exists())
    assert gauge(server, "free_bytes") > free + MIB
    assert all(answer(server.wait(run)) == 1 for run in server.items("/v1/runs"))
    assert answer(server.script("2")) == 2
    assert_intact(disk, server)
