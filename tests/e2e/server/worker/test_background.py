"""Threads that outlive their step's code: none of their writes is dropped, and none is repeated."""

import threading
import time

import pytest

from tests.support.server import eventually
from tests.support.services import block
from tests.support.site import Site, answer_of

IMPORTS = """
import threading, time, urllib.request
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
pool = ThreadPoolExecutor(2)
def pay(cents):
    time.sleep(0.01)
    return charge(cents=cents)
"""
SUBMIT = "for cents in range(8): pool.submit(pay, cents)\n"
CHARGES = {"tools": ["charge"]}
ENDINGS = {
    "answer": SUBMIT + "final_answer(1)",
    "last step": SUBMIT + "1",
    "thread": "threading.Thread(target=lambda: list(map(pay, range(8)))).start()\nfinal_answer(1)",
    "with": f"with pool:\n    {SUBMIT}    final_answer(1)",
    "answer of an item": "pool.submit(lambda: (time.sleep(0.03), final_answer(1)))\n" + SUBMIT,
    "answer while main hangs": f"{SUBMIT}pool.submit(final_answer, 1)\nthreading.Event().wait()",
    "callbacks": """
for cents in range(8):
    pool.submit(time.sleep, 0.02).add_done_callback(lambda _, cents=cents: pay(cents))
final_answer(1)
""",
    "finally": """
go = threading.Event()
threading.Thread(target=lambda: (go.wait(), list(map(pay, range(8))))).start()
try:
    final_answer(1)
finally:
    go.set()
    charge(cents=99)
""",
}


def charged(tools):
    return sorted(request.json["cents"] for request in tools.received("charge"))


def verdict(server, run):
    replay = server.replay(run)["replay"]
    return replay["first_difference"] or replay["verdict"]


def follow_up(server, run):
    return server.post(f"/v1/runs/{run['id']}/follow_up?wait=30", {"task": "Go on"}, 201)


@pytest.mark.shared_server
@pytest.mark.parametrize("code", ENDINGS.values(), ids=ENDINGS)
def test_the_end_of_a_run_waits_for_its_work(server, tools, code):
    run = server.script(IMPORTS, code, **CHARGES)
    assert answer_of(run) == 1 and "work_cut_off" not in run
    assert verdict(server, run) == "identical"
    assert charged(tools) == list(range(8))


@pytest.mark.shared_server
def test_a_run_that_fails_waits_too(server, tools, model):
    run = server.script(IMPORTS, SUBMIT + "1 / 0", "2", **CHARGES)
    assert (run["error"]["code"], len(charged(tools))) == ("exception", 8)
    run = server.run(task=model.task(block(IMPORTS + SUBMIT)), agent=CHARGES | {"max_steps": 1})
    assert (run["error"]["code"], len(charged(tools))) == ("max_steps", 16)


@pytest.mark.shared_server
def test_an_interactive_run_waits_when_it_is_finished(server, tools):
    runs = [server.run(interactive=True, agent=CHARGES) for _ in range(3)]
    runs = [server.decide(run, "run", code=IMPORTS) for run in runs]
    assert server.decide(runs[0], "finish")["step_count"] == 1
    run = server.decide(server.decide(runs[1], "run", code=SUBMIT), "finish", answer=7)
    assert (answer_of(run), run["step_count"], "work_cut_off" in run) == (7, 3, False)
    assert charged(tools) == list(range(8))
    assert verdict(server, run) == "identical"
    server.cancel(server.decide(runs[2], "run", code=SUBMIT))
    assert server.wait(runs[2])["work_cut_off"]


@pytest.mark.shared_server
def test_what_does_not_hold_the_answer(server):
    hang = "threading.Thread(target=threading.Event().wait, daemon={}).start()\n"
    idle = (
        "pool.submit(int).result()\nothers = ProcessPoolExecutor(1)\nothers.submit(int).result()\n"
    )
    feed = "def feed():\n    while True: pool.submit(time.sleep, 0.02); time.sleep(0.005)\n"
    feed += "threading.Thread(target=feed, daemon=True).start()\n"
    for code, granted in [
        (hang.format(True), "charge"),
        (idle, "charge"),
        (feed, "charge"),
        (hang.format(False), "lookup"),
    ]:
        run = server.script(IMPORTS + code + "final_answer(1)", tools=[granted])
        assert answer_of(run) == 1 and "work_cut_off" not in run


@pytest.mark.shared_server
def test_work_that_is_cut_off_leaves_the_answer_and_stays_stopped(server, tools, model):
    first = """
go = threading.Event()
late = pool.submit(lambda: (pay(1), go.wait(), pay(2)))
open("/outputs/kept", "w").write("x")
final_answer("first")
"""
    task = model.task(
        block(IMPORTS + first), block("go.set()\nfinal_answer(repr(late.exception()))")
    )
    run = server.run(task=task, agent=CHARGES | {"policy": {"step_wall_seconds": 2}})
    assert (answer_of(run), run["work_cut_off"]) == ("first", True)
    assert [file["path"] for file in server.steps(run)[0]["artifacts"]] == ["kept"]
    replay = server.replay(run)
    assert (replay["replay"]["verdict"], replay["work_cut_off"]) == ("identical", True)
    turn = follow_up(server, run)
    assert answer_of(turn) == "Finished()" and "work_cut_off" not in turn
    assert charged(tools) == [1]


@pytest.mark.shared_server
def test_the_answer_stands_if_the_work_kills_the_sandbox(server):
    code = "import os\npool.submit(lambda: (time.sleep(0.2), os._exit(1)))\nfinal_answer(1)"
    run = server.script(IMPORTS, code, **CHARGES)
    assert (answer_of(run), run["work_cut_off"]) == (1, True)


# The main thread makes the same write as the pool, and the other thread's tell the time.
SPANNING = """
def post(cents):
    time.sleep(0.02)
    urllib.request.urlopen(url, f"{cents} {time.time()}".encode()).read()
    urllib.request.urlopen(url + "/read").read()
futures = [pool.submit(pay, 5) for _ in range(12)]
poster = threading.Thread(target=lambda: list(map(post, range(8))))
poster.start()
time.sleep(0.05)
pay(5)
"""


def test_work_that_spans_steps_survives_a_kill_and_replays(serve, tools, model):
    asked, release = threading.Event(), threading.Event()

    def after_the_kill(exchange):
        asked.set()
        release.wait(30)
        exchange.say(block("pay(5)\nNone"))

    def slowly(exchange):
        time.sleep(0.1)
        exchange.say(block("time.sleep(0.03)"))

    tools.handlers["charge"] = lambda exchange: exchange.respond({})
    last = block("final_answer(len([future.result() for future in futures]))")
    task = model.task(block(IMPORTS + SPANNING), slowly, after_the_kill, last)
    with Site() as site:
        site.pages["/read"] = lambda visit: (time.sleep(0.02), visit.respond({}))
        hosts = {"allow_hosts": [site.host]}
        server = serve(policy_ceiling=hosts)
        run = server.submit(
            task=task, agent=CHARGES | {"policy": hosts}, variables={"url": site.url}
        )
        eventually(asked.is_set)
        server.kill()
        release.set()
        server.start()
        run = server.wait(run)
        assert answer_of(run) == 12
        assert [verdict(server, run) for _ in range(3)] == ["identical"] * 3
        assert answer_of(follow_up(server, run)) == 12
        posted = [r.body.split()[0] for r in site.requests if r.body]
    assert posted == [b"%d" % cents for cents in range(8)]
    assert charged(tools) == [5] * 14
    assert len({call["step"] for call in server.calls(run) if call["target"] == site.url}) > 1


def test_a_reply_that_crosses_the_end_of_its_step_reaches_its_thread(serve, tools):
    # The supervisor stands still, as on a busy machine, while the reply and the step's end come.
    code = """
import os, subprocess
page = pool.submit(lambda: urllib.request.urlopen(url).read().decode())
lookup()
subprocess.Popen(f"sleep 0.3; kill -CONT {os.getppid()}", shell=True)
os.kill(os.getppid(), 19)
"""
    asked = threading.Event()
    tools.handlers["lookup"] = lambda exchange: (asked.wait(30), exchange.respond(1))
    with Site() as site:
        site.pages["/"] = lambda visit: (asked.set(), time.sleep(0.15), visit.respond(b"page"))
        hosts = {"allow_hosts": [site.host]}
        server = serve(policy_ceiling=hosts)
        agent = {"tools": ["lookup"], "policy": hosts}
        script = [IMPORTS + code, "page.result()"]
        run = server.run(script=script, agent=agent, variables={"url": site.url})
    statuses = [call["status"] for call in server.calls(run) if call["target"] == site.url]
    assert (answer_of(run), statuses.count("succeeded")) == ("page", 1)
    assert verdict(server, run) == "identical"


def test_a_kill_while_the_answer_waits_loses_no_write(server, tools):
    release = threading.Event()
    tools.handlers["lookup"] = lambda exchange: (release.wait(30), exchange.respond(7))
    code = "pool.submit(lambda: (pay(1), lookup(1), pay(2)))\nfinal_answer(1)"
    run = server.submit(script=[IMPORTS, code], agent={"tools": ["charge", "lookup"]})
    eventually(lambda: tools.received("lookup"))
    server.kill()
    release.set()
    server.start()
    assert (answer_of(server.wait(run)), charged(tools)) == (1, [1, 2])
