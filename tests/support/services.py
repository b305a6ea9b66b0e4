"""Stand-ins on loopback for the outside services: a model provider and a tool server."""

import contextlib
import json
import threading
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Received:
    path: str
    headers: Message
    body: bytes
    method: str = "POST"

    @property
    def json(self):
        return json.loads(self.body)


class Exchange(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        length = int(self.headers.get("Content-Length", 0))
        self.received = Received(self.path, self.headers, self.rfile.read(length), self.command)
        if len(self.received.body) == length:
            self.server.requests.append(self.received)
            self.server.answer(self)

    do_GET = do_PUT = do_PATCH = do_DELETE = do_POST

    def handle(self):
        # The server under test is often killed in mid-request.
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, *args):
        pass

    def respond(self, body, status=200, headers=None):
        """`body` is sent as it is if it is bytes, and otherwise as JSON."""
        if not isinstance(body, bytes):
            body = json.dumps(body).encode()
        self.send_response(status)
        defaults = {"Content-Type": "application/json", "Content-Length": len(body)}
        for name, value in (defaults | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def stream(self, *events):
        data = (event if isinstance(event, str) else json.dumps(event) for event in events)
        body = "".join(f"data: {item}\n\n" for item in data).encode()
        self.respond(body, headers={"Content-Type": "text/event-stream"})

    def say(self, text, finish_reason="stop"):
        """Streams `text` as a chat completion."""
        size = max(7, len(text) // 50)
        pieces = [text[at : at + size] for at in range(0, len(text), size)]
        self.stream(
            *({"choices": [{"index": 0, "delta": {"content": piece}}]} for piece in pieces),
            {"choices": [{"index": 0, "delta": {}, "finish_reason": finish_reason}]},
            {"choices": [], "usage": {"prompt_tokens": 100, "completion_tokens": 10}},
            "[DONE]",
        )

    def hang_up(self):
        self.close_connection = True


class Service(ThreadingHTTPServer):
    request_queue_size = 1024
    block_on_close = False

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Exchange)
        self.requests = []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *details):
        self.shutdown()
        self.server_close()


class Model(Service):
    """Answers by task and by how many replies the conversation holds, so that asking again after
    a crash gives the same reply. A reply is text, or a function that takes the `Exchange`."""

    def __init__(self):
        super().__init__()
        self.scripts = {}

    def config(self, **extra):
        return {"provider": "openai", "base_url": f"{self.url}/v1", "model": "scripted"} | extra

    def task(self, *replies):
        """Returns the text of a new task that will get these replies."""
        task = f"Scripted task <{len(self.scripts)}>"
        self.scripts[task] = replies
        return task

    def conversations(self, task):
        """The `messages` of each request made for `task`."""
        every = (request.json["messages"] for request in list(self.requests))
        return [messages for messages in every if task in json.dumps(messages[:2])]

    def answer(self, exchange):
        messages = exchange.received.json["messages"]
        opening = json.dumps(messages[:2])
        replies = next(r for task, r in list(self.scripts.items()) if task in opening)
        reply = replies[min(sum(m["role"] == "assistant" for m in messages), len(replies) - 1)]
        if callable(reply):
            reply(exchange)
        else:
            exchange.say(reply)


class Tools(Service):
    """Records every call. A tool answers {"receipt": N, "echo": ARGUMENTS}, where N counts the
    requests to it, unless `handlers` has a function under its name that takes the `Exchange`."""

    def __init__(self):
        super().__init__()
        self.handlers = {}

    def config(self, name, **extra):
        return {
            "type": "http",
            "url": f"{self.url}/{name}",
            "description": f"The {name} tool.",
        } | extra

    def received(self, name):
        return [request for request in list(self.requests) if request.path == f"/{name}"]

    def answer(self, exchange):
        name = exchange.path.lstrip("/")
        if name in self.handlers:
            self.handlers[name](exchange)
        else:
            exchange.respond({"receipt": len(self.received(name)), "echo": exchange.received.json})


class Recorder(Service):
    """Answers any request with {"ok": true}, or with what `documents` has for its path."""

    def __init__(self):
        super().__init__()
        self.documents = {}

    def answer(self, exchange):
        exchange.respond(self.documents.get(exchange.path, {"ok": True}))


def block(code):
    """A model's reply that holds this code."""
    return f"Next:\n```python\n{code}\n```"
