"""How fast runs go."""

import multiprocessing
import os
import statistics
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

from tests.bench.harness import (
    Figure,
    elapsed_ms,
    median_ms,
    serving,
    smolagent,
    smolagent_solver,
    solve,
)
from tests.bench.model import computation, task
from tests.support.backends import docker_settings
from tests.support.runtimes import with_data_runtime

SUSTAIN_SECONDS = 5
CLIENTS = 8
BURST = 20
LOOPS = 5_000_000


def warm_up(server):
    """Until SQLite's log has its lasting size, each commit also has to extend the file."""
    solve(server, 200)


def twenty_steps(model):
    with serving(model) as server:
        warm_up(server)
        ours = median_ms(lambda: solve(server, 20), 21, pause=0.15)
    solver = smolagent_solver(model)
    theirs = median_ms(lambda: solver(20), 9)
    yield Figure(
        "A 20-step run, request to answer",
        f"{ours:.1f} ms; smolagents {theirs:.0f} ms: {theirs / ours:.1f} times as fast",
        "5 times",
        theirs / ours >= 5,
    )


def rate(solver):
    """Three-step runs a second, for one client."""
    solver(3)
    start, count = time.monotonic(), 0
    while time.monotonic() - start < SUSTAIN_SECONDS:
        solver(3)
        count += 1
    return count / (time.monotonic() - start)


def smolagents_rate(model, together):
    solver = smolagent_solver(model)
    solver(3)
    together.wait()
    return rate(solver)


def throughput(model):
    with serving(model) as server, ThreadPoolExecutor(CLIENTS) as clients:
        warm_up(server)
        ours = sum(clients.map(rate, [lambda steps: solve(server, steps)] * CLIENTS))
    one = rate(smolagent_solver(model))
    cores = len(os.sched_getaffinity(0))
    with multiprocessing.Manager() as manager, ProcessPoolExecutor(cores) as processes:
        together = manager.Barrier(cores)
        each = sum(processes.map(smolagents_rate, [model] * cores, [together] * cores))
    measure = "Three-step runs a second, against smolagents in"
    for setup, theirs, least in (("one process", one, 1.5), ("a process for each core", each, 1)):
        measured = f"{ours:.1f}; smolagents {theirs:.1f}: {ours / theirs:.2f} times"
        target = "As many" if least == 1 else f"{least} times"
        yield Figure(f"{measure} {setup}", measured, target, ours >= least * theirs)


def first_result(model):
    for name, sandbox, times, pause in (
        ("bubblewrap", {}, 31, 0.15),
        ("Docker", docker_settings(), 11, 1.0),
    ):
        measure, target = f"Request to first result, warm pool, {name}", "Under 10 ms"
        if isinstance(sandbox, str):
            yield Figure(measure, sandbox.splitlines()[0], target, None)
            continue
        with serving(model, sandbox=sandbox) as server:
            warm_up(server)
            took = median_ms(lambda server=server: solve(server, 1), times, pause)
        yield Figure(measure, f"{took:.1f} ms", target, took < 10)


def data_start(model):
    def start(pandas):
        agent = {"runtime": "data"} if pandas else {}
        run = server.run(task=task(1, pandas=pandas), agent=agent)
        assert (run["answer"], run["step_count"]) == (0, 1), run

    def together_ms(pandas, count, times, pause):
        return median_ms(lambda: list(clients.map(start, [pandas] * count)), times, pause)

    with serving(model) as server, ThreadPoolExecutor(BURST) as clients:
        warm_up(with_data_runtime(server))
        for how, *shape in (("", 1, 15, 0.2), (f", the last of {BURST} at once", BURST, 7, 1.0)):
            plain, pandas = (together_ms(pandas, *shape) for pandas in (False, True))
            yield Figure(
                f"First result with pandas, against a plain run's{how}",
                f"{pandas:.1f} ms against {plain:.1f} ms: {pandas / plain:.1f} times",
                "5 times",
                pandas <= 5 * plain,
            )


def step_growth(model):
    times, sizes = {2: [], 200: []}, {}
    with serving(model) as server:
        warm_up(server)
        for _ in range(7):
            time.sleep(0.15)
            model.ask("requests")
            solve(server, 201)
            requests = {turn: (at, size) for turn, at, size in model.ask("requests")}
            for step, samples in times.items():
                samples.append((requests[step + 1][0] - requests[step][0]) * 1000)
                sizes[step] = requests[step][1]
    early, late = (statistics.median(samples) for samples in times.values())
    yield Figure(
        "Step 200 against step 2",
        f"{late:.2f} ms against {early:.2f} ms: {late / early:.1f} times",
        f"As the bytes sent: {sizes[200] / sizes[2]:.1f} times",
        late / early <= sizes[200] / sizes[2],
    )


def compute(model):
    def plain(loops):
        """The answer, and the loop's time without the interpreter's start."""
        timed = f"import time\nstart = time.perf_counter()\n{computation(loops)}\n"
        timed += "print(total, (time.perf_counter() - start) * 1000)"
        total, took = subprocess.check_output(["/usr/bin/python3", "-c", timed]).split()
        return int(total), float(took)

    def check(got, expected):
        assert got == expected, (got, expected)

    ours, floor = [], []
    with serving(model) as server:
        for _ in range(7):
            total, took = plain(LOOPS)
            floor.append(took)
            start = time.perf_counter()
            check(server.run(task=task(1, loops=LOOPS))["answer"], total)
            ours.append((time.perf_counter() - start) * 1000)
    # smolagents stops code after a count of operations, so it gets a shorter loop.
    run, (total, _) = smolagent(model), plain(LOOPS // 50)
    run(task(1))
    theirs = 50 * elapsed_ms(lambda: check(run(task(1, loops=LOOPS // 50)), total))
    ratio = min(ours) / min(floor)
    yield Figure(
        "A step that computes, against plain CPython",
        f"{ratio:.2f} times as long; smolagents {theirs / min(floor):.0f} times",
        "1.10 times",
        ratio <= 1.1,
    )
