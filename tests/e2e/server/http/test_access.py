"""Keys, scopes and projects."""

import json
import re
import socket
from http.client import HTTPResponse, IncompleteRead

import pytest

from tests.support.access import holding, make_key, member, refusal, routes
from tests.support.pages import CHART, Form, Visitor
from tests.support.rows import all_stored
from tests.support.server import KEY, PATIENCE, Server
from tests.support.services import block
from tests.support.shop import settled

PROJECTS = {"red": {"models": ["default"], "tools": ["charge"]}, "blue": {"tools": ["lookup"]}}
HOLDS = {
    "read": {"read"},
    "run": {"read", "run"},
    "review": {"read", "review"},
    "admin": {"read", "run", "review", "admin"},
}
# A route that changes something needs more than `read`, and few routes need no key at all.
PUBLIC = {"/", "/healthz", "/readyz", "/sign-in", "/openapi.json", "/v1/callbacks/{token}"}
ONLY_SIGN_IN = {"/sign-out", "/v1/sign-in-links"}
PNG_URL = "data:image/png;base64,iVBORw0KGgoAAAAAAAAA"


def furnish(server, owner, model):
    """Something of the owner's for each collection. A route with a {segment} after any other word
    needs a line here, and one in server/http/admission.c."""
    drawing = f"totals = [1, 2, 3]\n{CHART}show_image('/outputs/chart.png')"
    task = model.task(block(drawing), block("final_answer('crimson')"))
    run = owner.run(task=task, images=[PNG_URL], metadata={"ticket": "T-17"})
    owner.post(f"/v1/runs/{run['id']}/findings", {"text": "crimson"}, 201)
    assert owner.request("PUT", "/v1/agents/crimson", {"max_steps": 3}).status == 200
    make_key(server, "crimson", "read", project="red")
    schedule = {"cron": "@yearly", "paused": True, "run": {"script": ["1"]}}
    assert owner.request("PUT", "/v1/schedules/crimson", schedule).status == 200
    failed = {"runs": [owner.script("1 / 0")["id"]]}
    return {
        "retries": settled(owner, owner.post("/v1/retries", failed, 201))["id"],
        "runs": run["id"],
        "steps": "1",
        "images": "1",
        "artifacts": owner.items(f"/v1/runs/{run['id']}/artifacts")[0]["id"],
        "uploads": owner.post("/v1/uploads", {"size": 1}, 201)["id"],
        "agents": "crimson",
        "models": "crimson",
        "keys": "crimson",
        "schedules": "crimson",
    }


def test_every_route_with_every_kind_of_key(serve, model):
    server = serve(projects=PROJECTS)
    keys = {scope: make_key(server, f"may-{scope}", scope, project="red") for scope in HOLDS}
    revoked = make_key(server, "gone", "admin")
    assert server.request("DELETE", "/v1/keys/gone").status == 200
    stranger = make_key(server, "may-admin", "admin", project="blue")
    things = furnish(server, holding(server, keys["admin"]), model) | {"callbacks": "unknown"}
    # Deletions come last, and a run's after all others, so that each route has its object.
    table = sorted(routes(), key=lambda r: (r[0] == "DELETE", "/runs/" in r[1]))
    assert len(table) > 60

    for method, pattern, scope in table:
        path = re.sub(r"(\w+)/\{\w+\}", lambda m: f"{m[1]}/{things[m[1]]}", pattern)
        route = f"{method} {pattern}"
        query = "?offset=0" if route == "PUT /v1/uploads/{id}" else ""

        def send(key, method=method, target=path + query):
            return server.request(method, target, key=key)

        assert (scope == "public") == (pattern in PUBLIC or pattern.startswith("/assets/")), route
        if scope == "public":
            expected = (404,) if "{token}" in pattern else (200, 303)
            assert send(None).status in expected or route == "POST /sign-in", route
            continue
        assert method == "GET" or scope != "read" or pattern in ONLY_SIGN_IN, route
        decides = pattern.endswith(("/decisions", "/promote")) or route == "POST /inbox"
        assert (scope == "review") == decides, route
        for key in (None, "rpk_unknown", revoked):
            assert send(key).status == 401, route

        foreign = send(stranger)
        if scope in ("server", "metrics"):
            assert foreign.status == 403, route
        elif route == "PUT /v1/agents/{name}":
            assert foreign.json["version"] == 1
            assert send(stranger, "DELETE").status == 200
        elif route == "PUT /v1/schedules/{name}":
            assert refusal(foreign) == (400, "missing_field")
        elif path != pattern:
            assert foreign.status == 404, route
        else:
            assert foreign.status < 500, route
            assert b"crimson" not in foreign.body, route
            assert things["runs"].encode() not in foreign.body, route

        for held, key in keys.items():
            if scope not in HOLDS[held]:
                response = send(key)
                assert (response.status, b"needs the scope" in response.body) == (403, True), route
        allowed = [key for held, key in keys.items() if scope in HOLDS[held]] or [KEY]
        for key in allowed[:1] if method == "DELETE" else allowed:
            response = send(key)
            assert response.status not in (401, 404, 500), (route, response.body)
            assert response.status != 403 or b"foreign_form" in response.body, route


def test_ids_in_queries_and_bodies_stay_in_their_project(serve, model):
    server = serve(projects=PROJECTS)
    red, blue = member(server, "red"), member(server, "blue")
    things = furnish(server, red, model)
    run, artifact = things["runs"], things["artifacts"]
    assert red.post(f"/v1/artifacts/{artifact}/promote")["promoted_by"] == "owner"
    export = red.request("GET", f"/v1/runs/{run}/export").body
    digest = red.post("/v1/files", export, 201)["digest"]

    for path in (
        f"/v1/runs?family={run}",
        "/v1/runs?search=crimson",
        "/v1/runs?metadata.ticket=T-17",
        "/v1/findings?search=crimson",
    ):
        assert (len(red.items(path)), blue.items(path), server.items(path)) == (1, [], [])
    for code, body in {
        "unknown_file": {"inputs": [{"path": "a", "file": digest}]},
        "unknown_artifact": {"inputs": [{"path": "a", "artifact": artifact}]},
        "unknown_agent": {"agent": "crimson"},
    }.items():
        body["script"] = ["1"]
        red.post("/v1/runs?dry_run=true", body)
        assert refusal(blue.request("POST", "/v1/runs", body)) == (400, code)
    assert blue.request("POST", f"/v1/imports?file={digest}").status == 404
    assert refusal(blue.request("POST", "/v1/imports", export)) == (409, "run_exists")
    own = blue.script("1")["id"]
    for path in (f"/runs/{own}/compare?with={run}", f"/findings?run={run}"):
        assert blue.request("GET", path).status == 404

    # Neither can a relative of a run that is in another project be brought in.
    replay = red.replay({"id": run})
    files = [export, red.request("GET", f"/v1/runs/{replay['id']}/export").body]
    other = serve(projects=PROJECTS)
    member(other, "red").post("/v1/imports", files[0], 201)
    late = member(other, "blue").request("POST", "/v1/imports", files[1])
    assert refusal(late) == (409, "run_exists")


def test_a_project_uses_and_hears_of_only_its_grants(serve, tmp_path):
    (tmp_path / "papers").mkdir()
    (tmp_path / "papers" / "a.txt").write_text("a")
    server = serve(
        projects=PROJECTS,
        policy_ceiling={"allow_hosts": ["127.0.0.1:9"]},
        secrets={"token": {"value": "0123456789abcdef", "hosts": ["127.0.0.1:9"]}},
        corpora={"papers": {"path": str(tmp_path / "papers")}},
    )
    blue = member(server, "blue")
    for code, body in {
        "unknown_tool": {"agent": {"tools": ["charge"]}},
        "unknown_secret": {"agent": {"secrets": ["token"]}},
        "unknown_runtime": {"agent": {"runtime": "data"}},
        "unknown_corpus": {"inputs": [{"corpus": "papers"}]},
    }.items():
        response = blue.request("POST", "/v1/runs", {"script": ["1"]} | body)
        assert refusal(response) == (400, code)
        assert b"upsert" not in response.body
    assert blue.request("POST", "/v1/runs", {"task": "Add."}).status == 400
    run = blue.script("lookup(key=1)", tools=["lookup"])
    assert run["status"] == "succeeded"
    fork = {"from_step": 1, "agent": {"tools": ["charge"]}}
    assert refusal(blue.request("POST", f"/v1/runs/{run['id']}/fork", fork))[1] == "unknown_tool"
    form = blue.request("GET", "/runs/new").body
    assert b"lookup" in form
    assert b"charge" not in form


def test_a_grant_that_is_withdrawn_binds_runs_under_way(serve, model, tools):
    server = serve(projects=PROJECTS)
    key = make_key(server, "ana", "run", "review", project="red")
    red = holding(server, key)
    agent = {"tools": ["charge"], "policy": {"approval": "every_step"}}
    script = red.script("charge(cents=1)", **agent)
    task = model.task("```python\nprint(1)\n```", "```python\nfinal_answer(1)\n```")
    asking = red.run(task=task, agent=agent)
    server.stop()
    server.config["projects"] = {"red": {}}
    red = holding(server.start(), key)

    script = red.decide(script, "approve")
    assert script["status"] == "failed"
    assert tools.received("charge") == []
    assert red.decide(asking, "approve")["error"]["code"] == "unknown_model"
    decisions = [e["data"] for e in red.events(script) if "decision" in e["data"]]
    assert [decision["author"] for decision in decisions] == ["ana"]

    server.stop()
    server.config["projects"] = {}
    assert server.start().request("GET", "/v1/runs", key=key).status == 401


def test_a_key_is_shown_once_and_its_name_is_never_reused(serve):
    server = serve(projects=PROJECTS)
    made = server.cli("key", "create", "ci", "--scopes", "read,run", "--project", "red")
    key = made.stdout.strip()
    assert server.request("GET", "/v1/runs", key=key).status == 200
    assert key.encode() not in all_stored(server)
    assert key not in server.log
    assert server.cli("key", "revoke", "ci").returncode == 2
    assert server.cli("key", "revoke", "ci", "--project", "red").returncode == 0
    [listed] = json.loads(server.cli("key", "list", "--project", "red", "--json").stdout)
    assert (listed["scopes"], listed["revoked_by"]) == (["read", "run"], "admin")
    assert "key" not in listed

    red = member(server, "red")
    for change, expected in [
        ({"name": "ci"}, (409, "key_exists")),
        ({"name": "admin"}, (400, "invalid_field")),
        ({"name": "Ci"}, (400, "invalid_field")),
        ({"scopes": []}, (400, "invalid_field")),
        ({"scopes": ["read", "server"]}, (400, "invalid_field")),
        ({"project": "blue"}, (403, "forbidden")),
    ]:
        body = {"name": "new", "scopes": ["read"]} | change
        assert refusal(red.request("POST", "/v1/keys", body)) == expected
    assert red.request("GET", "/v1/keys", headers={"Reprise-Project": "default"}).status == 403
    unknown = server.request("GET", "/v1/keys", headers={"Reprise-Project": "green"})
    assert refusal(unknown) == (400, "unknown_project")


def test_revoking_ends_sessions_waits_and_streams(server):
    key = make_key(server, "ana", "read")
    visitor = Visitor(server)
    assert visitor.send(Form("/sign-in"), key=key).location == "/overview"
    path = f"/v1/runs/{server.submit(script=['import time; time.sleep(25)'])['id']}"

    def start(target, headers=""):
        link = socket.create_connection(("127.0.0.1", server.port), PATIENCE)
        head = f"GET {target} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {key}\r\n{headers}\r\n"
        link.sendall(head.encode())
        with link:
            return HTTPResponse(link)

    with start(f"{path}?wait=100") as held:
        with start(f"{path}/events", "Accept: text/event-stream\r\n") as stream:
            stream.begin()
            assert stream.status == 200
            assert server.request("DELETE", "/v1/keys/ana").status == 200
            with pytest.raises(IncompleteRead):
                stream.read()
        held.begin()
        assert held.status == 401
    visitor.open("/runs", 401)
    assert server.post(f"{path}/cancel?wait={PATIENCE}")["status"] == "cancelled"


@pytest.mark.parametrize(
    ("projects", "named"),
    [
        ({"Red": {}}, "projects.Red"),
        ({"red": {"tools": ["missing"]}}, "projects.red.tools"),
        ({"red": {"requests_per_minute": 0}}, "projects.red.requests_per_minute"),
    ],
)
def test_a_faulty_project_is_named(tmp_path, projects, named):
    server = Server(tmp_path, {"projects": projects})
    with pytest.raises(AssertionError, match=f"config.json: {named}"):
        server.start()
    assert server.process.wait() != 0
    assert "Sanitizer" not in server.log
