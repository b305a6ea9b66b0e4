"""Which calls are the same, and picking up those that wait."""

import contextlib
import json
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.mcp_client import STATELESS, ask, begin, call, finish, message
from tests.support.rows import accept_events, refuse_events, sql
from tests.support.server import BINARY, KEY, PATIENCE, clean_environment, eventually
from tests.support.services import block

pytestmark = pytest.mark.shared_server


def test_a_second_call_is_new_and_a_key_makes_it_the_same(server, tools):
    session = call(server, "run_python", code="n = 0")["session"]
    step = {"code": "charge(1)\nn += 1\nn", "session": session}
    assert [call(server, "run_python", **step)["answer"] for _ in range(5)] == [1, 2, 3, 4, 5]
    keyed = [call(server, "run_python", **step, idempotency_key="k") for _ in range(2)]
    assert [(each["answer"], each["repeated"]) for each in keyed] == [(6, False), (6, True)]
    other = call(server, "run_python", code="charge(2)", session=session, idempotency_key="k")
    assert "idempotency_key_reused" in other["text"]
    assert len(tools.received("charge")) == 6
    assert call(server, "get_result", run=session, step=3)["answer"] == 2
    assert "only 7 steps" in call(server, "get_result", run=session, step=8)["text"]
    call(server, "stop_run", run=session)
    assert "session_ended" in call(server, "run_python", **step)["text"]
    assert "only 7 steps" in call(server, "get_result", run=session, step=8)["text"]


def test_calls_at_once_in_one_session_each_get_their_own_step(server):
    session = call(server, "run_python", code="pass")["session"]
    sent = [begin(server, "run_python", code=f"{n} * 2", session=session) for n in range(6)]
    keyed = [
        begin(server, "run_python", code="-1", session=session, idempotency_key="many")
        for _ in range(4)
    ]
    assert [finish(each)["answer"] for each in sent] == [0, 2, 4, 6, 8, 10]
    assert len({finish(each)["step"] for each in keyed}) == 1
    assert len(server.steps({"id": session})) == 8
    call(server, "stop_run", run=session)


def test_calls_sent_again_after_a_kill_write_once(serve, model, tools, lookup_gate):
    server = serve()
    server.request("PUT", "/v1/agents/clerk", {"tools": ["charge", "lookup"]})
    task = model.task(block("charge(1)\nlookup()\nfinal_answer('billed')"))
    session = call(server, "run_python", code="kept = 41")["session"]
    calls = [
        ("agent_clerk", {"task": task}),
        ("run_python", {"code": "charge(2)\nlookup()\nkept + 1", "session": session}),
        ("run_python", {"code": "charge(3)\nlookup()"}),
    ]
    cut = [begin(server, tool, STATELESS, **arguments) for tool, arguments in calls]
    eventually(lambda: len(tools.received("lookup")) == 3)
    server.kill()
    lookup_gate.set()
    for connection in cut:
        connection.close()
    server.start()
    results = [call(server, tool, **arguments) for tool, arguments in calls]
    assert [(each["answer"], each["repeated"]) for each in results] == [
        ("billed", True),
        (42, True),
        (1, True),
    ]
    assert sorted(request.json["cents"] for request in tools.received("charge")) == [1, 2, 3]
    assert not call(server, "agent_clerk", task=task)["repeated"]
    assert len(tools.received("charge")) == 4

    lookup_gate.clear()
    held = begin(server, "run_python", STATELESS, **calls[1][1])
    eventually(lambda: len(tools.received("charge")) == 5)
    server.stop()
    assert held.getresponse().status == 503
    held.close()
    lookup_gate.set()
    assert call(server.start(), "run_python", **calls[1][1])["repeated"]
    assert len(tools.received("charge")) == 5


def test_a_call_that_was_stored_but_never_sent_is_sent_once(serve, tools):
    """The server dies between the two, and another call then takes the step that it meant to be."""
    server = serve()
    session = call(server, "run_python", code="pass", idempotency_key="first")["session"]
    server.stop()
    refuse_events(server)
    lost = {"code": "charge(1)\n'mine'", "session": session}
    with contextlib.closing(begin(server.start(), "run_python", **lost)):
        eventually(lambda: sql(server, "SELECT 1 FROM mcp_calls WHERE step = 2"))
        server.kill()
    accept_events(server)
    assert call(server.start(), "run_python", code="'other'", session=session)["step"] == 2
    again = call(server, "run_python", **lost)
    assert (again["answer"], again["step"], again["repeated"]) == ("mine", 3, False)
    assert len(tools.received("charge")) == 1


def test_a_call_whose_client_died_behind_the_bridge_writes_once(server, tools, lookup_gate):
    arguments = {"code": "charge(1)\nlookup()", "wait_seconds": PATIENCE}
    params = {"name": "run_python", "arguments": arguments}
    env = clean_environment(REPRISE_URL=server.url, REPRISE_API_KEY=KEY)
    with subprocess.Popen([BINARY, "mcp"], stdin=subprocess.PIPE, env=env, text=True) as bridge:
        print(json.dumps(message("tools/call", params)[0]), file=bridge.stdin, flush=True)
        eventually(lambda: tools.received("lookup"))
    lookup_gate.set()
    again = call(server, "run_python", **arguments)
    assert again["repeated"] and len(tools.received("charge")) == 1
    call(server, "stop_run", run=again["run"])


def test_a_cancelled_step_leaves_its_session_unless_it_waits(server, model, tools, lookup_gate):
    def cancel(code, once):
        params = {"name": "run_python", "arguments": {"code": code, "session": session}}
        params["arguments"]["wait_seconds"] = 3600
        notice = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}}
        with ThreadPoolExecutor() as pool:
            held = pool.submit(post, message("tools/call", params)[0])
            eventually(once)
            assert post(notice).status == 202
            assert held.result().json["error"]["code"] == -32800

    def post(body):
        return server.request("POST", "/mcp?python_agent=sleepy", body, {"Mcp-Session-Id": "s"})

    def waiting():
        return server.get(f"/v1/runs/{session}")["waiting"] or {}

    helper = {"name": "helper", "tools": ["charge", "lookup"]}
    agent = {"tools": ["charge", "lookup", "sleep"], "agents": [helper]}
    server.request("PUT", "/v1/agents/sleepy", agent)
    session = call(server, "run_python", "/mcp?python_agent=sleepy", code="kept = 42")["session"]
    cancel("import time\ncharge(1)\ntime.sleep(3000)", lambda: tools.received("charge"))
    assert call(server, "get_result", run=session, step=2)["error"] == "interrupted"
    inner = model.task(block("lookup()\nfinal_answer(charge(2))"))
    cancel(f"helper({inner!r})", lambda: tools.received("lookup"))
    assert call(server, "get_result", run=session, step=3)["status"] == "failed"
    assert len(tools.received("charge")) == 1
    assert call(server, "run_python", code="kept", session=session)["answer"] == 42
    cancel("sleep(3000)", lambda: waiting().get("reason") == "sleep")
    assert call(server, "get_result", run=session)["status"] == "cancelled"
    server.request("DELETE", "/v1/agents/sleepy")


def test_a_reply_that_the_client_never_took_is_not_delivered(server, tools):
    """It is larger than the client's window, so TCP never acknowledges its end."""
    code = "charge(1)\nshow_image(b'\\x89PNG\\r\\n\\x1a\\n' + bytes(500_000))"
    cut = begin(server, "run_python", code=code)
    cut.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    cut.sock.recv(1)
    cut.close()
    again = call(server, "run_python", code=code)
    assert again["repeated"] and len(tools.received("charge")) == 1
    call(server, "stop_run", run=again["run"])


def test_a_call_that_outlasts_its_wait_is_picked_up(server, lookup_gate):
    early = call(server, "run_python", code="lookup() + 1", wait_seconds=0)
    run = early["run"]
    assert early["status"] == "running" and f'{{"run": "{run}", "step": 1}}' in early["text"]
    assert (
        "session_busy" in call(server, "run_python", code="2", session=run, wait_seconds=0)["text"]
    )
    waiting = begin(server, "get_result", run=run, step=1)
    lookup_gate.set()
    assert finish(waiting)["answer"] == 2
    call(server, "stop_run", run=run)


def test_a_sleep_of_days_is_picked_up_and_an_idle_session_ends_quietly(serve, model, clock):
    server = serve(env=clock.env)
    server.request("PUT", "/v1/agents/patient", {"tools": ["sleep"]})
    task = model.task(block("sleep(3 * 86400)\nfinal_answer('awake')"))
    asleep, other = (call(server, "agent_patient", task=task) for _ in range(2))
    assert asleep["status"] == "waiting" and "Waiting (sleep)" in asleep["text"]
    assert "cannot decide" not in asleep["text"]
    assert call(server, "stop_run", run=other["run"])["status"] == "cancelled"
    nap = model.task(block("sleep(0.01)\nfinal_answer('rested')"))
    assert call(server, "agent_patient", task=nap)["answer"] == "rested"
    session = call(server, "run_python", code="1")["session"]
    clock.advance(3 * 86400 + 1)
    assert call(server, "get_result", run=asleep["run"])["answer"] == "awake"

    clock.advance(5 * 86400)
    eventually(lambda: server.get(f"/v1/runs/{session}")["status"] == "cancelled")
    assert "left idle" in call(server, "stop_run", run=session)["text"]
    assert call(server, "get_result", run=session)["answer"] == 1
    assert server.items("/v1/failures") == []


def test_large_output_is_bounded(server):
    code = """
print('x' * 900_000)
show_image(b'\\x89PNG\\r\\n\\x1a\\n' + bytes(2_000_000))
for n in range(60): open(f'/outputs/{n}.txt', 'w').write('hello')
'y' * 2_000_000"""
    params = {"name": "run_python", "arguments": {"code": code, "wait_seconds": PATIENCE}}
    result = ask(server, "tools/call", params)["result"]
    assert len(json.dumps(result)) < 100_000 and len(result["content"]) == 51
    assert "Images left out" in result["content"][0]["text"]
    read = ask(server, "resources/read", {"uri": result["content"][1]["uri"]})["result"]
    assert read["contents"][0]["text"] == "hello"
    call(server, "stop_run", run=result["structuredContent"]["run"])


@pytest.mark.parametrize(
    ("tool", "arguments", "words"),
    [
        ("run_python", {}, "code: is required"),
        ("run_python", {"code": "1", "session": "mine"}, "leave it out for a new session"),
        ("run_python", {"code": "1", "files": [{"path": "a"}]}, "either text or base64"),
        ("run_python", {"code": "1", "files": [{"path": "../a", "text": ""}]}, "path"),
        ("run_python", {"code": "1", "wait_seconds": -1}, "wait_seconds"),
        ("agent_nobody", {"task": "Hello"}, "unknown_agent"),
        ("get_result", {"run": "run_01jf3000000000000000000000"}, "not_found"),
    ],
)
def test_bad_arguments_are_told_to_the_model(server, tool, arguments, words):
    result = call(server, tool, **arguments)
    assert result["status"] == "refused" and words in result["text"]


def test_bad_messages_get_the_protocols_errors(server):
    def fault(body, headers=None):
        response = server.request("POST", "/mcp", body, headers)
        return response.status, response.json["error"]["code"]

    body, headers = message("tools/list", version=STATELESS)
    assert fault(b"{") == (400, -32700)
    assert fault([body]) == fault(body | {"id": None}) == (400, -32600)
    assert fault(body, headers | {"Mcp-Method": "ping"}) == fault(body) == (400, -32020)
    assert fault(*message("nothing", version=STATELESS)) == (404, -32601)
    assert fault(*message("nothing")) == (200, -32601)
    assert fault(*message("tools/call", {"name": "agent_" + "a" * 64})) == (200, -32602)
    future = server.request("POST", "/mcp", *message("tools/list", version="2099-01-01")).json
    assert future["error"]["code"] == -32022 and STATELESS in future["error"]["data"]["supported"]
    assert server.request("GET", "/mcp").status == 405


def test_the_bridge_answers_bad_lines_and_refusals(server):
    lines = "{\n\n" + json.dumps(message("ping")[0] | {"id": "mine"}) + "\n"
    env = clean_environment(REPRISE_URL=server.url, REPRISE_API_KEY="wrong")
    done = subprocess.run(
        [BINARY, "mcp"], input=lines, env=env, capture_output=True, text=True, check=True
    )
    bad, refused = map(json.loads, done.stdout.splitlines())
    assert bad["error"]["code"] == -32700
    assert refused["id"] == "mine" and "does not know that key" in refused["error"]["message"]


def test_agents_come_in_pages(serve):
    server = serve()
    names = [f"a{number:03}" for number in range(201)]
    for name in names:
        server.request("PUT", f"/v1/agents/{name}", {})
    first = ask(server, "tools/list")["result"]
    last = ask(server, "tools/list", {"cursor": first["nextCursor"]})["result"]
    listed = [tool["name"] for tool in first["tools"] + last["tools"]]
    assert listed[3:] == [f"agent_{name}" for name in names] and "nextCursor" not in last


def test_a_session_has_the_tools_of_a_whole_api(serve, tools, tmp_path):
    operation = {"operationId": "listOrders", "responses": {"200": {"description": "Them"}}}
    document = {"openapi": "3.0.3", "paths": {"/orders": {"post": operation}}}
    (tmp_path / "shop.json").write_text(json.dumps(document))
    shop = {"type": "openapi", "spec": str(tmp_path / "shop.json"), "base_url": tools.url}
    server = serve(tools={"shop": shop})
    tools.handlers["orders"] = lambda exchange: exchange.respond([7])
    assert "def listOrders" in ask(server, "tools/list")["result"]["tools"][0]["description"]
    assert call(server, "run_python", code="listOrders()")["answer"] == [7]
