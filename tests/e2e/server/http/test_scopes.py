"""Keys that can do little: one that runs code and approves nothing, and one for metrics."""

import json
import re

from tests.support.access import holding, make_key, member, refusal, routes
from tests.support.pages import Form, Visitor


def try_deciding(client, run, decision, **fields):
    body = {"id": run["waiting"]["id"], "decision": decision} | fields
    return refusal(client.request("POST", f"/v1/runs/{run['id']}/decisions", body))


def test_a_run_key_supplies_steps_and_answers_calls(server):
    runner = member(server, "default", "executor", "run")
    first = runner.run(interactive=True, agent={"caller_tools": [{"name": "pay"}]})
    assert try_deciding(runner, first, "rnu") == (400, "invalid_field")
    run = runner.decide(first, "run", code="pay(cents=1), pay(cents=2)")
    assert run["waiting"]["reason"] == "call"
    run = runner.decide(runner.decide(run, "answer", answer=1), "raise", error="No more")
    reader = member(server, "default", "reader", "read")
    assert try_deciding(reader, run, "finish") == (403, "forbidden")
    run = member(server, "default", "reviewer", "review").decide(run, "run", code="1")
    assert runner.decide(run, "finish", answer=7)["answer"] == 7
    assert try_deciding(runner, first, "run", code="1") == (409, "stale_decision")


def test_a_run_key_decides_nothing_that_is_for_a_person(server, tools):
    tools.handlers["charge"] = lambda exchange: exchange.hang_up()
    runner = member(server, "default", "executor", "run")

    def waiting_after(code, approval):
        agent = {"tools": ["charge", "ask_user"], "policy": {"approval": approval}}
        first = runner.run(interactive=True, agent=agent)
        return first, runner.decide(first, "run", code=code)

    paid = runner.script("pay(cents=1)", caller_tools=[{"name": "pay"}])
    fork = runner.fork(runner.decide(paid, "answer"), code="pay(cents=2)")
    for reason, (earlier, run) in [
        ("approval", waiting_after("charge(cents=1)", "writes")),
        ("approval", waiting_after("charge(cents=2)", "every_step")),
        ("approval", (paid, fork)),
        ("question", waiting_after("ask_user('May I?')", "never")),
        ("effect_in_doubt", waiting_after("charge(cents=3)", "never")),
    ]:
        assert run["waiting"]["reason"] == reason
        for word in ("approve", "reject", "happened", "retry", "fail", "raise", "run", "finish"):
            assert try_deciding(runner, run, word) == (403, "forbidden"), (reason, word)
        path = f"/v1/runs/{run['id']}/decisions"
        answer = json.dumps({"id": run["waiting"]["id"], "decision": "answer", "answer": "Yes"})
        for text in (answer, answer.replace("wait_", "wait\\u005f")):
            assert refusal(runner.request("POST", path, text.encode())) == (403, "forbidden")
        late = {"id": earlier["waiting"]["id"]}
        assert try_deciding(runner, run, "approve", **late) == (403, "forbidden")
        assert try_deciding(runner, run, "answer", **late) == (409, "stale_decision")
        assert server.wait(run)["waiting"] == run["waiting"]
    assert [request.json for request in tools.received("charge")] == [{"cents": 3}]


def test_a_metrics_key_reads_metrics_and_nothing_else(server):
    key = server.cli("key", "create", "prometheus", "--scopes", "metrics").stdout.strip()
    assert b"reprise_runs" in server.request("GET", "/metrics", key=key).body
    for method, pattern, scope in routes():
        if scope != "public" and pattern != "/metrics":
            response = server.request(method, re.sub(r"\{\w+\}", "1", pattern), key=key)
            assert (response.status, b"needs the scope" in response.body) == (403, True), pattern
    visitor = Visitor(server)
    assert visitor.send(Form("/sign-in"), key=key).status == 403
    visitor.open("/runs", 401)

    both = holding(server, make_key(server, "both", "metrics", "read"))
    assert (both.request("GET", "/metrics").status, both.items("/v1/runs")) == (200, [])
    assert server.request("DELETE", "/v1/keys/prometheus").status == 200
    assert server.request("GET", "/metrics", key=key).status == 401


def test_a_projects_administrator_cannot_grant_metrics(server):
    owner = member(server, "default")
    for scopes in (["metrics"], ["read", "metrics"]):
        made = owner.request("POST", "/v1/keys", {"name": "spy", "scopes": scopes})
        assert refusal(made) == (403, "forbidden")
