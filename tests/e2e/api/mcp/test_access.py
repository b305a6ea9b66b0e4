"""Keys, scopes, projects, limits and rules bind MCP as they do the API."""

import asyncio

import pytest
from mcp import MCPError

from tests.support.access import holding, make_key, member, refusal
from tests.support.mcp_client import ask, call, connect, message
from tests.support.services import block

pytestmark = pytest.mark.shared_server
PING = message("ping")[0]


def test_it_takes_a_key_with_the_scope_run(serve):
    server = serve()
    for key in (None, "wrong"):
        assert refusal(server.request("POST", "/mcp", PING, key=key)) == (401, "unauthorized")
    reader = make_key(server, "reader", "read")
    reviewer = make_key(server, "reviewer", "review")
    for key in (reader, reviewer):
        assert refusal(server.request("POST", "/mcp", PING, key=key)) == (403, "forbidden")

    async def use():
        async with connect(server, key=reader):
            pass

    with pytest.RaisesGroup(pytest.RaisesExc(MCPError, match="scope run"), flatten_subgroups=True):
        asyncio.run(use())
    editor = holding(server, make_key(server, "editor", "run"))
    run = call(editor, "run_python", code="1")["run"]
    assert server.get(f"/v1/runs/{run}")["author"] == "editor"
    server.request("DELETE", "/v1/keys/editor")
    assert editor.request("POST", "/mcp", PING).status == 401


def test_a_page_of_another_origin_is_refused(server):
    def status(origin, **more):
        return server.request("POST", "/mcp", PING, {"Origin": origin} | more).status

    assert status(server.url) == 200
    assert status("http://example.test") == status("null") == status("http://127.0.0.1:1") == 403
    assert status("http://rebound.test", Host="rebound.test") == 403


def test_a_project_has_only_its_own(serve, tools):
    server = serve(projects={"red": {"tools": ["lookup"]}})
    red = member(server, "red", scope="run")
    server.request("PUT", "/v1/agents/clerk", {})
    listed = ask(red, "tools/list")["result"]["tools"]
    assert [tool["name"] for tool in listed] == ["run_python", "get_result", "stop_run"]
    assert "def lookup" in listed[0]["description"] and "charge" not in listed[0]["description"]
    assert "NameError" in call(red, "run_python", code="charge(1)")["text"]
    assert "unknown_agent" in call(red, "agent_clerk", task="Hello")["text"]

    same = {"code": "open('/outputs/a', 'w').close()", "idempotency_key": "k"}
    run = call(server, "run_python", **same)["run"]
    assert call(red, "run_python", **same)["run"] != run
    assert "not_found" in call(red, "run_python", code="charge(1)", session=run)["text"]
    for tool in ("get_result", "stop_run"):
        assert "not_found" in call(red, tool, run=run)["text"]
    uri = "reprise://artifacts/" + server.steps({"id": run})[0]["artifacts"][0]["id"]
    assert "result" in ask(server, "resources/read", {"uri": uri})
    assert ask(red, "resources/read", {"uri": uri})["error"]["code"] == -32002
    assert server.get(f"/v1/runs/{run}")["status"] == "waiting" and not tools.received("charge")


def test_limits_bind(serve):
    projects = {"slow": {"requests_per_minute": 1}}
    server = serve(projects=projects, policy_ceiling={"max_calls": 1})
    assert call(server, "run_python", code="lookup()\nlookup()")["error"] == "call_limit"
    slow = member(server, "slow", scope="run")
    replies = (slow.request("POST", "/mcp", PING) for _ in range(5))
    assert refusal(next(each for each in replies if each.status != 200)) == (429, "rate_limited")


def test_rules_bind_and_only_a_person_approves(serve, model, tools):
    def rule(action, cents):
        when = {"properties": {"cents": {"const": cents}}}
        return {"name": action, "tool": "charge", "when": when, "action": action}

    server = serve(rules=[rule("deny", 1), rule("ask", 2)])
    denied = call(server, "run_python", code="charge(1)")
    assert denied["status"] == "failed" and "rule" in denied["text"]

    # The key is the administrator's, which may review.
    session = denied["session"]
    held = call(server, "run_python", code="charge(2)['receipt']", session=session)
    assert held["status"] == "waiting" and held["url"] == f"{server.url}/runs/{session}"
    assert f"where a person can: {held['url']}" in held["text"]
    assert b"Approve" in server.request("GET", f"/runs/{session}").body
    assert "session_busy" in call(server, "run_python", code="pass", session=session)["text"]
    assert call(server, "get_result", run=session, decision="approve")["status"] == "refused"
    assert call(server, "get_result", run=session, wait_seconds=0)["status"] == "waiting"
    assert not tools.received("charge")
    server.decide(server.get(f"/v1/runs/{session}"), "approve")
    assert call(server, "get_result", run=session, step=2)["answer"] == 1

    helper = {"name": "helper", "tools": ["charge"]}
    server.request("PUT", "/v1/agents/boss", {"tools": ["charge"], "agents": [helper]})
    inner = model.task(block("final_answer(charge(2)['receipt'])"))
    held = call(server, "agent_boss", task=model.task(block(f"final_answer(helper({inner!r}))")))
    below = server.get("/v1/runs/" + held["url"].rpartition("/")[2])
    assert below["parent"] == held["run"]
    server.decide(below, "approve")
    assert call(server, "get_result", run=held["run"])["answer"] == 2


def test_a_stored_agent_can_bound_the_sessions(server, tools):
    server.request(
        "PUT", "/v1/agents/careful", {"tools": ["charge"], "policy": {"approval": "writes"}}
    )
    path = "/mcp?python_agent=careful"
    assert "lookup" not in ask(server, "tools/list", path=path)["result"]["tools"][0]["description"]
    held = call(server, "run_python", path, code="charge(1)")
    assert held["status"] == "waiting"
    assert call(server, "stop_run", run=held["run"])["status"] == "cancelled"
    assert not tools.received("charge")
