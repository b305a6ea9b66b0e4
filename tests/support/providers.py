"""A stand-in on loopback that speaks chat completions, Responses and Anthropic's Messages."""

import json
import pkgutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import pydantic

from tests.support.services import Service

THINKING = [
    {"type": "thinking", "thinking": "Hm, é😀.", "signature": "c2lnbmVk"},
    {"type": "redacted_thinking", "data": "aGlkZGVu"},
]
REASONING = {
    "type": "reasoning",
    "id": "rs_1",
    "summary": [{"type": "summary_text", "text": "Hm, é😀."}],
    "encrypted_content": "c2VhbGVk",
}
# The SDKs take seconds to import, so only the process that runs their tests does.
TYPES = {
    "openai": "openai.types.chat.completion_create_params:CompletionCreateParamsStreaming",
    "responses": "openai.types.responses.response_create_params:ResponseCreateParamsStreaming",
    "anthropic": "anthropic.types.message_create_params:MessageCreateParamsStreaming",
}
EVENT_TYPES = {
    "openai": "openai.types.chat:ChatCompletionChunk",
    "responses": "openai.types.responses:ResponseStreamEvent",
    "anthropic": "anthropic.types:RawMessageStreamEvent",
}
REFUSAL = "Not this."


@cache
def adapter(name):
    return pydantic.TypeAdapter(pkgutil.resolve_name(name))


def unrolled(value):
    if isinstance(value, dict):
        return {key: unrolled(item) for key, item in value.items()}
    return [unrolled(item) for item in value] if isinstance(value, list | Iterator) else value


def check_body(kind, body):
    """Validation is lazy and drops unknown members, so the result is read whole and compared."""
    assert unrolled(adapter(TYPES[kind]).validate_python(body)) == body


def check_types(kind, requests):
    for request in requests:
        check_body(kind, request.json)


def check_events(kind, reply):
    """The SDKs' clients accept nearly anything, so their types are asked."""
    for event in reply.stream_of(kind):
        if event.get("type") != "ping":
            adapter(EVENT_TYPES[kind]).validate_python(event)


@dataclass
class Reply:
    """Costs 1,000 input tokens, of which 600 were cached, and 50 output tokens."""

    text: str = ""
    calls: tuple = ()  # Of (id, name, arguments as text).
    thinks: bool = False
    signature: str = THINKING[0]["signature"]
    refused: bool = False  # After the text and the calls have been sent.

    def __call__(self, exchange):
        if exchange.path.split("?")[0].endswith("/chat/completions"):
            return exchange.stream(*self.chunks(), "[DONE]")
        kind = "responses" if "/responses" in exchange.path else "anthropic"
        return send_events(exchange, self.stream_of(kind))

    def stream_of(self, kind):
        if kind == "responses":
            return [e | {"sequence_number": n} for n, e in enumerate(self.response_events())]
        return list(self.chunks() if kind == "openai" else self.events())

    def items(self):
        if self.thinks:
            yield REASONING
        if self.text:
            content = [{"type": "output_text", "text": self.text, "annotations": []}]
            phase = "commentary" if self.calls else "final_answer"
            message = {"type": "message", "id": "msg_1", "role": "assistant", "phase": phase}
            yield message | {"status": "completed", "content": content}
        for call_id, name, arguments in self.calls:
            call = {"type": "function_call", "id": f"fc_{call_id}", "call_id": call_id}
            yield call | {"name": name, "arguments": arguments, "status": "completed"}

    def response_events(self):
        head = {"id": "resp_1", "object": "response", "created_at": 1, "model": "m", "output": []}
        head |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
        yield {"type": "response.created", "response": head | {"status": "in_progress"}}
        for index, item in enumerate(self.items()):
            place = {"output_index": index, "item_id": item["id"]}
            blank = {"content": [], "arguments": "", "encrypted_content": "c2"}
            begun = item | {key: blank[key] for key in blank.keys() & item.keys()}
            yield {"type": "response.output_item.added", "output_index": index, "item": begun}
            for part in item.get("content", []):
                place["content_index"] = 0
                yield {"type": "response.content_part.added", "part": part | {"text": ""}} | place
                for piece in pieces(part["text"]):
                    yield {
                        "type": "response.output_text.delta",
                        "delta": piece,
                        "logprobs": [],
                    } | place
            for piece in pieces(item.get("arguments", "")):
                yield {"type": "response.function_call_arguments.delta", "delta": piece} | place
            yield {"type": "response.output_item.done", "output_index": index, "item": item}
        usage = {"input_tokens": 1000, "output_tokens": 50, "total_tokens": 1050}
        usage["input_tokens_details"] = {"cached_tokens": 600, "cache_write_tokens": 0}
        usage["output_tokens_details"] = {"reasoning_tokens": 20}
        status = "incomplete" if self.refused else "completed"
        whole = head | {"status": status, "output": list(self.items()), "usage": usage}
        if self.refused:
            whole["incomplete_details"] = {"reason": "content_filter"}
        yield {"type": f"response.{status}", "response": whole}

    def chunks(self):
        def chunk(delta, reason=None):
            return head | {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}

        head = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m"}
        yield chunk({"role": "assistant"})
        yield from (chunk({"content": piece}) for piece in pieces(self.text))
        for index, (call_id, name, arguments) in enumerate(self.calls):
            function = {"name": name, "arguments": ""}
            first = {"index": index, "id": call_id, "type": "function", "function": function}
            yield chunk({"tool_calls": [first]})
            for piece in pieces(arguments):
                yield chunk({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
        yield chunk(
            {}, "content_filter" if self.refused else "tool_calls" if self.calls else "stop"
        )
        usage = {"prompt_tokens": 1000, "completion_tokens": 50, "total_tokens": 1050}
        usage["prompt_tokens_details"] = {"cached_tokens": 600}
        yield head | {"choices": [], "usage": usage}

    def blocks(self):
        if self.thinks:
            thought = THINKING[0]
            deltas = [("thinking_delta", "thinking", p) for p in pieces(thought["thinking"])]
            deltas.append(("signature_delta", "signature", self.signature))
            yield thought | {"thinking": "", "signature": ""}, deltas
            yield THINKING[1], []
        if self.text:
            deltas = [("text_delta", "text", p) for p in pieces(self.text)]
            yield {"type": "text", "text": ""}, deltas
        for call_id, name, arguments in self.calls:
            deltas = [("input_json_delta", "partial_json", p) for p in pieces(arguments)]
            yield {"type": "tool_use", "id": call_id, "name": name, "input": {}}, deltas

    def events(self):
        usage = {"input_tokens": 300, "output_tokens": 1}
        usage |= {"cache_read_input_tokens": 600, "cache_creation_input_tokens": 100}
        message = {"id": "m", "type": "message", "role": "assistant", "model": "m", "content": []}
        yield {"type": "message_start", "message": message | {"usage": usage}}
        yield {"type": "ping"}
        for index, (start, deltas) in enumerate(self.blocks()):
            yield {"type": "content_block_start", "index": index, "content_block": start}
            for kind, key, piece in deltas:
                delta = {"type": kind, key: piece}
                yield {"type": "content_block_delta", "index": index, "delta": delta}
            yield {"type": "content_block_stop", "index": index}
        delta = {"stop_reason": "tool_use" if self.calls else "end_turn"}
        if self.refused:
            details = {"type": "refusal", "explanation": REFUSAL}
            delta = {"stop_reason": "refusal", "stop_details": details}
        yield {"type": "message_delta", "delta": delta, "usage": {"output_tokens": 50}}
        yield {"type": "message_stop"}


def pieces(text):
    return [text[at : at + 3] for at in range(0, len(text), 3)]


def send_events(exchange, events, headers=None):
    body = "".join(f"event: {e.get('type', 'message')}\ndata: {json.dumps(e)}\n\n" for e in events)
    exchange.respond(body.encode(), headers={"Content-Type": "text/event-stream"} | (headers or {}))


def refuse(status, kind, message):
    error = {"type": "error", "error": {"type": kind, "message": message}}
    return lambda exchange: exchange.respond(error, status, {"retry-after-ms": 1})


class Provider(Service):
    """Answers requests with `replies` in turn, and then with the last one again."""

    def __init__(self, *replies):
        super().__init__()
        self.replies = list(replies)

    def config(self, provider, **extra):
        if provider == "responses":
            return self.config("openai", api="responses", **extra)
        return {"provider": provider, "base_url": self.url, "model": "m"} | extra

    def answer(self, exchange):
        (self.replies.pop(0) if len(self.replies) > 1 else self.replies[0])(exchange)
