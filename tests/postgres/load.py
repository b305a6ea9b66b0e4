"""Clients, schedules and an operator that keep several servers busy, and what must hold after."""

import base64
import contextlib
import hashlib
import http.client
import itertools
import json
import random
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

from tests.support.bank import EGRESS, Bank, Write
from tests.support.server import KEY, PATIENCE, Response, eventually
from tests.support.services import block

PROJECTS = [f"shop{n}" for n in range(6)]
SCHEDULED = PROJECTS[:2]
PASSING_STATUSES = (502, 503, 504)
# A time's run pays once. Its order names the time, so a second run shows as a repeated write.
REMINDER = "final_answer([charge(order=f'{project} {scheduled_at}/0', cents=1)])"
COPY = """
data = open('/inputs/in.bin', 'rb').read()
with open('/outputs/out.bin', 'wb') as file:
    file.write(data[::-1])
"""


class SlowBank(Bank):
    """Takes its time over a reply, so that faults find writes in flight."""

    def serve(self, exchange, write):
        receipt = self.carry_out(exchange, write)
        time.sleep(random.Random(receipt).uniform(0, 0.3))
        exchange.respond(receipt)


def load_config(model, tools, bank, hooks):
    grants = {"models": ["default"], "tools": ["charge", "upsert", "lookup"]}
    secret = f"whsec_{base64.b64encode(bytes(32)).decode()}"
    return bank.settings(tools) | {
        "models": {"default": model.config()},
        "projects": dict.fromkeys(PROJECTS, grants),
        "webhooks": {"ends": {"url": hooks.url, "secret": secret, "events": ["run.succeeded"]}},
    }


def send(server, project, method, path, body, key, timeout):
    headers = {"Authorization": f"Bearer {KEY}", "Reprise-Project": project}
    if key:
        headers["Idempotency-Key"] = key
    if isinstance(body, dict):
        body, headers["Content-Type"] = json.dumps(body), "application/json"
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=timeout)
    with contextlib.closing(connection):
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        return Response(response.status, response.headers, response.read())


class Load:
    """At work inside a `with`. Leaving it waits for every run to end."""

    def __init__(self, fleet, model, bank, hooks, seed):
        self.fleet, self.model, self.bank, self.hooks = fleet, model, bank, hooks
        self.seed = seed
        self.stopping = self.stopped = False
        self.tags = {}  # Of the runs that were acknowledged, by id.
        self.intended = []
        self.first_times = {}  # By project.
        self.doubts = {}  # The decisions, by the wait's id.
        self.retries = []
        self.pool = ThreadPoolExecutor(100)
        self.surprises = itertools.count()

    def request(self, project, method, path, body=None, key=None, statuses=(200, 201), first=None):
        """Tries `first` a few times, and then any server, until one answers. A request that was
        given up may still arrive."""
        deadline = time.monotonic() + PATIENCE
        for attempt in itertools.count():
            server = first if first and attempt < 4 else random.choice(self.fleet.servers)
            timeout = 2 + attempt / 4
            try:
                reply = send(server, project, method, path, body, key, timeout)
                if reply.status not in PASSING_STATUSES:
                    break
                cause = reply.json["code"]
            except (OSError, http.client.HTTPException) as error:
                cause = type(error).__name__
            self.retries.append(cause)
            assert not self.stopped, "the load has stopped"
            assert time.monotonic() < deadline, f"{method} {path} was never answered: {cause}"
            time.sleep(min(0.05 * attempt, 0.5))
        assert reply.status in statuses, f"{method} {path}: {reply.status} {reply.body}"
        return reply

    def get(self, project, path):
        return self.request(project, "GET", path).json

    def runs(self, project, filters=""):
        cursor = ""
        while cursor is not None:
            page = self.get(project, f"/v1/runs?limit=200&{filters}{cursor}")
            yield from page["data"]
            cursor = page["next_cursor"] and f"&cursor={page['next_cursor']}"

    def payments(self, chance, tag):
        for number in range(chance.randint(1, 3)):
            write = chance.choice(["charge", "charge", "upsert", "post"])
            order, cents, times = f"{tag}/{number}", chance.randint(1, 999), chance.randint(1, 2)
            self.intended.extend([Write(write, order, cents)] * times)
            paid = f"{write}('{order}', lookup(n={cents})['n'])"
            yield f"receipts += [{paid} for _ in range({times})]"

    def play(self, project, chance, tag, first=None):
        """Takes one run from its request to its end."""
        steps, extra = list(self.payments(chance, tag)), chance.randrange(bool(first), 4)
        tools = ["charge", "upsert", "lookup", "sleep", "wait_for_signal"]
        body = {
            "agent": self.bank.agent(tools=tools),
            "variables": {"bank": self.bank.url},
            "metadata": {"tag": tag},
        }
        content = chance.randbytes(chance.randint(1, 300_000)) if extra == 0 else None
        if content:
            digest = self.request(project, "POST", "/v1/files", content).json["digest"]
            body["inputs"] = [{"path": "in.bin", "file": digest}]
        step = [COPY, "sleep(1.5)", f"assert wait_for_signal('go') == '{tag}'", "pass"][extra]
        steps.insert(chance.randint(0, len(steps)), step)
        steps = [f"{EGRESS}receipts = []", *steps, "final_answer(sorted(receipts))"]
        if chance.random() < 0.5:
            body["task"] = f"<{tag}>"
            self.model.scripts[body["task"]] = [block(step) for step in steps]
        else:
            body["script"] = steps

        run = self.request(project, "POST", "/v1/runs", body, tag, first=first).json
        self.tags[run["id"]] = tag
        path = f"/v1/runs/{run['id']}"
        if extra == 2:
            time.sleep(chance.uniform(0, 1))  # Before the wait, or during it.
            self.request(project, "POST", f"{path}/signals", {"name": "go", "value": tag}, tag)
        deadline = time.monotonic() + 2 * PATIENCE
        while not (run := self.get(project, f"{path}?wait=1"))["finished_at"]:
            assert not self.stopped and time.monotonic() < deadline, f"it never ended: {run}"
            time.sleep(0.2)
        assert run["status"] == "succeeded" and not run.get("unread_signals"), run
        if content:
            (artifact,) = self.get(project, f"{path}/artifacts")["data"]
            copy = self.request(project, "GET", f"/v1/artifacts/{artifact['id']}/content").body
            assert hashlib.sha256(copy[::-1]).hexdigest() == digest

    def client(self, project):
        chance = random.Random(f"{self.seed} {project}")
        for number in itertools.count():
            if self.stopping:
                return
            self.play(project, chance, f"{project}-{number}")

    def surprise(self, server):
        """Has a new run of each project await a server that is about to wake."""
        for project in PROJECTS:
            tag = f"{project}-late{next(self.surprises)}"
            chance = random.Random(f"{self.seed} {tag}")
            self.clients.append(self.pool.submit(self.play, project, chance, tag, server))
        time.sleep(0.1)

    def settle(self, project, run):
        """Tells the truth, from the service's own record. A write that is not on record is left
        in doubt until the server that may yet send it has stopped."""
        waiting = run["waiting"]
        assert waiting["cause"] == "unknown_outcome", waiting
        key, sender = waiting["earlier"]["key"], waiting["earlier"].get("may_arrive_from")
        if sender and key not in self.bank.receipts and not self.fleet.has_stopped(sender):
            return
        if (receipt := self.bank.receipt_for(key)) is not None:
            body = {"decision": "happened", "result": receipt}
        else:
            body = {"decision": random.Random(waiting["id"]).choice(["retry", "did_not_happen"])}
        self.doubts[waiting["id"]] = body["decision"]
        path = f"/v1/runs/{run['id']}/decisions"
        self.request(project, "POST", path, body | {"id": waiting["id"]}, statuses=(200, 409))

    def operator(self):
        for project in itertools.cycle(PROJECTS):
            if self.stopped:
                return
            for run in self.runs(project, "waiting_for=decision"):
                self.settle(project, run)
            time.sleep(0.1)

    def __enter__(self):
        for project in SCHEDULED:
            run = {
                "script": [REMINDER],
                "agent": self.bank.agent(),
                "variables": {"project": project},
            }
            body = {"cron": "* * * * *", "missed": "all", "run": run}
            stored = self.request(project, "PUT", "/v1/schedules/reminders", body).json
            self.first_times[project] = stored["next_times"][0]
        self.clients = [self.pool.submit(self.client, project) for project in PROJECTS]
        self.operating = self.pool.submit(self.operator)
        return self

    def __exit__(self, error, *details):
        self.stopping = True
        try:
            if not error:
                self.await_that(lambda: all(client.done() for client in self.clients), 3 * PATIENCE)
                for project in SCHEDULED:
                    self.end_schedule(project)
        finally:
            self.stopped = True
            self.pool.shutdown()

    def await_that(self, condition, seconds=PATIENCE):
        """Fails as soon as a client or the operator has."""

        def look():
            time.sleep(0.01)
            held = condition()
            for worker in (self.operating, *self.clients):
                if worker.done():
                    worker.result()
            return held

        eventually(look, seconds)

    def await_writes(self, count):
        wanted = len(self.bank.requests) + count
        self.await_that(lambda: len(self.bank.requests) >= wanted)

    def end_schedule(self, project):
        """Each minute so far is to have its run, and none that has begun is to be cut short."""
        path, now = "/v1/schedules/reminders", self.fleet.clock.now()
        first = datetime.fromisoformat(self.first_times[project]).timestamp()

        def last_served():
            history = self.get(project, path)["history"]
            return datetime.fromisoformat(history[0]["time"]).timestamp() if history else first - 60

        def have_ended():
            return all(
                run["finished_at"] for run in self.runs(project, "metadata.schedule=reminders")
            )

        self.await_that(lambda: last_served() + 60 > now)
        self.request(project, "POST", f"{path}/pause")
        self.await_that(have_ended)
        for minute in range(int(first), int(last_served()) + 1, 60):
            at = time.strftime("%FT%T+00:00", time.gmtime(minute))
            self.intended.append(Write("charge", f"{project} {at}/0", 1))

    def check(self):
        """Asserts all that must hold in the end, and returns a summary."""
        runs = [(project, run) for project in PROJECTS for run in self.runs(project)]
        assert self.bank.differences(self.intended) == {"repeated": {}, "lost": {}}
        sent = {
            (r.headers["Idempotency-Key"], r.path, r.body) for r in self.bank.requests if r.body
        }
        assert len(sent) == len({key for key, _, _ in sent}), "different requests shared a key"

        # One run for each request and each time of a schedule, with the receipts of its own writes.
        receipts, answers = defaultdict(list), []
        for receipt, write in enumerate(self.bank.writes):
            receipts[write.order.split("/")[0]].append(receipt)
        for project, run in runs:
            tag = self.tags.get(run["id"]) or f"{project} {run['metadata'].get('scheduled_at')}"
            answers.append((tag, run["error"] or run["answer"]))
        assert sorted(answers, key=lambda pair: pair[0]) == sorted(receipts.items())

        for project, run in runs:
            verified = self.get(project, f"/v1/runs/{run['id']}/verification")
            assert verified["valid"] and verified["sealed"], (run["id"], verified)

        def messages():
            every = list(self.hooks.requests)
            return {(r.json["data"]["id"], r.headers["webhook-id"]) for r in every}

        eventually(lambda: time.sleep(0.1) or len(messages()) >= len(runs))
        assert sorted(run for run, _ in messages()) == sorted(run["id"] for _, run in runs)
        writes = Counter(write.function for write in self.bank.writes)
        return (
            f"{len(runs)} runs, {len(runs) - len(self.tags)} of them by schedules\n"
            f"{writes.total()} writes: {dict(writes)}\n"
            f"{len(self.doubts)} doubts: {dict(Counter(self.doubts.values()))}\n"
            f"{len(runs)} webhook messages in {len(self.hooks.requests)} deliveries\n"
            f"{len(self.retries)} requests tried again: {dict(Counter(self.retries))}"
        )
