"""A replay runs the recorded code again, and asks no model, tool or person."""

import pytest

from tests.support.durability import TOOLS, UNRECORDED, Gate, answer, crash, events, failure
from tests.support.server import eventually
from tests.support.services import block

pytestmark = pytest.mark.shared_server

AGENT = {"tools": TOOLS}


@pytest.fixture
def replay(server, model, tools):
    def checked(run, verdict):
        before = len(model.requests), len(tools.requests)
        again = server.replay(run)
        assert (again["replay"]["of"], again["replay"]["verdict"]) == (run["id"], verdict), again
        assert (len(model.requests), len(tools.requests)) == before
        assert again["usage"] == {"input_tokens": 0, "output_tokens": 0}
        return again

    return checked


def test_a_task_replays_without_its_model_and_tools(server, model, replay):
    task = model.task(
        block("a = lookup(1)\nprint(a)"),
        "No code here.",
        block("b = charge(5)\nnope"),
        block("final_answer([a, b])"),
    )
    run = server.run(task=task, agent=AGENT)
    server.config = {}
    crash(server)
    again = replay(run, "identical")
    assert answer(again) == answer(run)
    assert again["replay"]["first_difference"] is None
    assert [call["source"] for call in server.calls(again)] == ["journal"] * 2
    for field in ("model_output", "executed_code", "stdout", "error", "observation"):
        assert [s[field] for s in server.steps(again)] == [s[field] for s in server.steps(run)]
    replay(again, "identical")


@pytest.mark.parametrize(
    ("code", "field"),
    [
        (f"print({UNRECORDED})", "stdout"),
        (f"import sys\nprint({UNRECORDED}, file=sys.stderr)", "stderr"),
        (f"final_answer({UNRECORDED})", "result"),
        (f"raise ValueError({UNRECORDED})", "error"),
        (f"charge(1, {UNRECORDED})", "calls"),
    ],
)
def test_the_first_difference_is_named(server, replay, code, field):
    run = server.script("print('alike')", code, f"print({UNRECORDED})", **AGENT)
    again = replay(run, "diverged")
    found = again["replay"]["first_difference"]
    assert (failure(again), found["step"], found["field"]) == ("replay_diverged", 2, field)
    assert found["recorded"] and found["replayed"] and found["recorded"] != found["replayed"]


def test_a_difference_in_long_output_is_shown_where_it_begins(server, replay):
    run = server.script(f"print('x' * 50000 + {UNRECORDED} + 'y' * 50000)")
    found = replay(run, "diverged")["replay"]["first_difference"]
    assert server.steps(run)[0]["stdout"][50000:50032] in found["recorded"]
    assert len(found["recorded"]) < 2100


def test_object_addresses_are_no_difference(server, replay):
    code = "things = [object(), lambda: 0]\nprint(things)\ncharge(1, repr(things))\nthings"
    replay(server.script(code, "raise KeyError(things[0])", **AGENT), "identical")


def test_a_failed_run_fails_alike(server, model, replay):
    for run in (
        server.script("charge(1)", "1 / 0", **AGENT),
        server.run(task=model.task(block("1")), agent={"max_steps": 2}),
        server.run(task=model.task(lambda exchange: exchange.respond({}, 401))),
    ):
        again = replay(run, "identical")
        assert (failure(again), again["error"]) == (failure(run), run["error"])


def test_a_cancelled_run_replays_as_far_as_it_got(server, model, tools, replay):
    thinking = Gate.saying("")
    tools.handlers["lookup"] = reading = Gate()
    between = server.submit(task=model.task(block("charge(1)"), thinking), agent=AGENT)
    within = server.submit(script=["1", "lookup()"], agent=AGENT)
    unapproved = server.script("1", policy={"approval": "every_step"})
    thinking.wait()
    reading.wait()
    assert server.post(f"/v1/runs/{within['id']}/replay", status=409)["code"] == "run_not_finished"
    assert replay(server.cancel(between), "identical")["status"] == "cancelled"
    assert "Step 2" in replay(server.cancel(within), "inconclusive")["replay"]["reason"]
    assert replay(server.cancel(unapproved), "identical")["step_count"] == 0


def test_a_killed_step_is_passed_over(server, model, replay):
    steps = ("x = 1", "x = 2\ncharge(1)\nwhile True: pass", "final_answer([x, charge(1)])")
    agent = {"tools": TOOLS, "policy": {"step_cpu_seconds": 0.5}}
    run = server.run(task=model.task(*map(block, steps)), agent=agent)
    assert answer(replay(run, "inconclusive")) == answer(run)


def test_decisions_are_not_asked_for_again(server, tools, replay):
    tools.handlers["charge"] = lambda exchange: exchange.hang_up()
    run = server.script("charge(1)", tools=TOOLS, policy={"approval": "writes"})
    run = server.decide(server.decide(run, "approve"), "happened", result="by hand")
    assert answer(replay(run, "identical")) == "by hand"


def test_a_fork_replays_and_a_replay_forks(server, tools, replay):
    run = server.script("a = lookup()['receipt']", "b = charge(1)\ntypo", **AGENT)
    fork = server.fork(run, code="[a, charge(1)['receipt']]", agent={"tools": ["charge"]})
    again = replay(fork, "identical")
    assert answer(again) == answer(server.fork(again)) == [1, 1]
    assert len(tools.requests) == 2


def test_a_replay_survives_a_crash(server, tools):
    slow = "b = charge(2)\nsum(range(30_000_000))\n[a, b, charge(3)]"
    run = server.script("import time\na = charge(1), time.time()", slow, **AGENT)
    again = server.post(f"/v1/runs/{run['id']}/replay", status=201)
    eventually(lambda: len(events(server, again, "call.finished")) >= 2)
    crash(server)
    again = server.wait(again)
    assert (again["replay"]["verdict"], answer(again)) == ("identical", answer(run))
    assert len(server.calls(again)) == len(tools.requests) == 3
