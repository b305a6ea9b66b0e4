"""Webhooks, as the reference library verifies them."""

import base64
import contextlib
import socket
import sqlite3
import subprocess
import threading

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from tests.support.access import member
from tests.support.server import BINARY, PATIENCE, ROOT, eventually
from tests.support.services import Tools

SECRET, NEWER, OTHER = (f"whsec_{base64.b64encode(bytes([n]) * 32).decode()}" for n in (1, 2, 3))


def verified(request, secret=SECRET):
    return Webhook(secret).verify(request.body, dict(request.headers))


def hook(tools, name, **extra):
    return {"url": f"{tools.url}/{name}", "secret": SECRET} | extra


def settle(server):
    """Returns when the outbox is empty, so that nothing more can arrive."""
    eventually(lambda: b"\nreprise_webhook_backlog 0\n" in server.request("GET", "/metrics").body)


def test_each_rest_of_a_run_is_announced_once_to_those_who_want_it(serve, tools):
    server = serve(
        env={"HOOK": NEWER},
        webhooks={
            "all": hook(tools, "all", secret=[SECRET, {"env": "HOOK"}]),
            "failures": hook(tools, "failures", events=["run.failed"], projects=["default"]),
            "elsewhere": hook(tools, "elsewhere", projects=["other"]),
        },
    )
    good = server.run(script=["final_answer(1)"], metadata={"ticket": "T-☃"})
    bad = server.script("1 / 0")
    held = server.script("1", policy={"approval": "every_step"})
    server.cancel(held)
    settle(server)

    requests = tools.received("all")
    messages = {message["type"]: message for message in map(verified, requests)}
    assert len({request.headers["webhook-id"] for request in requests}) == len(requests) == 4
    assert {name: message["data"]["id"] for name, message in messages.items()} == {
        "run.succeeded": good["id"],
        "run.failed": bad["id"],
        "run.waiting": held["id"],
        "run.cancelled": held["id"],
    }
    assert messages["run.succeeded"]["timestamp"] == good["finished_at"]
    assert messages["run.succeeded"]["data"]["metadata"] == {"ticket": "T-☃"}
    assert messages["run.failed"]["data"]["error_code"] == bad["error"]["code"]
    assert messages["run.waiting"]["data"]["waiting_id"] == held["waiting"]["id"]
    assert verified(requests[0], NEWER)
    with pytest.raises(WebhookVerificationError):
        verified(requests[0], OTHER)
    assert [verified(r)["type"] for r in tools.received("failures")] == ["run.failed"]
    assert not tools.received("elsewhere")


def test_a_message_arrives_after_its_receiver_and_the_server_were_down(serve):
    with Tools() as receiver, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = closed.getsockname()
        server = serve(
            webhooks={"a": {"url": f"http://127.0.0.1:{address[1]}/a", "secret": SECRET}}
        )
        run = server.script("1")
        eventually(lambda: "to be sent again" in server.log)
        server.kill()

        closed.listen()
        closed.settimeout(PATIENCE)
        server.start()
        receiver.process_request(*closed.accept())
        settle(server)
        (request,) = receiver.requests
    assert verified(request)["data"]["id"] == run["id"]
    assert request.headers["webhook-id"] in server.log


def test_a_project_s_webhook_hears_of_its_runs_alone_also_after_a_restart(serve, tools):
    server = serve(projects={"blue": {}}, webhooks={"a": hook(tools, "a", projects=["blue"])})
    key = server.post("/v1/keys", {"name": "b", "project": "blue", "scopes": ["admin"]}, 201)["key"]
    body = {"script": ["1"], "agent": {"policy": {"approval": "every_step"}}}
    run = server.request("POST", f"/v1/runs?wait={PATIENCE}", body, key=key).json
    server.script("1")
    settle(server)
    server.stop()
    server.start().request("POST", f"/v1/runs/{run['id']}/cancel?wait={PATIENCE}", key=key)
    settle(server)
    heard = [verified(request)["data"] for request in tools.requests]
    assert [(data["id"], data["project"], data["status"]) for data in heard] == [
        (run["id"], "blue", "waiting"),
        (run["id"], "blue", "cancelled"),
    ]
    assert server.request("GET", "/metrics", key=key).status == 403


def test_a_redirect_is_a_failure_and_410_is_final(serve, tools):
    def move_once(exchange):
        first = len(tools.received("moved")) == 1
        exchange.respond({}, 307 if first else 200, {"Location": f"{tools.url}/target"})

    tools.handlers = {"moved": move_once, "gone": lambda exchange: exchange.respond({}, 410)}
    server = serve(webhooks={name: hook(tools, name) for name in tools.handlers})
    server.script("1")
    settle(server)
    first, second = tools.received("moved")
    assert first.headers["webhook-id"] == second.headers["webhook-id"]
    assert verified(first) == verified(second)
    assert (len(tools.received("gone")), len(tools.received("target"))) == (1, 0)


def test_a_receiver_that_hangs_gets_eight_at_once_and_holds_up_no_other(serve, tools):
    release = threading.Event()
    tools.handlers["slow"] = lambda exchange: (release.wait(PATIENCE), exchange.respond({}))
    server = serve(webhooks={name: hook(tools, name) for name in ("slow", "quick")})
    body = {"script": ["1"], "agent": {"policy": {"approval": "every_step"}}}
    runs = {server.submit(**body)["id"] for _ in range(10)}
    eventually(lambda: len(tools.received("quick")) == 10 and len(tools.received("slow")) >= 8)
    assert len(tools.received("slow")) == 8 or "to be sent again" in server.log
    release.set()
    settle(server)
    assert {verified(request)["data"]["id"] for request in tools.received("slow")} == runs


class Hanging(Tools):
    """Answers nothing under /slow until `release` is set."""

    def __init__(self):
        super().__init__()
        self.release = threading.Event()
        self.host = f"127.0.0.1:{self.server_port}"

    def answer(self, exchange):
        if exchange.path.startswith("/slow"):
            self.release.wait(PATIENCE)
        exchange.respond({})


def announce(client, *urls):
    """Makes a message for each URL. The runs need no sandbox, as they only wait for a step."""
    for url in urls:
        client.run(interactive=True, webhook={"name": "own", "url": url})


def test_hung_receivers_hold_up_no_other_project_host_or_url(serve, tools):
    with Hanging() as one, Hanging() as many:
        hosts = [one.host, many.host, f"127.0.0.1:{tools.server_port}"]
        own = {"secret": SECRET, "allow_hosts": hosts}
        server = serve(projects={"blue": {}}, webhooks={"own": own})
        announce(server, *[f"{one.url}/slow"] * 20, *(f"{many.url}/slow/{n}" for n in range(60)))
        announce(server, f"{one.url}/quick", f"{tools.url}/quick")
        announce(member(server, "blue"), f"{many.url}/quick")
        eventually(lambda: all(receiver.received("quick") for receiver in (one, many, tools)))
        assert "to be sent again" not in server.log
        assert len(one.received("slow")) <= 8 and len(many.requests) <= 256 // 6 + 2
        one.release.set()
        many.release.set()
        settle(server)
    ids = [request.headers["webhook-id"] for request in one.requests + many.requests]
    assert len(set(ids)) == len(ids) == 82


def test_a_project_whose_receivers_all_hang_leaves_room_for_another(serve, tools):
    with Hanging() as hung:
        hooks = {f"h{n}": hook(hung, "slow", projects=["default"]) for n in range(100)}
        hooks["blue"] = hook(tools, "quick", projects=["blue"])
        server = serve(projects={"blue": {}}, webhooks=hooks)
        server.run(interactive=True)
        server.run(interactive=True)
        eventually(lambda: len(hung.requests) > 100)
        member(server, "blue").run(interactive=True)
        eventually(lambda: tools.requests)
        assert len(hung.requests) <= 128 and "to be sent again" not in server.log
        hung.release.set()
        settle(server)
    assert len(hung.requests) == 200


def test_messages_that_version_1_stored_are_delivered_apart(serve, tools, tmp_path):
    directory = tmp_path / "server0"
    directory.mkdir()
    [archive] = ROOT.glob("tests/**/database-1.tar.gz")
    subprocess.run(["tar", "-C", directory, "-xf", archive], check=True)
    with Hanging() as hung:
        rows = [("own", f"{hung.url}/slow/{n}") for n in range(60)]
        rows += [("own", f"{tools.url}/own"), ("fixed", ""), ("removed", "")]
        with contextlib.closing(sqlite3.connect(next(directory.rglob("reprise.db")))) as db, db:
            db.executemany(
                "INSERT INTO outbox SELECT ?1, min(id), ?2, ?3, '{}', 0, ?1 FROM runs",
                [(n, *row) for n, row in enumerate(rows)],
            )
        own = {"secret": SECRET, "allow_hosts": [hung.host, f"127.0.0.1:{tools.server_port}"]}
        server = serve(webhooks={"own": own, "fixed": hook(tools, "fixed")})
        eventually(lambda: tools.received("own") and tools.received("fixed"))
        assert "to be sent again" not in server.log
        hung.release.set()
        settle(server)
    assert len(hung.requests) == 60


def test_a_run_s_own_url_obeys_the_address_rules(serve, tools):
    server = serve(
        webhooks={
            "named": {"secret": SECRET, "allow_hosts": [f"127.0.0.1:{tools.server_port}"]},
            "public": {"secret": SECRET, "allow_hosts": ["*"]},
            "foreign": {"secret": SECRET, "allow_hosts": ["*"], "projects": ["other"]},
        }
    )
    run = server.run(script=["1"], webhook={"name": "named", "url": f"{tools.url}/own"})
    server.replay(run)
    server.script("1")
    settle(server)
    assert [verified(request)["data"]["id"] for request in tools.requests] == [run["id"]]

    server.run(script=["1"], webhook={"name": "public", "url": f"{tools.url}/private"})
    eventually(lambda: "its address is not public" in server.log)
    assert not tools.received("private")

    for name, url, field in [
        ("named", f"http://localhost:{tools.server_port}/", "webhook.url"),
        ("public", "not a URL", "webhook.url"),
        ("foreign", tools.url, "webhook.name"),
        ("missing", tools.url, "webhook.name"),
    ]:
        body = {"script": ["1"], "webhook": {"name": name, "url": url}}
        assert server.post("/v1/runs", body, 400)["field"] == field


@pytest.mark.parametrize(
    ("entry", "field"),
    [
        ('"allow_hosts": [], "secret": "whsec_c2hvcnQ="', "secret"),
        ('"allow_hosts": []', "secret"),
        (f'"secret": "{SECRET}"', "url"),
        (f'"allow_hosts": [], "secret": "{SECRET}", "events": ["run.ended"]', "events"),
    ],
)
def test_a_bad_entry_is_named(tmp_path, entry, field):
    config = tmp_path / "config.json"
    config.write_text('{"webhooks": {"a": {' + entry + "}}}")
    command = [BINARY, "serve", "--config", config, "--data", tmp_path, "--listen", "127.0.0.1:0"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=False)
    assert done.returncode != 0
    assert f"webhooks.a.{field}" in done.stderr
