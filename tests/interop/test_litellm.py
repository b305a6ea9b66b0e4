"""LiteLLM's proxy on loopback, between Reprise and a stand-in for the provider."""

import json

import pytest

from tests.support.doctor import examine
from tests.support.durability import answer
from tests.support.programs import free_port, running
from tests.support.providers import THINKING, Provider, Reply, refuse
from tests.support.server import ROOT, clean_environment
from tests.support.services import block

LITELLM = ROOT / "build/litellm/bin/litellm"  # Made by `scripts/test interop`.
KEY = "sk-proxy-0123456789abcdef"
CALLING = {"style": "tool_calling", "tools": ["charge", "lookup"]}
# The API that Reprise speaks to the proxy, and the one that the proxy speaks to the provider.
ROUTES = [
    ("chat", "openai"),
    ("chat", "anthropic"),
    ("responses", "openai"),
    ("messages", "anthropic"),
]


@pytest.fixture(scope="module")
def upstream():
    with Provider() as provider:
        yield provider


@pytest.fixture(scope="module")
def proxy(upstream, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("litellm"), free_port()
    reach = {"api_base": upstream.url, "api_key": "upstream-key", "max_retries": 0}
    config = {
        "model_list": [
            {"model_name": name, "litellm_params": {"model": f"{name}/m"} | reach}
            for name in ("openai", "anthropic")
        ],
        "general_settings": {"master_key": KEY},
        "router_settings": {"num_retries": 0, "disable_cooldowns": True},
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    # Without these it fetches tables from the internet.
    local = ["MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS"]
    local += ["BLOG_POSTS", "POLICY_TEMPLATES"]
    env = clean_environment(HOME=str(folder), **{f"LITELLM_LOCAL_{n}": "True" for n in local})
    command = [LITELLM, "--config", folder / "config.yaml", "--telemetry", "False"]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    url = f"http://127.0.0.1:{port}"
    with running(command, env, f"{url}/health/liveliness", folder / "litellm.log"):
        yield url


def through(proxy, api, name):
    if api == "messages":
        return {"provider": "anthropic", "base_url": proxy, "model": name, "api_key": KEY}
    return {"base_url": f"{proxy}/v1", "api": api, "model": name, "api_key": KEY}


@pytest.fixture(params=ROUTES, ids="-".join)
def server(request, serve, proxy, upstream):
    upstream.requests.clear()
    return serve(models={"default": through(proxy, *request.param)})


def test_code(server, upstream):
    upstream.replies = [Reply(block("print(lookup(key=1))")), Reply(block("final_answer('é😀')"))]
    run = server.run(task="Go.", agent={"tools": ["lookup"]})
    assert answer(run) == "é😀"
    assert (run["usage"]["input_tokens"], run["usage"]["output_tokens"]) == (2000, 100)
    assert b"receipt" in upstream.requests[1].body


def test_tool_calling(server, upstream, tools):
    both = (("call_a", "charge", '{"cents": 5, "note": "é😀"}'), ("call_b", "lookup", '{"key": 1}'))
    last = (("call_c", "final_answer", '{"answer": 7}'),)
    upstream.replies = [Reply("Both.", both, thinks=True), Reply(calls=last)]
    assert answer(server.run(task="Go.", agent=CALLING)) == 7
    assert [request.json for request in tools.received("charge")] == [{"cents": 5, "note": "é😀"}]
    _, second = upstream.requests
    assert second.body.count(b"receipt") == 2
    if second.path.endswith("/messages"):
        assert second.json["messages"][1]["content"][:2] == THINKING


def test_thinking_that_is_rejected_is_left_out(serve, proxy, upstream):
    stale = refuse(400, "invalid_request_error", "Invalid `signature` in `thinking` block")
    upstream.requests.clear()
    upstream.replies = [Reply("", (("call_a", "lookup", "{}"),), thinks=True), stale, Reply("7")]
    server = serve(models={"default": through(proxy, "chat", "anthropic")})
    assert answer(server.run(task="Go.", agent=CALLING)) == "7"
    signed = [b"signature" in request.body for request in upstream.requests]
    assert signed[1] and not signed[-1]


def test_a_refusal_makes_no_call(server, upstream, tools):
    upstream.replies = [Reply("Well", (("call_a", "charge", '{"cents": 5}'),), refused=True)]
    run = server.run(task="Go.", agent=CALLING | {"max_steps": 1})
    assert (run["error"]["code"], tools.requests) == ("model_refused", [])


def test_errors_keep_their_meaning(server, upstream):
    upstream.replies = [refuse(429, "rate_limit_error", "Slower"), Reply(block("final_answer(1)"))]
    assert answer(server.run(task="Go.")) == 1
    upstream.replies = [refuse(400, "invalid_request_error", "prompt is too long: 9 tokens > 8")]
    assert server.run(task="Go.")["error"]["code"] == "context_overflow"
    upstream.replies = [refuse(401, "authentication_error", "Whose key is that?")]
    error = server.run(task="Go.")["error"]
    assert error["code"] == "model_error" and "Whose key is that?" in error["message"]


def test_doctor(proxy, upstream, tmp_path):
    call = Reply(calls=(("call_a", "get_password", '{"door": "north"}'),))
    upstream.replies = [Reply("OK"), Reply("alpha beta "), call, Reply("Green walnut")]
    marks, text = examine(tmp_path, through(proxy, "chat", "openai"))
    assert list(marks.values()) == ["ok"] * 6, text
