"""The routes of docs/reference/api/http.md, and what becomes of bad requests."""

import http.client
import json
import select
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

import pytest

from tests.support.server import KEY, PATIENCE, Response, Server, eventually
from tests.support.services import block

MIB = 1024 * 1024
MAX_BODY = 16 * MIB
FOREVER = "import time\ntime.sleep(3600)"
NO_RUN = "run_" + "0" * 26
AUTHORIZATION = f"Authorization: Bearer {KEY}\r\n"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """One server for the tests of bad requests. A run is under way throughout, and must last."""
    server = Server(tmp_path_factory.mktemp("shared")).start()
    try:
        bystander = server.submit(script=[FOREVER], agent={"policy": {"step_wall_seconds": 300}})
        yield server
        assert status_of(server, bystander) == "running"
        assert server.script("final_answer(6 * 7)")["answer"] == 42
    finally:
        server.stop()


@pytest.fixture
def held(gate):
    """A model's reply that waits for the gate."""
    return lambda reply: (gate.wait(PATIENCE), reply.say(block("final_answer('through')")))


def status_of(server, run):
    return server.get(f"/v1/runs/{run['id']}")["status"]


def problem(response, status, code, field=None):
    """Checks a problem document, and returns its detail."""
    assert response.status == status, response.body
    assert response.headers["Content-Type"] == "application/problem+json"
    document = response.json
    assert (document["status"], document["code"]) == (status, code), document
    assert document["type"] == "about:blank"
    assert document["title"]
    assert field is None or document["field"] == field
    return document["detail"]


def send(server, text):
    connection = socket.create_connection(("127.0.0.1", server.port), PATIENCE)
    connection.sendall(text.encode())
    return connection


def receive(connection):
    with connection:
        response = http.client.HTTPResponse(connection)
        response.begin()
        return Response(response.status, response.headers, response.read())


def hold(server, run):
    """Opens a long poll, and returns once the server has read it."""
    connection = send(server, f"GET /v1/runs/{run['id']}?wait=3600 HTTP/1.1\r\n{AUTHORIZATION}\r\n")
    server.get("/healthz")
    assert not select.select([connection], [], [], 0)[0]
    return connection


def test_create_and_get(server, model):
    task = model.task(block("print('one')"), block("final_answer(month)"))
    metadata = {"ticket": "T-17", "tags": ["é", None]}
    body = {"task": task, "variables": {"month": "2026-11"}, "metadata": metadata}
    created = server.request("POST", "/v1/runs", body)
    assert created.status == 201
    assert created.headers["Content-Type"] == "application/json"
    assert created.headers["Location"] == f"/v1/runs/{created.json['id']}"

    run = server.wait(created.json)
    assert run == server.get(created.headers["Location"])
    assert (run["status"], run["answer"], run["error"]) == ("succeeded", "2026-11", None)
    assert (run["task"], run["metadata"], run["author"]) == (task, metadata, "admin")
    assert run["step_count"] == 2
    assert (run["usage"]["input_tokens"], run["usage"]["output_tokens"]) == (200, 20)
    began, ended = (
        datetime.strptime(run[name], "%Y-%m-%dT%H:%M:%S.%f%z")
        for name in ("created_at", "finished_at")
    )
    assert began <= ended
    first, second = server.steps(run)
    assert (first["number"], first["stdout"], first["final"]) == (1, "one\n", False)
    assert (second["model_output"], second["final"]) == (block("final_answer(month)"), True)


def test_a_script_needs_no_model(server, model):
    run = server.script("x = 20", "x * 2 + 2")
    assert (run["status"], run["answer"], run["task"]) == ("succeeded", 42, None)
    failed = server.script("x = 1", "x / 0", "final_answer('not reached')")
    assert (failed["status"], failed["error"]["step"], failed["step_count"]) == ("failed", 2, 2)
    assert server.steps(failed)[1]["error"]["type"] == "ZeroDivisionError"
    assert not model.requests


def test_values_keep_every_digit_and_character(server):
    values = {
        "big": [2**53 + 1, 10**15, -(10**40)],
        "floats": [0.30000000000000004, 1.0, 1e-320, 1.7976931348623157e308],
        "text": ["a\0b", "é\u2028😀"],
        "key\0": {},
    }
    run = server.run(script=["final_answer(v)"], variables={"v": values}, metadata=values)
    assert repr(run["answer"]) == repr(values)
    assert repr(run["metadata"]) == repr(values)


def test_listing_and_paging(server):
    runs = [server.script("1 / 0" if n % 3 == 0 else "1") for n in range(7)]
    newest_first = [run["id"] for run in reversed(runs)]
    assert newest_first == sorted(newest_first, reverse=True)
    assert server.get("/v1/runs?limit=7")["data"][0]["id"] == newest_first[0]

    page = server.get("/v1/runs?limit=3")
    assert [run["id"] for run in page["data"]] == newest_first[:3]
    server.script("'a newer run does not shift the pages'")
    page = server.get(f"/v1/runs?limit=3&cursor={page['next_cursor']}")
    assert [run["id"] for run in page["data"]] == newest_first[3:6]

    failed = server.items("/v1/runs?status=failed&limit=2")
    assert [run["id"] for run in failed] == newest_first[::3]
    assert server.get("/v1/runs?status=waiting") == {"data": [], "next_cursor": None}


def test_steps_calls_and_events_are_paged(server):
    run = server.script(*(f"lookup(key={n})" for n in range(5)), tools=["lookup"])
    assert [call["arguments"] for call in server.calls(run)] == [{"key": n} for n in range(5)]
    assert [step["number"] for step in server.steps(run)] == [1, 2, 3, 4, 5]
    for name in ("steps", "calls", "events"):
        path = f"/v1/runs/{run['id']}/{name}"
        whole = server.get(path)
        assert whole["next_cursor"] is None
        assert server.get(f"{path}?limit=2")["data"] == whole["data"][:2]
        assert server.items(f"{path}?limit=2") == whole["data"]
        problem(server.request("GET", f"{path}?cursor=x"), 400, "invalid_parameter", "cursor")


def test_wait(server, model, held, gate):
    run = server.post("/v1/runs?wait=0.05", {"task": model.task(held)}, 201)
    assert run["status"] in ("queued", "running")
    polls = [hold(server, run) for _ in range(5)]
    gate.set()
    assert [receive(poll).json["answer"] for poll in polls] == ["through"] * 5
    assert server.get(f"/v1/runs/{run['id']}?wait=99999999")["answer"] == "through"


def test_no_wake_up_is_lost(server):
    def ends(n):
        return server.wait(server.submit(script=[f"{n}"]))["answer"]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ends, range(24))) == list(range(24))


def test_an_abandoned_wait_is_released(server, model, held, gate):
    run = server.submit(task=model.task(held))
    eventually(lambda: model.requests)

    def sockets():
        """How many connections the server has not closed after their clients have."""
        rows = (line.split() for line in Path("/proc/net/tcp").read_text().splitlines())
        return sum(row[1].endswith(f":{server.port:04X}") and row[3] == "08" for row in rows)

    for _ in range(10):
        hold(server, run).close()
    eventually(lambda: sockets() == 0, 30)
    gate.set()
    assert server.wait(run)["answer"] == "through"


def test_cancel(serve, model, held):
    server = serve(max_active_runs=2)
    asking = server.submit(task=model.task(held))
    stepping = server.submit(script=["lookup()\n" + FOREVER], agent={"tools": ["lookup"]})
    queued = server.submit(script=["final_answer(1)"])
    eventually(lambda: model.requests and server.calls(stepping))
    assert status_of(server, queued) == "queued"

    for run in (queued, asking, stepping):
        poll = hold(server, run)
        cancelled = server.cancel(run)
        assert (cancelled["status"], cancelled["answer"]) == ("cancelled", None)
        assert receive(poll).json == cancelled == server.cancel(run)
    assert server.steps(queued) == []

    done = server.script("final_answer('the slots are free')")
    assert done["status"] == "succeeded"
    assert server.cancel(done) == done


def test_the_queue_survives_a_restart(serve, model, held, gate):
    server = serve(max_active_runs=1)
    first = server.submit(task=model.task(held))
    rest = [server.submit(script=[f"final_answer({n})"]) for n in range(3)]
    eventually(lambda: model.requests)
    assert [status_of(server, run) for run in rest] == ["queued"] * 3

    poll = hold(server, rest[0])
    server.stop()
    assert receive(poll).json["status"] == "queued"

    gate.set()
    server.start()
    ended = [server.wait(run) for run in (first, *rest)]
    assert [run["answer"] for run in ended] == ["through", 0, 1, 2]
    times = [run["finished_at"] for run in ended]
    assert times == sorted(times)


def test_a_second_signal_does_not_wait_for_a_write(server, tools, held):
    tools.handlers["charge"] = held
    server.submit(script=["charge(cents=1)"], agent={"tools": ["charge"]})
    eventually(lambda: tools.received("charge"))
    idle = send(server, "")
    server.get("/healthz")
    server.process.send_signal(signal.SIGTERM)
    eventually(lambda: "shutting down" in server.log)
    with pytest.raises(ConnectionRefusedError):
        server.get("/healthz")
    idle.sendall(b"GET /healthz HTTP/1.1\r\n\r\n")
    problem(receive(idle), 503, "shutting_down")

    process, server.process = server.process, None
    process.send_signal(signal.SIGINT)
    assert process.wait(PATIENCE) == 128 + signal.SIGINT


def test_idempotency_key(server):
    def post(path, body, key):
        return server.request("POST", f"{path}?wait={PATIENCE}", body, {"Idempotency-Key": key})

    body = {"script": ["1"]}
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda _: post("/v1/runs", body, "k" * 255), range(4)))
    assert {(reply.status, reply.json["id"]) for reply in replies} == {(201, replies[0].json["id"])}
    assert post("/v1/runs", {"script": ["2"]}, "k" * 255).status == 422
    for action in ("replay", "fork"):
        first, again = (
            post(f"{replies[0].headers['Location']}/{action}", None, action) for _ in range(2)
        )
        assert (first.status, first.json["kind"]) == (201, action)
        assert first.headers["Location"] == f"/v1/runs/{again.json['id']}"
    for key in ("", "k" * 256, "é", "a\tb"):
        problem(post("/v1/runs", body, key), 400, "invalid_header", "Idempotency-Key")
    assert len(server.items("/v1/runs")) == 3


def test_a_dry_run_starts_nothing(server):
    run = server.script("charge(cents=5)", "1 / 0", tools=["charge"])
    plan = server.post(f"/v1/runs/{run['id']}/fork?dry_run=true", {"from_step": 1})
    assert plan["from_step"] == 1
    assert [write["arguments"] for write in plan["reusable"]] == [{"cents": 5}]
    assert len(server.items("/v1/runs")) == 1


def test_wait_ends_when_a_decision_is_needed(server):
    run = server.script("final_answer(1)", policy={"approval": "every_step"})
    assert run["status"] == "waiting"
    assert server.decide(run, "approve")["answer"] == 1
    stale = {"id": run["waiting"]["id"], "decision": "approve"}
    server.post(f"/v1/runs/{run['id']}/decisions", stale, 409)


def test_keys(shared):
    assert shared.request("GET", "/healthz", key=None).status == 200
    for key in (None, "wrong", KEY[:-1], KEY + "0", KEY.upper()):
        for method, path in (("GET", "/v1/runs"), ("POST", "/v1/runs"), ("GET", "/nothing")):
            response = shared.request(method, path, key=key)
            problem(response, 401, "unauthorized")
            assert response.headers["WWW-Authenticate"] == "Bearer"
    for value, status in ((f"bearer {KEY}", 200), (f"Basic {KEY}", 401), (KEY, 401)):
        assert shared.request("GET", "/v1/runs", headers={"Authorization": value}).status == status


def test_unknown_routes_and_methods(shared):
    for path in (
        "/v1",
        "//x/v1/runs",
        "/v1/runs/",
        "/v1/runs//steps",
        f"/v1/runs/{NO_RUN}/steps/1",
    ):
        problem(shared.request("GET", path), 404, "not_found")
    for method in ("PUT", "PATCH", "DELETE", "OPTIONS", "TRACE", "BREW"):
        response = shared.request(method, "/v1/runs")
        problem(response, 405, "method_not_allowed")
        assert response.headers["Allow"] == "GET, HEAD, POST"
    assert shared.request("GET", f"/v1/runs/{NO_RUN}/cancel").headers["Allow"] == "POST"


@pytest.mark.parametrize("run", [NO_RUN, "x", "..%2F..", "'%20OR%201--", "r" * 5000], ids=len)
def test_unknown_ids(shared, run):
    for suffix in ("", "?wait=3600", "/steps", "/calls", "/events"):
        problem(shared.request("GET", f"/v1/runs/{run}{suffix}"), 404, "not_found")
    for suffix in ("cancel", "replay", "fork", "fork?dry_run=true"):
        problem(shared.request("POST", f"/v1/runs/{run}/{suffix}"), 404, "not_found")
    decision = {"id": "x", "decision": "approve"}
    problem(shared.request("POST", f"/v1/runs/{run}/decisions", decision), 404, "not_found")


@pytest.mark.parametrize(
    ("request_line", "code", "field"),
    [
        ("GET /v1/runs?limt=1", "unknown_parameter", "limt"),
        ("GET /v1/runs?wait=1", "unknown_parameter", "wait"),
        ("GET /v1/runs?limit=0", "invalid_parameter", "limit"),
        ("GET /v1/runs?limit=1001", "invalid_parameter", "limit"),
        ("GET /v1/runs?limit=1&limit=1", "invalid_parameter", "limit"),
        ("GET /v1/runs?status=done", "invalid_parameter", "status"),
        ("GET /v1/runs?cursor=x", "invalid_parameter", "cursor"),
        ("GET /v1/runs/a%00b", "invalid_parameter", "id"),
        ("POST /v1/runs?wait=-1", "invalid_parameter", "wait"),
        ("POST /v1/runs?wait=nan", "invalid_parameter", "wait"),
        ("POST /v1/runs?dry_run=maybe", "invalid_parameter", "dry_run"),
    ],
)
def test_bad_parameters(shared, request_line, code, field):
    before = shared.items("/v1/runs")
    response = shared.request(*request_line.split(), {"script": ["1"]})
    assert field in problem(response, 400, code, field)
    assert len(shared.items("/v1/runs")) == len(before)


@pytest.mark.parametrize(
    ("body", "code", "field"),
    [
        (b'{"task": "cut', "invalid_json", None),
        (b'{"script": ["1"]} trailing', "invalid_json", None),
        (b'{"script": ["1"], "variables": {"x": NaN}}', "invalid_json", None),
        (b"task=form", "invalid_json", None),
        (b'{"task": "caf\xe9"}', "invalid_utf8", None),
        (b'{"metadata": ' + b"[" * 100_000, "json_too_deep", None),
        (b'{"script": ["1"], "script": ["2"]}', "duplicate_field", "script"),
        ([], "invalid_field", None),
        (None, "missing_field", "task"),
        ({}, "missing_field", "task"),
        ({"task": 5}, "invalid_field", "task"),
        ({"tsak": "x"}, "unknown_field", "tsak"),
        ({"script": "1"}, "invalid_field", "script"),
        ({"script": ["1"], "agent": {"policy": {"ram": 1}}}, "unknown_field", "agent.policy.ram"),
        ({"script": ["1"], "agent": {"max_steps": 0}}, "invalid_field", "agent.max_steps"),
        ({"script": ["1"], "agent": {"tools": ["none"]}}, "unknown_tool", "agent.tools"),
        ({"task": "x", "agent": {"model": "none"}}, "unknown_model", "agent.model"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_bad_bodies(shared, body, code, field):
    before = shared.items("/v1/runs")
    problem(shared.request("POST", "/v1/runs", body), 400, code, field)
    assert len(shared.items("/v1/runs")) == len(before)


def test_bodies_as_clients_send_them(shared):
    path = f"/v1/runs?wait={PATIENCE}"
    body = json.dumps({"script": ["'é'"]}, indent="\t", ensure_ascii=False).encode()
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    assert shared.request("POST", path, body, form).json["answer"] == "é"
    windows = b"\xef\xbb\xbf" + body.replace(b"\n", b"\r\n")
    assert shared.request("POST", path, windows).json["answer"] == "é"

    head = f"POST {path} HTTP/1.1\r\n{AUTHORIZATION}Transfer-Encoding: chunked\r\n"
    connection = send(shared, f"{head}Expect: 100-continue\r\n\r\n")
    assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    connection.sendall(b"".join(b"1\r\n%c\r\n" % byte for byte in body) + b"0\r\n\r\n")
    assert receive(connection).json["answer"] == "é"


def test_the_largest_body(shared):
    frame = b'{"script": ["len(v)"], "variables": {"v": "%s"}}'
    room = MAX_BODY - len(frame % b"")
    response = shared.request("POST", f"/v1/runs?wait={PATIENCE}", frame % (b"x" * room))
    assert response.json["answer"] == room
    response = shared.request("POST", "/v1/runs", frame % (b"x" * (room + 1)))
    assert "16 MiB" in problem(response, 413, "too_large")


@pytest.mark.parametrize(
    ("key", "status", "code"), [(KEY, 413, "too_large"), ("wrong", 401, "unauthorized")]
)
def test_oversized_bodies(shared, key, status, code):
    head = f"POST /v1/runs HTTP/1.1\r\nAuthorization: Bearer {key}\r\n"
    # Refused before any of the body is sent.
    for expect in ("", "Expect: 100-continue\r\n"):
        for length in (MAX_BODY + 1, 2**40):
            connection = send(shared, f"{head}{expect}Content-Length: {length}\r\n\r\n")
            problem(receive(connection), status, code)
    # A client that sends everything before it reads gets no broken pipe.
    for framing, piece in (
        (f"Content-Length: {40 * MIB}", b"x" * MIB),
        ("Transfer-Encoding: chunked", b"%x\r\n%s\r\n" % (MIB, b"x" * MIB)),
    ):
        connection = send(shared, f"{head}{framing}\r\n\r\n")
        for _ in range(40):
            connection.sendall(piece)
        problem(receive(connection), status, code)


def test_a_large_body_is_not_awaited_without_a_key(shared):
    connection = send(shared, f"POST /v1/runs HTTP/1.1\r\nContent-Length: {MIB}\r\n\r\n")
    problem(receive(connection), 401, "unauthorized")


def test_malformed_http(shared):
    post = f"POST /v1/runs HTTP/1.1\r\n{AUTHORIZATION}"
    for text in (
        "nonsense\r\n\r\n",
        "GET /healthz HTTP/1.1\r\nno colon\r\n\r\n",
        f"{post}Content-Length: -1\r\n\r\n",
        f"{post}Content-Length: 2\r\nExpect: miracles\r\n\r\n",
    ):
        problem(receive(send(shared, text)), 400, "invalid_request")
    response = shared.request("GET", "/healthz", headers={"Cookie": "x" * MIB})
    assert "headers" in problem(response, 413, "too_large")


def test_head_and_keep_alive(shared):
    connection = http.client.HTTPConnection("127.0.0.1", shared.port, timeout=PATIENCE)
    replies = []
    for method in ("HEAD", "GET", "HEAD", "GET"):
        connection.request(method, "/healthz")
        response = connection.getresponse()
        replies.append((response.headers["Content-Length"], response.read(), response.will_close))
    connection.close()
    assert replies == [("16", b"", False), ("16", b'{"status":"ok"}\n', False)] * 2
