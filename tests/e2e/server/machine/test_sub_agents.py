import json
import threading

import pytest

from tests.support.server import eventually
from tests.support.services import block

pytestmark = pytest.mark.shared_server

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


def test_a_grandchilds_own_budget_is_lowered_to_what_is_left(server, model):
    leaf = model.task(block("final_answer(7)"))
    middle = model.task(block(f"final_answer(inner('{leaf}'))"))
    policy = {"max_tokens": 1000}
    outer = {"name": "outer", "agents": [{"name": "inner", "policy": policy}]}
    task = model.task(block(f"final_answer(outer('{middle}'))"))
    run = server.run(task=task, agent={"agents": [outer], "policy": policy})

    assert run["answer"] == 7
    assert [c["agent"]["policy"]["max_tokens"] for c in children(server, run)] == [890, 780]


@pytest.mark.parametrize("bound", [None, {"tenant": "acme"}])
def test_a_child_cannot_change_a_bound_value(serve, model, tools, bound):
    parameters = {"type": "object", "properties": {"key": {}, "n": {}}}
    server = serve(tools={"lookup": tools.config("lookup", parameters=parameters, effect="read")})
    child = {"name": "helper", "tools": ["lookup"], "bind": {"lookup": {"key": {"or": 1}, "n": 2}}}
    code = f"helper('{model.task(block('final_answer(lookup())'))}')"
    server.script(code, tools=["lookup"], bind={"lookup": {"key": bound}}, agents=[child])
    assert tools.received("lookup")[0].json == {"key": bound, "n": 2}


def test_definitions_that_multiply_are_refused(server):
    def refusal(agent):
        return server.post("/v1/runs", {"script": ["1"], "agent": agent}, 400)["field"]

    leaves = [{"name": f"a{n}"} for n in range(16)]
    assert refusal({"agents": [leaf | {"agents": leaves} for leaf in leaves]}) == "agent.agents"
    assert refusal({"bind": {"lookup": {"key": "x" * 70_000}}}) == "agent.bind"
    assert server.request("PUT", "/v1/agents/big", {"instructions": "x" * 10**6}).status < 300
    emptied = [leaf | {"extends": "big", "instructions": ""} for leaf in leaves]
    assert refusal({"agents": emptied}) == "agent.agents"


def test_eval_does_not_wait_for_a_child_that_asks(server, model, tmp_path):
    task = model.task(block(f"helper('{model.task(block('ask_user(str(1))'))}')"))
    agent = {"tools": ["ask_user"], "agents": [{"name": "helper", "tools": ["ask_user"]}]}
    (tmp_path / "tasks.jsonl").write_text(json.dumps({"task": task}))
    (tmp_path / "agent.json").write_text(json.dumps(agent))
    done = server.cli("eval", "tasks.jsonl", "--agent", "agent.json", cwd=tmp_path, timeout=30)
    assert "waiting_for_question" in done.stdout


def test_a_wait_shows_on_every_run_above_it(server, model, tools):
    leaf = model.task(block("final_answer(charge(5)['receipt'])"))
    middle = model.task(block(f"final_answer(clerk('{leaf}'))"))
    top = model.task(block(f"final_answer(desk('{middle}') * 10)"))
    agent = MANAGER | {"agents": [MANAGER | {"name": "desk"}], "policy": {"approval": "writes"}}
    server.request("PUT", "/v1/agents/top", agent)

    run = server.run(task=top, agent="top")
    desk, clerk = children(server, run)
    shown = {"run": clerk["id"], "agent": "clerk", "waiting": clerk["waiting"]}
    assert (run["status"], run["waiting"]) == ("running", None)
    assert run["sub_agent_waiting"] == desk["sub_agent_waiting"] == shown
    assert server.cancel(run)["status"] == "cancelled"

    chat = {"model": "top", "messages": [{"role": "user", "content": top}]}
    refusal = server.request("POST", "/v1/chat/completions", chat)
    run = server.get(f"/v1/runs/{refusal.headers['Reprise-Run-Id']}")
    assert f"/v1/runs/{run['sub_agent_waiting']['run']}/decisions" in refusal.json["detail"]
    server.cancel(run)

    told = server.cli("run", "--agent", "top", top, "--json")
    run = json.loads(told.stdout)
    assert told.returncode == 4 and "sub-agent clerk is waiting" in told.stderr
    assert server.cli("decide", run["id"], "approve").stdout == "10\n"
    assert "sub_agent_waiting" not in server.wait(run)
