"""Native calls on every API, checked against the official SDKs; limits and fallbacks."""

import json
import pkgutil
import threading
import time

import pytest

from tests.support.providers import (
    REASONING,
    THINKING,
    TYPES,
    Provider,
    Reply,
    check_types,
    refuse,
    send_events,
)
from tests.support.server import PATIENCE, eventually
from tests.support.services import block

AGENT = {"style": "tool_calling", "tools": ["lookup"]}
CALLS = (("a", "lookup", '{"key": "é😀"}'), ("b", "lookup", '{"key": 2}'))
LOOK = Reply("Looking.", CALLS, thinks=True)
FINISH = Reply(calls=(("c", "final_answer", '{"answer": 7}'),))
CODE = Reply(block("final_answer(7)"))
PNG = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk"
    "YPhfDwAChwGA60e6kgAAAABJRU5ErkJggg=="
)


def read_with_sdk(kind, url):
    sdk = pkgutil.resolve_name("anthropic" if kind == "anthropic" else "openai")
    ask = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}
    if kind == "responses":
        with (
            sdk.OpenAI(base_url=url, api_key="k") as client,
            client.responses.stream(model="m", input="Hi") as stream,
        ):
            response = stream.get_final_response()
        return response.output_text, [json.loads(item.arguments) for item in response.output[2:]]
    if kind == "openai":
        with (
            sdk.OpenAI(base_url=url, api_key="k") as client,
            client.chat.completions.stream(**ask) as stream,
        ):
            message = stream.get_final_completion().choices[0].message
        return message.content, [json.loads(c.function.arguments) for c in message.tool_calls]
    with (
        sdk.Anthropic(base_url=url, api_key="k") as client,
        client.messages.stream(**ask) as stream,
    ):
        content = stream.get_final_message().content
    assert [b.model_dump(exclude_none=True) for b in content[:2]] == THINKING
    return content[2].text, [b.input for b in content[3:]]


@pytest.mark.parametrize("kind", TYPES)
def test_native_calls_agree_with_the_sdk(serve, tools, kind):
    price = {"input": 10, "cached_input": 1, "cache_write": 20, "output": 100}
    with Provider(LOOK, LOOK, FINISH) as provider:
        text, arguments = read_with_sdk(kind, provider.url)
        server = serve(models={"default": provider.config(kind, price=price)})
        run = server.run(task="Look.", agent=AGENT, images=[f"data:image/png;base64,{PNG}"])
    assert run["answer"] == 7, run
    assert server.steps(run)[0]["model_output"] == text
    assert sorted((r.json for r in tools.received("lookup")), key=str) == sorted(arguments, key=str)
    assert (run["usage"]["input_tokens"], run["usage"]["output_tokens"]) == (2000, 100)
    assert run["usage"]["cost_usd"] == pytest.approx(0.0212 if kind == "anthropic" else 0.0192)
    check_types(kind, provider.requests[1:])
    last = provider.requests[-1]
    assert PNG.encode() in last.body
    if kind == "anthropic":
        _, said, results = last.json["messages"]
        assert said["content"][:3] == [*THINKING, {"type": "text", "text": text}]
        assert [b["tool_use_id"] for b in results["content"]] == ["a", "b"]
        assert last.body.count(b"cache_control") == 3
    if kind == "responses":
        thought, said, *calls = last.json["input"][2:]
        assert (thought, said["id"], said["phase"]) == (REASONING, "msg_1", "commentary")
        assert [(item.get("id"), item["call_id"]) for item in calls] == [
            *(("fc_a", "a"), ("fc_b", "b"), (None, "a"), (None, "b"))
        ]
        assert last.json["store"] is False
    assert server.replay(run)["replay"]["verdict"] == "identical"


def fragment(arguments, name="lookup", **fields):
    return {"function": {"name": name, "arguments": arguments}, **fields}


ONE, TWO = '{"key": 1}', '{"key": 2}'
SIGNATURE = {"google": {"thought_signature": "c2ln"}}
FRAGMENTS = [
    [fragment(ONE), fragment(TWO)],
    [fragment(ONE, id="x", index=0), fragment(TWO, id="x", index=0)],
    [fragment({"key": 1}, id="x", index=0), fragment({"key": 2}, id="x", index=1)],
    [fragment(ONE[:4], index=0), fragment(TWO, index=1), fragment(ONE[4:], None, index=0)],
    [fragment(ONE[:4], id="x"), fragment(ONE[4:], id="x"), fragment(TWO, id="y")],
    [fragment(ONE, id="x", extra_content=SIGNATURE), fragment(TWO, id="y")],
]


def test_fragments_of_calls_are_joined(serve):
    with Provider() as provider:
        server = serve(models={"default": provider.config("openai")})
        for fragments in FRAGMENTS:
            chunks = [{"choices": [{"delta": {"tool_calls": [f]}}]} for f in fragments]
            chunks.append({"choices": [{"delta": {}, "finish_reason": "stop"}]})
            provider.replies = [lambda exchange, chunks=chunks: exchange.stream(*chunks), FINISH]
            assert server.run(task="Look.", agent=AGENT)["answer"] == 7
            calls = provider.requests[-1].json["messages"][2]["tool_calls"]
            assert [call["function"]["arguments"] for call in calls] == [ONE, TWO], fragments
            assert len({call["id"] for call in calls}) == 2
            assert calls[0].get("extra_content") == fragments[0].get("extra_content")


def test_a_fallback_continues_another_providers_conversation(serve):
    odd = Reply(calls=(("lookup:0", "lookup", '{"key": '),))
    with Provider(odd, odd, refuse(503, "api_error", "Down")) as first, Provider(FINISH) as second:
        default = first.config("openai", fallback="spare", max_retries=0)
        server = serve(models={"default": default, "spare": second.config("anthropic")})
        assert server.run(task="Look.", agent=AGENT)["answer"] == 7
    check_types("anthropic", second.requests)
    blocks = [b for m in second.requests[0].json["messages"] for b in m["content"]]
    uses = [(b["id"], b["input"]) for b in blocks if b["type"] == "tool_use"]
    assert uses == [("c00000000", {}), ("c00000001", {})]
    assert [b["tool_use_id"] for b in blocks if "tool_use_id" in b] == [use[0] for use in uses]


def test_anthropic_faults(serve):
    overloaded = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    with Provider(
        refuse(529, "overloaded_error", "Overloaded"),
        lambda exchange: send_events(exchange, [*list(LOOK.events())[:-2], overloaded]),
        refuse(400, "invalid_request_error", "`temperature` is deprecated for this model."),
        CODE,
        refuse(400, "invalid_request_error", "prompt is too long: 9 tokens > 8 maximum"),
    ) as provider:
        server = serve(models={"default": provider.config("anthropic", temperature=0)})
        assert [step["model_output"] for step in server.steps(server.run(task="Go."))] == [
            CODE.text
        ]
        assert ["temperature" in r.json for r in provider.requests] == [True, True, True, False]
        assert server.run(task="Go.")["error"]["code"] == "context_overflow"


def test_an_anthropic_key_is_enough(serve):
    with Provider(CODE) as provider:
        env = {"ANTHROPIC_API_KEY": "sk-ant-1", "ANTHROPIC_BASE_URL": provider.url}
        assert serve(env=env, args=["--model", "m"], models={}).run(task="Go.")["answer"] == 7
    (request,) = provider.requests
    assert (request.path, request.headers["x-api-key"]) == ("/v1/messages", "sk-ant-1")
    assert request.headers["anthropic-version"] == "2023-06-01"


def test_azure_and_its_refusal_of_tools(serve):
    with Provider(refuse(400, "invalid_request_error", "m does not support tools")) as provider:
        models = {"default": provider.config("azure", api_version="2024-10-21")}
        server = serve(env={"AZURE_OPENAI_API_KEY": "azure-key"}, models=models)
        assert '"native_tools": false' in server.run(task="Go.", agent=AGENT)["error"]["message"]
    (request,) = provider.requests
    assert request.path == "/openai/deployments/m/chat/completions?api-version=2024-10-21"
    assert (request.headers["api-key"], request.headers["Authorization"]) == ("azure-key", None)


def test_calls_queue_in_order_and_can_be_cancelled_there(serve):
    release = threading.Event()
    with Provider(lambda exchange: release.wait(PATIENCE) and CODE(exchange)) as provider:
        config = provider.config("openai", max_concurrency=1, requests_per_minute=300)
        server = serve(models={"default": config})
        runs = [server.submit(task=f"Task <{n}>") for n in range(4)]
        eventually(lambda: provider.requests)
        assert server.cancel(runs.pop(1))["status"] == "cancelled"
        time.sleep(0.3)
        assert len(provider.requests) == 1
        started = time.monotonic()
        release.set()
        assert [server.wait(run)["answer"] for run in runs] == [7, 7, 7]
        assert time.monotonic() - started >= 0.19
    for number, request in zip((0, 2, 3), provider.requests, strict=True):
        assert f"Task <{number}>".encode() in request.body


@pytest.mark.parametrize(
    ("kind", "member"),
    [("openai", "response_format"), ("responses", "text.format"), ("anthropic", "output_config")],
)
def test_a_rejected_reply_schema_is_dropped_and_remembered(serve, kind, member):
    reply = Reply(json.dumps({"thought": "So.", "code": "final_answer(7)"}))
    with Provider(refuse(400, "invalid_request_error", f"{member}: not permitted"), reply) as stub:
        server = serve(models={"default": stub.config(kind)})
        for _ in range(2):
            assert server.run(task="Go.", agent={"structured_replies": True})["answer"] == 7
    assert [b"json_schema" in request.body for request in stub.requests] == [True, False, False]
    check_types(kind, stub.requests)
