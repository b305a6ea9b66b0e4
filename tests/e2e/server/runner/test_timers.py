"""Runs wake when they are due: whatever the calendar does, and however many they are."""

from datetime import datetime
from pathlib import Path

import pytest

from tests.bench.clone import clone, copy_id
from tests.support.access import holding, member
from tests.support.clock import DAY, HOUR
from tests.support.durability import TOOLS, Gate, charged, events, held, reason
from tests.support.rows import accept_events, refuse_events, sql
from tests.support.server import eventually


def seconds(text):
    return datetime.fromisoformat(text).timestamp()


def waiting(server, expiry):
    run = server.run(interactive=True, agent={"policy": {"approval_expiry_seconds": expiry}})
    assert reason(run) == "next_step"
    return run


def expires(server, run):
    eventually(lambda: server.get(f"/v1/runs/{run['id']}")["status"] == "cancelled")
    assert server.wait(run)["error"]["code"] == "expired"


def count(server, status):
    lines = server.request("GET", "/metrics").body.decode().splitlines()
    (line,) = (line for line in lines if line.startswith(f'reprise_runs{{status="{status}"}}'))
    return int(line.split()[1])


def test_a_jump_of_the_calendar_ends_waits_and_spends_no_limit(serve, clock, tools):
    server = serve(env=clock.env)
    gate = tools.handlers["lookup"] = Gate()
    due, not_due = waiting(server, DAY), waiting(server, 80 * DAY)
    policy = {"approval": "writes", "step_wall_seconds": 600}
    run = server.submit(script=["lookup(1)\ncharge(1)"], agent={"tools": TOOLS, "policy": policy})
    gate.wait()

    clock.advance(30 * DAY)
    expires(server, due)
    gate.open()

    # The step was running all that time, and its approval has a whole week from now.
    run = server.wait(run)
    assert reason(run) == "approval" and held(server) == 1
    assert abs(seconds(run["waiting"]["expires_at"]) - clock.now() - 7 * DAY) < HOUR

    clock.advance(8 * DAY)
    eventually(lambda: server.wait(run)["status"] == "failed")
    assert abs(seconds(server.wait(run)["finished_at"]) - clock.now()) < HOUR

    # A run that is due before those that have been woken is not passed over.
    clock.advance(-38 * DAY)
    early = waiting(server, HOUR)
    clock.advance(2 * HOUR)
    expires(server, early)
    assert [len(events(server, each, "run.decided")) for each in (due, run, not_due)] == [1, 1, 0]
    assert charged(tools) == []
    assert [each["id"] for each in server.items("/v1/runs?waiting_for=decision")] == [not_due["id"]]
    assert server.items("/v1/runs?waiting_for=sleep") == []
    assert server.request("GET", "/v1/runs?waiting_for=x").json["field"] == "waiting_for"
    assert count(server, "waiting") == 1


def test_runs_that_cannot_wake_hold_up_no_other(serve, clock):
    server = serve(env=clock.env)
    refused, misfiled = waiting(server, HOUR), waiting(server, 80 * DAY)
    last = waiting(server, 2 * HOUR)
    server.stop()
    # More of each than are woken at a time.
    clone(server, refused, 40, journal=True)
    clone(server, misfiled, 40, journal=True)
    sql(server, "UPDATE runs SET wake_at = 1 WHERE id LIKE ?", copy_id(misfiled, 0)[:-2] + "%")
    refuse_events(server, "new.run LIKE 'run_00%'")
    server.start()

    clock.advance(3 * HOUR)
    expires(server, last)
    assert count(server, "waiting") == 81

    server.kill()
    accept_events(server)
    server.start()
    eventually(lambda: count(server, "waiting") == 41)
    expires(server, {"id": copy_id(refused, 39)})


def test_a_crowd_that_is_due_stays_on_disk_until_there_is_room(serve, clock, model):
    crowded = {"max_active_runs": 1, "max_queued_runs": 10}
    server = serve(env=clock.env, projects={"default": crowded, "other": {}})
    other = member(server, "other")
    first, bystander = waiting(server, HOUR), waiting(other, 2 * HOUR)
    server.stop()
    clone(server, first, 99, journal=True)
    gate = Gate.saying("```python\nfinal_answer(1)\n```")
    server.start().submit(task=model.task(gate))
    gate.wait()

    clock.advance(3 * HOUR)
    expires(holding(server, other.key), bystander)
    eventually(lambda: count(server, "queued") == 5)
    assert count(server, "waiting") == 95
    server.submit(interactive=True)

    gate.open()
    eventually(lambda: len(server.items("/v1/runs?status=cancelled")) == 100)
    assert len(events(server, {"id": copy_id(first, 98)}, "run.decided")) == 1


@pytest.mark.long
def test_a_start_and_its_pages_do_not_read_the_runs_that_sleep(server):
    def bytes_read():
        server.start()
        for path in ("/inbox", "/overview", "/metrics"):
            assert server.request("GET", path).status == 200
        threads = Path(f"/proc/{server.process.pid}/task").glob("*/io")
        return sum(int(thread.read_text().split()[1]) for thread in threads)

    run = server.submit(script=["sleep(86400)"], agent={"tools": ["sleep"]})
    eventually(lambda: count(server, "waiting"))
    server.stop()
    alone = bytes_read()
    server.stop()
    clone(server, run, 50_000)
    # The smallest index has over 10 bytes for each.
    assert bytes_read() - alone < 500_000
    assert count(server, "waiting") == 50_001
