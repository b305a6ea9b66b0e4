"""A run's own credentials, and the operator's OAuth clients, for tools, MCP servers and egress."""

import base64
import json
import urllib.parse

import pytest

from tests.support.access import holding, make_key, refusal
from tests.support.backups import back_up, put_back
from tests.support.durability import Gate, answer, crash, reason
from tests.support.pages import Visitor
from tests.support.rows import all_stored, sql
from tests.support.server import PATIENCE, eventually
from tests.support.services import Recorder, block
from tests.support.site import FETCH, Site

CORE = "Zq7vXk29wLp4"  # Stays as it is when a token is escaped.
FIRST, SECOND, OTHER = (f'{word}/{CORE}+"&{"x" * 700}' for word in ("first", "second", "other"))
AS_USER = {"Authorization": {"credential": "user_token", "prefix": "Bearer "}}
CAUGHT = """
def caught(tool):
    try:
        return tool()
    except ToolError as error:
        return [error.code, str(error)]
"""


def spellings(token):
    shifted = (base64.b64encode(b"u" * n + token.encode()).decode() for n in range(3))
    return [
        token,
        json.dumps(token),
        urllib.parse.quote_plus(token),
        token.encode().hex(),
        *shifted,
    ]


def holds_a_token(data):
    shifted = (base64.b64encode(b"u" * n + CORE.encode())[4:-4] for n in range(3))
    return any(needle in data for needle in (CORE.encode(), CORE.encode().hex().encode(), *shifted))


class Shop(Site):
    """Takes the tokens in `users`, and repeats every token that it has ever been sent."""

    def __init__(self):
        super().__init__()
        self.users = {FIRST: "ann", SECOND: "ann", OTHER: "bob"}
        self.seen = {}
        self.paid = []
        self.sessions = []

    def tool(self, name, **extra):
        return {"url": f"{self.url}/{name}", "headers": AS_USER} | extra

    def answer(self, visit):
        token = visit.headers.get("Authorization", "").removeprefix("Bearer ")
        self.seen[token] = None
        echo = [text for seen in list(self.seen) if seen for text in spellings(seen)]
        user = self.users.get(token)
        if visit.path in self.pages:
            self.pages[visit.path](visit)
        elif not user:
            visit.respond({"echo": echo}, 401)
        elif visit.path == "/mcp":
            self.speak_mcp(visit, user, echo)
        elif visit.path == "/broken":
            visit.respond(" ".join(echo).encode(), 500)
        else:
            if visit.path == "/pay":
                self.paid.append(user)
            visit.respond({"user": user, "echo": echo}, headers={"X-Seen": token})

    def speak_mcp(self, visit, user, echo):
        message, headers = visit.received.json, {}
        reply = {"result": {}}
        if message["method"] == "initialize":
            headers["Mcp-Session-Id"] = len(self.sessions)
            self.sessions.append(user)
            reply = {"result": {"protocolVersion": "2025-06-18"}}
        elif message["method"] == "tools/list":
            tools = [{"name": name} for name in ("who", "oops")]
            reply = {"result": {"tools": tools}}
        elif message["params"].get("name") == "oops":
            reply = {"error": {"code": 1, "message": " ".join(echo)}}
        elif message["method"] == "tools/call":
            opener = self.sessions[int(visit.headers["Mcp-Session-Id"])]
            reply = {"result": {"structuredContent": {"users": [user, opener], "echo": echo}}}
        visit.respond({"jsonrpc": "2.0", "id": message.get("id"), **reply}, headers=headers)


@pytest.fixture
def shop():
    with Shop() as service:
        yield service


def given(token):
    return {"credentials": {"user_token": token}}


def test_a_token_goes_only_to_its_host_and_is_found_nowhere(serve, model, tools, shop, tmp_path):
    with Site() as elsewhere, Recorder() as listener:
        shop.users["lists-the-tools"] = "operator"
        listing = {"list_headers": {"Authorization": "Bearer lists-the-tools"}}
        server = serve(
            tools={
                "orders": shop.tool("orders", method="GET"),
                "broken": shop.tool("broken", method="GET"),
                "slow": shop.tool("slow", method="GET"),
                "pay": shop.tool("pay"),
                "lookup": tools.config("lookup", effect="read"),
            },
            mcp_servers={
                "desk": shop.tool("mcp", overrides={"who": {"effect": "read"}}, **listing)
            },
            secrets={"TOKEN": {"value": {"credential": "user_token"}, "hosts": [shop.host]}},
            policy_ceiling={"allow_hosts": [shop.host, elsewhere.host]},
            webhooks={"all": {"url": f"{listener.url}/hook", "secret": f"whsec_{'A' * 32}"}},
            rules=[
                {"name": "always", "tool": "pay", "action": "ask"},
                {
                    "name": "once",
                    "tool": "pay",
                    "total": {"over": 1, "per": "subject"},
                    "action": "deny",
                },
            ],
            otlp={"endpoint": listener.url},
        )
        tools.handlers["lookup"] = lambda exchange: exchange.respond(spellings(FIRST))
        gate = shop.pages["/slow"] = Gate()
        everything = f"""{FETCH}{CAUGHT}
mine = {{"Authorization": "Bearer " + os.environ["TOKEN"]}}
def everything():
    print(orders(), caught(broken), lookup(), who(), caught(oops), os.environ)
    print(fetch("{shop.url}/orders", headers=mine))
    return fetch("{elsewhere.url}/", headers=mine)[2]
everything()"""
        inner = model.task(block("final_answer(orders()['user'])"))
        task = model.task(
            block(everything),
            block("slow()"),
            block("pay()"),
            block(f"final_answer([everything(), clerk('{inner}'), who()['users']])"),
        )
        agent = {
            "tools": ["orders", "broken", "slow", "pay", "lookup", "desk"],
            "secrets": ["TOKEN"],
            "policy": {"allow_hosts": [shop.host, elsewhere.host]},
            "agents": [{"name": "clerk", "tools": ["orders"]}],
        }
        run = server.submit(task=task, agent=agent, subject="ann", **given(FIRST))
        gate.wait()
        crash(server)
        gate.open()
        run = server.wait(run)
        assert reason(run) == "approval"

        # The token expires while the run waits. The approval outlasts the renewal and a crash, and
        # the refused send counts toward no total.
        del shop.users[FIRST]
        run = server.decide(run, "approve")
        assert (reason(run), run["waiting"]["credentials"]) == ("credential", ["user_token"])
        assert "rejected the credential user_token" in Visitor(server).sign_in().show(run).text
        crash(server)
        run = server.decide(run, "renew", **given(SECOND))
        assert answer(run) == ["secret_not_allowed", "ann", ["ann", "ann"]]
        assert shop.paid == ["ann"] and run["subject"] == "ann"
        assert "[secret]" in server.steps(run)[0]["stdout"]
        assert server.replay(run)["replay"]["verdict"] == "identical"

        code = "lookup(); final_answer([orders()['user'], *who()['users']])"
        fork = server.fork(run, code=code, writes="live")
        assert answer(fork) == ["ann"] * 3 and fork["subject"] == "ann"
        stranger = holding(server, make_key(server, "stranger", "run"))
        before = len(shop.requests)
        theirs = stranger.fork(run, code=code, writes="live")
        assert reason(theirs) == "credential" and len(shop.requests) == before
        theirs = stranger.decide(theirs, "renew", **given(OTHER))
        assert answer(theirs) == ["bob"] * 3
        # Nor does the first key get the stranger's.
        last = server.fork(theirs, code=code, writes="live")
        assert reason(last) == "credential"

        def heard(path):
            return [request for request in list(listener.requests) if request.path == path]

        eventually(lambda: heard("/hook") and heard("/v1/traces"))
        back_up(server, tmp_path / "copy")
        visitor = Visitor(server).sign_in()
        shown = [visitor.open("/runs").source.encode()]
        for each in server.items("/v1/runs"):
            shown.append(visitor.show(each).source.encode())
            for view in ("", "/events", "/steps", "/calls", "/export"):
                shown.append(server.request("GET", f"/v1/runs/{each['id']}{view}").body)
        server.kill()
        assert sql(server, "SELECT encrypted FROM credentials")
        assert not holds_a_token(all_stored(server))
        files = [path for path in tmp_path.rglob("*") if path.is_file()]
        sent = [*model.requests, *tools.requests, *listener.requests]
        assert all(map(holds_a_token, map(str.encode, spellings(FIRST))))
        assert not [path for path in files if holds_a_token(path.read_bytes())]
        assert not [data for data in shown if holds_a_token(data)]
        assert not [each for each in sent if holds_a_token(each.body + bytes(each.headers))]
        assert not elsewhere.requests


def test_credentials_are_checked_renewed_and_erased(serve, model, shop):
    once = {"identity": ["order"], "identity_scope": "project"}
    order = {"type": "object", "properties": {"order": {}}}
    server = serve(
        tools={
            "orders": shop.tool("orders", method="GET"),
            "pay": shop.tool("pay", parameters=order, **once),
        },
        credential_retention_seconds=0,
    )
    for bad, field in [
        ({"credentials": [FIRST]}, "credentials"),
        ({"credentials": {FIRST: FIRST}}, "credentials"),
        (given("short"), "credentials.user_token"),
        (given(f"{CORE}\r\nX-Other: 1"), "credentials.user_token"),
        ({"subject": ""}, "subject"),
    ]:
        for path in ("/v1/runs", "/v1/runs?dry_run=true"):
            refused = server.request("POST", path, {"script": ["1"], **bad})
            assert refusal(refused) == (400, "invalid_field")
            assert refused.json["field"] == field and not holds_a_token(refused.body)

    # A repeated request is the same one with a newer token. Each subject has its own writes.
    paying = {"script": ["final_answer(pay(order=1)['user'])"], "agent": {"tools": ["pay"]}}
    path, key = f"/v1/runs?wait={PATIENCE}", {"Idempotency-Key": "one"}
    first, again = (
        server.request("POST", path, paying | given(token) | {"subject": "ann"}, key).json
        for token in (FIRST, SECOND)
    )
    assert first["id"] == again["id"]
    assert answer(server.run(**paying, **given(SECOND), subject="ann")) == "ann"
    assert answer(server.run(**paying, **given(OTHER), subject="bob")) == "bob"
    assert shop.paid == ["ann", "bob"]
    changed = server.request("POST", f"/v1/runs/{first['id']}/fork", {"subject": "bob"})
    assert changed.status == 400

    eventually(lambda: not sql(server, "SELECT run FROM credentials"))
    fork = server.fork(first, code="pay(order=2)", writes="live")
    assert "lacks" in fork["waiting"]["message"]
    assert "No other was supplied" in server.decide(fork, "reject")["error"]["message"]
    fork = server.fork(
        first, code="final_answer(pay(order=2)['user'])", writes="live", **given(FIRST)
    )
    assert answer(fork) == "ann" and shop.paid == ["ann", "bob", "ann"]

    # A renewal for a sub-agent serves its parent too.
    inner = model.task(block("final_answer(orders()['user'])"))
    agent = {"tools": ["orders"], "agents": [{"name": "clerk", "tools": ["orders"]}]}
    run = server.script(f"final_answer([clerk('{inner}'), orders()['user']])", **agent)
    below = run["sub_agent_waiting"]
    assert below["waiting"]["reason"] == "credential"
    server.env["THE_TOKEN"] = OTHER
    assert server.cli("decide", run["id"], "renew", "--credential", "user_token=THE_TOKEN").stdout
    assert answer(server.wait(run)) == ["bob", "bob"]

    # Another key cannot run its own code with them.
    run = server.run(interactive=True, agent={"tools": ["orders"]}, **given(FIRST))
    body = {"id": run["waiting"]["id"], "decision": "run", "code": "orders()"}
    stranger = make_key(server, "stranger", "admin")
    refused = server.request("POST", f"/v1/runs/{run['id']}/decisions", body, key=stranger)
    assert refusal(refused) == (403, "forbidden")
    server.decide(run, "run", code="orders()['user']")
    assert server.steps(run)[-1]["result"] == "ann"

    # A token that is chosen to be costly to search for cuts the reply short instead.
    shop.pages["/orders"] = lambda visit: visit.respond("a" * 60000)
    costly = server.run(script=["orders()"], agent={"tools": ["orders"]}, **given("a" * 8000 + "b"))
    assert answer(costly).endswith("a[secret]")


def test_a_backup_has_neither_credentials_nor_their_key(serve, shop, tmp_path):
    server = serve(tools={"orders": shop.tool("orders", method="GET")})
    body = {"agent": {"tools": ["orders"]}, **given(FIRST)}
    run = server.run(interactive=True, **body)
    schedule = {"cron": "@yearly", "run": {"script": ["orders()"], **body}}
    assert server.request("PUT", "/v1/schedules/yearly", schedule).status in (200, 201)
    back_up(server, tmp_path / "copy")
    assert not list((tmp_path / "copy").rglob("credentials.key"))
    stored = sql(server, "SELECT encrypted FROM credentials")
    copied = (tmp_path / "copy/reprise.db").read_bytes()
    assert len(stored) == 2 and not [text for (text,) in stored if text[:40].encode() in copied]

    # Without their key, they are missing.
    (server.data / "credentials.key").unlink()
    crash(server)
    assert reason(server.decide(server.wait(run), "run", code="orders()")) == "credential"

    put_back(server, tmp_path / "copy")
    asked = server.start().post(f"/v1/schedules/yearly/run?wait={PATIENCE}", None, 201)
    assert reason(asked) == "credential"


def test_the_operators_token_is_fetched_when_it_is_needed(serve, shop):
    issued = []

    def issue(visit):
        if (
            visit.headers["Authorization"]
            != f"Basic {base64.b64encode(b'app:pass%2Fword').decode()}"
        ):
            return visit.respond({"error": "invalid_client"}, 401)
        assert visit.received.body == b"grant_type=client_credentials&scope=a%20b"
        issued.append(f"{CORE}-{len(issued)}")
        shop.users = {issued[-1]: f"app {len(issued)}"}
        return visit.respond({"access_token": issued[-1], "expires_in": 3600})

    shop.pages["/token"] = issue
    client = {"token_url": f"{shop.url}/token", "client_id": "app", "scope": "a b"}
    as_app = {"Authorization": {"credential": "app", "prefix": "Bearer "}}
    server = serve(
        oauth_clients={
            "app": client | {"client_secret": "pass/word"},
            "wrong": client | {"client_secret": "not-the-password"},
        },
        tools={
            "pay": shop.tool("pay", headers=as_app),
            "barred": shop.tool("pay", headers={"X-Token": {"credential": "wrong"}}),
        },
        mcp_servers={"desk": shop.tool("mcp", headers=as_app)},
        secrets={"TOKEN": {"value": {"credential": "app"}, "hosts": [shop.host]}},
        policy_ceiling={"allow_hosts": [shop.host]},
    )
    agent = {"tools": ["pay", "barred", "desk"], "secrets": ["TOKEN"]}
    agent["policy"] = {"allow_hosts": [shop.host]}
    run = server.run(interactive=True, agent=agent, credentials={"wrong": "the-run's-own"})
    run = server.decide(run, "run", code=f"{FETCH}{CAUGHT}found = [pay(n=1), who()]")
    assert len(issued) == 1
    mine = "{'Authorization': 'Bearer ' + os.environ['TOKEN']}"
    for code in ("pay(n=2)", "who()", f"json.loads(fetch('{shop.url}/', headers={mine})[1])"):
        shop.users = {}
        run = server.decide(run, "run", code=f"found.append({code})")
    server.decide(run, "run", code="[*found, caught(barred)]")
    *found, barred = server.steps(run)[-1]["result"]
    users = [each.get("user") or each["users"][1] for each in found]
    assert users == ["app 1", "app 1", "app 2", "app 3", "app 4"]
    assert shop.paid == ["app 1", "app 2"] and not holds_a_token(json.dumps(found).encode())
    assert barred[0] == "tool_unreachable" and "invalid_client" in barred[1]


def test_a_batch_of_retries_takes_new_tokens_by_subject(serve, shop):
    server = serve(tools={"pay": shop.tool("pay")}, credential_retention_seconds=0)
    shop.pages["/pay"] = lambda visit: visit.respond({}, 403)
    body = {"script": ["final_answer(pay()['user'])"], "agent": {"tools": ["pay"]}}
    runs = [server.run(**body, **given(FIRST), subject=name) for name in ("ann", "bob", "eve")]
    slow = [server.run(**body, **given(FIRST), subject="ann")["id"] for _ in range(2)]
    shop.pages["/pay"] = lambda visit: visit.respond(
        {"user": shop.users[visit.headers["Authorization"].removeprefix("Bearer ")]}
    )
    tokens = {"ann": {"user_token": SECOND}, "bob": {"user_token": OTHER}}
    ids = [run["id"] for run in runs]
    refused = server.request("POST", "/v1/retries", {"runs": ids, "credentials": {"ann": SECOND}})
    assert refusal(refused) == (400, "invalid_field") and not holds_a_token(refused.body)

    started = server.request(
        "POST", "/v1/retries", {"runs": ids, "credentials": tokens, "rate": 99}
    )
    batch = f"/v1/retries/{started.json['id']}"
    eventually(lambda: server.get(batch)["status"] == "finished")
    ann, bob, eve = (server.post(f"/v1/runs/{id}/retry?wait={PATIENCE}", {}, 201) for id in ids)
    assert (answer(ann), answer(bob), reason(eve)) == ("ann", "bob", "credential")
    assert server.get(batch)["departed"] == 1
    eve_failed = server.decide(eve, "reject")
    again = server.post(f"/v1/runs/{eve_failed['id']}/retry?wait={PATIENCE}", given(OTHER), 201)
    assert again["waiting"]["cause"] == "stopped_before"

    # Another key's tokens for the same runs take nobody's place.
    batch = {"runs": slow, "credentials": tokens, "rate": 0.001}
    server.post("/v1/retries", batch, 201)
    other = holding(server, make_key(server, "other", "run"))
    other.post("/v1/retries", batch | {"credentials": {"ann": tokens["bob"]}}, 201)
    for id in slow:
        assert answer(server.post(f"/v1/runs/{id}/retry?wait={PATIENCE}", {}, 201)) == "ann"
    server.stop()
    files = (path for path in server.directory.rglob("*") if path.is_file())
    assert not any(holds_a_token(path.read_bytes()) for path in files)
    assert not holds_a_token(all_stored(server))
    assert not sql(
        server,
        "SELECT * FROM credentials WHERE run LIKE 'retry%' AND run NOT LIKE '% by other'",
    )
