"""Keys, scopes, projects, limits, rules and approvals bind E2B's routes as they do the others."""

import re

import e2b
import pytest
from e2b_code_interpreter import Sandbox

from tests.support.access import holding, make_key
from tests.support.server import ROOT

TABLE = (ROOT / "api/e2b/routes.c").read_text()
ROUTES = re.findall(r'ROUTE\("(\w+)", "(\S+)", SCOPE_(\w+)', TABLE)
PROJECTS = {"red": {"tools": ["charge"]}, "blue": {}, "slow": {"requests_per_minute": 1}}


def test_keys_scopes_projects_and_tokens(serve, point):
    server = serve(projects=PROJECTS)
    key, reader, stranger = (
        make_key(server, scope, scope, project=project)
        for scope, project in [("run", "red"), ("read", "red"), ("run", "blue")]
    )
    point(server, key)
    sandbox, other = Sandbox.create(timeout=3600), Sandbox.create(timeout=3600)
    token = sandbox._envd_access_token

    def send(method, path, **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        path = path.replace("{id}", sandbox.sandbox_id)
        return server.request(method, path, {} if method == "POST" else None, headers, key=None)

    assert len(ROUTES) == TABLE.count("    ROUTE(") > 15
    for method, path, scope in ROUTES:
        assert send(method, path).status == 401, path
        if "/sandboxes" not in path:
            forged = ("A" if token[0] != "A" else "B") + token[1:]
            for headers in (
                {"X_API_Key": key},
                {"X_Access_Token": forged},
                {"X_Access_Token": token, "E2b_Sandbox_Id": other.sandbox_id},
            ):
                assert send(method, path, **headers).status == 401, path
            continue
        assert send(method, path, X_API_Key=token, X_Access_Token=token).status == 401, path
        read = send(method, path, X_API_Key=reader)
        assert (read.status, scope) == ((200, "READ") if method == "GET" else (403, "RUN")), path
        assert b"AccessToken" not in read.body
        foreign = send(method, path, X_API_Key=stranger)
        assert foreign.status == 404 or "{id}" not in path, path
        assert foreign.json == [] or foreign.status >= 400, path
    assert send("GET", "/v1/runs/{id}", Authorization=f"Bearer {token}").status == 401
    assert send("GET", "/v1/runs/{id}", X_Access_Token=token).status == 401

    heir = Sandbox.connect(sandbox.sandbox_id, api_key=make_key(server, "b", "run", project="red"))

    def revoke(_):
        server.request("DELETE", "/v1/keys/run", headers={"Reprise-Project": "red"})

    with pytest.raises(Exception, match=r"(?i)read|connection|body|revoked"):
        other.run_code("print(1); import time; time.sleep(200)", on_stdout=revoke)
    with pytest.raises(e2b.AuthenticationException, match="revoked"):
        sandbox.files.read("a")
    assert heir.run_code("1 + 1").text == "2"
    assert other.kill(api_key=heir.connection_config.api_key)

    point(server, make_key(server, "slow", "run", project="slow"))
    slow = Sandbox.create(timeout=3600)
    refusals = [send("GET", "/health", X_Access_Token=slow._envd_access_token) for _ in range(5)]
    assert any(reply.status == 429 and reply.headers["Retry-After"] for reply in refusals)


def at_least(cents):
    return {"properties": {"cents": {"minimum": cents}}}


def test_grants_limits_rules_and_approvals(serve, point, tools):
    rules = [
        {"name": "never", "tool": "charge", "when": at_least(1000), "action": "deny"},
        {"name": "large", "tool": "charge", "when": at_least(100), "action": "ask"},
    ]
    server = serve(projects=PROJECTS, rules=rules, policy_ceiling={"output_kb": 2})
    red = holding(server, make_key(server, "owner", "admin", project="red"))
    assert red.request("PUT", "/v1/agents/clerk", {"tools": ["charge"]}).status == 200
    point(server, make_key(server, "run", "run", project="red"))
    with pytest.raises(e2b.SandboxException, match="memory_mb"):
        Sandbox.create(memory_mb=1 << 16)
    assert Sandbox.create(timeout=3600).run_code("charge(1)").error.name == "NameError"

    sandbox = Sandbox.create("clerk", timeout=3600)
    assert "bytes of output left out" in "".join(sandbox.run_code("print('a' * 9999)").logs.stdout)
    assert sandbox.run_code("charge(1000)").error.name == "ToolError"
    assert tools.received("charge") == []
    link, told = f"{server.url}/runs/{sandbox.sandbox_id} ", []

    def approve(message):
        told.append(message.line)
        refused = sandbox.run_code("charge(2)").error
        assert (refused.name, link in refused.value) == ("run_waiting", True)
        with pytest.raises(e2b.SandboxException, match=link):
            sandbox.files.make_dir("a")
        assert tools.received("charge") == []
        red.decide(red.wait({"id": sandbox.sandbox_id}), "approve")

    assert sandbox.run_code("charge(100); 'paid'", on_stderr=approve).text == "paid"
    assert [link in line for line in told] == [True]
    assert [request.json for request in tools.received("charge")] == [{"cents": 100}]
    assert sandbox.run_code("import os; os._exit(1)").error.value
    assert sandbox.run_code("'on'").text == "on"
