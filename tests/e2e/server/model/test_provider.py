"""The OpenAI-compatible provider, against the ways in which real servers differ and fail."""

import json
import ssl
import subprocess
import threading
import time

import pytest

from tests.support.server import PATIENCE, Server, eventually
from tests.support.services import Model, block

KEY = "sk-provider-key-0123456789"
ANSWER = block("final_answer('é😀')")
NOW = {"retry-after-ms": 1}
SSE = {"Content-Type": "text/event-stream"}


@pytest.fixture(scope="module")
def provider():
    with Model() as service:
        yield service


@pytest.fixture(scope="module")
def shared(provider, tmp_path_factory):
    config = {
        "models": {"default": provider.config(api_key=KEY, max_retries=2, outage_wait_seconds=0)}
    }
    server = Server(tmp_path_factory.mktemp("provider"), config).start()
    yield server
    server.stop()


def delta(finish_reason=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish_reason}]}


def event(document):
    return f"data: {json.dumps(document, ensure_ascii=False)}\n\n".encode()


def body(content, status=200, headers=None):
    return lambda exchange: exchange.respond(content, status, NOW | (headers or {}))


def stream(*events):
    return body(b"".join(item if isinstance(item, bytes) else event(item) for item in events))


def in_turn(*attempts):
    """Answers each attempt differently, and then well."""
    left = list(attempts)
    return lambda exchange: left.pop(0)(exchange) if left else exchange.say(ANSWER)


def open_stream(exchange):
    exchange.send_response(200)
    exchange.send_header("Content-Type", "text/event-stream")
    exchange.send_header("Connection", "close")
    exchange.end_headers()


def byte_by_byte(exchange):
    open_stream(exchange)
    for byte in event(delta("stop", content=ANSWER)):
        exchange.wfile.write(bytes([byte]))
        time.sleep(0.0005)


def held_open(exchange):
    open_stream(exchange)
    exchange.wfile.write(event(delta("stop", content=ANSWER)) + DONE)
    exchange.rfile.read(1)


def endless(exchange):
    open_stream(exchange)
    while True:
        exchange.wfile.write(event(delta(content="x" * 65536)))


def cut(exchange):
    exchange.respond(event(PARTIAL), headers=SSE | NOW | {"Content-Length": 9999})
    exchange.hang_up()


DONE = b"data: [DONE]\n\n"
STOP = delta("stop")
PARTIAL = delta(content=block("final_answer('partial')"))
HEAD, TAIL = ANSWER.split("😀")
RAW = b'data: {"choices":[{"delta":{"content":"%s"}}]}\n\n'

WHOLE = {
    "plain JSON": body({"choices": [{"message": {"content": ANSWER}}], "usage": None}),
    "content in parts": stream(
        delta("stop", content=[{"type": "text", "text": piece} for piece in (HEAD, "😀", TAIL)])
    ),
    "empty choices and nulls": stream(
        {"id": "", "choices": []},
        delta(role="assistant", content=None) | {"usage": None, "error": None},
        delta(content=ANSWER),
        STOP,
        {"choices": [{"index": 0, "content_filter_results": {}}]},
        DONE,
    ),
    "comments and CRLF": stream(
        b": working\r\n\r\n", event(delta("stop", content=ANSWER)).replace(b"\n", b"\r\n")
    ),
    "no finish_reason": stream(delta(content=ANSWER), DONE),
    "no last blank line": stream(event(delta("stop", content=ANSWER)).rstrip()),
    "surrogates apart": stream(
        delta(content=HEAD), RAW % rb"\ud83d", RAW % rb"\ude00", delta("stop", content=TAIL)
    ),
    "UTF-8 apart": stream(
        delta(content=HEAD), RAW % b"\xf0\x9f", RAW % b"\x98\x80", delta("stop", content=TAIL)
    ),
    "byte by byte": byte_by_byte,
    "held open": held_open,
}

TRANSIENT = {
    "429": body({"error": {"message": "Slow down"}}, 429),
    "HTML": body(b"<html><h1>Bad gateway</h1></html>", 502),
    "x-should-retry": body({}, 400, {"x-should-retry": "true"}),
    "error in a 200": body({"error": {"code": 503, "message": "Busy"}}),
    "error in a stream": stream(PARTIAL, {"error": {"type": "server_error"}}, DONE),
    "finish_reason error": stream(PARTIAL, delta("error"), DONE),
    "ended early": stream(PARTIAL),
    "cut": cut,
    "damaged event": stream(PARTIAL, b'data: {"choi\n\n', STOP, DONE),
    "empty": body(b""),
    "bad sample": body({"error": {"code": "tool_use_failed", "message": "Too long a prompt"}}, 400),
    "malformed call": stream(PARTIAL, delta("MALFORMED_FUNCTION_CALL"), DONE),
    "no choices": body({"choices": []}),
}

QUOTA = {"error": {"message": "Out of credit", "code": "insufficient_quota"}}
OVERFLOW = {"error": {"message": "Too many tokens", "code": "context_length_exceeded"}}
BLIND = {"error": {"code": 500, "message": "image input is not supported", "type": "server_error"}}
FINAL = {
    "llama.cpp without vision": (body(BLIND, 500), "model_error", "image input"),
    "key": (body({"error": {"message": f"Bad key {KEY}"}}, 401), "model_error", "Bad key [secret]"),
    "quota": (body(QUOTA, 429), "model_error", "HTTP 429: Out of credit"),
    "x-should-retry": (body(b"Down", 503, {"x-should-retry": "false"}), "model_error", "Down"),
    "flat": (stream({"object": "error", "message": "No", "code": 400}), "model_error", ": No"),
    "numeric": (body({"error": {"code": 402, "message": "Pay up"}}), "model_error", "Pay up"),
    "HTML": (body(b"<html><h1>Not here</h1></html>", 404), "model_error", "404: Not here"),
    "redirect": (body(b"", 307, {"Location": "/v2?token=1"}), "model_error", "is to /v2"),
    "endless": (endless, "model_error", "8 MiB"),
    "overflow": (body(OVERFLOW, 400), "context_overflow", "Too many tokens"),
    "error field": (
        stream(b'error: {"code":400,"message":"exceeds the available context size"}\n\n'),
        "context_overflow",
        "available context size",
    ),
    "bare 413": (body(b"", 413), "context_overflow", "HTTP 413"),
    "full context": (
        stream(PARTIAL, delta("model_context_window_exceeded")),
        "context_overflow",
        "filled up",
    ),
    "refusal": (stream(delta("stop", refusal="I cannot.")), "model_refused", ": I cannot."),
    "filtered": (stream(PARTIAL, delta("content_filter")), "model_refused", "(content_filter)"),
    "filtered late": (stream(PARTIAL, STOP, delta("content_filter")), "model_refused", "filtered"),
    "filtered, with a cause": (
        stream(PARTIAL, delta("content_filter: RECITATION"), DONE),
        "model_refused",
        "RECITATION",
    ),
    "filtered upstream": (
        stream(PARTIAL, {"choices": [{"finish_reason": "stop", "native_finish_reason": "SAFETY"}]}),
        "model_refused",
        "SAFETY",
    ),
    "filtered prompt": (
        body({"error": {"code": "content_filter", "message": "Not that"}}, 400),
        "model_refused",
        "Not that",
    ),
    "wait in the body": (
        lambda exchange: exchange.respond([{"error": {"details": [{"retryDelay": "900s"}]}}], 429),
        "model_unavailable",
        "900 s",
    ),
    "long wait": (
        lambda exchange: exchange.respond(b"Later", 429, {"Retry-After": 3600}),
        "model_unavailable",
        "3600 s",
    ),
}


@pytest.mark.parametrize("case", WHOLE)
def test_a_whole_reply_is_read_in_any_form(shared, provider, case):
    task = provider.task(WHOLE[case])
    run = shared.run(task=task)
    assert run["answer"] == "é😀", run
    assert [step["model_output"] for step in shared.steps(run)] == [ANSWER]
    assert len(provider.conversations(task)) == 1


@pytest.mark.parametrize("case", TRANSIENT)
def test_a_passing_fault_is_retried_and_leaves_no_text(shared, provider, case):
    task = provider.task(in_turn(TRANSIENT[case], TRANSIENT[case]))
    run = shared.run(task=task)
    assert [step["model_output"] for step in shared.steps(run)] == [ANSWER], run
    assert len(provider.conversations(task)) == 3


@pytest.mark.parametrize("case", FINAL)
def test_a_lasting_fault_fails_the_run_at_once(shared, provider, case):
    reply, code, words = FINAL[case]
    task = provider.task(reply)
    run = shared.run(task=task)
    assert (run["status"], run["error"]["code"]) == ("failed", code)
    assert words in run["error"]["message"]
    assert len(provider.conversations(task)) == 1
    assert shared.steps(run) == []
    assert KEY not in json.dumps(shared.events(run)) + shared.log


def test_retries_are_logged_and_run_out(shared, provider):
    task = provider.task(body({"error": {"message": f"Melting {KEY}"}}, 500))
    error = shared.run(task=task)["error"]
    assert error["code"] == "model_unavailable"
    assert error["message"].endswith("HTTP 500: Melting [secret] (after 3 attempts)")
    assert "Melting [secret]; retry 2 of 2" in shared.log


def test_bad_samples_are_no_outage(shared, provider):
    task = provider.task(TRANSIENT["bad sample"])
    assert shared.run(task=task)["error"]["code"] == "model_error"
    assert len(provider.conversations(task)) == 3


def test_retry_after_is_waited_for(shared, provider):
    task = provider.task(in_turn(lambda e: e.respond(b"", 429, {"Retry-After": 1})))
    started = time.monotonic()
    assert shared.run(task=task)["status"] == "succeeded"
    assert time.monotonic() - started >= 0.99


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning": "Hm."},
        {"thinking": "Hm."},
        {"reasoning_text": "Hm."},
        {"content": "Hm.", "channel": "analysis"},
        {"content": "Hm.", "extra_content": {"google": {"thought": True}}},
        {"content": [{"type": "thinking", "text": "Hm."}]},
        {"content": [{"type": "text", "text": "Hm.", "thought": True}]},
        {"reasoning_content": "Hm.", "reasoning": "Hm."},
        {"reasoning": None, "reasoning_details": [{"type": "reasoning.text", "text": "Hm."}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}]},
    ],
)
def test_reasoning_is_kept_apart(shared, provider, fields):
    task = provider.task(stream(delta(**fields), delta("stop", content=ANSWER)))
    (step,) = shared.steps(shared.run(task=task))
    assert (step["reasoning"], step["model_output"]) == ("Hm.", ANSWER)


def test_the_request_holds_the_configuration(serve, model):
    config = model.config(
        base_url=f"{model.url}/v1/?api-version=1",
        api_key={"env": "MODEL_KEY"},
        headers={"X-Team": "blue"},
        max_tokens=50,
        temperature=0.2,
        extra_body={"seed": 2**63},
    )
    with Model() as proxy:
        server = serve(env={"MODEL_KEY": KEY, "http_proxy": proxy.url}, models={"default": config})
        run = server.run(task=model.task(ANSWER))
        assert proxy.requests == []
    assert run["usage"] == {"input_tokens": 100, "output_tokens": 10}
    (request,) = model.requests
    assert request.path == "/v1/chat/completions?api-version=1"
    assert request.headers["Authorization"] == f"Bearer {KEY}"
    assert request.headers["X-Team"] == "blue"
    assert request.json | {"messages": None} == {
        "model": "scripted",
        "stream": True,
        "stream_options": {"include_usage": True},
        "max_tokens": 50,
        "temperature": 0.2,
        "seed": 2**63,
        "messages": None,
    }


def test_rejected_parameters_are_learned_once_by_calls_in_flight_together(serve, model):
    together = threading.Barrier(3)

    def picky(exchange):
        for name in ("max_tokens", "temperature", "stream_options"):
            if name in exchange.received.json:
                if name == "max_tokens":
                    together.wait(PATIENCE)
                error = {"message": "No.", "code": "unsupported_parameter", "param": name}
                return exchange.respond({"error": error}, 400)
        return exchange.say(ANSWER)

    server = serve(models={"default": model.config(max_tokens=9, temperature=0, max_retries=0)})
    runs = [server.submit(task=model.task(picky)) for _ in range(3)]
    assert [server.wait(run)["status"] for run in runs] == ["succeeded"] * 3
    before = len(model.requests)
    assert server.run(task=model.task(picky))["status"] == "succeeded"
    (request,) = model.requests[before:]
    assert request.json["max_completion_tokens"] == 9


def test_a_silent_provider_times_out(serve, model):
    server = serve(models={"default": model.config(timeout_seconds=0.2, max_retries=0)})
    error = server.run(task=model.task(lambda exchange: exchange.rfile.read(1)))["error"]
    assert error["code"] == "model_unavailable"
    assert "timed out" in error["message"]


def test_cancel_closes_the_connection(shared, provider):
    closed = threading.Event()
    task = provider.task(lambda exchange: exchange.rfile.read(1) or closed.set())
    run = shared.submit(task=task)
    eventually(lambda: provider.conversations(task))
    assert shared.cancel(run)["status"] == "cancelled"
    assert closed.wait(PATIENCE)


@pytest.mark.parametrize("name", ["tiny", None])
def test_the_environment_is_enough(serve, model, name):
    env = {"OPENAI_BASE_URL": f"{model.url}/v1", "HF_TOKEN": "hf_for_the_router_alone"}
    server = serve(env=env, args=["--model", name] if name else [], models={})
    assert server.run(task=model.task(ANSWER))["answer"] == "é😀"
    assert model.requests[0].json.get("model") == name
    assert "Authorization" not in model.requests[0].headers


@pytest.mark.parametrize("trusted", [True, False])
def test_https_needs_a_trusted_certificate(serve, model, tmp_path, trusted):
    make = (
        "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -keyout key.pem -out cert.pem"
        " -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(make.split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    model.get_request = lambda: (context.wrap_socket(model.socket.accept()[0], True), None)
    server = serve(
        env={"SSL_CERT_FILE": str(tmp_path / "cert.pem")} if trusted else {},
        models={"default": model.config(base_url=model.url.replace("http", "https"))},
    )
    run = server.run(task=model.task(ANSWER))
    if trusted:
        assert run["answer"] == "é😀"
    else:
        assert run["error"]["code"] == "model_error"
        assert "certificate" in run["error"]["message"]
        assert model.requests == []


def test_a_task_without_a_model_says_how_to_name_one(serve):
    response = serve(models={}).request("POST", "/v1/runs", {"task": "Add."})
    assert response.json["code"] == "unknown_model"
    assert "--model" in response.json["detail"]
