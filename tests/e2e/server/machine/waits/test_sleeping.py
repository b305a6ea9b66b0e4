"""Runs that last for days, on a calendar that the tests move."""

import re
import shlex
import subprocess

import pytest

from tests.e2e.server.notify.test_webhooks import hook, settle
from tests.support.calling import calls, final
from tests.support.clock import DAY, HOUR
from tests.support.durability import Gate, answer, charged, crash, events, failure, held
from tests.support.pages import Visitor
from tests.support.server import BINARY, PATIENCE, ROOT, clean_environment, eventually
from tests.support.services import block
from tests.support.waiting import PATIENT, WAITS, ended, parked, post, show, signal

STORY = """import time
began = time.time(), time.monotonic()
charge(4200, note="invoice")
payment = wait_for_signal("paid", 3 * 86400)
if payment is None:
    days = [int((now - then) // 86400) for now, then in zip((time.time(), time.monotonic()), began)]
    charge(0, note=f"reminder after {days} days")
    payment = wait_for_signal("paid", 7 * 86400)
lookup("books")
final_answer([payment, wait_for_signal("paid", 0)])
"""


def notes(tools):
    return [request.json["note"] for request in tools.received("charge")]


def test_one_invoice_and_one_reminder_though_the_server_is_killed_at_each_stage(
    serve, clock, model, tools
):
    server = serve(env=clock.env)
    thinking = Gate.saying(block(STORY))
    books = tools.handlers["lookup"] = Gate()
    run = server.submit(task=model.task(thinking), agent=PATIENT)
    thinking.wait()
    crash(server)

    first = parked(server, run, "signal")
    assert first["waiting"]["signals"] == ["paid"] and notes(tools) == ["invoice"]
    crash(server)
    clock.advance(2 * DAY)
    assert show(server, run)["waiting"] == first["waiting"]
    server.kill()
    clock.advance(DAY + HOUR)
    server.start()

    parked(server, run, "signal", after=first)
    crash(server)
    clock.advance(DAY)
    signal(server, run, "paid", {"cents": 4200}, key="payment-1")
    crash(server)
    signal(server, run, "paid", {"cents": 4200}, key="payment-1")
    books.wait()
    crash(server)

    run = ended(server, run)
    assert answer(run) == [{"cents": 4200}, None]
    assert notes(tools) == ["invoice", "reminder after [3, 3] days"]
    assert signal(server, run, "paid", {"cents": 4200}, key="payment-1") == run
    assert len(events(server, run, "signal.received")) == 1
    assert server.replay(run)["replay"]["verdict"] == "identical"
    thinking.open()
    books.open()


def test_a_sleep_holds_nothing_spends_no_limit_and_troubles_nobody(serve, clock, tools):
    server = serve(env=clock.env, max_active_runs=1, webhooks={"all": hook(tools, "hook")})
    code = "import time\nt = time.time()\nsleep(-5)\nsleep(0.01)\nsleep(30 * 86400)\ncharge(1)"
    agent = {"tools": WAITS, "policy": {"approval_expiry_seconds": 60}}
    run = server.submit(script=[code, "final_answer((time.time() - t) // 86400)"], agent=agent)
    eventually(lambda: len(events(server, run, "call.waiting")) == 3)
    waiting = parked(server, run, "sleep")["waiting"]
    assert (waiting["needs"], waiting["decisions"]) == ("nothing", [])
    eventually(lambda: held(server) == 0)
    assert answer(server.script("final_answer(1)")) == 1

    refused = post(server, run, "decisions", {"id": waiting["id"], "decision": "approve"})
    assert refused.status == 409 and "by itself" in refused.json["detail"]
    visitor = Visitor(server).sign_in()
    assert "Nothing is waiting" in visitor.open("/inbox").text
    assert "Asleep" in visitor.show(run).text and "wakes" in visitor.open("/runs").text

    clock.advance(29 * DAY)
    assert server.get(f"/v1/runs/{run['id']}?wait=0.05")["waiting"] == waiting
    clock.advance(DAY + HOUR)
    assert answer(server.wait(run)) == 30 and charged(tools) == [1]
    assert events(server, run, "call.finished")[2]["waited"]["rerun_ms"] > 0
    settle(server)
    assert {request.json["type"] for request in tools.received("hook")} == {"run.succeeded"}

    # Its lifetime ends a wait that has no timeout, and refuses a sleep that would outlast it.
    code = "codes = []\nfor wait in lambda: sleep(7200), lambda: wait_for_signal('never'):\n"
    code += "    try: wait()\n    except ToolError as error: codes.append(error.code)\ncodes"
    run = server.script(code, tools=WAITS, policy={"lifetime_seconds": HOUR})
    assert run["waiting"]["needs"] == "signal"
    clock.advance(HOUR)
    assert answer(ended(server, run)) == ["lifetime_limit"] * 2


THREADS = """from concurrent.futures import ThreadPoolExecutor
woken = []
def nap(hours):
    sleep(hours * 3600)
    woken.append(hours)
    charge(hours)
with ThreadPoolExecutor() as pool:
    word = pool.submit(wait_for_signal, "go")
    naps = [pool.submit(nap, hours) for hours in (9, 1, 5)]
final_answer([sorted(woken), word.result()])
"""


def test_threads_wake_each_at_its_own_time_and_so_do_sub_agents(serve, clock, model, tools):
    server = serve(env=clock.env)
    run = server.submit(script=[THREADS], agent=PATIENT)
    first = parked(server, run, "signal")
    clock.advance(2 * HOUR)
    second = parked(server, run, "signal", after=first)
    assert charged(tools) == [1]
    signal(server, run, "go", 7)
    parked(server, run, "sleep", after=second)
    server.kill()
    clock.advance(8 * HOUR)
    server.start()
    assert answer(server.wait(run)) == [[1, 5, 9], 7]
    finished = [
        event["waited"] for event in events(server, run, "call.finished") if "waited" in event
    ]
    ends = [waited["until"] for waited in finished if waited["woken_by"] == "time"]
    assert len(ends) == 3 and ends == sorted(ends) and sorted(charged(tools)) == [1, 5, 9]

    # A tool-calling sub-agent sleeps and then waits, while its parent's other thread sleeps.
    tools.requests.clear()
    steps = (
        calls(("sleep", {"seconds": DAY}), ("lookup", {})),
        calls(("wait_for_signal", {"name": "ok"})),
    )
    task = model.task(*steps, final("helped"))
    helper = {"name": "helper", "style": "tool_calling", "tools": WAITS}
    code = "import threading\nthreading.Thread(target=lambda: (sleep(3600), charge(2))).start()\n"
    run = server.submit(
        script=[code + f"final_answer(helper({task!r}))"], agent=PATIENT | {"agents": [helper]}
    )
    (child,) = eventually(lambda: server.get("/v1/runs?kind=child")["data"])
    parked(server, child, "sleep")
    eventually(lambda: any(parking.get("wake_at") for parking in events(server, run, "run.parked")))
    crash(server)
    assert "sub_agent_waiting" not in show(server, run)
    clock.advance(2 * HOUR)
    eventually(lambda: charged(tools) == [2])
    assert tools.received("lookup") == []
    clock.advance(DAY)
    below = server.wait(run)["sub_agent_waiting"]
    assert (below["run"], below["waiting"]["signals"]) == (child["id"], ["ok"])
    signal(server, child, "ok")
    assert answer(server.wait(run)) == "helped" and charged(tools) == [2]


def test_a_parents_threads_go_on_without_its_sandbox_while_a_sub_agent_waits(serve, model, tools):
    server = serve()
    tasks = [model.task(block(f"final_answer(wait_for_signal({name!r}))")) for name in "ab"]
    code = f"""from concurrent.futures import ThreadPoolExecutor
with ThreadPoolExecutor() as pool:
    first, second = (pool.submit(helper, task) for task in {tasks!r})
    charge(first.result())
second.result()"""
    helper = {"name": "helper", "tools": WAITS}
    run = server.submit(script=[code], agent=PATIENT | {"agents": [helper]})

    def waiting():
        found = server.get("/v1/runs?kind=child&status=waiting")["data"]
        return len(found) == 2 and {each["waiting"]["signals"][0]: each for each in found}

    children = eventually(waiting)
    crash(server)
    assert "sub_agent_waiting" in show(server, run)
    signal(server, children["a"], "a", 1)
    eventually(lambda: charged(tools) == [1])
    signal(server, children["b"], "b", "done")
    assert answer(ended(server, run)) == "done" and charged(tools) == [1]
    assert server.replay(run)["replay"]["verdict"] == "identical"


@pytest.mark.parametrize("change", ["tool", "agent"])
def test_a_run_wakes_under_what_it_began_with_or_says_what_is_missing(serve, model, tools, change):
    server = serve()
    agent = {"tools": WAITS, "instructions": "The first version."}
    assert server.request("PUT", "/v1/agents/clerk", agent).status == 200
    task = model.task(
        block("x = 5\nwait_for_signal('go', 9999)\ncharge(x)"), block("sleep(0)\nfinal_answer(x)")
    )
    run = server.run(task=task, agent="clerk")

    if change == "agent":
        assert server.request("PUT", "/v1/agents/clerk", {"instructions": "Second."}).status == 200
    else:
        del server.config["tools"]["charge"]
    server.config["tools"]["sleep"] = tools.config("sleep")
    server.stop()
    server.start()
    signal(server, run, "go")

    assert answer(server.wait(run)) == 5 and tools.received("sleep") == []
    conversation = model.conversations(task)[-1]
    assert "The first version." in conversation[0]["content"]
    assert charged(tools) == ([5] if change == "agent" else [])
    if change == "tool":
        assert "charge is no longer configured" in conversation[-1]["content"]
        # For a new run, the operator's tool of that name wins.
        assert answer(server.script("sleep(seconds=9999)['receipt']", tools=["sleep"])) == 1


def test_the_model_learns_which_sleep_is_for_long_waits(server, model):
    task = model.task(block("import time\ntime.sleep(600)"))
    agent = {"tools": ["sleep"], "max_steps": 1, "policy": {"step_wall_seconds": 0.05}}
    run = server.run(task=task, agent=agent)
    assert failure(run) == "max_steps"
    assert "never time.sleep" in model.conversations(task)[0][0]["content"]
    assert "the tool sleep does not" in server.steps(run)[0]["error"]["message"]


def test_the_manuals_example_runs(tmp_path):
    code, commands = re.findall(
        r"```\w+\n(.*?)```", (ROOT / "docs/reference/runs/waiting.md").read_text(), re.S
    )[:2]
    (tmp_path / "invoice.py").write_text(code)
    env = clean_environment(HOME=str(tmp_path))
    run, outcomes = "", []
    for line in commands.splitlines():
        words = shlex.split(line.replace("RUN", run), comments=True)[1:]
        command = [BINARY, *words, "--config", "config.json"]
        (tmp_path / "config.json").write_text("{}")
        done = subprocess.run(
            command,
            cwd=tmp_path,
            env=env,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
            check=False,
        )
        run = re.search(r"run_\w+", done.stderr)[0]
        outcomes.append((done.returncode, done.stdout))
    assert outcomes == [(4, ""), (0, "4200\n")]
