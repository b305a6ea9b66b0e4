"""One project's large or slow work and another's, and what may happen while work is off the loop.
Nothing here is timed: what is slow is held until the test lets it go."""

import contextlib
import json
import select
import signal
import socket
import threading
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from http.client import HTTPResponse

import pytest

from tests.support.access import make_key, member, refusal
from tests.support.exports import export_of
from tests.support.rows import commits_held
from tests.support.server import KEY, PATIENCE, eventually
from tests.support.services import block
from tests.support.site import FETCH, Site

PROJECTS = {name: {"models": ["default"]} for name in ("red", "blue")}
LARGE = 300_000


def send(server, stack, line, body=b"", key=KEY, length=None):
    stream = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), PATIENCE))
    head = f"{line} HTTP/1.1\r\nAuthorization: Bearer {key}\r\n"
    stream.sendall(f"{head}Content-Length: {length or len(body)}\r\n\r\n".encode() + body)
    return stream


def reply_to(stream):
    with HTTPResponse(stream) as reply:
        reply.begin()
        return reply.status, json.loads(reply.read())


def test_projects_take_turns_at_a_model(serve, model):
    server = serve(projects=PROJECTS, models={"default": model.config(max_concurrency=1)})
    red, blue = member(server, "red"), member(server, "blue")
    release = threading.Event()
    answer = block("final_answer(1)")
    tasks = [
        model.task(lambda asked: release.wait(PATIENCE) and asked.say(answer)) for _ in range(7)
    ]
    runs = []
    for client, task in zip([red] * 6 + [blue], tasks, strict=True):
        runs.append((client, client.submit(task=task)))
        eventually(lambda: runs[-1][0].get(f"/v1/runs/{runs[-1][1]['id']}")["status"] == "running")
    # By the end of this one, those before it have asked.
    assert blue.script("final_answer(1)")["answer"] == 1
    release.set()
    assert [client.wait(run)["answer"] for client, run in runs] == [1] * 7
    assert [tasks[-1].encode() in asked.body for asked in model.requests].index(True) <= 2


def test_a_project_that_fills_the_room_for_bodies_shuts_no_other_out(serve):
    server = serve(projects=PROJECTS)
    red, blue = member(server, "red"), member(server, "blue")
    size = 16 << 20
    with contextlib.ExitStack() as stack:
        streams = [
            send(server, stack, "POST /v1/files", bytes(size - 1), red.key, size) for _ in range(17)
        ]
        assert b"server_busy" in select.select(streams, [], [], PATIENCE)[0][0].recv(999)
        assert blue.request("POST", "/v1/files", bytes(size)).status == 201


def test_a_project_that_fills_the_room_for_imports_shuts_no_other_out(serve):
    source, server = serve(), serve(projects=PROJECTS)
    red, blue = member(server, "red"), member(server, "blue")
    export = export_of(source, source.script("final_answer(1)"))
    with ThreadPoolExecutor(9) as clients:
        with commits_held(server):
            sent = [clients.submit(red.request, "POST", "/v1/imports", export) for _ in range(9)]
            (first,) = wait(sent, PATIENCE, FIRST_COMPLETED).done
            assert refusal(first.result()) == (429, "too_many_imports")
            assert blue.request("POST", "/v1/imports", b"{}\n").status == 400
        assert sorted(each.result().status for each in sent) == [200] * 7 + [201, 429]


def test_only_routes_that_need_one_take_a_large_body(server):
    run = server.run(script=["final_answer(len(x))"], variables={"x": "a" * LARGE})
    assert run["answer"] == LARGE
    for path in "/v1/keys", "/v1/uploads", f"/v1/runs/{run['id']}/findings", "/sign-out":
        response = server.request("POST", path, {"text": "a" * LARGE})
        assert response.status == 413
        assert b"at most 256 KiB" in response.body
    for path in "/v1/runs", "/v1/chat/completions", f"/v1/runs/{run['id']}/fork":
        assert refusal(server.request("POST", path, b"[" + b"0," * LARGE)) == (400, "invalid_json")


def test_no_wait_misses_the_end_of_its_run(server):
    """A wait that missed it would outlast the client's patience."""
    with contextlib.ExitStack() as stack:
        for _ in range(5):
            path = f"/v1/runs/{server.submit(script=['final_answer(1)'])['id']}"
            waits = [send(server, stack, f"GET {path}?wait=3600")]
            while not select.select(waits[:1], [], [], 0.001)[0] and len(waits) < 100:
                waits.append(send(server, stack, f"GET {path}?wait=3600"))
            assert {reply_to(stream)[1]["status"] for stream in waits} == {"succeeded"}


@pytest.mark.parametrize("line", ["GET {}", "GET {}?wait=3600", "POST {}/cancel"])
def test_a_client_that_has_closed_its_sending_half_is_answered(server, line):
    run = server.submit(script=["import time; time.sleep(25)"])
    with contextlib.ExitStack() as stack:
        stream = send(server, stack, line.format(f"/v1/runs/{run['id']}"))
        stream.shutdown(socket.SHUT_WR)
        status, body = reply_to(stream)
    assert (status, body["id"]) == (200, run["id"])
    assert server.cancel(run)["status"] == "cancelled"


def test_keys_and_their_revocation_outlast_a_restart(server):
    kept, revoked = make_key(server, "kept", "read"), make_key(server, "gone", "read")
    assert server.request("DELETE", "/v1/keys/gone").status == 200
    for _ in range(2):
        assert server.request("GET", "/v1/runs", key=kept).status == 200
        assert "revoked" in server.request("GET", "/v1/runs", key=revoked).json["detail"]
        server.stop()
        server.start()


def test_a_chat_whose_run_ends_as_the_server_drains_is_answered(serve, model):
    server = serve(drain_seconds=PATIENCE)
    release = threading.Event()
    task = model.task(lambda asked: release.wait(PATIENCE) and asked.say(block("final_answer(7)")))
    assert server.request("PUT", "/v1/agents/clerk", {}).status == 200
    chat = {"model": "clerk", "messages": [{"role": "user", "content": task}]}
    with contextlib.ExitStack() as stack:
        stream = send(server, stack, "POST /v1/chat/completions", json.dumps(chat).encode())
        eventually(lambda: model.requests)
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: "draining" in server.log)
        release.set()
        assert reply_to(stream)[1]["choices"][0]["message"]["content"] == "7"
    assert server.process.wait(PATIENCE) == 0


def test_a_run_may_be_cancelled_while_a_large_reply_is_scrubbed(serve):
    with Site() as site:
        sent = threading.Event()
        # Every byte looks like the start of the secret, which makes scrubbing slow.
        site.pages["/"] = lambda visit: (visit.respond(b"a" * 500_000), sent.set())
        secrets = {"TOKEN": {"value": "a" * 30 + "b", "hosts": [site.host]}}
        server = serve(secrets=secrets, policy_ceiling={"allow_hosts": [site.host]})
        run = server.submit(
            script=[f"{FETCH}\nimport time\nfetch('{site.url}/')\ntime.sleep(25)"],
            agent={"policy": {"allow_hosts": [site.host]}},
        )
        assert sent.wait(PATIENCE)
        assert server.cancel(run)["status"] == "cancelled"
        assert server.get(f"/v1/runs/{run['id']}/verification")["valid"]
