"""Writes whose outcome is unknown, cancelling, approvals and decisions."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.durability import (
    TOOLS,
    Gate,
    answer,
    charged,
    crash,
    events,
    failure,
    keys,
    reason,
)
from tests.support.server import eventually
from tests.support.services import Tools, block

pytestmark = pytest.mark.shared_server

AGENT = {"tools": TOOLS}
WRITES = {"tools": TOOLS, "policy": {"approval": "writes"}}
EVERY_STEP = {"tools": TOOLS, "policy": {"approval": "every_step"}}
# Code that would send the write again, if it were ever told of an unknown outcome.
STUBBORN = """
while True:
    try:
        final_answer(charge(100))
    except ToolError:
        pass
"""


def decide(server, run, **body):
    return server.request("POST", f"/v1/runs/{run['id']}/decisions", body)


@pytest.fixture
def in_doubt(server, tools):
    tools.handlers["charge"] = gate = Gate()
    run = server.submit(script=[STUBBORN], agent=AGENT)
    gate.wait()
    crash(server)
    run = server.wait(run)
    assert reason(run) == "effect_in_doubt"
    assert (run["waiting"]["target"], run["waiting"]["arguments"]) == ("charge", {"cents": 100})
    assert [call["status"] for call in server.calls(run)] == ["unknown"]
    return run


def test_happened_gives_the_code_the_result(server, tools, in_doubt):
    crash(server)
    run = server.decide(in_doubt, "happened", result={"id": 2**70})
    assert answer(run) == {"id": 2**70}
    assert answer(server.fork(run)) == {"id": 2**70}
    assert charged(tools) == [100]


def test_retry_sends_the_write_again_under_the_same_key(server, tools, in_doubt):
    assert answer(server.decide(in_doubt, "retry")) == "done"
    assert keys(tools, "charge") == [server.calls(in_doubt)[0]["effect_id"]] * 2


def test_one_retry_is_one_send(server, tools, in_doubt):
    tools.handlers["charge"] = lambda exchange: exchange.hang_up()
    again = server.decide(in_doubt, "retry")
    assert reason(again) == "effect_in_doubt"
    assert decide(server, again, id=in_doubt["waiting"]["id"], decision="retry").status == 409
    assert charged(tools) == [100, 100]


def test_fail_ends_the_run_and_the_doubt_stays_on_record(server, tools, in_doubt):
    assert failure(server.decide(in_doubt, "fail")) == "effect_in_doubt"
    assert [call["status"] for call in server.calls(in_doubt)] == ["unknown"]
    assert charged(tools) == [100]


def test_an_idempotent_write_is_sent_again_under_its_key_after_a_crash(server, tools):
    tools.handlers["upsert"] = gate = Gate()
    run = server.submit(script=["upsert(1)"], agent=AGENT)
    gate.wait()
    crash(server)
    assert answer(server.wait(run)) == "done"
    assert keys(tools, "upsert") == [server.calls(run)[0]["effect_id"]] * 2


def test_a_tool_that_is_no_longer_idempotent_is_not_sent_again(server, tools):
    tools.handlers["upsert"] = gate = Gate()
    run = server.submit(script=["upsert(1)"], agent=AGENT)
    gate.wait()
    server.config["tools"]["upsert"]["idempotent"] = False
    crash(server)
    assert reason(server.wait(run)) == "effect_in_doubt"
    assert len(tools.received("upsert")) == 1


def test_a_resend_that_cannot_connect_leaves_the_write_in_doubt(serve):
    with Tools() as service:
        server = serve(tools={"upsert": service.config("upsert", idempotent=True)})
        service.handlers["upsert"] = gate = Gate()
        run = server.submit(script=["upsert()"], agent={"tools": ["upsert"]})
        gate.wait()
        server.kill()
    run = server.start().wait(run)
    assert reason(run) == "effect_in_doubt"
    assert len(events(server, run, "call.sent")) == 4
    assert reason(server.decide(run, "retry")) == "effect_in_doubt"


def test_a_runs_writes_go_one_at_a_time(server, tools):
    code = (
        "from concurrent.futures import *\nlen(list(ThreadPoolExecutor(8).map(charge, range(8))))"
    )
    run = server.script(code, **AGENT)
    assert answer(run) == 8
    kinds = [e["type"] for e in server.events(run) if e["type"] in ("call.sent", "call.finished")]
    assert kinds == ["call.sent", "call.finished"] * 8
    assert len(set(keys(tools, "charge"))) == 8


@pytest.mark.parametrize(("crashes", "status"), [(False, "succeeded"), (True, "unknown")])
def test_cancel_lets_a_write_in_flight_settle(server, tools, crashes, status):
    tools.handlers["upsert"] = gate = Gate()
    run = server.submit(script=["upsert(1)\nupsert(2)"], agent=AGENT)
    gate.wait()
    assert server.post(f"/v1/runs/{run['id']}/cancel")["status"] == "running"
    if crashes:
        crash(server)
    gate.open()
    assert server.wait(run)["status"] == "cancelled"
    assert [call["status"] for call in server.calls(run)] == [status]
    assert len(tools.received("upsert")) == 1


def test_cancel_ends_a_run_that_is_waiting_queued_or_reading(serve, tools):
    server = serve(max_active_runs=1)
    waiting = server.script("charge(1)", **WRITES)
    tools.handlers["lookup"] = gate = Gate()
    reading = server.submit(script=["lookup()"], agent=AGENT)
    gate.wait()
    queued = server.submit(script=["charge(2)"], agent=AGENT)
    for run in (waiting, queued, reading):
        assert server.cancel(run)["status"] == "cancelled"
    assert decide(server, waiting, id=waiting["waiting"]["id"], decision="approve").status == 409
    assert [call["status"] for run in (waiting, reading) for call in server.calls(run)] == [
        "cancelled"
    ] * 2
    assert answer(server.script("1")) == 1
    assert charged(tools) == []


def test_a_step_that_is_killed_lets_its_write_settle_before_the_model_hears(server, model, tools):
    tools.handlers["charge"] = gate = Gate()
    code = """
import threading
threading.Thread(target=charge, args=(1,)).start()
lookup()
while True: pass
"""
    tools.handlers["lookup"] = lambda exchange: (gate.wait(), exchange.respond(0))
    task = model.task(block(code), block("final_answer(charge(1))"))
    run = server.submit(task=task, agent={"tools": TOOLS, "policy": {"step_cpu_seconds": 0.5}})
    eventually(lambda: events(server, run, "step.finished"))
    assert len(model.requests) == 1
    gate.open()
    assert answer(server.wait(run)) == "done"
    assert "Do not repeat them" in server.steps(run)[0]["observation"]
    assert charged(tools) == [1]


def test_a_killed_steps_write_is_reused_once_and_a_reworded_one_is_asked_about(
    server, model, tools
):
    task = model.task(
        block("charge(1)\nwhile True: pass"),
        block("print(upsert(1)['receipt'])\ncharge(1, 'again')"),
        block("final_answer([charge(cents)['receipt'] for cents in (1, 1, 2)])"),
    )
    run = server.run(task=task, agent={"tools": TOOLS, "policy": {"step_cpu_seconds": 0.5}})
    assert reason(run) == "approval"
    assert run["waiting"]["arguments"] == {"cents": 1, "note": "again"}
    # Once the record is taken, nothing is left that a write could repeat.
    assert answer(server.decide(run, "reject")) == [1, 2, 3]
    assert server.steps(run)[1]["stdout"] == "1\n"
    assert charged(tools) == [1, 1, 2]


def test_approval_of_writes_asks_about_each_write_and_no_read(server, tools):
    code = (
        "lookup()\ncharge(1)\ntry: charge(2)\nexcept ToolError as e: final_answer([e.code, str(e)])"
    )
    run = server.script(code, **WRITES)
    assert (run["waiting"]["arguments"], charged(tools)) == ({"cents": 1}, [])
    run = server.decide(run, "approve")
    assert (run["waiting"]["arguments"], charged(tools)) == ({"cents": 2}, [1])
    code, message = answer(server.decide(run, "reject", comment="Too much"))
    assert (code, "Too much" in message) == ("rejected", True)
    assert [call["status"] for call in server.calls(run)] == ["succeeded", "succeeded", "rejected"]
    assert charged(tools) == [1]


def test_threads_are_asked_about_one_at_a_time(server, tools):
    code = (
        "from concurrent.futures import *\nlen(list(ThreadPoolExecutor(3).map(charge, range(3))))"
    )
    run = server.script(code, **WRITES)
    approved = []
    while run["status"] == "waiting":
        assert charged(tools) == approved
        approved.append(run["waiting"]["arguments"]["cents"])
        crash(server)
        run = server.decide(run, "approve")
    assert (answer(run), sorted(approved), charged(tools)) == (3, [0, 1, 2], approved)


def test_every_step_can_be_edited_or_rejected(server, model, tools):
    task = model.task(block("x = 1"), block("x = 'rejected'"), block("charge(x)\nfinal_answer(x)"))
    run = server.run(task=task, agent=EVERY_STEP)
    assert run["waiting"]["code"].strip() == "x = 1"
    run = server.decide(run, "approve", code="x = 2")
    run = server.decide(run, "reject", comment="Leave x alone")
    crash(server)
    run = server.decide(run, "approve")
    assert run["waiting"]["arguments"] == {"cents": 2}
    run = server.decide(run, "approve")
    assert answer(run) == 2
    edited, rejected, _ = server.steps(run)
    assert (edited["proposed_code"].strip(), edited["executed_code"]) == ("x = 1", "x = 2")
    assert (rejected["executed_code"], rejected["error"]["code"]) == (None, "rejected")
    assert "Leave x alone" in rejected["observation"]
    assert server.replay(run)["replay"]["verdict"] == "identical"
    assert charged(tools) == [2]


@pytest.mark.parametrize("approval", ["writes", "every_step"])
@pytest.mark.parametrize("crashes", [False, True])
def test_an_approval_that_expires_is_a_rejection(server, tools, approval, crashes):
    policy = {"approval": approval, "approval_expiry_seconds": 0.3}
    run = server.submit(script=["charge(1)"], agent={"tools": TOOLS, "policy": policy})
    (asked,) = eventually(lambda: events(server, run, "run.waiting"))
    if crashes:
        crash(server)
    eventually(lambda: server.wait(run)["status"] == "failed")
    assert "nobody decided on it in time" in server.wait(run)["error"]["message"]
    assert decide(server, run, id=asked["id"], decision="approve").status == 409
    assert charged(tools) == []


def test_of_many_copies_of_a_decision_one_counts(server, tools):
    run = server.script("charge(1)\ncharge(1)", **WRITES)
    body = {"id": run["waiting"]["id"], "decision": "approve"}
    crash(server)
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda _: decide(server, run, **body), range(8)))
    assert sorted(reply.status for reply in replies) == [200] + [409] * 7
    assert server.wait(run)["waiting"]["id"] != body["id"]
    assert decide(server, run, **body).json["code"] == "stale_decision"
    assert charged(tools) == [1]


def test_a_decision_that_does_not_fit_changes_nothing(server):
    run = server.script("charge(1)", **WRITES)
    before = server.events(run)
    for field, body in [
        ("decision", {}),
        ("decision", {"decision": "happened"}),
        ("code", {"decision": "approve", "code": "1"}),
        ("result", {"decision": "approve", "result": 1}),
    ]:
        reply = decide(server, run, id=run["waiting"]["id"], **body)
        assert (reply.status, reply.json["field"]) == (400, field)
    assert server.events(run) == before
