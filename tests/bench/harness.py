"""What the rows share: the two systems, and ways to measure them."""

import re
import shutil
import statistics
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.bench.model import answer, task
from tests.support.server import BINARY, Server


@dataclass
class Figure:
    measure: str
    measured: str
    target: str = ""
    met: bool | None = None  # None if it could not be measured.


@contextmanager
def serving(model, parent=BINARY.parent, env=None, **config):
    # Beside the binary, because /tmp is often in memory, where a commit costs nothing.
    directory = tempfile.mkdtemp(prefix="bench-", dir=parent)
    provider = {"provider": "openai", "base_url": f"{model.url}/v1", "model": "instant"}
    server = Server(directory, {"models": {"default": provider}} | config, env)
    try:
        yield server.start()
    finally:
        server.stop()
        shutil.rmtree(directory)


def solve(server, steps):
    run = server.run(task=task(steps), agent={"max_steps": steps})
    assert (run["answer"], run["step_count"]) == (answer(steps), steps), run
    return run


def smolagent(model):
    """A function that has smolagents' local executor answer a task."""
    import smolagents

    client = smolagents.OpenAIServerModel("instant", f"{model.url}/v1", "none")
    agent = smolagents.CodeAgent([], client, max_steps=20, verbosity_level=-1)
    return agent.run


def smolagent_solver(model):
    run = smolagent(model)

    def solver(steps):
        assert run(task(steps)) == answer(steps)

    return solver


def elapsed_ms(action):
    start = time.perf_counter()
    action()
    return (time.perf_counter() - start) * 1000


def median_ms(action, times, pause=0.0):
    """After one call that is not counted. The pause lets the warm pool fill."""
    samples = []
    for _ in range(times + 1):
        time.sleep(pause)
        samples.append(elapsed_ms(action))
    return statistics.median(samples[1:])


def proc_mib(pid, file, field):
    found = re.search(rf"^{field}:\s*(\d+) kB", Path(f"/proc/{pid}/{file}").read_text(), re.M)
    return int(found[1]) / 1024


def peak_mib(server):
    return proc_mib(server.process.pid, "status", "VmHWM")


def say(text):
    print(text, file=sys.stderr, flush=True)
