"""Replies that are thrown away, and what they and the prompt cache cost."""

import threading

import pytest

from tests.support.providers import REFUSAL, TYPES, Provider, Reply, check_events, send_events
from tests.support.readers import STREAM, ask
from tests.support.server import PATIENCE
from tests.support.services import block

AGENT = {"style": "tool_calling", "tools": ["lookup"]}
PRICE = {"input": 10, "cached_input": 1, "cache_write": 10, "output": 100}
COST = 0.0096  # Of one Reply.
CODE = Reply(block("final_answer(7)"))


def test_a_refusal_ends_the_run_and_nothing_of_it_is_used(serve, tools):
    reply = Reply("The dose is 1", (("a", "lookup", '{"key": 1}'),), thinks=True, refused=True)
    with Provider(reply) as provider:
        models = {kind: provider.config(kind, price=PRICE, fallback="spare") for kind in TYPES}
        server = serve(models=models | {"spare": provider.config("openai", price=PRICE)})
        for kind in TYPES:
            check_events(kind, reply)
            run = server.run(task="Go.", agent=AGENT | {"model": kind})
            assert (run["error"]["code"], run["answer"]) == ("model_refused", None)
            assert (REFUSAL in run["error"]["message"]) == (kind == "anthropic")
            usage = {"input_tokens": 1000, "output_tokens": 50, "cost_usd": pytest.approx(COST)}
            assert run["usage"] == usage
            assert "dose" not in str(server.events(run))
    assert (len(provider.requests), tools.requests) == (len(TYPES), [])
    metrics = server.request("GET", "/metrics").body.decode()
    assert 'model="responses",type="input"} 1000' in metrics


def test_failed_and_cancelled_requests_count(serve):
    begun = CODE.stream_of("anthropic")[:-3]
    overloaded = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    unfit = CODE.stream_of("anthropic")
    unfit[-2]["delta"] = {"stop_reason": "schema_enforcement_failed"}
    over = threading.Event()

    def half(kind):
        def reply(exchange):
            events = CODE.stream_of(kind)[:-3]
            send_events(exchange, events, {"Content-Length": 10**6})
            over.wait(PATIENCE)

        return reply

    with Provider() as provider:
        server = serve(models={kind: provider.config(kind, price=PRICE) for kind in TYPES})
        provider.replies = [
            lambda exchange: send_events(exchange, [*begun, overloaded], {"retry-after-ms": 1}),
            lambda exchange: send_events(exchange, unfit),
            CODE,
        ]
        run = server.run(task="Go.", agent={"model": "anthropic"})
        assert (run["answer"], run["usage"]["input_tokens"]) == (7, 3000)
        assert run["usage"]["output_tokens"] == 101
        assert [step["usage"]["input_tokens"] for step in server.steps(run)] == [1000]
        replay = server.replay(run)
        assert (replay["replay"]["verdict"], replay["usage"]["input_tokens"]) == ("identical", 0)

        for kind in TYPES:
            go = threading.Event()
            provider.replies = [lambda to, go=go, kind=kind: go.wait(PATIENCE) and half(kind)(to)]
            run = server.submit(task="Go.", agent={"model": kind})
            with ask(server, f"/v1/runs/{run['id']}/events", STREAM) as lines:
                go.set()
                next(line for line in lines if line.startswith(b"event: live.token"))
            usage = server.cancel(run)["usage"]
            assert usage["input_tokens"] == (1000 if kind == "anthropic" else 0)
            assert usage.get("estimated_tokens", usage["input_tokens"]) > 100
            assert usage["cost_usd"] > 0.001
        over.set()


def test_each_cache_tier_has_its_price(serve):
    def writing(kind, **details):
        events = CODE.stream_of(kind)
        if kind == "anthropic":
            events[0]["message"]["usage"] |= details
        else:
            events[-1]["response"]["usage"]["input_tokens_details"] |= details
        return lambda exchange: send_events(exchange, events)

    mixed = {"ephemeral_1h_input_tokens": 40, "ephemeral_5m_input_tokens": 60}
    twelve = {"ttl_12h_tokens": 40, "ttl_30m_tokens": 60}
    price = {"input": 1000, "cached_input": 0, "output": 0}
    hour = {"cache_control": {"ttl": "1h"}}
    with Provider() as provider:
        models = {
            "mixed": provider.config("anthropic", price=price),
            "unstated": provider.config("anthropic", price=price, extra_body=hour),
            "set": provider.config("responses", price=price | {"cache_write_long": 5000}),
        }
        server = serve(models=models)
        for name, reply, cost in [
            ("mixed", writing("anthropic", cache_creation=mixed), 0.3 + 0.075 + 0.08),
            ("unstated", CODE, 0.3 + 0.2),
            (
                "set",
                writing("responses", cache_write_tokens=100, cache_write_tokens_details=twelve),
                0.3 + 0.075 + 0.2,
            ),
        ]:
            provider.replies = [reply]
            run = server.run(task="Go.", agent={"model": name})
            assert run["usage"]["cost_usd"] == pytest.approx(cost), name
