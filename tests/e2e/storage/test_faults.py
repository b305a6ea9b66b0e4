"""One scenario, with each of its file operations failed in turn, and with power lost at each.

`scripts/test faults` tries every point. Otherwise REPRISE_SEED chooses some of each kind."""

import hashlib
import http.client
import os
import random
import signal
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.conftest import default_config
from tests.support.durability import charged
from tests.support.faults import Fault, FaultyDisk, Point
from tests.support.rows import sql
from tests.support.server import PATIENCE, Server
from tests.support.services import Model, Tools, block

SHARE = os.environ.get("REPRISE_FAULTS", "1")  # How many points of each kind, or "all".
SEED = int(os.environ.get("REPRISE_SEED", "1"))
KINDS = {
    "ENOSPC once": ("ENOSPC", False),
    "ENOSPC lastingly": ("ENOSPC", True),
    "EIO once": ("EIO", False),
    "EIO lastingly": ("EIO", True),
    "loss of power": ("power", False),
}
# How long a lasting fault is left on: enough for the server to try again.
LASTING_SECONDS = 0.6
INPUT, ARTIFACT = b"in", b"in!"


class Interrupted(Exception):
    """The server has to be started again."""


class Scenario:
    """A client that repeats each request until it is acknowledged, and never after that."""

    def __init__(self, disk, model, tools):
        self.disk, self.tools = disk, tools
        tools.handlers["charge"] = lambda exchange: exchange.respond("done")
        self.task = model.task(block("final_answer(charge(1))"))
        config = default_config(model, tools) | {"sandbox": {"warm_workers": 0}}
        config["tools"]["guarded"] = config["tools"]["charge"] | {"approval": True}
        self.server = Server(disk.home, config, disk.env)
        self.server.data = disk.root / "data"
        self.copy = disk.root / "copy"
        self.runs, self.answers, self.decided = {}, {}, set()
        self.file = self.deleted = None
        self.backed_up = self.interrupted = False

    def check_fault(self):
        disk = self.disk
        if disk.failing and (
            disk.fault.cause == "power" or time.monotonic() > disk.struck_at + LASTING_SECONDS
        ):
            raise Interrupted

    def insist(self, attempt):
        """Returns the first result of `attempt` that is not None."""
        deadline = time.monotonic() + PATIENCE
        while True:
            self.check_fault()
            if (result := attempt()) is not None:
                return result
            assert time.monotonic() < deadline, "the scenario is stuck"
            time.sleep(0.1 if self.disk.failing else 0.01)

    def request(self, method, path, body=None, headers=None, accept=()):
        """The reply's JSON, or None if the server failed."""
        try:
            reply = self.server.request(method, path, body, headers)
        except (ConnectionError, http.client.HTTPException):
            self.check_fault()
            raise
        if reply.status >= 500 and self.disk.struck_at:
            return None
        assert reply.status < 300 or reply.json["code"] in accept, reply.body
        return reply.json

    def call(self, *request, **options):
        return self.insist(lambda: self.request(*request, **options))

    def try_to_start(self):
        try:
            return self.server.start()
        except AssertionError:
            process, self.server.process = self.server.process, None
            status = process.wait()
            self.check_fault()
            assert status == 1 and self.disk.struck_at and self.disk.fault, self.server.log
            self.failed_starts += 1
            assert self.disk.failing or self.failed_starts == 1, self.server.log
            return None

    def start(self):
        self.failed_starts = 0
        self.insist(self.try_to_start)

    def upload(self):
        self.file = self.call("POST", "/v1/files", INPUT)["digest"]

    def make(self, name, path, body):
        self.runs[name] = self.call("POST", path, body, {"Idempotency-Key": name})["id"]

    def create_spare(self):
        self.make("spare", "/v1/runs", {"script": ["1"]})

    def create_main(self):
        script = [
            "import random\nnoise = random.randbytes(80_000)  # A part of the checkpoint.\n"
            f"text = open('/inputs/a').read()\nfirst = kid({self.task!r})",
            "second = guarded(2)\nopen('/outputs/b', 'w').write(text + '!')\n[first, second, text]",
        ]
        kid = {"name": "kid", "description": "Helps.", "tools": ["charge"]}
        inputs = [{"path": "a", "file": self.file}]
        agent = {"tools": ["charge", "guarded"], "agents": [kid]}
        self.make("main", "/v1/runs", {"script": script, "inputs": inputs, "agent": agent})

    def fork(self):
        self.make("fork", f"/v1/runs/{self.runs['main']}/fork", {"from_step": 2})

    def decide(self, run):
        waiting = run["waiting"]
        assert waiting["id"] not in self.decided, "an acknowledged decision was lost"
        body = {"id": waiting["id"], "decision": "approve"}
        if waiting["reason"] != "approval":
            assert self.interrupted and waiting["cause"] == "unknown_outcome", waiting
            happened = waiting["earlier"]["arguments"]["cents"] in charged(self.tools)
            body["decision"] = "happened" if happened else "did_not_happen"
            body |= {"result": "done"} if happened else {}
        path = f"/v1/runs/{run['id']}/decisions"
        # A decision that was refused for now may have been held.
        reply = self.request("POST", path, body, accept=["stale_decision"])
        if reply and "code" not in reply:
            self.decided.add(waiting["id"])

    def look(self, name):
        run = self.call("GET", f"/v1/runs/{self.runs[name]}?wait=0.1")
        if run["status"] == "waiting":
            self.decide(run)
        elif run["status"] in ("queued", "running"):
            if self.interrupted:
                for sub_agent in self.call("GET", "/v1/runs?status=waiting")["data"]:
                    self.decide(sub_agent)
        else:
            assert run["status"] == "succeeded", run["error"]
            return run["answer"]
        return None

    def finish(self):
        name = list(self.runs)[-1]
        self.answers[name] = self.insist(lambda: self.look(name))

    def try_to_back_up(self):
        done = self.server.cli("backup", "--data", self.server.data, self.copy)
        self.check_fault()
        assert done.returncode == 0 or (done.returncode > 0 and self.disk.struck_at), done.stderr
        if done.returncode == 0:
            return True
        # It may have failed after its copy appeared.
        self.copy = self.copy.with_name(self.copy.name + "2")
        return None

    def back_up(self):
        try:
            self.backed_up = self.insist(self.try_to_back_up)
        except Interrupted:
            self.copy = self.copy.with_name("later")
            raise

    def delete(self):
        self.deleted = self.runs.pop("spare", self.deleted)
        self.answers.pop("spare", None)
        # A reply may be lost with the server.
        lost = ["not_found"] if self.interrupted else []
        self.call("DELETE", f"/v1/runs/{self.deleted}", accept=lost)

    def stop(self):
        """Ends the fault and the server, which in half of the cases is let go cleanly."""
        fault, process = self.disk.fault, self.server.process
        self.server.process = None
        if process:
            clean = not fault or (fault.cause != "power" and fault.point.number % 2)
            process.send_signal(signal.SIGTERM if clean else signal.SIGKILL)
            try:
                assert process.wait(PATIENCE) == (0 if clean else -signal.SIGKILL), self.server.log
            finally:
                process.kill()

    def restart(self):
        self.stop()
        self.disk.lift()
        self.interrupted = True
        self.start()
        for name, run in self.runs.items():
            shown = self.server.get(f"/v1/runs/{run}")
            assert name not in self.answers or shown["answer"] == self.answers[name]

    def play(self):
        steps = [self.start, self.upload, self.create_spare, self.finish, self.create_main]
        steps += [self.finish, self.fork, self.finish, self.back_up, self.delete]
        for step in steps:
            try:
                step()
            except Interrupted:
                self.restart()
                if step != self.start:
                    step()
        if not self.interrupted:
            self.stop_cleanly()
            self.restart()

    def stop_cleanly(self):
        """Closing the database has points too."""
        if not self.disk.struck_at:
            process, self.server.process = self.server.process, None
            process.send_signal(signal.SIGTERM)
            status = process.wait(PATIENCE)
            assert status == 0 or (status == -signal.SIGKILL and self.disk.failing), self.server.log
            self.points = list(self.disk.points)

    def verify(self):
        server = self.server
        answer = ["done", "done", INPUT.decode()]
        assert self.answers == {"main": answer, "fork": answer}
        assert charged(self.tools) == [1, 2]
        runs = server.items("/v1/runs")
        assert len(runs) == 3 and self.deleted not in [run["id"] for run in runs]
        for run in runs:
            found = server.get(f"/v1/runs/{run['id']}/verification")
            assert found["valid"], found
        (artifact,) = server.items(f"/v1/runs/{self.runs['main']}/artifacts")
        assert server.request("GET", f"/v1/artifacts/{artifact['id']}/content").body == ARTIFACT
        for directory, count in ((server.data, 3), (self.copy, 4)):
            database = directory / "reprise.db"
            assert sql(database, "PRAGMA integrity_check") == [("ok",)]
            assert sql(database, "SELECT count(*) FROM seals") == [(count,)]
            named = "SELECT digest FROM run_blobs UNION SELECT digest FROM checkpoint_parts"
            for (digest,) in sql(database, named):
                stored = (directory / "blobs" / digest).read_bytes()
                assert hashlib.sha256(stored).hexdigest() == digest
        self.checkpoint_parts = sql(self.copy / "reprise.db", "SELECT * FROM checkpoint_parts")
        keys = [(directory / "signing.key").read_bytes() for directory in (server.data, self.copy)]
        assert keys[0] == keys[1]


def trial(fault=None, ignored_sync=None):
    with FaultyDisk(fault, ignored_sync) as disk, Model() as model, Tools() as tools:
        scenario = Scenario(disk, model, tools)
        try:
            scenario.play()
            scenario.verify()
        except Exception as error:
            log = [line for line in scenario.server.log.splitlines() if '"info"' not in line]
            raise AssertionError(f"{fault}: {error!r:.1500}\n" + "\n".join(log[-6:])) from error
        finally:
            if scenario.server.process:
                scenario.server.process.kill()
                scenario.server.process.wait()
        return scenario


def outcome(fault):
    try:
        return "held" if trial(fault).disk.struck_at else "not reached"
    except AssertionError as error:
        print(error, flush=True)
        return "failed"


def count_outcomes(faults):
    if len(faults) == 1:
        return Counter(map(outcome, faults))
    # A trial spends most of its time waiting.
    with ProcessPoolExecutor(8) as pool:
        return Counter(pool.map(outcome, faults))


@pytest.mark.slow
def test_no_fault_loses_what_was_acknowledged_or_repeats_a_write():
    clean = trial()
    assert clean.checkpoint_parts
    print(f"\n{len(clean.points)} points: {dict(Counter(p.operation for p in clean.points))}")
    failed = 0
    for kind, (cause, lasting) in KINDS.items():
        faults = [Fault(point, cause, lasting) for point in clean.points]
        faults = [fault for fault in faults if fault.applies_to(fault.point.operation)]
        if SHARE != "all":
            faults = random.Random(f"{SEED} {kind}").sample(faults, int(SHARE))
        outcomes = count_outcomes(faults)
        print(f"{kind}: {dict(outcomes)}", flush=True)
        failed += outcomes["failed"]
    assert failed == 0


def test_a_first_start_that_lost_power_before_its_first_commit_can_be_repeated():
    assert outcome(Fault(Point("sync", "data/reprise.db-wal", 2), "power")) == "held"


def test_a_loss_of_power_is_noticed_without_the_sync_of_a_directory():
    at_the_backup = Fault(Point("rename", "copy", 1), "power")
    with pytest.raises(AssertionError, match="missing"):
        trial(at_the_backup, ignored_sync="data/blobs")
