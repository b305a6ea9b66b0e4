"""Chance and time repeat when a step runs again, and are otherwise as Python's own."""

import json
import random
import time

import pytest

from tests.support.services import block

pytestmark = pytest.mark.shared_server

IMPORTS = """
import datetime, os, random, secrets, tempfile, threading, time, uuid
from concurrent.futures import ThreadPoolExecutor
from random import randint, random as uniform
def draw():
    return [random.random(), uniform(), randint(0, 10**9), random.gauss(0, 1), uuid.uuid4(),
            random.Random().random(), secrets.token_hex(), os.urandom(8).hex(), tempfile.mktemp()]
def look():
    return [time.time(), time.time_ns(), time.monotonic(), time.perf_counter_ns(),
            time.process_time(), time.gmtime(), time.localtime(), time.ctime(), time.strftime("%c"),
            datetime.datetime.now(), datetime.datetime.now(datetime.timezone.utc),
            datetime.datetime.today(), datetime.date.today()]
def jitter():
    with open("/dev/urandom", "rb") as device:
        time.sleep(device.read(1)[0] / 20000)
def job(n):
    jitter()
    return lookup([n, draw(), look()])["echo"]
"""

REPEATABLE = {
    "chance": "print(draw())\ndraw()",
    "clocks": "print(look())\nlookup(look())\nlook()",
    "sets": "list({'ash', 'birch', 'cedar', 'elm', 'fir', 'oak', b'yew', 1.5})",
    "pool": "with ThreadPoolExecutor(4) as pool:\n    out = list(pool.map(job, range(12)))\nout",
    "threads": """
out = {}
threads = [threading.Thread(target=lambda n=n: out.update({n: job(n)})) for n in range(4)]
for thread in threads: thread.start()
for thread in threads: thread.join()
sorted(out.items())
""",
    "busy loop": """
turns, end = 0, time.time() + 0.5
while time.time() < end:
    turns += 1
turns
""",
    "library polling": """
import subprocess
subprocess.run(["sleep", "0.05"], timeout=60)
library = {"__name__": "library", "time": time, "device": open("/dev/urandom", "rb")}
exec("for _ in range(device.read(1)[0]): time.time()", library)
look()
""",
}


def succeed(server, *steps):
    run = server.script(IMPORTS, *steps, tools=["lookup"])
    assert run["status"] == "succeeded", (run["error"], server.steps(run)[-1])
    return run


@pytest.mark.parametrize("name", REPEATABLE)
def test_a_replay_is_identical(server, name):
    replay = server.replay(succeed(server, REPEATABLE[name], REPEATABLE[name]))["replay"]
    assert replay["verdict"] == "identical", replay


def test_the_random_device_diverges(server):
    run = succeed(server, "print(open('/dev/urandom', 'rb').read(16))")
    assert server.replay(run)["replay"]["verdict"] == "diverged"


def test_no_two_runs_steps_threads_or_children_draw_alike(server):
    code = """
import multiprocessing
draws += draw()
draws += sum(ThreadPoolExecutor(2).map(lambda _: draw(), range(2)), [])
for _ in range(2):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        draws += pool.apply(draw)
draws
"""
    draws = [d for _ in range(2) for d in succeed(server, "draws = []", code, code)["answer"]]
    assert len(set(draws)) == len(draws) == 180


def test_a_seed_that_the_code_chooses_holds_across_steps(server):
    run = succeed(server, "random.seed(42)\nfirst = random.random()", "first, random.random()")
    expected = random.Random(42)
    assert run["answer"] == [expected.random(), expected.random()]


def test_the_clock_is_true_and_always_advances(server):
    code = """
start = time.monotonic()
time.sleep(0.05)
slept = time.monotonic() - start
readings = [time.time() for _ in range(50000)]
[slept, readings[0], readings[-1], readings == sorted(set(readings))]
"""
    before = time.time()
    slept, first, last, increasing = succeed(server, code)["answer"]
    assert slept >= 0.05
    assert before < first < last < time.time()
    assert increasing


def test_patched_functions_and_types_act_as_the_real_ones(server):
    code = """
import pickle
class Timer:
    clock = time.time
class Moment(datetime.datetime):
    pass
now = datetime.datetime.now()
assert type(now) is datetime.datetime and repr(now).startswith("datetime.datetime(")
assert type(Moment.now()) is Moment
assert pickle.loads(pickle.dumps([now, time.time, print])) == [now, time.time, print]
assert abs(Timer().clock() - now.timestamp()) < 60
time.strftime("%Y", time.gmtime(0))
"""
    assert succeed(server, code)["answer"] == "1970"


def test_a_replay_skips_sleeps(server):
    # The uptime file shows real time, which the step prints and the verdict then quotes.
    code = """
def uptime(): return float(open("/proc/uptime").read().split()[0])
start = uptime()
time.sleep(2)
print("slept" if uptime() - start > 1.9 else "skipped")
"""
    difference = server.replay(succeed(server, code))["replay"]["first_difference"]
    assert (difference["recorded"], difference["replayed"]) == ("slept\n", "skipped\n")


def test_a_loop_ends_past_the_recorded_readings(server):
    # Only the replay, whose recorded clock is behind the real one, enters the loop.
    code = """
def real_time():
    with tempfile.TemporaryFile() as file:
        return os.fstat(file.fileno()).st_mtime
if real_time() - time.time() > 0.5:
    end = time.time() + 0.05
    while time.time() < end:
        pass
    print("ended")
"""
    run = succeed(server, code)
    time.sleep(0.6)
    assert server.replay(run)["replay"]["first_difference"]["replayed"] == "ended\n"


def test_a_journal_names_the_workers_modules_without_their_packages(server):
    """Stored runs hold these names, in their printed tracebacks and their clock readings."""
    code = """
import os, time, traceback
from concurrent.futures import ThreadPoolExecutor
ThreadPoolExecutor().submit(time.time).result()
for fail in (lambda: charge(1, 2, 3), lambda: os.urandom(-1), lambda: time.sleep(-1)):
    try:
        fail()
    except Exception as error:
        print(traceback.extract_tb(error.__traceback__)[-1].filename)
"""
    run = server.script(code, tools=["charge"])
    files = ["<_reprise.tools>", "<_reprise.entropy>", "<_reprise.clock>"]
    assert server.steps(run)[0]["stdout"].split() == files
    assert '"w1.1 _reprise.lanes"' in json.dumps(server.events(run))


def test_a_follow_up_draws_its_own_values_and_its_forks_the_same(server, model):
    inner = model.task(block("import uuid\nfinal_answer(uuid.uuid4())"))
    draws = f"[uuid.uuid4(), random.random(), os.urandom(8).hex(), helper({inner!r})]"
    task = model.task(
        block("import os, random, uuid\nkept = uuid.uuid4()\nfinal_answer(kept)"),
        block(f"final_answer([kept, *{draws}])"),
    )
    run = server.run(task=task, agent={"agents": [{"name": "helper"}]})
    one, other = (
        server.post(f"/v1/runs/{run['id']}/follow_up?wait=30", {"task": "Go on"}, 201) for _ in "ab"
    )
    assert one["answer"][0] == other["answer"][0] == run["answer"]
    assert not set(one["answer"][1:]) & set(other["answer"][1:])
    assert server.fork(one)["answer"] == one["answer"]
    assert server.replay(one)["replay"]["verdict"] == "identical"
