"""Prints the figures of docs/operations/performance.md. Only the runs' answers are asserted."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.bench.harness import elapsed_ms, median_ms, proc_mib, serving, solve
from tests.bench.model import Model
from tests.support.processes import cpu_seconds
from tests.support.server import eventually

PODS = 40
STEPS = 50


@pytest.fixture
def instant():
    with Model() as model:
        yield model


def at_once(server, steps):
    """The seconds that PODS runs take, and the server's processor seconds in that time."""
    before = cpu_seconds(server.process.pid)
    with ThreadPoolExecutor(PODS) as clients:
        took = elapsed_ms(lambda: list(clients.map(solve, [server] * PODS, [steps] * PODS)))
    return took / 1000, cpu_seconds(server.process.pid) - before


def describe_steps(seconds, used):
    steps = PODS * STEPS
    return f"{steps / seconds:.0f} steps a second, at {used / steps * 1000:.2f} ms of the server"


def test_steps_without_pods(instant):
    """What the journal sustains. First, since ending pods keeps the cores busy for a while."""
    with serving(instant, sandbox={"warm_workers": PODS}) as server:
        solve(server, 200)
        time.sleep(5)
        print(describe_steps(*at_once(server, STEPS)))


@pytest.mark.parametrize("spares", [0, 2], ids=["cold", "warm"])
def test_first_result(namespace, instant, spares):
    with serving(instant, sandbox=namespace.config(warm_workers=spares)) as server:
        took = median_ms(lambda: solve(server, 1), 11, pause=3)
    print(f"Request to first result, {spares} warm workers: {took:.1f} ms")


def test_a_burst_of_pods(namespace, instant):
    with serving(instant, sandbox=namespace.config()) as server:
        solve(server, 1)
        seconds, used = at_once(server, 1)
    print(f"{PODS / seconds:.1f} runs a second, at {used / PODS * 1000:.1f} ms of the server each")


def test_steps_in_warm_pods(namespace, instant):
    def settle():
        eventually(lambda: namespace.kubectl("get", "pods").count("Running") == PODS + 1)
        time.sleep(5)

    unkept = {"idle_seconds": 0}  # Or the first run's pod would be counted too.
    with serving(instant, sandbox=namespace.config(warm_workers=PODS), keep=unkept) as server:
        solve(server, 200)
        settle()
        idle = cpu_seconds(server.process.pid)
        time.sleep(20)
        idle = (cpu_seconds(server.process.pid) - idle) / 20
        memory = proc_mib(server.process.pid, "status", "VmRSS")
        seconds, used = at_once(server, STEPS)
    print(f"With {PODS} idle pods, the server has {memory:.0f} MiB and {idle:.2%} of a processor")
    print(describe_steps(seconds, used))
