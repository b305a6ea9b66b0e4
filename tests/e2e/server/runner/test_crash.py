"""The server is killed at random moments under load. REPRISE_KILLS says how often, and
REPRISE_SEED chooses the moments and the runs."""

import contextlib
import ctypes
import http.client
import os
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.durability import TOOLS, answer, sql
from tests.support.server import eventually
from tests.support.services import block

KILLS = int(os.environ.get("REPRISE_KILLS", "12"))
SEED = int(os.environ.get("REPRISE_SEED", "1"))
CLIENTS = 6
PR_SET_CHILD_SUBREAPER = 36

# Each adds `n` to the total, and makes that many calls to `charge`.
STEPS = [
    ("total += charge({n}, f'{tag} {{uuid.uuid4()}} {{time.time()}}')['cents']", 1),
    ("total += upsert(['{tag}', {n}, random.random()])['key'][1]", 0),
    ("total += lookup({n})['key']\nprint(total, random.random())", 0),
    (
        "with ThreadPoolExecutor(3) as pool:\n"
        "    paid = pool.map(lambda i: charge(lookup({n})['key'], f'{tag} {{i}}'), range(3))\n"
        "total += max(receipt['cents'] for receipt in paid)",
        3,
    ),
]
OPENING = "import random, time, uuid\nfrom concurrent.futures import ThreadPoolExecutor\ntotal = 0"


def children():
    lists = Path("/proc/self/task").glob("*/children")
    found = set()
    for path in lists:
        with contextlib.suppress(OSError):  # The thread has ended.
            found.update(map(int, path.read_text().split()))
    return found


@pytest.fixture
def orphans():
    """Adopts whatever outlives a server. Gives a function that lists those still alive."""
    prctl = ctypes.CDLL(None).prctl
    before = children()
    assert prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    # A process that has just been reaped may have left children of its own.
    yield lambda: [os.waitpid(pid, os.WNOHANG) and pid for pid in children() - before]
    prctl(PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


class Load:
    def __init__(self, server, model, tools):
        self.server, self.model, self.tools = server, model, tools
        self.lock = threading.Lock()
        self.stopping = False
        self.runs = {}  # By id: its tag, its right answer and its number of charges.
        self.decisions = Counter()
        self.recorded = set()  # Each (tag, step) whose reply was stored at the last kill.
        self.asked_again = []
        for name in TOOLS:
            tools.handlers[name] = self.serve_tool

    @staticmethod
    def serve_tool(exchange):
        time.sleep(0.01)
        exchange.respond(exchange.received.json)

    def reply(self, tag, number, code):
        def say(exchange):
            if (tag, number) in self.recorded:
                self.asked_again.append((tag, number))
            exchange.say(block(code))

        return say

    def note_recorded_replies(self):
        """Reads a copy, so that it is the server that recovers the real log."""
        copy = self.server.directory / "copy.db"
        for suffix in ("", "-wal"):
            Path(f"{copy}{suffix}").write_bytes(
                (self.server.data / f"reprise.db{suffix}").read_bytes()
            )
        query = """SELECT json_extract(head, '$.metadata.tag'), json_extract(data, '$.step')
                   FROM events JOIN run_heads USING (run) WHERE type = 'model.replied'"""
        self.recorded = set(sql(copy, query))

    def request(self, *request):
        """Tries until a server answers."""

        def attempt():
            with contextlib.suppress(OSError, http.client.HTTPException):
                return self.server.request(*request)

        return eventually(attempt)

    def create(self, chance, tag):
        steps, total, charges = [OPENING], 0, 0
        for number in range(chance.randint(1, 4)):
            (code, count), n = chance.choice(STEPS), chance.randint(1, 999)
            steps.append(code.format(n=n, tag=f"{tag}/{number}"))
            total, charges = total + n, charges + count
        steps.append("final_answer(total)")
        body = {"agent": {"tools": TOOLS}, "metadata": {"tag": tag}}
        if chance.random() < 0.5:
            body["script"] = steps
        else:
            replies = [self.reply(tag, *step) for step in enumerate(steps, 1)]
            with self.lock:
                body["task"] = self.model.task(*replies)
        created = self.request("POST", "/v1/runs", body, {"Idempotency-Key": tag})
        assert created.status in (200, 201), created.body
        self.runs[created.json["id"]] = (tag, total, charges)
        return created.json

    def settle(self, run):
        """Tells the truth, as an operator would after looking at the tool's own record."""
        waiting = run["waiting"]
        assert waiting["reason"] == "effect_in_doubt", waiting
        time.sleep(0.2)  # What a dead server had sent may not have been read yet.
        happened = any(r.json == waiting["arguments"] for r in self.tools.received("charge"))
        body = {"decision": "happened", "result": waiting["arguments"]}
        body = (body if happened else {"decision": "retry"}) | {"id": waiting["id"]}
        reply = self.request("POST", f"/v1/runs/{run['id']}/decisions", body)
        assert reply.status in (200, 409), reply.body
        with self.lock:
            self.decisions[body["decision"]] += 1

    def client(self, number):
        chance = random.Random(f"{SEED} {number}")
        made = 0
        while not self.stopping:
            made += 1
            run = self.create(chance, f"{number}-{made}")
            while not run["finished_at"]:
                if run["waiting"]:
                    self.settle(run)
                reply = self.request("GET", f"/v1/runs/{run['id']}?wait=60")
                assert reply.status == 200, f"an acknowledged run was lost: {reply.body}"
                run = reply.json


def test_kills_under_load(orphans, server, model, tools):
    chance = random.Random(SEED)
    load = Load(server, model, tools)
    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(load.client, number) for number in range(CLIENTS)]
        try:
            for _ in range(KILLS):
                # Most kills wait for some progress, so that a slow machine does more than start.
                if chance.random() < 0.7:
                    seen = len(tools.requests)
                    eventually(lambda seen=seen: len(tools.requests) > seen)
                time.sleep(chance.uniform(0, 0.3))
                server.kill()
                try:
                    eventually(lambda: not orphans(), 30)
                    load.note_recorded_replies()
                finally:
                    server.start()
        finally:
            load.stopping = True
        for client in clients:
            client.result()

    runs = {run["id"]: run for run in server.items("/v1/runs")}
    assert runs.keys() == load.runs.keys()
    assert {i: answer(run) for i, run in runs.items()} == {i: r[1] for i, r in load.runs.items()}
    charges = tools.received("charge")
    places = Counter(request.json["note"].split("/")[0] for request in charges)
    assert places == Counter({tag: count for tag, _, count in load.runs.values()})
    assert len({request.headers["Idempotency-Key"] for request in charges}) == len(charges)
    upserts = {(r.headers["Idempotency-Key"], r.body) for r in tools.received("upsert")}
    assert len(upserts) == len({r.json["key"][0] for r in tools.received("upsert")})
    assert load.recorded and not load.asked_again

    server.stop()
    eventually(lambda: not orphans(), 30)
    database = server.data / "reprise.db"
    assert sql(database, "PRAGMA integrity_check") == [("ok",)]
    query = "SELECT count(*) FROM events WHERE json_extract(data, '$.recovery')"
    ((recoveries,),) = sql(database, query)
    assert recoveries
    print(
        f"\n{KILLS} kills, {len(runs)} runs, {recoveries} recoveries, {len(charges)} writes, "
        f"{len(upserts)} idempotent writes ({len(tools.received('upsert')) - len(upserts)} "
        f"resent), {len(load.recorded)} recorded replies, doubts: {dict(load.decisions)}"
    )
