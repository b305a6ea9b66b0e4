"""Signals, the threads that wait for them, and what later runs of the family make of them."""

import pytest
from reprise_client import Client

from tests.support.access import holding, make_key, refusal
from tests.support.durability import Gate, answer, charged, events, failure, held, reason
from tests.support.pages import Visitor
from tests.support.server import KEY, PATIENCE, eventually
from tests.support.services import block
from tests.support.waiting import PATIENT, WAITS, ended, parked, post, signal

pytestmark = pytest.mark.shared_server


def test_signals_are_kept_if_early_and_come_in_order_once_each(server, tools):
    gate = tools.handlers["lookup"] = Gate()
    code = "lookup(1)\n[wait_for_signal(name, 0) for name in 'aabaa'] + [wait_for_signal('c')]"
    run = server.submit(script=[code], agent=PATIENT)
    gate.wait()
    for name, value, key in (
        ("a", 1, "k"),
        ("b", 2, None),
        ("a", 1, "k"),
        ("a", 0, None),
        ("z", 4, None),
    ):
        signal(server, run, name, value, key)
    assert signal(server, run, "a")["unread_signals"] == ["a", "b", "a", "z", "a"]
    reused = post(server, run, "signals", {"name": "a", "value": 9}, "k")
    assert refusal(reused) == (422, "idempotency_key_reused")
    gate.open()

    assert reason(server.wait(run)) == "signal"
    run = server.post(
        f"/v1/runs/{run['id']}/signals?wait={PATIENCE}", {"name": "c", "value": 10**30}
    )
    assert answer(run) == [1, 0, 2, True, None, 10**30] and run["unread_signals"] == ["z"]
    assert refusal(post(server, run, "signals", {"name": "c"})) == (409, "run_ended")


def test_what_cannot_be_taken_is_refused_with_its_cause(server):
    run = server.script("wait_for_signal('a')", tools=WAITS)
    for body in {}, {"name": ""}, {"name": "é" * 201}, {"name": 1}, {"name": "a", "text": "b"}:
        response = post(server, run, "signals", body)
        assert response.status == 400 and response.json["field"] in ("name", "text"), body
    assert refusal(post(server, run, "signals", {"name": "b", "value": "x" * 2**18})) == (
        413,
        "too_large",
    )
    assert refusal(post(server, run, "messages", {"text": "Hello"})) == (409, "takes_no_messages")
    reader = holding(server, make_key(server, "reader", "read"))
    assert refusal(post(reader, run, "signals", {"name": "a"})) == (403, "forbidden")
    signal(server, run, "é" * 200)
    signal(server, run, "a")
    run = server.wait(run)
    assert len(events(server, run, "signal.received")) == 2

    for deaf in server.replay(run), server.run(interactive=True):
        assert refusal(post(server, deaf, "signals", {"name": "a"})) == (409, "takes_no_signals")
        server.cancel(deaf)


# In each, what would bring the signal about is still to come when the wait begins.
OTHER_WORK = {
    "thread": """import threading, time
threading.Thread(target=lambda: (time.sleep(0.2), charge(1)), daemon=True).start()
final_answer(wait_for_signal('paid'))""",
    "timer": """import threading
threading.Timer(0.2, charge, [1]).start()
final_answer(wait_for_signal('paid'))""",
    "computation": """from concurrent.futures import ThreadPoolExecutor
with ThreadPoolExecutor() as pool:
    paid = pool.submit(wait_for_signal, 'paid')
    pool.submit(lambda: charge(len({sum(range(1000)) for _ in range(5000)}))).result()
    final_answer(paid.result())""",
    "task": """import asyncio
async def pay():
    await asyncio.sleep(0.2)
    await asyncio.to_thread(charge, 1)
final_answer((await asyncio.gather(asyncio.to_thread(wait_for_signal, 'paid'), pay()))[0])""",
    "process": """import subprocess, threading
def pay():
    subprocess.run(['sleep', '0.2'])
    charge(1)
    with lock: pass
lock = threading.Lock()
with lock:
    threading.Thread(target=pay).start()
    paid = wait_for_signal('paid')
final_answer(paid)""",
    "after the answer": """import threading, time
threading.Thread(target=lambda: (wait_for_signal('paid'), charge(2))).start()
threading.Thread(target=lambda: (time.sleep(0.2), charge(1))).start()
final_answer('yes')""",
}


@pytest.mark.parametrize("kind", OTHER_WORK)
def test_a_wait_for_what_another_thread_will_bring_about_ends(server, model, tools, kind):
    run = server.run(task=model.task(block(OTHER_WORK[kind])), agent=PATIENT)
    # It has parked, and only after the write.
    assert reason(run) == "signal" and charged(tools) == [1]
    signal(server, run, "paid", "yes")
    assert answer(server.wait(run)) == "yes"
    assert charged(tools) == ([1, 2] if kind == "after the answer" else [1])


def test_a_thread_that_never_rests_only_puts_off_parking(server):
    code = "import threading, time\ndef beat():\n    while True: time.sleep(0.01)\n"
    code += "threading.Thread(target=beat, daemon=True).start()"
    run = server.run(
        script=[code, "wait_for_signal('go')"],
        agent={"tools": WAITS, "policy": {"step_wall_seconds": 4}},
    )
    assert reason(run) == "signal"
    signal(server, run, "go", 3)
    assert answer(server.wait(run)) == 3


def test_the_model_is_told_what_a_failed_step_had_waited_for(server, model):
    killed = "wait_for_signal('a')\nimport os\nos._exit(1)"
    raised = "first = wait_for_signal('a', 0)\n1 / 0"
    task = model.task(
        *map(block, (killed, raised, "final_answer([first, wait_for_signal('a', 0)])"))
    )
    run = server.run(task=task, agent=PATIENT)
    signal(server, run, "a", "one")
    assert answer(server.wait(run)) == ["one", None]
    first, second, _ = (step["observation"] for step in server.steps(run))
    assert "put back" in first and "given only once" in second and '"one"' in second


DUNNING = """charge(1)
sleep(0.01)
if wait_for_signal('paid', 0.01) is None:
    charge(2)
paid = wait_for_signal('paid', 86400)
final_answer([paid, upsert('ship')['receipt']])"""


def waited(server, run):
    return [
        data["waited"].get("woken_by")
        for data in events(server, run, "call.finished")
        if "waited" in data
    ]


def test_later_runs_take_the_course_that_the_first_took_and_do_not_wait(
    serve, server, model, tools
):
    tools.handlers["upsert"] = lambda exchange: exchange.respond("no", 403)
    task = model.task(block(DUNNING), block("final_answer(wait_for_signal('more', 0))"))
    run = server.submit(task=task, agent=PATIENT | {"max_steps": 1})
    while len(events(server, parked(server, run, "signal"), "call.waiting")) < 3:
        continue
    signal(server, run, "more", "unread")
    signal(server, run, "paid", "late", key="p")
    run = ended(server, run)
    assert failure(run) == "max_steps" and charged(tools) == [1, 2]
    del tools.handlers["upsert"]

    replay = server.replay(run)
    assert (
        replay["replay"]["verdict"] == "identical" and events(server, replay, "run.waiting") == []
    )
    # An export has all that a fork needs.
    elsewhere = serve()
    exported = server.request("GET", f"/v1/runs/{run['id']}/export").body
    assert elsewhere.request("POST", "/v1/imports", exported).status == 201
    imported = elsewhere.fork(run, from_step=1, code="final_answer(wait_for_signal('paid'))")
    assert answer(imported) == "late"

    retry = server.post(f"/v1/runs/{run['id']}/retry?wait={PATIENCE}", {}, 201)
    assert answer(retry) == ["late", 2] and charged(tools) == [1, 2]
    assert waited(server, retry) == ["time", "time", "signal"]
    assert events(server, retry, "run.waiting") == [] and retry["unread_signals"] == ["more"]
    assert signal(server, retry, "paid", "late", key="p")["unread_signals"] == ["more"]

    # A signal that a kept step took is not given again, unless a later fork drops that step.
    both = "final_answer([wait_for_signal(name, 0) for name in ('paid', 'more')])"
    fork = server.fork(replay, from_step=2, code=both, agent={"max_steps": 2})
    assert answer(fork) == [None, "unread"]
    code = both.replace("0)", "1)")
    assert answer(server.fork(fork, from_step=1, code=code)) == ["late", "unread"]

    trial = server.fork(run, trial=True, code=DUNNING.replace("upsert('ship')['receipt']", "0"))
    assert answer(trial) == ["late", 0] and charged(tools) == [1, 2]
    code = "import time\nt = time.time()\nwhile time.time() < t + 86400: sleep(3600)\n"
    trial = server.fork(run, trial=True, code=code + "final_answer(wait_for_signal('new', 9999))")
    assert answer(trial) is None and len(server.calls(trial)) == 25

    turn = server.post(f"/v1/runs/{run['id']}/follow_up?wait={PATIENCE}", {"task": "On."}, 201)
    assert answer(turn) is None


def test_a_fork_of_a_cancelled_sleep_wakes_when_that_would_have(server):
    run = server.submit(script=["sleep(86400)"], agent=PATIENT)
    until = parked(server, run, "sleep")["waiting"]["expires_at"]
    server.cancel(run)
    fork = server.post(f"/v1/runs/{run['id']}/fork", {}, 201)
    assert parked(server, fork, "sleep")["waiting"]["expires_at"] == until
    server.cancel(fork)


def test_the_client_the_command_line_and_the_page_send_signals_and_messages(server, model):
    code = "print([wait_for_signal('n') for _ in range(3)])"
    task = model.task(block(code), block("final_answer(0)"))
    started = server.cli("run", task, "--tool", "wait_for_signal")
    (run,) = server.get("/v1/runs")["data"]
    assert started.returncode == 4 and f"signal {run['id']} n\n" in started.stderr

    client = Client(server.url, KEY)
    client.message(run, "By the client")
    assert reason(client.signal(run, "n", 1, wait=True)) == "signal"
    for _ in range(2):
        sent = server.cli("signal", run["id"], "n", '{"a": 2}', "--idempotency-key", "two")
        assert sent.returncode == 0, sent.stderr
    assert server.cli("message", run["id"], "By \x1b[2J command").returncode == 0
    assert reason(server.wait(run)) == "signal"
    shown = server.cli("show", run["id"]).stdout
    assert "By the client" in shown and "\x1b" not in shown

    visitor = Visitor(server).sign_in()
    form = visitor.show(run).form("/messages")
    for _ in range(2):
        visitor.submit(form, message="By <b>form</b>")
    page = visitor.show(run)
    assert page.text.count("By <b>form</b>") == 1
    assert visitor.send(page.form("/signals"), value="{").status == 400
    assert answer(visitor.submit(page.form("/signals"), value="3")) == 0
    assert server.steps(run)[0]["stdout"] == "[1, {'a': 2}, 3]\n"
    assert model.conversations(task)[-1][-1]["content"].count("By ") == 3
    assert "Too late" in visitor.send(form, message="Too late").text


def test_each_back_end_finds_its_threads_idle(serve, backend, tools):
    server = serve(sandbox=backend)
    run = server.script(OTHER_WORK["process"], **PATIENT)
    assert reason(run) == "signal" and charged(tools) == [1]
    assert answer(server.wait(signal(server, run, "paid", "yes"))) == "yes"


def test_waiting_threads_survive_the_loss_of_their_sandbox(serve, model, tools):
    server = serve(keep={"idle_seconds": 0})
    for kind in "task", "after the answer":
        tools.requests.clear()
        run = server.run(task=model.task(block(OTHER_WORK[kind])), agent=PATIENT)
        eventually(lambda: held(server) == 0)
        assert answer(server.wait(signal(server, run, "paid", "yes"))) == "yes"
        assert charged(tools) == ([1] if kind == "task" else [1, 2])
