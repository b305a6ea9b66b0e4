"""A run goes on after its server is killed or stopped, and after it was parked."""

import os
import signal
import time

import pytest

from tests.support.durability import (
    TOOLS,
    UNRECORDED,
    Gate,
    answer,
    charged,
    crash,
    events,
    failure,
    keys,
    reason,
)
from tests.support.processes import descendants
from tests.support.rows import commits_held
from tests.support.server import PATIENCE, eventually
from tests.support.services import block

AGENT = {"tools": TOOLS}
ASKING = {"tools": TOOLS, "policy": {"approval": "writes"}}
STATE = """
import datetime, random, uuid
class Basket(list): pass
basket = Basket([random.random(), str(uuid.uuid4()), datetime.datetime.now().isoformat()])
counter = (n for n in range(10))
next(counter)
open("note", "w").write("kept")
receipt = charge(100)["receipt"]
basket
"""


def test_a_crash_in_a_model_call_resumes_the_state_and_asks_only_that_again(server, model, tools):
    gate = Gate.saying(block("final_answer([basket, next(counter), open('note').read(), late])"))
    task = model.task(block(STATE), block("late = receipt\n1 / 0"), gate)
    run = server.submit(task=task, agent=AGENT)
    gate.wait()
    crash(server)
    run = server.wait(run)
    assert answer(run) == [server.steps(run)[0]["result"], 1, "kept", 1]
    asked = model.conversations(task)
    assert [len(messages) for messages in asked] == [2, 4, 6, 6]
    assert asked[2] == asked[3]
    assert run["usage"]["output_tokens"] == 30
    assert charged(tools) == [100]
    assert [start["recovery"] for start in events(server, run, "run.started")] == [False, True]


def test_code_that_ran_ahead_of_its_commit_leaves_nothing_after_a_crash(server, model, tools):
    replies = [
        "x = 'lost'\nopen('ahead', 'w').close()\ncharge(1)",
        "import os\ncharge(2)\nfinal_answer([x, os.listdir()])",
    ]
    gate = Gate(lambda exchange: exchange.say(block(replies.pop(0))))
    run = server.submit(task=model.task(block("x = 'kept'"), gate), agent=AGENT)
    gate.wait()

    def has_run():
        pids = descendants(server.process.pid)
        return any(os.path.exists(f"/proc/{pid}/cwd/ahead") for pid in pids)

    with commits_held(server):
        gate.open()
        eventually(lambda: has_run() or "cannot commit" in server.log)
        assert len(server.steps(run)) == 1
        server.kill()
    assert answer(server.start().wait(run)) == ["kept", []]
    assert charged(tools) == [2]


def test_a_crash_in_a_step_resumes_it_after_its_recorded_calls(server, tools):
    code = "import time\nprint('once')\na = charge(1)\ntime.sleep(1)\n[a, charge(2)]"
    run = server.script(code, **ASKING)
    body = {"id": run["waiting"]["id"], "decision": "approve"}
    server.post(f"/v1/runs/{run['id']}/decisions", body)
    eventually(lambda: events(server, run, "call.finished"))
    crash(server)
    run = server.decide(server.wait(run), "approve")
    assert [result["receipt"] for result in answer(run)] == [1, 2]
    assert charged(tools) == [1, 2]
    assert server.steps(run)[0]["stdout"] == "once\n"


def test_a_crash_in_a_read_sends_only_that_read_again(server, tools):
    tools.handlers["lookup"] = gate = Gate()
    code = "import time, uuid\ncharge(1, f'{uuid.uuid4()} {time.time()}')\nlookup(time.time())"
    run = server.submit(script=[code], agent=AGENT)
    gate.wait()
    crash(server)
    assert answer(server.wait(run)) == "done"
    first, second = tools.received("lookup")
    assert first.body == second.body
    assert charged(tools) == [1]
    assert len(server.calls(run)) == 2


def test_a_run_survives_a_crash_while_it_resumes(server, tools):
    tools.handlers["lookup"] = gate = Gate()
    slow = "it = (n for n in ())\ntotal = sum(range(20_000_000)) + charge(1)['receipt']"
    run = server.submit(script=[slow, "lookup()\ntotal"], agent=AGENT)
    gate.wait()
    crash(server)
    eventually(lambda: len(events(server, run, "sandbox.started")) == 2)
    crash(server)
    assert answer(server.wait(run)) == sum(range(20_000_000)) + 1
    assert charged(tools) == [1]


def test_queued_and_waiting_runs_survive_a_crash(serve, tools):
    server = serve(max_active_runs=1)
    waiting = server.script("x = 6", "charge(x)\nx * 7", **ASKING)
    tools.handlers["lookup"] = gate = Gate()
    runs = [server.submit(script=[f"lookup()\n{n}"], agent=AGENT) for n in range(3)]
    gate.wait()
    assert server.get(f"/v1/runs/{runs[2]['id']}")["status"] == "queued"
    crash(server)
    assert [answer(server.wait(run)) for run in runs] == [0, 1, 2]
    assert server.wait(waiting)["waiting"] == waiting["waiting"]
    assert answer(server.decide(waiting, "approve")) == 42
    assert charged(tools) == [6]


def test_an_acknowledged_decision_survives_a_crash(serve, tools):
    server = serve(max_active_runs=1)
    run = server.script("charge(1)['receipt']", **ASKING)
    tools.handlers["lookup"] = gate = Gate()
    server.submit(script=["lookup()"], agent=AGENT)
    gate.wait()
    body = {"id": run["waiting"]["id"], "decision": "approve"}
    assert server.post(f"/v1/runs/{run['id']}/decisions", body)["status"] == "queued"
    crash(server)
    assert answer(server.wait(run)) == 1


def test_sigterm_lets_a_write_settle_and_the_run_goes_on_at_the_next_start(server, tools):
    tools.handlers["charge"] = gate = Gate()
    run = server.submit(script=["[charge(1), charge(2)]"], agent=AGENT)
    gate.wait()
    server.process.send_signal(signal.SIGTERM)
    eventually(lambda: "shutting down" in server.log)
    gate.open()
    assert server.process.wait(PATIENCE) == 0
    assert charged(tools) == [1]
    server.start()
    assert answer(server.wait(run)) == ["done", "done"]
    assert charged(tools) == [1, 2]


def test_an_interrupted_step_that_goes_another_way_sends_nothing(server, tools):
    tools.handlers["lookup"] = gate = Gate()
    run = server.submit(script=[f"charge(1, {UNRECORDED})\nlookup()"], agent=AGENT)
    gate.wait()
    crash(server)
    assert failure(server.wait(run)) == "rebuild_diverged"
    assert charged(tools) == [1]


def test_threads_may_make_their_calls_in_another_order_after_a_crash(server, tools):
    tools.handlers["lookup"] = gate = Gate()
    code = f"""
import threading, time
from concurrent.futures import ThreadPoolExecutor
order = sorted(range(8), key=lambda _: {UNRECORDED})
def pay(n):
    time.sleep(order.index(n) / 100)
    return charge(n)["echo"]["cents"]
with ThreadPoolExecutor(8) as pool:
    paid = list(pool.map(pay, range(8)))
"""
    run = server.submit(script=[code, code + "lookup()\npaid"], agent=AGENT)
    gate.wait()
    crash(server)
    assert answer(server.wait(run)) == list(range(8))
    assert sorted(charged(tools)) == sorted([*range(8)] * 2)


def test_a_new_call_waits_for_the_recorded_ones_that_it_overtook(server, tools):
    """The thread calls at a moment of the real clock: after the crash, so first on resuming."""
    tools.handlers["lookup"] = gate = Gate()
    code = """
import asyncio, threading, time
now = asyncio.new_event_loop().time
thread = threading.Thread(target=lambda: (threading.Event().wait(due - now()), upsert(2)))
thread.start()
time.sleep(0.3)
charge(1)
lookup()
thread.join()
"""
    due = time.monotonic() + 2
    run = server.submit(script=[code], agent=AGENT, variables={"due": due})
    gate.wait()
    server.kill()
    time.sleep(max(0, due - time.monotonic()))
    answer(server.start().wait(run))
    assert sorted(call["target"] for call in server.calls(run)) == ["charge", "lookup", "upsert"]
    assert (charged(tools), len(set(keys(tools, "upsert")))) == ([1], 1)


def test_a_parked_run_gives_up_its_slot_and_wakes_in_another_sandbox(serve, tools):
    server = serve(max_active_runs=1)
    parked = server.script("x = lookup()['receipt']", "charge(5)\nx", **ASKING)
    assert reason(parked) == "approval"
    assert answer(server.script("1 + 1")) == 2
    assert answer(server.decide(parked, "approve")) == 1
    assert len(events(server, parked, "sandbox.started")) == 2
    assert len(tools.received("lookup")) == 1
    assert charged(tools) == [5]


def test_deadlines_pause_while_a_run_waits_and_while_the_server_is_down(serve, tools):
    policy = {"step_wall_seconds": 4, "run_wall_seconds": 4}
    up, down = serve(), serve()
    parked = up.script("charge(1)['receipt']", tools=TOOLS, policy=policy | {"approval": "writes"})
    tools.handlers["lookup"] = gate = Gate()
    crashed = down.submit(script=["lookup()"], agent={"tools": TOOLS, "policy": policy})
    gate.wait()
    down.kill()
    time.sleep(4.1)
    assert answer(up.decide(parked, "approve")) == 1
    assert answer(down.start().wait(crashed)) == "done"


def test_a_step_killed_by_a_limit_is_left_out_of_the_state(server, model, tools):
    task = model.task(
        block("x = lookup()['receipt']"),
        block("x = y = 99\nprint('so far')\ncharge(7)\nwhile True: pass"),
        block("final_answer([x, 'y' in globals()])"),
    )
    run = server.run(task=task, agent={"tools": TOOLS, "policy": {"step_cpu_seconds": 0.5}})
    assert answer(run) == [1, False]
    killed = server.steps(run)[1]
    assert (killed["killed"], killed["error"]["code"]) == (True, "step_cpu_limit")
    assert killed["stdout"] == "so far\n"
    assert [call["status"] for call in killed["calls"]] == ["succeeded"]
    assert "charge" in killed["observation"].split("Do not repeat them")[1]
    assert (len(tools.received("lookup")), charged(tools)) == (1, [7])


@pytest.mark.long
def test_a_run_that_gets_nowhere_through_many_crashes_is_given_up(server, model):
    run = server.submit(task=model.task(lambda exchange: exchange.rfile.read(1)))
    for attempt in range(1, 34):
        eventually(lambda attempt=attempt: len(model.requests) >= attempt)
        crash(server)
    assert failure(server.wait(run)) == "recovery_limit"
