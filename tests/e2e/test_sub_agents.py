import threading

import pytest

from tests.support.server import eventually
from tests.support.services import block

CLERK = {"name": "clerk", "description": "Pays.", "tools": ["charge"]}
MANAGER = {"tools": ["charge"], "agents": [CLERK]}


def children(server, run):
    return server.items(f"/v1/runs?family={run['family']}&kind=child")[::-1]


def test_children_run_in_their_own_sandboxes_with_one_slot(serve, model):
    server = serve(max_active_runs=1)
    leaf = model.task(block("final_answer(n * n)"))
    middle = model.task(block(f"final_answer([square('{leaf}', {{'n': n}}), 'secret' in dir()])"))
    code = f"""\
from concurrent.futures import ThreadPoolExecutor
secret = 1
with ThreadPoolExecutor(3) as pool:
    final_answer(list(pool.map(lambda n: helper('{middle}', variables={{'n': n}}), range(3))))"""
    run = server.script(code, agents=[{"name": "helper", "agents": [{"name": "square"}]}])

    assert run["answer"] == [[0, False], [1, False], [4, False]]
    assert run["usage"]["input_tokens"] == 600 and len(children(server, run)) == 6
    child = server.get(f"/v1/runs/{server.calls(run)[0]['child']}")
    assert (child["parent"], child["task"], child["agent"]["name"]) == (run["id"], middle, "helper")
    assert server.replay(run)["replay"]["verdict"] == "identical" and len(model.requests) == 6


def test_a_failed_child_raises_in_its_parent(server, model):
    task = model.task(block("1"))
    code = f"try: helper('{task}')\nexcept ToolError as e: final_answer([e.code, str(e)])"
    kind, message = server.script(code, agents=[{"name": "helper", "max_steps": 1}])["answer"]
    assert kind == "agent_failed" and "no final answer" in message
    run = server.script("helper('x', {'not a name': 1})", agents=[{"name": "helper"}])
    assert "not a name" in run["error"]["message"]


@pytest.mark.parametrize(
    ("child", "code"),
    [
        ({"tools": ["lookup"]}, "exceeds_parent"),
        ({"policy": {"memory_mb": 1024}}, "policy_exceeds_ceiling"),
        ({"policy": {"approval": "never"}}, "policy_exceeds_ceiling"),
        ({"policy": {"allow_hosts": ["api.example.com"]}}, "policy_exceeds_ceiling"),
    ],
)
def test_a_child_gets_no_more_than_its_parent(serve, child, code):
    server = serve(policy_ceiling={"allow_hosts": ["api.example.com"]})
    agent = {"agents": [{"name": "helper"} | child], "policy": {"approval": "writes"}}
    problem = server.post("/v1/runs", {"task": "x", "agent": agent}, 400)
    assert (problem["code"], problem["field"]) == (code, "agent.agents.helper")


def test_a_child_spends_its_parents_budget_and_keeps_its_bindings(server, model, tools):
    task = model.task(block("charge(1, note='mine')"))
    clerk = CLERK | {"bind": {"charge": {"note": "child's"}}}
    agent = {"agents": [clerk], "bind": {"charge": {"note": "t7"}}, "policy": {"max_tokens": 300}}
    run = server.run(task=model.task(block(f"clerk('{task}')")), agent=MANAGER | agent)

    assert run["error"]["code"] == children(server, run)[0]["error"]["code"] == "token_budget"
    assert run["usage"]["input_tokens"] == 300
    assert [request.json["note"] for request in tools.received("charge")] == ["t7", "t7"]


def held(model, reply):
    """A task whose model answers only once the returned event is set."""
    release = threading.Event()
    return model.task(lambda exchange: release.wait(120) and exchange.say(reply)), release


def test_a_crash_starts_no_second_child(server, model, tools):
    task, release = held(model, block("final_answer(charge(5)['receipt'])"))
    run = server.submit(script=["x = 1", f"final_answer(x + clerk('{task}'))"], agent=MANAGER)
    eventually(lambda: model.requests)
    server.kill()
    server.start()
    release.set()

    assert server.wait(run)["answer"] == 2
    assert len(children(server, run)) == len(tools.received("charge")) == 1


def test_cancelling_a_parent_cancels_its_descendants(server, model):
    leaf, release = held(model, "")
    middle = model.task(block(f"inner('{leaf}')"))
    agent = {"agents": [{"name": "outer", "agents": [{"name": "inner"}]}]}
    run = server.submit(script=[f"outer('{middle}')"], agent=agent)
    eventually(lambda: model.conversations(leaf))

    assert server.cancel(run)["status"] == "cancelled"
    assert [child["status"] for child in children(server, run)] == ["cancelled"] * 2
    release.set()


def test_a_forks_child_repeats_no_write(server, model, tools):
    task = model.task(block("import uuid\nfinal_answer(charge(5, str(uuid.uuid4()))['receipt'])"))
    same = model.task(block("final_answer(charge(6)['receipt'])"))
    steps = [f"a = clerk('{task}'), clerk('{same}')", f"b = clerk('{same}')", "typo"]
    run = server.script(*steps, **MANAGER)
    assert run["status"] == "failed" and len(tools.received("charge")) == 3

    fixed = server.fork(run, code="final_answer([a, b])")
    assert fixed["answer"] == server.fork(fixed, from_step=1)["answer"] == [[1, 2], 3]
    assert server.fork(fixed, from_step=2)["answer"] == [[1, 2], 3]
    refused = server.fork(fixed, from_step=3, code=f"clerk('{same}')", writes="deny")
    assert server.calls(children(server, refused)[-1])[0]["status"] == "denied"
    assert len(tools.received("charge")) == 3
