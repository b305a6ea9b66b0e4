"""What cannot be brought back is told to whoever writes the steps, before their code meets it."""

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
    reason,
    saved_steps,
)
from tests.support.server import PATIENCE, eventually
from tests.support.services import block

AGENT = {"tools": TOOLS}
# No checkpoint holds it, and running it again makes another.
FICKLE = f"it = (x for x in [{UNRECORDED}] * 9)\nprint(next(it))\nsound = {UNRECORDED}\nsound"


def test_the_model_is_told_once_and_before_it_writes_the_next_step(server, model):
    gate = Gate.saying(block("1"))
    task = model.task(block(FICKLE), gate, block("final_answer(sound)"))
    run = server.submit(task=task)
    gate.wait()
    eventually(lambda: saved_steps(server, run))
    crash(server)
    run = server.wait(run)
    assert answer(run) == server.steps(run)[0]["result"]
    assert (run["resumed"]["lost"], run["resumed"]["changed"]) == ([], ["it"])
    told = [str(messages).count("Python was restarted") for messages in model.conversations(task)]
    assert told == [0, 0, 1, 1]
    assert events(server, run, "rebuild.differed")[0]["difference"]["field"] == "stdout"


def test_a_reply_written_in_ignorance_is_asked_for_again(server, model, tools):
    task = model.task(block(FICKLE), block("charge(1, next(it))"), block("final_answer('told')"))
    agent = AGENT | {"max_steps": 2, "policy": {"approval": "every_step"}}
    run = server.decide(server.run(task=task, agent=agent), "approve")
    crash(server)
    run = server.decide(server.decide(run, "approve"), "approve")
    assert answer(run) == "told"
    unrun = server.steps(run)[1]
    assert (unrun["error"]["code"], unrun["killed"]) == ("state_changed", False)
    assert "it" in unrun["observation"].split("before you use them:")[1]
    assert charged(tools) == []


def test_a_cut_step_that_goes_another_way_ends_like_a_killed_one(server, model, tools):
    tools.handlers["lookup"] = gate = Gate()
    cut = f"late = 1\ncharge(1, {UNRECORDED})\nlookup()"
    task = model.task(
        block("early = 1"), block(cut), block("final_answer([early, 'late' in dir()])")
    )
    run = server.submit(task=task, agent=AGENT)
    gate.wait()
    crash(server)
    assert answer(server.wait(run)) == [1, False]
    step = server.steps(run)[1]
    assert (step["error"]["code"], step["killed"]) == ("not_repeatable", True)
    assert "charge" in step["observation"].split("Do not repeat them")[1]
    assert charged(tools) == [1]


def test_a_finished_step_that_goes_another_way_sends_nothing(server, model, tools):
    gate = Gate.saying(block("final_answer(receipt)"))
    code = f"it = (n for n in [1])\nreceipt = charge(1, {UNRECORDED})['receipt']"
    run = server.submit(task=model.task(block(code), gate), agent=AGENT)
    gate.wait()
    eventually(lambda: saved_steps(server, run))
    crash(server)
    run = server.wait(run)
    assert (answer(run), run["resumed"]["steps_run"], charged(tools)) == (1, 1, [1])


def test_an_interactive_run_tells_its_caller(server):
    run = server.decide(server.run(interactive=True), "run", code=FICKLE)
    assert reason(run) == "next_step"
    crash(server)
    run = server.decide(run, "run", code="next(it)")
    assert server.steps(run)[1]["error"]["code"] == "state_changed"
    run = server.decide(run, "run", code="sound")
    assert server.steps(run)[2]["result"] == server.steps(run)[0]["result"]


def test_a_script_fails_only_if_it_needs_what_has_changed(server, tools):
    agent = AGENT | {"policy": {"approval": "writes"}}
    runs = [server.script(FICKLE, "charge(1)", last, **agent) for last in ("sound", "next(it)")]
    crash(server)
    spared, needing = (server.decide(run, "approve") for run in runs)
    assert answer(spared) == server.steps(spared)[0]["result"]
    assert failure(needing) == "rebuild_diverged"
    assert needing["error"]["message"].rstrip().endswith(": it")


def test_a_fork_starts_from_a_checkpoint_and_a_replay_runs_everything(server):
    run = server.script(f"x = {UNRECORDED}\nx", "x = 0", "x")
    fork = server.fork(run, from_step=2, code="x")
    assert server.steps(fork)[1]["result"] == server.steps(run)[0]["result"]
    assert (fork["resumed"]["checkpoint_step"], fork["resumed"]["steps_run"]) == (1, 0)
    assert server.replay(run)["replay"]["verdict"] == "diverged"


def test_threads_get_their_own_replies_in_the_recorded_order(server, tools):
    gates = [Gate(lambda exchange, n=n: exchange.respond(n)) for n in range(4)]
    tools.handlers["lookup"] = lambda exchange: gates[exchange.received.json["key"]](exchange)
    code = """
from concurrent.futures import ThreadPoolExecutor, as_completed
def work(n):
    lookup(n)
    return n, charge(9)["receipt"]
with ThreadPoolExecutor(4) as pool:
    order = [f.result() for f in as_completed([pool.submit(work, n) for n in range(4)])]
upsert(order)
order
"""
    tools.handlers["upsert"] = last = Gate()
    run = server.submit(script=[code], agent=AGENT)
    for done, n in enumerate((2, 0, 3, 1), 1):
        gates[n].open()
        eventually(lambda done=done: len(events(server, run, "call.finished")) == 2 * done)
    last.wait()
    crash(server)
    assert answer(server.wait(run)) == [[2, 1], [0, 2], [3, 3], [1, 4]]
    assert charged(tools) == [9] * 4


def test_the_model_is_shown_no_value_before_its_small_checkpoint_is_stored(server, model):
    slow = "import time\nclass Slow:\n    def __reduce__(self): return time.sleep(0.1) or (int, ())"
    gate = Gate.saying(block("final_answer(x)"))
    run = server.submit(task=model.task(block(f"{slow}\ns, x = Slow(), {UNRECORDED}\nx"), gate))
    gate.wait()
    crash(server)
    run = server.wait(run)
    assert (answer(run), run["resumed"]["changed"]) == (server.steps(run)[0]["result"], [])


def test_a_conversation_outlives_code_that_never_returns_from_its_answer(server, model):
    stuck = "import threading\ntry: final_answer(late := 1)\nexcept: threading.Event().wait()"
    task = model.task(block("early = 4"), block(stuck), block("final_answer(early)"))
    run = server.run(task=task, agent={"policy": {"step_wall_seconds": 1}})
    crash(server)
    run = server.post(f"/v1/runs/{run['id']}/follow_up?wait={PATIENCE}", {"task": "On."}, 201)
    assert (answer(run), run["step_count"]) == (4, 3)
    assert "late" in run["resumed"]["lost"]


# `again` tells the sandbox that resumes from the first, so that the threads can change places.
OPENING = """
import threading, time
born = lambda: open("/proc/self/stat").read().split()[21]
first = born()
"""
IN_THREADS = """
again = born() != first
threads = [threading.Thread(target=work, args=[n]) for n in (1, 2)]
for thread in threads: thread.start()
for thread in threads: thread.join()
"""


def resume_threads(server, tools, work):
    gate = tools.handlers["upsert"] = Gate()
    run = server.submit(script=[OPENING, work + IN_THREADS], agent=AGENT)
    gate.wait()
    eventually(lambda: saved_steps(server, run))
    crash(server)
    gate.open()
    assert server.wait(run)["status"] == "succeeded"
    return [request.json["key"] for request in tools.received("upsert")]


def test_a_thread_that_is_ahead_of_its_record_takes_no_like_call_from_another(server, tools):
    work = """
def work(n):
    if n == 2 and not again: threading.Event().wait()
    if n == 1 and again: time.sleep(0.1)
    lookup('token')
    upsert(str(n))"""
    assert sorted(resume_threads(server, tools, work)) == ["1", "1", "2"]
    assert len(tools.received("lookup")) == 2


@pytest.mark.long
def test_work_that_falls_to_another_thread_finds_its_record(server, tools):
    work = """
def work(n):
    if (n == 2) == again:
        lookup('token')
        upsert('only')"""
    assert resume_threads(server, tools, work) == ["only", "only"]
    assert len(tools.received("lookup")) == 1
