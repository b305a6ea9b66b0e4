"""Measures the rows named, or all, and prints a table. See docs/operations/performance.md."""

import os
import platform
import re
import resource
import sys
import time
import traceback
from importlib.metadata import version
from pathlib import Path

from tests.bench import asleep, big_run, capacity, peers, postgres, resuming, scale, speed, turns
from tests.bench.harness import proc_mib, say
from tests.bench.model import Model

ROWS = {
    row.__name__.replace("_", "-"): row
    for row in (
        *(speed.twenty_steps, speed.throughput, speed.first_result, speed.step_growth),
        peers.peers,
        *(speed.compute, scale.thousand, scale.backlog, scale.get_run, scale.storage, scale.pages),
        *(scale.failures, asleep.asleep, scale.five_thousand, speed.data_start),
        *(big_run.big_run, turns.turn_growth, turns.turn_storage, resuming.follow_up),
        *(postgres.postgres_step, postgres.forwarding, postgres.three_servers, postgres.takeover),
        *(capacity.capacity, capacity.postgres_reads),
    )
}
VERDICTS = {True: "Met", False: "**Not met**", None: "Not measured"}


def machine():
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{len(os.sched_getaffinity(0))} cores of {name[1] if name else platform.machine()}, "
        f"{proc_mib('', 'meminfo', 'MemTotal') / 1024:.0f} GiB, Linux {platform.release()}, "
        f"Python {platform.python_version()}, smolagents {version('smolagents')}, "
        f"LangGraph {version('langgraph')}."
    )


def main(names):
    if not set(names) <= set(ROWS):
        sys.exit(f"Usage: scripts/bench [ROW...]\nRows: {' '.join(ROWS)}")
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    lines, broken = ["| Measure | Measured | Target | |", "|---|---|---|---|"], False
    for name in names or ROWS:
        start = time.monotonic()
        try:
            with Model() as model:
                for it in ROWS[name](model):
                    verdict = VERDICTS[it.met] if it.target else ""
                    lines.append(f"| {it.measure} | {it.measured} | {it.target} | {verdict} |")
                    say(lines[-1])
        except Exception:
            traceback.print_exc()
            lines.append(f"| {name} | The benchmark failed | | {VERDICTS[None]} |")
            broken = True
        say(f"==> {name} took {time.monotonic() - start:.0f} s")
    print("", *lines, "", machine(), sep="\n")
    sys.exit(broken)


if __name__ == "__main__":
    main(sys.argv[1:])
