"""Reasoning that a provider signs or encrypts goes back where it is valid, and nowhere else."""

import hashlib
import json

import pytest

from tests.support.providers import (
    REASONING,
    Provider,
    Reply,
    check_events,
    check_types,
    refuse,
    send_events,
)
from tests.support.services import block

AGENT = {"style": "tool_calling", "tools": ["lookup"]}
LOOK = Reply(calls=(("a", "lookup", '{"key": 1}'),), thinks=True)
FINISH = Reply(calls=(("b", "final_answer", '{"answer": 7}'),), thinks=True)
CODE = Reply(block("final_answer(7)"))
BAD = "invalid_request_error"
UNBOUND = refuse(400, BAD, "messages.1.content.0: Invalid `signature` in `thinking` block")
TOO_LONG = refuse(400, BAD, "prompt is too long")


def thinking(request):
    """Whether each of the assistant's turns has its thinking."""
    turns = [m["content"] for m in request.json["messages"] if m["role"] == "assistant"]
    return [turn[0]["type"] == "thinking" for turn in turns]


def signature(body, turns):
    prefix = [body["system"], body.get("tools"), body["messages"][:turns]]
    text = json.dumps(prefix).replace(', "cache_control": {"type": "ephemeral"}', "")
    return hashlib.sha256(text.encode()).hexdigest()


class Claude(Provider):
    """Signs thinking with all that came before it, and checks what comes back."""

    rejected = 0

    def answer(self, exchange):
        body = exchange.received.json
        for at, message in enumerate(body["messages"]):
            if message["content"][0].get("signature") not in (None, signature(body, at)):
                self.rejected += 1
                return UNBOUND(exchange)
        reply = self.replies.pop(0)
        if isinstance(reply, Reply):
            reply = Reply(reply.text, reply.calls, True, signature(body, None))
        return reply(exchange)


@pytest.mark.parametrize("style", ["tool_calling", "code"])
def test_thinking_survives_compaction_forks_and_follow_ups(serve, tools, style):
    look, finish = (LOOK, FINISH) if style == "tool_calling" else (Reply(block("lookup()")), CODE)
    tools.handlers["lookup"] = lambda exchange: exchange.respond("row " * 500)
    with Claude(look, look, look, TOO_LONG, look, finish) as claude:
        server = serve(models={"default": claude.config("anthropic")})
        run = server.run(task="Look.", agent=AGENT | {"style": style})
        assert run["answer"] == 7, run
        before, after, last = map(thinking, claude.requests[3:])
        assert before == [True] * 3
        assert (after[1:], last[1:]) == ([False] * 2, [False, False, True])

        def follow_up(earlier):
            claude.replies = [finish]
            server.post(f"/v1/runs/{earlier['id']}/follow_up?wait=60", {"task": "More."}, 201)
            return thinking(claude.requests[-1])

        # It starts from the whole conversation, which the last two replies never saw.
        assert follow_up(run) == [True, True, True, False, False]

        claude.replies = [finish]
        fork = server.fork(run, from_step=3)
        assert thinking(claude.requests[-1]) == [True, True]
        assert follow_up(fork) == [True, True, True]

        claude.replies = [look, finish]
        assert server.fork(run, from_step=3, agent={"instructions": "Be brief."})["answer"] == 7
        assert thinking(claude.requests[-1]) == [False, False, True]
    assert claude.rejected == 0
    assert claude.requests[0].json["max_tokens"] == 64000
    check_types("anthropic", claude.requests)


def test_rejections_about_thinking_and_room(serve):
    missing = refuse(400, BAD, "Expected `thinking` or `redacted_thinking`, but found `tool_use`")
    full = "input length and `max_tokens` exceed context limit: {} + 64000 > 200000, decrease"
    with Provider() as provider:
        budget = {"thinking": {"type": "enabled", "budget_tokens": 2000}}
        server = serve(models={"default": provider.config("anthropic", extra_body=budget)})

        def ask(*replies):
            provider.replies, provider.requests[:] = list(replies), []
            return server.run(task="Look.", agent=AGENT)

        assert ask(LOOK, UNBOUND, LOOK, FINISH)["answer"] == 7
        assert list(map(thinking, provider.requests)) == [[], [True], [False], [False, True]]
        assert ask(LOOK, UNBOUND)["error"]["code"] == "model_error"
        assert ask(LOOK, missing, missing, FINISH)["answer"] == 7
        assert ["thinking" in r.json for r in provider.requests] == [True, True, True, False]

        assert ask(refuse(400, BAD, full.format(150000)), LOOK, FINISH)["answer"] == 7
        assert [r.json["max_tokens"] for r in provider.requests] == [64000, 50000, 64000]
        assert ask(refuse(400, BAD, full.format(199000)))["error"]["code"] == "context_overflow"
        lower = "max_tokens: 64000 > 8192, which is the maximum allowed for claude-20241022"
        assert ask(refuse(400, BAD, lower), LOOK, FINISH)["answer"] == 7
        assert [r.json["max_tokens"] for r in provider.requests] == [64000, 8192, 8192]


def test_responses_carry_reasoning_for_code_and_run_only_the_answer(serve):
    first = Reply(block("print(1)"), thinks=True)
    check_events("responses", first)
    whole = CODE.stream_of("responses")[-1]["response"]
    draft = next(Reply(block("final_answer('draft')")).items()) | {"phase": "commentary"}
    whole["output"].insert(0, draft)
    failed = whole | {"status": "failed", "error": {"code": "server_error", "message": "Oops"}}
    with Provider(
        first,
        refuse(400, "invalid_encrypted_content", "It could not be verified."),
        lambda to: send_events(to, [{"type": "response.failed", "response": failed}], NOW),
        lambda to: send_events(to, first.stream_of("responses")[:-1], NOW),
        lambda to: to.respond(whole),
    ) as provider:
        server = serve(models={"default": provider.config("responses")})
        run = server.run(task="Go.")
    assert run["answer"] == 7
    assert [REASONING in r.json["input"] for r in provider.requests] == [False, True] + [False] * 3
    one, two = server.steps(run)
    assert (one["reasoning"], two["model_output"]) == ("Hm, é😀.", CODE.text)
    assert "draft" in two["reasoning"]
    check_types("responses", provider.requests)


NOW = {"retry-after-ms": 1}
ADVICE = (
    "Function tools with reasoning_effort are not supported for m in /v1/chat/completions. "
    "To use function tools, use /v1/responses or set reasoning_effort to 'none'."
)


def test_a_model_that_needs_the_responses_api_gets_it(serve):
    advice = refuse(400, BAD, ADVICE)
    with Provider() as provider:
        config = provider.config("openai", max_tokens=99, extra_body={"reasoning_effort": "low"})
        server = serve(models={"a": config, "gateway": config, "chat": config | {"api": "chat"}})

        def ask(model, *replies):
            provider.replies, provider.requests[:] = list(replies), []
            run = server.run(task="Look.", agent=AGENT | {"model": model})
            return run, [request.path.split("/")[-1] for request in provider.requests]

        run, paths = ask("a", advice, LOOK, FINISH)
        assert (run["answer"], paths) == (7, ["completions", "responses", "responses"])
        last = provider.requests[-1].json
        assert (last["reasoning"], last["max_output_tokens"]) == ({"effort": "low"}, 99)
        check_types("responses", provider.requests[1:])

        run, paths = ask("gateway", advice, refuse(404, "not_found", "No route"), FINISH)
        assert (run["answer"], paths) == (7, ["completions", "responses", "completions"])
        assert provider.requests[-1].json["reasoning_effort"] == "none"

        run, paths = ask("chat", advice)
        assert '"api": "responses"' in run["error"]["message"] and paths == ["completions"]


def test_blocks_that_a_gateway_streams_in_pieces_go_back_whole(serve):
    def thinks(key, *items):
        chunks = ({"choices": [{"index": 0, "delta": {key: [item]}}]} for item in items)
        return lambda exchange: exchange.stream(*chunks, *LOOK.chunks(), "[DONE]")

    with Provider() as provider:
        server = serve(models={"default": provider.config("openai")})
        for key, kind, member, sealed in (
            ("reasoning_details", "reasoning.text", "text", "reasoning.encrypted"),  # OpenRouter
            ("thinking_blocks", "thinking", "thinking", "redacted_thinking"),  # LiteLLM
        ):
            first, second = {"type": kind, "index": 0}, {"type": sealed, "index": 1, "data": "aGk="}
            signed = first | {member: "", "signature": "c2ln"}
            reply = thinks(key, first | {member: "Hm, "}, first | {member: "é."}, signed, second)
            provider.replies = [reply, FINISH]
            assert server.run(task="Go.", agent=AGENT)["answer"] == 7
            turn = provider.requests[-1].json["messages"][2]
            assert turn[key] == [signed | {member: "Hm, é."}, second]
