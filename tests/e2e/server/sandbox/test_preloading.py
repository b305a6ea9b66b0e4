"""Modules that a runtime preloads: code must not be able to tell, except by the time."""

import pytest

from tests.support.durability import answer, saved_steps
from tests.support.server import PATIENCE, eventually
from tests.support.services import block

MODULES = {
    "early": """
import datetime, os
from time import time as now
PID, STARTED, TODAY, moment = os.getpid(), now(), datetime.datetime.now(), datetime.datetime.now
""",
    "draws": "import uuid\nTOKEN = uuid.uuid4()",
    "rolls": "import random\nNUMBER = random.random()",
    "seeds": "import random\ngenerator = random.Random()",
    "threads": "import threading\nthreading.Thread(target=int).start()",
    "prints": "print('hello')",
    "opens": "import os\nos.open('/dev/null', os.O_RDONLY)",
    "shares": "import mmap\nshared = mmap.mmap(-1, 4096)",
    "writes": "open('/tmp/cache', 'w').close()",
}
IS_PRELOADED = "import early, os\nearly.PID != os.getpid()"
# Each step prints what depends on when, and in which order, modules came in.
ANALYSIS = [
    """
import sys, uuid
others = sys.stdlib_module_names - {"random", "logging", "threading", "decimal", "concurrent"}
names = lambda: sorted(n for n in sys.modules if n[0] != "_" and n.split(".")[0] not in others)
print(uuid.uuid4(), names())
""",
    "import numpy as np\nprint(uuid.uuid4(), 'random' in vars(np), names())",
    "print(uuid.uuid4(), np.random.rand(), np.random.default_rng().random(), uuid.uuid4())",
    """
import logging, random, tempfile, threading, time
import pandas as pd
from concurrent.futures import ThreadPoolExecutor
record = logging.makeLogRecord({})
print(record.created, record.relativeCreated, random.random(), tempfile.mktemp(), names())
frame = pd.DataFrame({"n": np.random.permutation(9)})
print(frame.sample(3), pd.Timestamp.now(), time.time(), uuid.uuid4(), set("abcdef"))
print(list(ThreadPoolExecutor(2).map(lambda _: random.random(), range(3))))
""",
    "final_answer([int(frame.n[0]), np.random.rand()])",
]


def small(serve, preload, **config):
    server = serve(runtimes={"small": {"packages": [], "preload": preload}}, **config)
    built = server.cli(
        *("runtime", "build", "small", "--data", server.data),
        *("--config", server.directory / "config.json"),
    )
    assert built.returncode == 0, built.stderr
    for name, source in MODULES.items():
        (server.data / f"runtimes/names/small/packages/{name}.py").write_text(source)
    return server


def is_identical(replay, forked):
    assert replay["replay"]["verdict"] == "identical", replay["replay"]
    return replay["sandbox"]["forked"] == forked


@pytest.mark.slow
def test_runs_replay_and_resume_between_fresh_and_preloaded_interpreters(serve_data, model):
    def start():
        return server.run(task=model.task(*map(block, ANALYSIS), *[again] * 2), agent=data)

    def follow_up(run):
        run = server.post(f"/v1/runs/{run['id']}/follow_up?wait={PATIENCE}", {"task": "More"}, 201)
        assert run["resumed"]["way"] == "restored", run["resumed"]
        return run["sandbox"]["forked"], answer(run)

    server, data = serve_data(), {"runtime": "data"}
    again = block("final_answer(int(frame.n[0]))")
    fresh, preloaded = start(), start()
    assert (fresh["sandbox"]["forked"], preloaded["sandbox"]["forked"]) == (False, True)
    assert not any(step["error"] for run in (fresh, preloaded) for step in server.steps(run))
    assert answer(start())[1] != answer(preloaded)[1]
    assert is_identical(server.replay(fresh), forked=True)
    assert "cannot be preloaded" not in server.log

    for run in (fresh, preloaded):
        eventually(lambda run=run: len(ANALYSIS) in saved_steps(server, run))
    server.stop()
    server.start()
    assert follow_up(preloaded) == (False, answer(preloaded)[0])
    assert follow_up(fresh) == (True, answer(fresh)[0])
    server.stop()
    server.config["sandbox"] = {"warm_workers": 0}
    assert is_identical(server.start().replay(preloaded), forked=False)


def test_every_back_end_preloads(serve, backend):
    if backend.get("backend") == "kubernetes":
        pytest.skip("its runtimes are images")
    server = small(serve, ["early"], sandbox=backend | {"warm_workers": 1})
    clocks = "import early\nprint(early.STARTED, early.TODAY, early.now(), early.moment())"
    first = server.script(clocks, runtime="small")
    eventually(lambda: answer(server.script(IS_PRELOADED, runtime="small")))
    assert server.replay(first)["replay"]["verdict"] == "identical"


def test_a_policy_or_the_codes_own_module_wins_over_a_preloaded_one(serve):
    server = small(serve, ["early"])
    eventually(lambda: answer(server.script(IS_PRELOADED, runtime="small")))
    code = "open('early.py', 'w').write('PID = 0')\nimport sys\nsys.path.insert(0, '.')\n"
    assert answer(server.script(code + "import early\nearly.PID", runtime="small")) == 0
    for policy in ({"fresh_interpreter": True}, {"memory_mb": 64}):
        runs = [server.script(IS_PRELOADED, runtime="small", policy=policy) for _ in range(2)]
        assert list(map(answer, runs)) == [False, False]


@pytest.mark.long
def test_what_cannot_be_done_again_for_each_run_is_not_preloaded(serve):
    complaints = {
        "draws": "draws draws random numbers",
        "rolls": "one of them draws random numbers",
        "seeds": "one of them draws random numbers",
        "threads": "threads starts a thread",
        "prints": "one of them prints 'hello",
        "opens": "one of them leaves a file open",
        "shares": "one of them maps shared memory",
        "writes": "Read-only file system",
        "absent": "No module named 'absent'",
    }
    server = small(serve, [], sandbox={"warm_workers": 1})
    names = server.data / "runtimes/names"
    server.stop()
    for module in complaints:
        server.config["runtimes"][module] = {"packages": [], "preload": ["early", module]}
        (names / module).symlink_to((names / "small").readlink())
    server.start()
    for module, complaint in complaints.items():
        runs = [server.script(IS_PRELOADED, runtime=module) for _ in range(2)]
        assert list(map(answer, runs)) == [False, False]
        (line,) = (line for line in server.log.splitlines() if f'{module}\\"] cannot be' in line)
        assert complaint in line
