"""A bound argument must be one that its tool has."""

import sys

from tests.support.server import ROOT
from tests.support.services import block

TENANT = {"properties": {"tenant": {}}}
# Each schema, with a name that it takes and one that it refuses, if it can tell.
SCHEMAS = [
    (TENANT, "tenant", "tennant"),
    (TENANT | {"additionalProperties": False}, "tenant", "Tenant"),
    (TENANT | {"additionalProperties": True}, "other", None),
    (TENANT | {"additionalProperties": {"type": "string"}}, "other", None),
    (TENANT | {"patternProperties": {"^x_": {}}}, "x_team", "y_team"),
    ({"required": ["tenant"]}, "tenant", "tenant_id"),
    ({"$ref": "#/$defs/a", "$defs": {"a": TENANT}}, "tenant", "tennant"),
    ({"allOf": [TENANT, {"properties": {"team": {}}}]}, "team", "taem"),
    ({"anyOf": [{"oneOf": [TENANT]}, {"required": ["team"]}]}, "tenant", "tennant"),
    ({"properties": {"filter": TENANT}}, "filter", "tenant"),
    ({"propertyNames": {"enum": ["tenant"]}}, "tenant", "tennant"),
    ({"additionalProperties": False}, None, "tenant"),
    ({"properties": {}}, "any", None),
    ({}, "any", None),
]
WRONG = {"bind": {"charge": {"ntoe": "a"}}}


def plan(server, agent):
    return server.request("POST", "/v1/runs?dry_run=true", {"script": ["1"], "agent": agent})


def test_a_schema_tells_what_can_be_bound(serve, tools):
    server = serve(
        tools={
            f"t{n}": tools.config("t", parameters={"type": "object"} | schema)
            for n, (schema, _, _) in enumerate(SCHEMAS)
        }
    )
    for n, (schema, taken, refused) in enumerate(SCHEMAS):
        if taken:
            assert plan(server, {"bind": {f"t{n}": {taken: "a"}}}).status == 200, schema
        if refused:
            reply = plan(server, {"bind": {f"t{n}": {refused: "a"}}})
            assert (reply.status, reply.json["field"]) == (400, f"agent.bind.t{n}.{refused}"), (
                schema
            )


def test_every_way_of_giving_an_agent_is_checked(server, model):
    ended = server.run(task=model.task(block("final_answer(1)")), agent={"tools": ["charge"]})
    nested = {"agents": [{"name": "a", "agents": [{"name": "b"} | WRONG]}]}
    for agent in (WRONG, nested):
        for method, path, body in [
            ("POST", "/v1/runs", {"script": ["1"], "agent": agent}),
            ("POST", f"/v1/runs/{ended['id']}/fork", {"agent": agent}),
            ("POST", f"/v1/runs/{ended['id']}/follow_up", {"task": "More.", "agent": agent}),
            ("PUT", "/v1/agents/clerk", agent),
        ]:
            reply = server.request(method, path, body)
            assert reply.status == 400, path
            assert "agent.bind.charge.ntoe" in reply.json["detail"], path
            assert reply.json["detail"].endswith("cents, note"), path


def test_every_kind_of_tool_is_checked(serve, tools):
    mcp = {"command": sys.executable, "args": ["-S", str(ROOT / "tests/support/mcp_stand_in.py")]}
    server = serve(tools={"pay": tools.config("pay")}, mcp_servers={"shop": mcp})
    caller = {"parameters": {"type": "object"} | TENANT}
    for tool, agent in [
        ("visit_webpage", {"tools": ["visit_webpage"]}),
        ("ask_user", {"tools": ["ask_user"]}),
        ("mine", {"caller_tools": [caller | {"name": "mine"}]}),
        ("pay", {"caller_tools": [caller | {"name": "pay"}]}),
        ("clerk", {"agents": [{"name": "clerk"}]}),
        ("pay", {"agents": [{"name": "pay"}]}),
    ]:
        assert plan(server, agent).status == 200
        reply = plan(server, agent | {"bind": {tool: {"tennant": "a"}}})
        assert reply.status == 400 and reply.json["field"].startswith("agent.bind"), tool
    assert plan(server, {"bind": {"odd": {"n": 1}}}).status == 200
    assert plan(server, {"bind": {"odd": {"m": 1}}}).json["field"] == "agent.bind.odd.m"


def test_a_run_keeps_a_binding_that_a_new_run_could_not_have(serve, model, tools):
    server = serve(tools={"charge": tools.config("charge")})
    agent = WRONG | {
        "tools": ["charge", "ask_user"],
        "agents": [{"name": "a", "tools": ["charge"]}],
    }
    assert server.request("PUT", "/v1/agents/clerk", agent).status < 300
    inner = model.task(block("final_answer(charge()['echo'])"))
    run = server.script(f"ask_user('Go?'); final_answer(a('{inner}'))", **agent)
    server.stop()
    server.config["tools"]["charge"]["parameters"] = {"type": "object"} | TENANT
    server.start()

    assert plan(server, "clerk").json["field"] == "agent.bind.charge.ntoe"
    run = server.decide(run, "answer", answer="Yes")
    assert run["answer"] == {"ntoe": "a"}
    assert server.replay(run)["replay"]["verdict"] == "identical"
    assert server.fork(run, code="final_answer(2)")["answer"] == 2
