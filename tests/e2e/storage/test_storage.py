"""The data directory: a full disk, other versions, the lock, and the journal as documented."""

import hashlib
import subprocess

import pytest

from tests.support.disk import assert_intact
from tests.support.durability import TOOLS, Gate, answer, charged, crash, failure
from tests.support.rows import sql
from tests.support.server import BINARY, PATIENCE, clean_environment, eventually
from tests.support.services import block

AGENT = {"tools": TOOLS}


def refusal(server):
    command = [BINARY, "serve", "--data", server.data, "--listen", "127.0.0.1:0"]
    env = clean_environment(**server.env)
    ended = subprocess.run(command, env=env, capture_output=True, text=True, timeout=PATIENCE)
    assert ended.returncode == 1
    return ended.stderr


def test_a_full_disk_refuses_new_runs_and_stalls_the_others(database_disk, server, model, tools):
    done = server.script("1")
    thinking = Gate.saying(block("final_answer([x, charge(3)])"))
    tools.handlers["charge"] = writing = Gate()
    tools.handlers["lookup"] = reading = Gate()
    task = model.task(block("x = 7"), thinking)
    runs = [
        server.submit(task=task, agent=AGENT),
        server.submit(script=["[charge(1), charge(2)]"], agent=AGENT),
        server.submit(script=["[lookup(), charge(4)]"], agent=AGENT),
    ]
    for gate in (thinking, writing, reading):
        gate.wait()
    database_disk.fill()
    for gate in (thinking, writing, reading):
        gate.open()
    eventually(lambda: server.log.count("cannot commit") == 3)

    for path, body in [("", {"script": ["1"]}), (f"/{done['id']}/fork", {})]:
        assert server.post(f"/v1/runs{path}", body, 507)["code"] == "disk_full"
    assert [run["status"] for run in server.items("/v1/runs")] == ["running"] * 3 + ["succeeded"]
    assert charged(tools) == [1]

    database_disk.free()
    answers = [answer(server.wait(run)) for run in runs]
    assert answers == [[7, "done"], ["done", "done"], ["done", "done"]]
    assert sorted(charged(tools)) == [1, 2, 3, 4]
    assert len(model.requests) == 2
    assert answer(server.script("2")) == 2
    assert_intact(database_disk, server)


@pytest.mark.parametrize("ending", ["kill", "stop"])
def test_a_server_that_ends_on_a_full_disk_repeats_no_write(database_disk, server, tools, ending):
    tools.handlers["charge"] = gate = Gate()
    run = server.submit(script=["charge(1)"], agent=AGENT)
    gate.wait()
    database_disk.fill()
    gate.open()
    eventually(lambda: "cannot commit" in server.log)
    getattr(server, ending)()
    database_disk.free()
    run = server.start().wait(run)
    assert run["waiting"]["reason"] == "effect_in_doubt"
    assert charged(tools) == [1]
    assert_intact(database_disk, server)


def test_a_server_that_crashed_on_a_full_disk_starts_on_it(database_disk, server, tools):
    tools.handlers["lookup"] = gate = Gate()
    run = server.submit(script=["lookup()\ncharge(1)['receipt']"], agent=AGENT)
    gate.wait()
    database_disk.fill()
    crash(server)
    eventually(lambda: "cannot commit" in server.log)
    assert server.get(f"/v1/runs/{run['id']}")["status"] == "running"
    database_disk.free()
    assert answer(server.wait(run)) == 1
    assert_intact(database_disk, server)


def test_an_approved_write_is_not_sent_until_its_intent_is_stored(database_disk, server, tools):
    run = server.script("charge(1)['receipt']", tools=TOOLS, policy={"approval": "writes"})
    database_disk.fill()
    body = {"id": run["waiting"]["id"], "decision": "approve"}
    problem = server.post(f"/v1/runs/{run['id']}/decisions", body, 507)
    assert problem["code"] == "disk_full"
    assert "takes effect" in problem["detail"]
    assert charged(tools) == []
    database_disk.free()
    eventually(lambda: server.wait(run)["status"] != "waiting")
    assert answer(server.wait(run)) == 1
    assert_intact(database_disk, server)


@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_a_full_disk_is_checked_and_backed_up_with_no_server(disk, server, tmp_path, ending):
    server.script("1")
    getattr(server, ending)()
    (disk.path / "reprise.db-shm").unlink(missing_ok=True)
    disk.fill()
    for command in ["check"], ["backup", tmp_path / "copy"]:
        done = server.cli(*command, "--data", server.data)
        assert done.returncode == 0 and "Runs: 1," in done.stdout, done.stderr


def test_a_run_too_large_for_the_disk_leaves_room_for_others(disk, server):
    body = {"script": ["1"], "variables": {"large": "x" * (9 << 20)}}
    assert server.post("/v1/runs", body, 507)["code"] == "disk_full"
    assert answer(server.script("1")) == 1
    assert_intact(disk, server)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("user_version = 9999", "from a newer Reprise"),
        ("application_id = 1", "not made by Reprise"),
    ],
)
def test_a_database_that_is_not_ours_to_read_is_refused_untouched(server, change, words):
    server.script("1")
    server.stop()
    database = server.data / "reprise.db"
    sql(database, f"PRAGMA {change}")
    before = database.read_bytes()
    assert words in refusal(server)
    assert database.read_bytes() == before


def test_a_second_server_is_refused(server):
    assert "another server is using" in refusal(server)
    assert answer(server.script("1")) == 1


def test_a_damaged_journal_fails_its_own_run_and_sends_nothing(server, tools):
    tools.handlers["lookup"] = gate = Gate()
    run = server.submit(script=["lookup()\ncharge(1)"], agent=AGENT)
    gate.wait()
    server.kill()
    edit = "UPDATE events SET data = replace(data, 'charge(1)', 'charge(9)') WHERE type = ?"
    sql(server, edit, "step.started")
    server.start()
    eventually(lambda: server.get(f"/v1/runs/{run['id']}")["status"] != "running")
    assert failure(server.wait(run)) == "journal_damaged"
    assert answer(server.script("1")) == 1
    assert charged(tools) == []


def test_a_run_that_cannot_be_read_for_a_while_goes_on_afterwards(server, tools):
    tools.handlers["lookup"] = gate = Gate()
    run = server.submit(script=["lookup()\ncharge(1)['receipt']"], agent=AGENT)
    gate.wait()
    server.kill()
    sql(server, "ALTER TABLE events RENAME TO elsewhere")
    server.start()
    eventually(lambda: "cannot read the run" in server.log)
    sql(server, "ALTER TABLE elsewhere RENAME TO events")
    assert answer(server.wait(run)) == 1


def test_an_idempotency_key_outlives_a_crash(server):
    request = ("POST", "/v1/runs", {"script": ["1"]}, {"Idempotency-Key": "once"})
    first = server.request(*request).json["id"]
    crash(server)
    assert server.request(*request).json["id"] == first
    assert len(server.items("/v1/runs")) == 1


def test_the_hash_chain_is_as_documented(server):
    run = server.script("print('é')", "charge(1)", **AGENT)
    rows = sql(server, "SELECT seq, type, at, data, hash FROM events ORDER BY seq")
    head = ""
    for seq, kind, at, data, stored in rows:
        head = hashlib.sha256(
            f"{head}\n{run['id']}\n{seq}\n{kind}\n{at}\n{data}".encode()
        ).hexdigest()
        assert head == stored
    assert rows[-1][1] == "run.finished"
    assert sql(server, "SELECT run FROM seals") == [(run["id"],)]
    assert sql(server, "SELECT number, stdout FROM steps ORDER BY number") == [(1, "é\n"), (2, "")]
