"""HTTP tools, called from the sandbox: what is sent, and what each kind of reply comes to."""

import json
import socket

import pytest

from tests.conftest import CENTS
from tests.support.server import Server
from tests.support.services import Tools

TOKEN = "tool/token-0123456789"
URL_KEY = "url-key-0123"


@pytest.fixture(scope="module")
def service():
    with Tools() as tools:
        yield tools


@pytest.fixture(scope="module")
def shared(service, tmp_path_factory):
    # A port that is bound but not listening refuses connections.
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        gone = f"http://127.0.0.1:{deaf.getsockname()[1]}/?key={URL_KEY}"
        tools = {
            "charge": service.config("charge", parameters=CENTS),
            "write": service.config("write", headers={"Authorization": {"env": "TOOL_AUTH"}}),
            "read": service.config("read", effect="read"),
            "slow_write": service.config("slow_write", timeout_seconds=0.5),
            "slow_read": service.config("slow_read", timeout_seconds=0.5, effect="read"),
            "gone": {"type": "http", "url": gone},
        }
        env = {"TOOL_AUTH": f"Bearer {TOKEN}"}
        server = Server(tmp_path_factory.mktemp("tools"), {"tools": tools}, env).start()
        yield server
        server.stop()


@pytest.fixture
def call(shared, service):
    """Makes one call. The run's answer is the result, or {"raised": MESSAGE}."""
    service.requests.clear()
    service.handlers.clear()

    def make(name, handler=None, arguments=""):
        if handler:
            service.handlers[name] = handler
        code = (
            f"try:\n    value = {name}({arguments})\n"
            "except ToolError as error:\n    value = {'raised': str(error)}\n"
            "final_answer(value)"
        )
        return shared.script(code, tools=[name])

    return make


def reply(body, status=200, headers=None):
    return lambda exchange: exchange.respond(body, status, headers)


def cut_short(exchange):
    exchange.respond(b'{"receipt"', headers={"Content-Length": 99})
    exchange.hang_up()


def oversized(exchange):
    exchange.respond(b"1" * (16 * 2**20 + 1))


NO_WHOLE_REPLY = {
    "302": reply(b"", 302, {"Location": "/read"}),
    "303": reply(b"", 303, {"Location": "/read"}),
    "502": reply(b"", 502),
    "504": reply(b"", 504),
    "hang-up": lambda exchange: exchange.hang_up(),
    "cut short": cut_short,
    "oversized": oversized,
}


def test_a_write_carries_its_effect_id_and_exact_arguments(call, shared, service):
    run = call("charge", arguments="cents=10**30, note='é' * 600_000")
    arguments = {"cents": 10**30, "note": "é" * 600_000}
    assert run["answer"] == {"receipt": 1, "echo": arguments}
    (request,) = service.requests
    assert request.headers["Idempotency-Key"] == shared.calls(run)[0]["effect_id"]
    assert request.headers["Content-Type"] == "application/json"
    assert "Expect" not in request.headers


def test_only_reads_share_connections(call, shared, service):
    def count(exchange):
        exchange.uses = getattr(exchange, "uses", 0) + 1
        exchange.respond(exchange.uses)

    service.handlers.update(read=count, write=count)
    code = "final_answer([read(), write(), write(), read()])"
    first, *rest = shared.script(code, tools=["read", "write"])["answer"]
    assert rest == [1, 1, first + 1]
    assert "Idempotency-Key" not in service.received("read")[0].headers


@pytest.mark.parametrize(
    ("body", "value"),
    [
        (b"", None),
        ("é, no JSON".encode(), "é, no JSON"),
        (b"OK\xff", {"body_base64": "T0v/"}),
        (b'"\xe9"', {"body_base64": "Iuki"}),
        (b'\xef\xbb\xbf{\r\n "n": 123456789012345678901234}\r\n', {"n": 123456789012345678901234}),
        (b'"a\\u0000b"', "a\0b"),
    ],
)
def test_any_2xx_body_is_a_value(call, body, value):
    run = call("write", reply(body, 201))
    assert (run["status"], run["answer"]) == ("succeeded", value)


def test_arguments_that_break_the_schema_are_not_sent(call, shared, service):
    run = call("charge", arguments="cents='5'")
    assert "cents: expected an integer, not a string" in run["answer"]["raised"]
    assert [made["status"] for made in shared.calls(run)] == ["denied"]
    assert service.requests == []


@pytest.mark.parametrize("status", [307, 402, 500, 503])
def test_a_refusal_reaches_the_code_and_is_not_sent_again(call, shared, service, status):
    run = call("write", reply(b"Card declined " + b"x" * 100_000, status, {"Location": "/read"}))
    message = run["answer"]["raised"]
    assert f"HTTP {status}" in message
    assert "Card declined" in message
    assert len(message) < 1000
    assert [made["status"] for made in shared.calls(run)] == ["failed"]
    assert len(service.requests) == 1


def test_a_write_that_could_not_connect_has_failed(call, shared):
    run = call("gone")
    assert "could not be reached" in run["answer"]["raised"]
    assert [made["status"] for made in shared.calls(run)] == ["failed"]
    assert URL_KEY not in json.dumps(shared.events(run)) + shared.log


@pytest.mark.parametrize("case", NO_WHOLE_REPLY)
def test_a_write_without_a_whole_reply_is_in_doubt(call, shared, service, case):
    run = call("write", NO_WHOLE_REPLY[case])
    assert (run["status"], run["waiting"]["reason"]) == ("waiting", "effect_in_doubt")
    assert [made["status"] for made in shared.calls(run)] == ["unknown"]
    assert len(service.requests) == 1


@pytest.mark.parametrize("case", NO_WHOLE_REPLY)
def test_a_read_without_a_whole_reply_raises(call, shared, case):
    run = call("read", NO_WHOLE_REPLY[case])
    assert "raised" in run["answer"]
    assert [made["status"] for made in shared.calls(run)] == ["failed"]


def test_a_timeout_raises_for_a_read_and_leaves_a_write_in_doubt(call):
    def silent(exchange):
        exchange.rfile.read(1)

    assert "timed out" in call("slow_read", silent)["answer"]["raised"]
    assert call("slow_write", silent)["waiting"]["reason"] == "effect_in_doubt"


@pytest.mark.parametrize("status", [200, 401])
@pytest.mark.parametrize("form", ["saw %s", '{"saw": "%s"}'])
def test_an_echoed_secret_is_removed(call, shared, service, status, form):
    run = call("write", reply((form % TOKEN.replace("/", "\\/")).encode(), status))
    assert service.requests[0].headers["Authorization"] == f"Bearer {TOKEN}"
    assert "[secret]" in json.dumps(run["answer"])
    assert "token-0123" not in json.dumps(shared.events(run)) + shared.log


@pytest.mark.parametrize(
    ("name", "fields", "culprit"),
    [
        ("final_answer", {}, "tools.final_answer: a tool's name"),
        ("get-user", {}, "tools.get-user: a tool's name"),
        ("t", {"url": "file:///x"}, "tools.t.url"),
        ("t", {"effects": "read"}, "tools.t.effects"),
        ("t", {"parameters": {"type": "array"}}, "tools.t.parameters.type"),
        ("t", {"parameters": {"if": {}}}, "tools.t.parameters.if"),
        ("t", {"headers": {"Idempotency-Key": "k"}}, "tools.t.headers.Idempotency-Key"),
    ],
)
def test_a_bad_tool_stops_the_start(tmp_path, service, name, fields, culprit):
    server = Server(tmp_path, {"tools": {name: service.config("t", **fields)}})
    try:
        with pytest.raises(AssertionError, match=culprit):
            server.start()
    finally:
        server.process.kill()
        server.process.wait()
