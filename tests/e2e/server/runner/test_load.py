"""Many runs at once. Run with -s to see the server's peak memory."""

import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.server import BINARY, PATIENCE
from tests.support.services import block

RUNS = 100


@pytest.mark.normal_build
def test_a_hundred_runs_at_once(server, model):
    # No second reply is given until every run has asked for it, so all are live together.
    everyone = threading.Barrier(RUNS)

    def slowly(code, together=False):
        def reply(exchange):
            if together:
                everyone.wait(PATIENCE)
            time.sleep(1)
            exchange.say(block(code))

        return reply

    tasks = [
        model.task(
            slowly(f"total = n * {n}"),
            slowly("total += lookup(key=n)['echo']['key']", together=True),
            slowly("final_answer(total)"),
        )
        for n in range(RUNS)
    ]

    def solve(n):
        run = server.run(task=tasks[n], variables={"n": n}, agent={"tools": ["lookup"]})
        return run["status"], run["error"], run["answer"], run["step_count"]

    with ThreadPoolExecutor(RUNS) as pool:
        outcomes = list(pool.map(solve, range(RUNS)))
    assert outcomes == [("succeeded", None, n * n + n, 3) for n in range(RUNS)]
    assert len(model.requests) == 3 * RUNS

    status = Path(f"/proc/{server.process.pid}/status").read_text()
    peak_mib = int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) / 1024
    print(f"\nThe server's peak resident memory was {peak_mib:.1f} MiB")
    if b"__asan_init" not in BINARY.read_bytes():
        assert peak_mib < 50
