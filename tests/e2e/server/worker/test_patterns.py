"""Everyday code keeps its state across a kill, an eviction, an approval and a follow-up.

Here many patterns share a run. With REPRISE_PATTERNS=each (scripts/test patterns), each also has
runs of its own.
"""

import json
import os

import pytest

from tests.support.durability import TOOLS, Gate, answer, charged, crash, reason, saved_steps
from tests.support.patterns import DATA, PRELUDE, STANDARD, Pattern
from tests.support.server import PATIENCE, eventually
from tests.support.services import block

EVENTS = ["kill", "eviction", "approval", "follow-up"]
EACH = os.environ.get("REPRISE_PATTERNS") == "each"
# More than the server will spend on running steps again.
COSTLY = Pattern("import os\nwhile sum(os.times()[:2]) < 5.2: pass")


def saved_only(table):
    return [pattern for pattern in table.values() if not pattern.unsaved]


def program(patterns, costly=False):
    """The step that makes the state, and the one that checks it."""
    seen = f"[{', '.join(f'repr(({pattern.seen}))' for pattern in patterns)}]"
    code = [PRELUDE, *(pattern.code for pattern in [*patterns, *[COSTLY] * costly])]
    then = [pattern.then for pattern in patterns if not (costly and pattern.unsaved)]
    first = "\n".join([*code, "import json", f"print(json.dumps({seen}))"])
    return first, "\n".join([f"outcome = {seen}", *then, "final_answer(outcome)"])


def interrupt(event, server, model, first, last, agent):
    """Returns the run that has been resumed, when it has ended."""
    gate = Gate.saying(block(last))
    replies = {
        "kill": [block(first), gate],
        "eviction": [block(first), block("ask_user('Go on?')")],
        "approval": [block(first), block("charge(1)")],
        "follow-up": [block(f"{first}\nfinal_answer(0)")],
    }[event]
    agent = agent | {
        "tools": [*TOOLS, "ask_user"],
        "max_steps": 3,
        "policy": {"approval": "writes"},
    }
    run = server.submit(task=model.task(*replies, block(last)), agent=agent)
    if event == "kill":
        gate.wait()
    else:
        run = server.wait(run)
    assert server.steps(run)[0]["error"] is None, server.steps(run)[0]["error"]["traceback"]
    eventually(lambda: 1 in saved_steps(server, run), 20)
    if event == "eviction":
        assert reason(run) == "question"
        return server.decide(run, "answer", answer="yes")
    crash(server)
    if event == "follow-up":
        return server.post(f"/v1/runs/{run['id']}/follow_up?wait={PATIENCE}", {"task": "On."}, 201)
    return server.decide(run, "approve") if event == "approval" else server.wait(run)


@pytest.fixture
def survive(serve, serve_data, model, tools):
    servers = {}

    def check(event, patterns, runtime=None, costly=False):
        if runtime not in servers:
            settings = {"keep": {"idle_seconds": 0}} if event == "eviction" else {}
            servers[runtime] = (serve_data if runtime else serve)(**settings)
        server, sent = servers[runtime], len(charged(tools))
        agent = {"runtime": runtime} if runtime else {}
        run = interrupt(event, server, model, *program(patterns, costly), agent)
        steps = server.steps(run)
        assert run["status"] == "succeeded", f"{run['resumed']}\n{steps[-1]['error']}"
        assert answer(run) == json.loads(steps[0]["stdout"].splitlines()[-1])
        assert len(charged(tools)) - sent == (event == "approval")

        unsaved = [name for pattern in patterns for name in pattern.unsaved]
        changed = [name for pattern in patterns for name in pattern.changed]
        resumed = run["resumed"]
        assert sorted(resumed["lost"]) == sorted(unsaved if costly else [])
        assert sorted(resumed["changed"]) == sorted([] if costly else changed)
        assert resumed["checkpoint_step"] == 1
        assert resumed["steps_run"] == (bool(unsaved) and not costly)

    return check


@pytest.mark.parametrize("event", EVENTS)
def test_the_standard_library(survive, event):
    survive(event, saved_only(STANDARD))
    survive(event, list(STANDARD.values()))


@pytest.mark.slow
def test_numpy_pandas_and_matplotlib(survive):
    survive("follow-up", saved_only(DATA), "data")


@pytest.mark.skipif(not EACH, reason="scripts/test patterns")
@pytest.mark.parametrize("event", EVENTS)
def test_a_costly_past_is_not_run_again(survive, event):
    survive(event, [*DATA.values(), *STANDARD.values()], "data", costly=True)


@pytest.mark.skipif(not EACH, reason="scripts/test patterns")
@pytest.mark.parametrize("event", EVENTS)
@pytest.mark.parametrize("name", [*STANDARD, *DATA])
def test_each_alone(survive, event, name):
    pattern, runtime = (STANDARD | DATA)[name], "data" if name in DATA else None
    survive(event, [pattern], runtime)
    if not pattern.unsaved:  # And as a correction of steps that have run again.
        survive(event, [pattern, STANDARD["generators"]], runtime)
