"""A stand-in on loopback that speaks both OpenAI's and Anthropic's protocol."""

import json
from dataclasses import dataclass

from tests.support.services import Service

THINKING = [
    {"type": "thinking", "thinking": "Hm, é😀.", "signature": "c2lnbmVk"},
    {"type": "redacted_thinking", "data": "aGlkZGVu"},
]


@dataclass
class Reply:
    """Costs 1,000 input tokens, of which 600 were cached, and 50 output tokens."""

    text: str = ""
    calls: tuple = ()  # Of (id, name, arguments as text).
    thinks: bool = False

    def __call__(self, exchange):
        if not exchange.path.endswith("/messages"):
            return exchange.stream(*self.chunks(), "[DONE]")
        return send_events(exchange, self.events())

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
        yield chunk({}, "tool_calls" if self.calls else "stop")
        usage = {"prompt_tokens": 1000, "completion_tokens": 50, "total_tokens": 1050}
        usage["prompt_tokens_details"] = {"cached_tokens": 600}
        yield head | {"choices": [], "usage": usage}

    def blocks(self):
        if self.thinks:
            thought = THINKING[0]
            deltas = [("thinking_delta", "thinking", p) for p in pieces(thought["thinking"])]
            deltas.append(("signature_delta", "signature", thought["signature"]))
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
        yield {"type": "message_delta", "delta": delta, "usage": {"output_tokens": 50}}
        yield {"type": "message_stop"}


def pieces(text):
    return [text[at : at + 3] for at in range(0, len(text), 3)]


def send_events(exchange, events):
    body = "".join(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in events)
    exchange.respond(body.encode(), headers={"Content-Type": "text/event-stream"})


def refuse(status, kind, message):
    error = {"type": "error", "error": {"type": kind, "message": message}}
    return lambda exchange: exchange.respond(error, status, {"retry-after-ms": 1})


class Provider(Service):
    """Answers requests with `replies` in turn, and then with the last one again."""

    def __init__(self, *replies):
        super().__init__()
        self.replies = list(replies)

    def config(self, provider, **extra):
        return {"provider": provider, "base_url": self.url, "model": "m"} | extra

    def answer(self, exchange):
        (self.replies.pop(0) if len(self.replies) > 1 else self.replies[0])(exchange)
