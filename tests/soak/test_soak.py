"""A long mixed load on one server: `scripts/test soak`. REPRISE_SOAK_SECONDS sets how long."""

import collections
import contextlib
import os
import random
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.durability import TOOLS
from tests.support.processes import descendants
from tests.support.rows import sql
from tests.support.server import KEY, eventually
from tests.support.services import block

SECONDS = float(os.environ.get("REPRISE_SOAK_SECONDS", "900"))
PR_SET_NAME = 15
CLIENTS = 3
PAUSE = 0.25  # Bounds the rate, so that the load is the same on a fast machine.
STEPS = [
    "total = charge(n)['echo']['cents']",
    "print(lookup(n)); total += 1",
    "final_answer(total)",
]


def measure(server):
    process = Path(f"/proc/{server.process.pid}")
    status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
    return {
        "MiB": int(status["VmRSS"].split()[0]) / 1024,
        "descriptors": len(list((process / "fd").iterdir())),
        "processes": len(descendants(server.process.pid)),
        "WAL MiB": (server.data / "reprise.db-wal").stat().st_size / 2**20,
    }


class Load:
    def __init__(self, server, model):
        self.server = server
        self.numbers = iter(range(10**9))
        self.done = collections.Counter()
        self.lock = threading.Lock()
        faults = random.Random(1)

        def flaky(code):
            def reply(exchange):
                fate = faults.random()
                if fate < 0.02:
                    exchange.respond({"error": {"message": "busy"}}, 503, {"retry-after-ms": 10})
                elif fate < 0.03:
                    exchange.hang_up()
                else:
                    exchange.say(block(code))

            return reply

        self.task = model.task(*map(flaky, STEPS))

    def submit(self, **work):
        number = next(self.numbers)
        run = self.server.submit(**work, variables={"n": number}, agent={"tools": TOOLS})
        return run, number

    def finish(self, run, number):
        run = self.server.wait(run)
        assert (run["status"], run["answer"]) == ("succeeded", number + 1), run
        return run

    def plain(self, rng):
        self.finish(*self.submit(task=self.task))

    def cancel(self, rng):
        run, number = self.submit(task=self.task)
        time.sleep(rng.random() * 0.1)
        run = self.server.cancel(run)
        assert (run["status"], run["answer"]) in [("cancelled", None), ("succeeded", number + 1)]

    def fork(self, rng):
        run, number = self.submit(script=[STEPS[0] + "\ntypo"])
        assert self.server.wait(run)["status"] == "failed"
        fixed = self.finish(self.server.fork(run, code=STEPS[0] + "\ntotal + 1"), number)
        assert self.server.replay(fixed)["replay"]["verdict"] == "identical"

    def dropped_stream(self, rng):
        run, number = self.submit(task=self.task)
        with socket.create_connection(("127.0.0.1", self.server.port)) as stream:
            stream.sendall(
                f"GET /v1/runs/{run['id']}/events HTTP/1.1\r\nHost: x\r\n"
                f"Authorization: Bearer {KEY}\r\nAccept: text/event-stream\r\n\r\n".encode()
            )
            assert stream.recv(12, socket.MSG_WAITALL) == b"HTTP/1.1 200"
        self.finish(run, number)

    def killed_worker(self, rng):
        """The step names its process, so that no other run's is hit."""
        name = f"victim{rng.randrange(10**8)}"
        code = f"import ctypes, time\nctypes.CDLL(None).prctl({PR_SET_NAME}, b'{name}')"
        run, _ = self.submit(script=[STEPS[0], code + "\ntime.sleep(25)"])

        def victim():
            for pid in descendants(self.server.process.pid):
                with contextlib.suppress(OSError):
                    if Path(f"/proc/{pid}/comm").read_text().strip() == name:
                        return pid
            return None

        os.kill(eventually(victim), signal.SIGKILL)
        assert self.server.wait(run)["error"]["code"] == "worker_died"

    def work(self, seed, until):
        rng = random.Random(seed)
        kinds = [self.plain, self.cancel, self.fork, self.dropped_stream, self.killed_worker]
        while time.monotonic() < until:
            (kind,) = rng.choices(kinds, [6, 2, 2, 2, 1])
            kind(rng)
            with self.lock:
                self.done[kind.__name__] += 1
            time.sleep(PAUSE)


def test_nothing_grows_and_every_run_ends_truly(serve, model, tools):
    server = serve(sandbox={"extra_warm_workers": 2})  # Or the pools would follow the load.
    load, samples = Load(server, model), []
    for part in range(10):
        until = time.monotonic() + SECONDS / 10
        with ThreadPoolExecutor(CLIENTS) as pool:
            for job in [pool.submit(load.work, part * CLIENTS + n, until) for n in range(CLIENTS)]:
                job.result()
        time.sleep(1)  # For the last sandboxes to be cleared away.
        samples.append(measure(server))
        print({name: round(value, 1) for name, value in samples[-1].items()}, flush=True)
    print(dict(load.done))

    charged = collections.Counter(request.json["cents"] for request in tools.received("charge"))
    assert max(charged.values()) == 1
    database = server.data / "reprise.db"
    assert (
        sql(database, "SELECT id FROM runs WHERE status IN ('queued', 'running', 'waiting')") == []
    )
    assert sql(database, "PRAGMA integrity_check") == [("ok",)]
    # Caches fill during the first half.
    for name, slack in {"MiB": 3, "descriptors": 12, "processes": 8, "WAL MiB": 4}.items():
        assert samples[-1][name] <= max(sample[name] for sample in samples[:5]) + slack, name
