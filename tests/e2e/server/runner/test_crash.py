"""The server is killed at random moments under load, while a service fails and code retries.
REPRISE_KILLS says how often, and REPRISE_SEED chooses the moments, the runs and the faults."""

import contextlib
import ctypes
import http.client
import json
import os
import random
import re
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.bank import EGRESS, Bank, Write
from tests.support.rows import on_postgres, sql, stored_events, transaction
from tests.support.server import eventually
from tests.support.services import block

KILLS = int(os.environ.get("REPRISE_KILLS", "12"))
SEED = int(os.environ.get("REPRISE_SEED", "1"))
KILLS_PER_SERVER = 500  # More are shared among servers, which can run side by side.
CLIENTS = 3
KILLS_PER_RUN = 30  # At most: a run that met 32 in a row with no progress would be failed.
TIMEOUT = 0.3
PR_SET_CHILD_SUBREAPER = 36

OPENING = f"""{EGRESS}
import random, time
receipts = []
def persist(attempt):
    while True:
        try:
            return attempt()
        except (ToolError, OSError):
            pass
def in_threads(work, count):
    from concurrent.futures import ThreadPoolExecutor
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(work, range(count)))
def impatient(write, *arguments):
    try:
        if write is post:
            return post(*arguments, timeout={TIMEOUT})
        from concurrent.futures import ThreadPoolExecutor
        return ThreadPoolExecutor(1).submit(write, *arguments).result({TIMEOUT})
    except Exception:
        return persist(lambda: write(*arguments))
"""
# Each gives a list of receipts, and is followed by what its orders end with.
RETRYING = [
    ("[persist(lambda: {write}('{order}', lookup(n={n})['n']))]", [""]),
    ("[persist(lambda: {write}('{order}', {n})) for _ in range(2)]", ["", ""]),
    ("[persist(lambda: {write}('{order}', {n}, f'{{random.random()}} {{time.time()}}'))]", [""]),
    ("in_threads(lambda i: persist(lambda: {write}(f'{order}.{{i}}', {n})), 2)", [".0", ".1"]),
    ("in_threads(lambda i: persist(lambda: {write}('{order}', lookup(n={n})['n'])), 3)", [""] * 3),
    ("[impatient({write}, '{order}.slow', {n})]", [".slow"]),
]
# These leave the retry to the model, which writes a step again until it passes.
RAISING = [
    ("[{write}('{order}', {n})]", [""]),
    ("[{write}('{order}', {n}) for _ in range(2)]", ["", ""]),
    ("[{write}(f'{order}.{{i}}', {n}) for i in range(2)]", [".0", ".1"]),
]
FAULTS = [
    *((when, how) for when in ("before", "after") for how in (500, 502, 503, "hang-up", "hang-up")),
    ("before", 429),
]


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


class FailingBank(Bank):
    """Fails on one request in four, before or after its work."""

    def __init__(self, seed):
        super().__init__()
        self.seed = seed
        self.attempts, self.faults = Counter(), Counter()

    def serve(self, exchange, write):
        with self.lock:
            self.attempts[write] += 1
            attempt = self.attempts[write]
            chance = random.Random(f"{self.seed} {write} {attempt}")
            when, how = chance.choice(FAULTS) if chance.random() < 0.25 else (None, None)
            if when:
                self.faults[f"{how} {when}"] += 1
        receipt = None if when == "before" else self.carry_out(exchange, write)
        time.sleep(TIMEOUT + 0.1 if write.order.endswith("slow") and attempt == 1 else 0.01)
        if how == "hang-up":
            exchange.hang_up()
        else:
            exchange.respond({} if how else receipt, how or 200)


def order_of(arguments):
    return (json.loads(arguments["body"]) if "url" in arguments else arguments)["order"]


class Load:
    def __init__(self, server, model, bank):
        self.server, self.model, self.bank = server, model, bank
        self.lock = threading.Lock()
        self.stopping = False
        self.kills = 0
        self.began = {}  # By client: the number of kills before its present run.
        self.tags = {}  # By the run's id.
        self.intended = []
        self.waits = {}  # By id: the cause and the decision.
        self.recorded = set()  # Each (tag, step) whose reply was stored at a kill.
        self.asked_again = []

    def write_step(self, exchange, tag, steps, typos):
        """Plays a model that goes on to the next step once it has seen the last one pass."""
        messages = exchange.received.json["messages"]
        replies = [m["content"] for m in messages if m["role"] == "assistant"]
        if (tag, len(replies) + 1) in self.recorded:
            self.asked_again.append((tag, len(replies) + 1))
        at = len(set(re.findall(r"passed (\d+)", json.dumps(messages[2:]))))
        code = f"{steps[at]}\nprint('passed', {at})"
        if at in typos and not any(f"'passed', {at}" in reply for reply in replies):
            code = code.replace("+= paid", "+= piad")
        exchange.say(block(code))

    def note_recorded_replies(self):
        """Opens the database read-only, so that it is the server that recovers the log."""
        query = """SELECT head, data FROM run_heads JOIN events USING (run)
                   WHERE type = 'model.replied'
                   AND run IN (SELECT id FROM runs WHERE status IN ('running', 'waiting'))"""
        with transaction(self.server, read_only=True) as execute:
            for head, data in execute(query):
                self.recorded.add((json.loads(head)["metadata"]["tag"], json.loads(data)["step"]))

    def request(self, *request):
        """Tries until a server answers."""

        def attempt():
            with contextlib.suppress(OSError, http.client.HTTPException):
                return self.server.request(*request)

        return eventually(attempt)

    def create(self, chance, tag):
        is_task = chance.random() < 0.5
        steps = [OPENING]
        for number in range(chance.randint(1, 4)):
            code, endings = chance.choice(RETRYING + RAISING * 2 * is_task)
            write = chance.choice(["charge", "charge", "upsert", "post"])
            order, n = f"{tag}/{number}", chance.randint(1, 999)
            steps.append(f"paid = {code.format(write=write, order=order, n=n)}\nreceipts += paid")
            self.intended.extend([Write(write, order + ending, n) for ending in endings])
        steps.append("final_answer(sorted(receipts))")
        body = {
            "agent": self.bank.agent(max_steps=50),
            "variables": {"bank": self.bank.url},
            "metadata": {"tag": tag},
        }
        if is_task:
            # A model that has been warned of a repeat, and sends new words anyway, means to.
            typos = [
                at for at, s in enumerate(steps) if chance.random() < 0.4 and "random" not in s
            ]
            body["task"] = f"<{tag}>"
            self.model.scripts[f"<{tag}>"] = [lambda e: self.write_step(e, tag, steps, typos)]
        else:
            body["script"] = steps
        created = self.request("POST", "/v1/runs", body, {"Idempotency-Key": tag})
        assert created.status in (200, 201), created.body
        self.tags[created.json["id"]] = tag
        return created.json

    def settle(self, run):
        """Tells the truth, as an operator would after looking at the service's own record."""
        waiting = run["waiting"]
        assert waiting["cause"] in ("unknown_outcome", "other_unknown", "reworded"), waiting
        earlier = waiting["earlier"]
        if waiting["cause"] == "reworded":
            same = order_of(waiting["arguments"]) == order_of(earlier["arguments"])
            body = {"decision": "same" if same else "approve"}
        elif (receipt := self.bank.receipt_for(earlier["key"])) is not None:
            body = {"decision": "happened", "result": receipt}
        else:
            body = {"decision": random.Random(waiting["id"]).choice(["retry", "did_not_happen"])}
        path = f"/v1/runs/{run['id']}/decisions"
        reply = self.request("POST", path, body | {"id": waiting["id"]})
        assert reply.status in (200, 409), reply.body
        self.waits[waiting["id"]] = (waiting["cause"], body["decision"])

    def client(self, number):
        chance = random.Random(f"{self.bank.seed} {number}")
        made = 0
        try:
            while not self.stopping:
                made += 1
                self.began[number] = self.kills
                run = self.create(chance, f"{number}-{made}")
                while not run["finished_at"]:
                    if run["waiting"]:
                        self.settle(run)
                    reply = self.request("GET", f"/v1/runs/{run['id']}?wait=60")
                    assert reply.status == 200, f"an acknowledged run was lost: {reply.body}"
                    run = reply.json
                if run["error"]:
                    print(f"{run['id']} failed: {run['error']}")
        finally:
            self.stopping = True

    def await_moment(self, chance):
        """Most kills wait for some writes, so that a slow machine does more than start."""
        wanted = len(self.bank.requests) + chance.choice([0, 1, 1, 2, 4])
        eventually(
            lambda: (
                self.stopping
                or (
                    len(self.bank.requests) >= wanted
                    and self.kills - min(self.began.copy().values(), default=0) < KILLS_PER_RUN
                )
            )
        )
        time.sleep(chance.uniform(0, 0.05))


@pytest.fixture
def bank(first_kill):
    with FailingBank(f"{SEED} {first_kill}") as service:
        yield service


@pytest.mark.parametrize("first_kill", range(0, KILLS, KILLS_PER_SERVER))
def test_kills_under_load(orphans, bank, serve, model, tools, first_kill):
    warm_workers = first_kill // KILLS_PER_SERVER % 2  # With none, no sandbox is forked.
    sandbox = {"backend": "bubblewrap", "warm_workers": warm_workers}
    server = serve(**bank.settings(tools), sandbox=sandbox)
    chance, started = random.Random(bank.seed), time.monotonic()
    load = Load(server, model, bank)
    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(load.client, number) for number in range(CLIENTS)]
        try:
            while load.kills < min(KILLS - first_kill, KILLS_PER_SERVER) and not load.stopping:
                load.await_moment(chance)
                server.kill()
                load.kills += 1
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
    server.stop()
    eventually(lambda: not orphans(), 30)
    recoveries = sum(bool(data.get("recovery")) for data in stored_events(server, "run.started"))
    timeouts = len(stored_events(server, "call.abandoned"))
    raised = sum(bool(data.get("error")) for data in stored_events(server, "step.finished"))
    differences = bank.differences(load.intended)
    print(
        f"\n{load.kills} kills in {time.monotonic() - started:.0f} s: {len(runs)} runs, "
        f"{recoveries} recoveries, {len(bank.writes)} writes in {bank.attempts.total()} requests, "
        f"{len(differences['repeated'])} repeated, {len(differences['lost'])} lost\n"
        f"{timeouts} timeouts, {raised} steps that raised, {len(load.recorded)} recorded replies\n"
        f"Faults: {dict(bank.faults)}\n"
        f"{len(load.waits)} waits: {dict(Counter(load.waits.values()))}"
    )

    assert differences == {"repeated": {}, "lost": {}}
    receipts = defaultdict(list)
    for receipt, write in enumerate(bank.writes):
        receipts[write.order.split("/")[0]].append(receipt)
    answers = {run_id: run["error"] or run["answer"] for run_id, run in runs.items()}
    assert answers == {run_id: receipts[tag] for run_id, tag in load.tags.items()}
    sent = {(r.headers["Idempotency-Key"], r.path, r.body) for r in bank.requests if r.body}
    assert len(sent) == len({key for key, _, _ in sent}), "different requests shared a key"
    assert len(bank.receipts) == len(bank.writes)
    assert load.recorded and not load.asked_again
    assert on_postgres(server) or sql(server, "PRAGMA integrity_check") == [("ok",)]
    assert recoveries and bank.faults
