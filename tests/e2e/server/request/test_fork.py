"""Forks, and the ledger that keeps a family from repeating a write unasked."""

import pytest

from tests.support.durability import (
    TOOLS,
    UNRECORDED,
    Gate,
    answer,
    charged,
    crash,
    events,
    failure,
    reason,
)
from tests.support.server import eventually
from tests.support.services import Model, block

pytestmark = pytest.mark.shared_server

AGENT = {"tools": TOOLS}
FIXED = "charge(cents)['receipt']"


def begin_fork(server, run, **body):
    return server.post(f"/v1/runs/{run['id']}/fork", body, 201)


def dry_run(server, run, **body):
    return server.post(f"/v1/runs/{run['id']}/fork?dry_run=true", body)


@pytest.fixture
def typo(server):
    """Has charged 100, and then failed."""
    run = server.script("cents = 100", "charge(cents)['receipt'] + typo", **AGENT)
    assert failure(run) == "exception"
    return run


def test_a_fix_of_the_failed_step_charges_once(server, tools, typo):
    before = server.events(typo)
    fork = server.fork(typo, code=FIXED)
    assert answer(fork) == 1
    assert (fork["kind"], fork["family"]) == ("fork", typo["id"])
    assert (fork["fork"]["of"], fork["fork"]["from_step"]) == (typo["id"], 2)
    assert [step["source"] for step in server.steps(fork)] == ["journal", "live"]
    (reused,), (sent,) = server.calls(fork), server.calls(typo)
    assert (reused["source"], reused["effect_id"]) == ("journal", sent["effect_id"])
    assert charged(tools) == [100]
    assert server.events(typo) == before


def test_reads_are_recorded_before_the_step_and_live_from_it(server):
    run = server.script("a = lookup()['receipt']", "b = lookup()['receipt']", "[a, b]", **AGENT)
    assert answer(server.fork(run)) == [1, 2]
    assert answer(server.fork(run, from_step=2)) == [1, 3]
    assert answer(server.fork(run, from_step=1)) == [4, 5]
    assert answer(server.fork(run, from_step=2, code="b = 0")) == [1, 0]
    assert answer(server.fork(run, from_step=4, code="a + b")) == 3


def test_a_task_is_forked_with_code_or_a_message(server, model):
    task = model.task(block("x = 1"), block("x += 1"), block("final_answer(x)"))
    run = server.run(task=task, metadata={"a": 1, "b": 1})
    edited = server.fork(run, from_step=2, code="x += 40", metadata={"b": 2})
    assert (answer(edited), edited["metadata"]) == (41, {"a": 1, "b": 2})
    assert edited["usage"]["output_tokens"] == 10
    (asked,) = model.conversations(task)[3:]
    assert "x += 40" in asked[4]["content"]

    told = server.fork(run, from_step=2, message="Mind the gap")
    assert answer(told) == 2
    assert answer(server.fork(told)) == 2
    for asked in model.conversations(task)[4:]:
        assert [n for n, m in enumerate(asked) if "Mind the gap" in m["content"]] == [3]
    assert len(model.requests) == 7


def test_a_finished_task_can_be_given_another_turn(server, model):
    run = server.run(task=model.task(block("x = 1\nfinal_answer(x)"), block("final_answer(x + 1)")))
    assert answer(server.fork(run, from_step=2, message="Add one")) == 2


def test_another_model_takes_over(serve, model):
    with Model() as other:
        server = serve(models={"default": model.config(), "other": other.config()})
        run = server.run(task=model.task(block("x = 1")), agent={"max_steps": 2})
        other.task(None, None, block("final_answer(x + 1)"))
        assert failure(run) == "max_steps"
        fork = server.fork(run, from_step=3, agent={"model": "other", "max_steps": 3})
        assert answer(fork) == 2
        assert (len(model.requests), len(other.requests)) == (2, 1)


def test_a_policy_is_merged_over_the_parents(server):
    policy = {"memory_mb": 64, "output_kb": 7}
    run = server.script("n = 100 << 20", "len(bytes(bytearray(b'x') * n))", policy=policy)
    assert failure(run) == "memory_limit"
    fork = server.fork(run, agent={"policy": {"memory_mb": 512}})
    assert (answer(fork), fork["agent"]["policy"]["output_kb"]) == (100 << 20, 7)


def test_a_tool_that_is_taken_away_serves_only_the_earlier_steps(server, tools):
    run = server.script("charge(1)", "2", **AGENT)
    code = "try: charge(2)\nexcept ToolError as e: final_answer(e.code)"
    fork = server.fork(run, code=code, agent={"tools": []}, writes="live")
    assert (answer(fork), charged(tools)) == ("tool_not_granted", [1])


def test_bad_forks_are_refused(server, typo):
    for field, body in [
        ("from_step", {"from_step": 0}),
        ("from_step", {"from_step": 3}),
        ("message", {"message": "A script has no model"}),
        ("writes", {"writes": "maybe"}),
        ("agent.model", {"agent": {"model": 7}}),
    ]:
        assert server.post(f"/v1/runs/{typo['id']}/fork", body, 400)["field"] == field
    waiting = server.script("1", policy={"approval": "every_step"})
    assert server.post(f"/v1/runs/{waiting['id']}/fork", {}, 409)["code"] == "run_not_finished"
    assert len(server.items("/v1/runs")) == 2


def test_a_dry_run_lists_the_writes_and_starts_nothing(server, tools):
    tools.handlers["charge"] = lambda e: e.hang_up() if b"3" in e.received.body else e.respond(0)
    run = server.decide(server.script("charge(1)", "charge(2)\ncharge(3)", **AGENT), "fail")
    plan = dry_run(server, run)
    cents = [[w["arguments"]["cents"] for w in plan[k]] for k in ("kept", "reusable", "in_doubt")]
    assert (plan["from_step"], plan["writes"], cents) == (2, "ask", [[1], [2], [3]])
    assert len(server.items("/v1/runs")) == 1


def test_a_reworded_write_follows_the_forks_writes(server, tools, typo):
    reworded = "charge(cents, 'November')['receipt']"
    for body in ({}, {"writes": "ask"}):
        assert reason(server.fork(typo, code=reworded, **body)) == "approval"
    denied = server.fork(typo, code=reworded, writes="deny")
    assert (failure(denied), server.calls(denied)[0]["status"]) == ("exception", "denied")
    assert answer(server.fork(typo, code=FIXED, writes="deny")) == 1
    assert charged(tools) == [100]
    assert answer(server.fork(typo, code=reworded, writes="live")) == 2


def test_a_whole_number_matches_as_an_integer_or_a_float(server, tools):
    run = server.script("charge(500.0, '1.0')\ntypo", **AGENT)
    assert answer(server.fork(run, code="charge(500, '1.0')['receipt']", writes="live")) == 1
    for other in ("charge(500, '1')", "charge(50, '1.0')"):
        assert reason(server.fork(run, code=other)) == "approval"
    assert charged(tools) == [500]


def test_a_record_answers_once(server, tools):
    run = server.script("charge(1)", "charge(1)\ncharge(1)\ntypo", **AGENT)
    fork = server.fork(run, code="[charge(1)['receipt'] for _ in range(3)]")
    assert (reason(fork), charged(tools)) == ("approval", [1] * 3)
    crash(server)
    assert answer(server.decide(fork, "approve")) == [2, 3, 4]


def test_a_write_that_was_refused_is_sent_again_unasked(server, tools):
    tools.handlers["charge"] = lambda exchange: exchange.respond({}, 402)
    run = server.script("charge(1)['receipt']", **AGENT)
    del tools.handlers["charge"]
    assert answer(server.fork(run)) == 2


def test_drawn_ids_match_in_a_fork(server, tools):
    code = "import uuid\ncharge(1, str(uuid.uuid4()))['receipt']"
    assert answer(server.fork(server.script(code + " + typo", **AGENT), code=code)) == 1


def test_a_fork_whose_earlier_steps_would_go_another_way_sends_nothing(server, tools):
    run = server.script(f"charge(1, {UNRECORDED})", "charge(2)", **AGENT)
    assert answer(server.fork(run, writes="live")) == answer(run)
    assert charged(tools) == [1, 2]


@pytest.mark.parametrize("restarts", [False, True])
def test_siblings_and_forks_of_forks_share_their_writes(server, tools, restarts):
    root = server.script("cents = 100", "typo", **AGENT)
    first = server.fork(root, code=FIXED + " + typo")
    assert (failure(first), charged(tools)) == ("exception", [100])
    if restarts:
        crash(server)
    sibling = server.fork(root, code=FIXED + " + charge(5)['receipt'] + typo", writes="live")
    grandchild = server.fork(first, code=FIXED + " + charge(5)['receipt']")
    assert answer(grandchild) == answer(server.fork(grandchild, from_step=1)) == 3
    assert reason(server.fork(sibling, code="charge(6)")) == "approval"
    assert charged(tools) == [100, 5]


def test_concurrent_siblings_send_a_write_once(server, tools):
    root = server.script("typo", **AGENT)
    tools.handlers["charge"] = gate = Gate()
    forks = [begin_fork(server, root, code="charge(1)", writes="live") for _ in range(4)]
    eventually(lambda: all(server.calls(fork) for fork in forks))
    gate.open()
    assert [answer(server.wait(fork)) for fork in forks] == ["done"] * 4
    assert charged(tools) == [1]


def test_concurrent_siblings_ask_when_a_crash_leaves_the_write_in_doubt(server, tools):
    root = server.script("typo", **AGENT)
    tools.handlers["charge"] = gate = Gate()
    forks = [begin_fork(server, root, code="charge(1)", writes="live") for _ in range(2)]
    eventually(lambda: all(server.calls(fork) for fork in forks))
    gate.wait()
    crash(server)
    first, second = map(server.wait, forks)
    assert reason(first) == reason(second) == "effect_in_doubt"
    assert answer(server.decide(first, "happened", result=7)) == 7
    eventually(lambda: server.wait(second)["answer"] == 7)
    assert charged(tools) == [1]


def test_siblings_that_are_both_approved_send_a_write_once(server, tools, typo):
    forks = [server.fork(typo, code="charge(5)['receipt']") for _ in range(2)]
    assert [answer(server.decide(fork, "approve")) for fork in forks] == [2, 2]
    assert charged(tools) == [100, 5]


def test_an_approval_does_not_cover_a_doubt_that_arose_after_it_was_asked_for(server, tools, typo):
    first, second = (server.fork(typo, code="charge(5)['receipt']") for _ in range(2))
    tools.handlers["charge"] = lambda exchange: exchange.hang_up()
    assert reason(server.decide(first, "approve")) == "effect_in_doubt"
    del tools.handlers["charge"]
    second = server.decide(second, "approve")
    assert (reason(second), charged(tools)) == ("effect_in_doubt", [100, 5])
    crash(server)
    assert answer(server.decide(second, "retry")) == 3


@pytest.mark.parametrize("writes", [{}, {"writes": "live"}])
def test_a_timed_out_write_is_asked_about(serve, tools, writes):
    server = serve(tools={"charge": tools.config("charge", timeout_seconds=1)})
    tools.handlers["charge"] = Gate()
    run = server.script("charge(cents=1)", tools=["charge"])
    assert reason(run) == "effect_in_doubt"
    fork = server.fork(server.cancel(run), **writes)
    assert (reason(fork), charged(tools)) == ("effect_in_doubt", [1])
    assert reason(server.fork(server.cancel(fork), **writes)) == "effect_in_doubt"
    assert charged(tools) == [1]


def test_a_step_killed_after_a_write_does_not_repeat_it(server, tools):
    code = "cents = 1\ncharge(cents)\nwhile True: pass"
    run = server.script(code, "2", tools=TOOLS, policy={"step_cpu_seconds": 0.5})
    assert failure(run) == "step_cpu_limit"
    assert answer(server.fork(run, code="final_answer(charge(1)['receipt'])")) == 1
    after = server.fork(run, from_step=2, code="['cents' in globals(), charge(1)['receipt']]")
    assert answer(after) == [False, 1]
    assert reason(server.fork(run, from_step=2, code="charge(1, 'reworded')")) == "approval"
    assert charged(tools) == [1]
    assert not events(server, after, "call.sent")
