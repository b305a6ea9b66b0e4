"""Takes patterns through a kill, an eviction, an approval or a follow-up."""

import json

import pytest

from tests.support.durability import TOOLS, Gate, answer, charged, crash, held, reason, saved_steps
from tests.support.patterns import PRELUDE, Pattern
from tests.support.server import PATIENCE, eventually
from tests.support.services import block

EVENTS = ["kill", "eviction", "approval", "follow-up"]
# More than the server will spend on running steps again.
COSTLY = Pattern("import os\nwhile sum(os.times()[:2]) < 5.2: pass")


def saved_only(table):
    return [pattern for pattern in table.values() if not pattern.unsaved]


def program(patterns, costly=False):
    """The two steps that make the state, and the one that checks it."""
    seen = f"[{', '.join(f'repr(({pattern.seen}))' for pattern in patterns)}]"
    earlier = "\n".join([PRELUDE, *(pattern.earlier for pattern in patterns)])
    code = [pattern.code for pattern in [*patterns, *[COSTLY] * costly]]
    then = [pattern.then for pattern in patterns if not (costly and pattern.unsaved)]
    first = "\n".join([*code, "import json", f"print(json.dumps({seen}))"])
    return earlier, first, "\n".join([f"outcome = {seen}", *then, "final_answer(outcome)"])


def interrupt(event, server, model, earlier, first, last, agent):
    """Returns the run that has been resumed, when it has ended."""
    # The model thinks until the checkpoint is stored, however busy the machine is.
    waiting = {"eviction": "ask_user('Go on?')", "approval": "charge(1)"}
    gate = Gate.saying(block(waiting.get(event, last)))
    replies = [block(f"{first}\nfinal_answer(0)")] if event == "follow-up" else [block(first), gate]
    agent = agent | {
        "tools": [*TOOLS, "ask_user"],
        "max_steps": 4,
        "policy": {"approval": "writes"},
    }
    run = server.submit(task=model.task(block(earlier), *replies, block(last)), agent=agent)
    if event == "follow-up":
        run = server.wait(run)
    else:
        gate.wait()
    errors = [step["error"] for step in server.steps(run)[:2]]
    assert errors == [None, None], errors
    eventually(lambda: 2 in saved_steps(server, run))
    if event in waiting:
        gate.open()
        run = server.wait(run)
    if event == "eviction":
        assert reason(run) == "question"
        eventually(lambda: held(server) == 0)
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
        before = json.loads(steps[1]["stdout"].splitlines()[-1])
        for pattern, was, now in zip(patterns, before, answer(run), strict=True):
            assert now == was, (pattern.seen, was, now)
        assert len(charged(tools)) - sent == (event == "approval")

        unsaved = [name for pattern in patterns for name in pattern.unsaved]
        changed = [name for pattern in patterns for name in pattern.changed]
        resumed = run["resumed"]
        assert sorted(resumed["lost"]) == sorted(unsaved if costly else []), resumed
        assert sorted(resumed["changed"]) == sorted([] if costly else changed), resumed
        assert resumed["checkpoint_step"] == 2, resumed
        assert bool(resumed["steps_run"]) == (bool(unsaved) and not costly), resumed

    return check
