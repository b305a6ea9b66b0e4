"""What the tests of crashes, effects, forks and replays share."""

import json
import threading

from tests.support.rows import sql
from tests.support.server import PATIENCE

TOOLS = ["charge", "upsert", "lookup"]
# A value that the journal cannot reproduce.
UNRECORDED = "open('/dev/urandom', 'rb').read(16).hex()"


class Gate:
    """A model's reply or a tool's handler that holds its first request until it is opened."""

    def __init__(self, then=lambda exchange: exchange.respond("done")):
        self.then = then
        self.first = threading.Lock()
        self.reached = threading.Event()
        self.opened = threading.Event()

    def __call__(self, exchange):
        if self.first.acquire(blocking=False):
            self.reached.set()
            self.opened.wait(PATIENCE)
        self.then(exchange)

    @classmethod
    def saying(cls, text):
        return cls(lambda exchange: exchange.say(text))

    def wait(self):
        assert self.reached.wait(PATIENCE)

    def open(self):
        self.opened.set()


def crash(server):
    server.kill()
    server.start()


def answer(run):
    assert run["status"] == "succeeded", (run["status"], run["error"], run["waiting"])
    return run["answer"]


def failure(run):
    assert run["status"] == "failed", run
    return run["error"]["code"]


def reason(run):
    assert run["status"] == "waiting", run
    return run["waiting"]["reason"]


def events(server, run, kind):
    return [event["data"] for event in server.events(run) if event["type"] == kind]


def charged(tools):
    return [request.json["cents"] for request in tools.received("charge")]


def keys(tools, name):
    return [request.headers["Idempotency-Key"] for request in tools.received(name)]


def saved_steps(server, run):
    """The checkpoints of the run's family, by their steps."""
    query = "SELECT data FROM checkpoints WHERE family = (SELECT family FROM runs WHERE id = ?)"
    found = (json.loads(data) for (data,) in sql(server, query, run["id"]))
    return {checkpoint["step"]: checkpoint for checkpoint in found}


def held(server):
    """How many sandboxes runs have."""
    lines = server.request("GET", "/metrics").body.decode().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("reprise_sandboxes "))
