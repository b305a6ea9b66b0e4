"""What a caller or a person supplies while a run goes on, and what they bind before it starts."""

import json

import pytest

from tests.support.server import eventually
from tests.support.services import block

pytestmark = pytest.mark.shared_server

DOUBLE = {
    "name": "double",
    "parameters": {"type": "object", "properties": {"n": {"type": "integer"}}},
}


def test_a_question_parks_the_run_until_it_is_answered(serve):
    server = serve(max_active_runs=1)
    run = server.script(
        "x = 40", "final_answer(x + ask_user('How many more?'))", tools=["ask_user"]
    )
    assert (run["waiting"]["reason"], run["waiting"]["question"]) == ("question", "How many more?")
    assert server.script("1")["status"] == "succeeded"
    server.kill()
    server.start()

    body = {"id": run["waiting"]["id"], "decision": "approve"}
    assert "answer, reject" in server.post(f"/v1/runs/{run['id']}/decisions", body, 400)["detail"]
    run = server.decide(run, "answer", answer=2)
    assert run["answer"] == 42 and server.replay(run)["replay"]["verdict"] == "identical"


def test_bound_arguments_are_neither_seen_nor_set_by_the_model(server, model, tools):
    task = model.task(
        block("charge(1)\ncharge(cents=2, note='other')\n1 / 0"), block("final_answer(0)")
    )
    run = server.run(
        task=task, agent={"tools": ["charge"], "bind": {"charge": {"note": "tenant-7"}}}
    )

    sent = [request.json for request in tools.received("charge")]
    assert sent == [{"cents": 1, "note": "tenant-7"}, {"cents": 2, "note": "tenant-7"}]
    messages = model.conversations(task)[-1]
    assert "tenant-7" not in json.dumps(messages) and "note" not in messages[0]["content"]
    assert server.replay(run)["replay"]["verdict"] == "identical"
    other = server.fork(run, from_step=1, agent={"bind": {"charge": {"note": "tenant-8"}}})
    assert other["waiting"]["arguments"] == {"cents": 1, "note": "tenant-8"}


def test_the_caller_supplies_steps_and_tool_results_one_at_a_time(server):
    run = server.run(interactive=True, variables={"x": 10}, agent={"caller_tools": [DOUBLE]})
    assert (run["waiting"]["reason"], run["waiting"]["step"]) == ("next_step", 1)

    run = server.decide(run, "run", code="x = double(x)")
    assert (run["waiting"]["reason"], run["waiting"]["arguments"]) == ("call", {"n": 10})
    run = server.decide(run, "answer", answer=20)
    run = server.decide(server.decide(run, "run", code="double(1)"), "raise", error="No more")
    run = server.decide(run, "run", code="final_answer(x)")
    server.kill()
    server.start()
    run = server.decide(server.decide(run, "run", code="x + 1"), "finish", answer="bye")

    steps = server.steps(run)
    assert (run["status"], run["answer"]) == ("succeeded", "bye")
    assert [step["result"] for step in steps] == [None, None, 20, 21]
    assert "No more" in steps[1]["error"]["message"]
    assert server.replay(run)["replay"]["verdict"] == "identical"
    fork = server.fork(run, from_step=2, code="x * 3")
    assert fork["waiting"]["reason"] == "next_step" and server.steps(fork)[1]["result"] == 60


def test_an_abandoned_interactive_run_expires(server):
    run = server.run(interactive=True, agent={"policy": {"approval_expiry_seconds": 0.05}})
    error = eventually(lambda: server.get(f"/v1/runs/{run['id']}")["error"])
    assert error["code"] == "expired"
    assert server.replay(server.wait(run))["replay"]["verdict"] == "identical"


def test_a_callers_write_is_reused_by_a_fork_and_obeys_writes(server):
    agent = {"caller_tools": [{"name": "pay"}]}
    script = ["final_answer(pay(cents=5))"]
    run = server.decide(server.run(script=script, agent=agent), "answer", answer="paid")

    assert server.fork(run)["answer"] == "paid"
    other = server.fork(run, code="pay(cents=6)")
    assert other["waiting"]["reason"] == "approval"
    assert server.decide(other, "approve")["waiting"]["reason"] == "call"
    denied = server.run(script=script, agent=agent, writes="deny")
    assert server.calls(denied)[0]["status"] == "denied"
