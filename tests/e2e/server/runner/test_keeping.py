"""A sandbox is frozen while its run waits, passes to a follow-up, and is given up for room."""

from urllib.parse import urlsplit

import pytest

from tests.support.durability import TOOLS, UNRECORDED, answer, charged, crash, events, held, reason
from tests.support.processes import descendants, processes
from tests.support.server import PATIENCE, eventually
from tests.support.services import block

ASKING = {"tools": TOOLS, "policy": {"approval": "writes"}}
SPINNERS = """
import subprocess, threading, time
def spin():
    while True: time.sleep(0.001)
threading.Thread(target=spin, daemon=True).start()
orphan = subprocess.run("setsid sleep 600 >/dev/null 2>&1 &", shell=True)
child = subprocess.Popen(["cat"], stdin=-1, stdout=-1)
"""


def sandboxes(server, run):
    return len(events(server, run, "sandbox.started"))


def follow_up(server, run, **body):
    return server.post(f"/v1/runs/{run['id']}/follow_up?wait={PATIENCE}", body, 201)


def test_every_process_of_the_code_stands_still_while_its_run_waits(server):
    def stopped():
        table = processes()
        return sum(table.get(pid, "?")[0] == "T" for pid in descendants(server.process.pid))

    run = server.script(SPINNERS, "charge(1)\nchild.communicate(b'alive')[0].decode()", **ASKING)
    eventually(lambda: stopped() == 3)
    assert answer(server.decide(run, "approve")) == "alive"
    assert sandboxes(server, run) == 1


def test_a_follow_up_takes_the_sandbox_over_with_its_own_tools(serve, backend, model, tools):
    server = serve(sandbox=backend)
    task = model.task(
        block(f"it = iter([{UNRECORDED}] * 9)\nfinal_answer(next(it))"),
        block("final_answer([next(it), charge(3)['receipt']])"),
        block("final_answer(next(it))"),
    )
    first = server.run(task=task)
    second = follow_up(server, first, task="More.", agent={"tools": ["charge"]})
    third = follow_up(server, second, task="More.")
    assert [answer(second), answer(third)] == [[answer(first), 1], answer(first)]
    assert [run["resumed"]["way"] for run in (second, third)] == ["kept", "kept"]
    assert "resumed" not in first
    assert held(server) == 1


def test_a_branch_and_a_follow_up_under_other_limits_get_sandboxes_of_their_own(server, model):
    task = model.task(block("seen = []\nfinal_answer(0)"), block("seen += [1]\nfinal_answer(seen)"))
    first = server.run(task=task)
    smaller = follow_up(server, first, task="More.", agent={"policy": {"memory_mb": 200}})
    runs = [smaller, *(follow_up(server, first, task="More.") for _ in range(2))]
    assert [answer(run) for run in runs] == [[1]] * 3
    assert [run["resumed"]["way"] for run in runs] == ["restored", "kept", "restored"]


@pytest.mark.parametrize("keep", [{"idle_seconds": 0}, {"memory_mb": 0}])
def test_a_sandbox_that_is_not_kept_is_restored(serve, tools, keep):
    server = serve(keep=keep)
    run = server.script(f"x = {UNRECORDED}\nx", "charge(5)\nx", **ASKING)
    eventually(lambda: held(server) == 0)
    run = server.decide(run, "approve")
    assert answer(run) == server.steps(run)[0]["result"]
    assert (run["resumed"]["way"], run["resumed"]["steps_run"]) == ("restored", 0)
    assert charged(tools) == [5]


def test_the_cheapest_to_restore_is_given_up_first(serve):
    server = serve(max_active_runs=2)
    dear = server.script("it = (n for n in [1])", "charge(1)\nnext(it)", **ASKING)
    cheap = server.script("n = 2", "charge(2)\nn", **ASKING)
    assert answer(server.script("3")) == 3
    assert [answer(server.decide(run, "approve")) for run in (dear, cheap)] == [1, 2]
    assert [sandboxes(server, run) for run in (dear, cheap)] == [1, 2]


def test_deleting_a_run_ends_its_kept_sandbox(server, model):
    run = server.run(task=model.task(block("final_answer(1)")))
    assert held(server) == 1
    assert server.request("DELETE", f"/v1/runs/{run['id']}").status < 300
    eventually(lambda: held(server) == 0)


CLIENTS = {
    "patient": "post(None)",
    "timeout": "post(0.3)",
    "retrying": "for _ in range(5):\n"
    "    try: reply = curl('--max-time', '0.3'); break\n"
    "    except subprocess.CalledProcessError: pass\n"
    "reply",
    "multipart": "curl('-F', 'report=ready')",
}


@pytest.mark.parametrize("killed", [False, True])
def test_an_approved_request_is_sent_once_and_its_client_gets_the_reply(serve, tools, killed):
    prelude = """
import subprocess, urllib.request
def post(timeout): return urllib.request.urlopen(url, b'{}', timeout).read().decode()
def curl(*options):
    data = [] if '-F' in options else ['-d', '{}']
    return subprocess.check_output(['curl', '-s', *data, *options, url], text=True)
"""
    hosts = {"allow_hosts": [urlsplit(tools.url).netloc]}
    server = serve(policy_ceiling=hosts)
    agent = {"policy": hosts | {"approval": "writes"}}
    runs = {}
    for name, code in CLIENTS.items():
        tools.handlers[name] = lambda exchange: exchange.respond(b"sent")
        variables = {"url": f"{tools.url}/{name}"}
        runs[name] = server.run(script=[prelude + code], agent=agent, variables=variables)
        assert reason(runs[name]) == "approval"
    # The clients' own time runs out meanwhile.
    server.script("import time\ntime.sleep(0.4)")
    if killed:
        crash(server)
    answers = {name: answer(server.decide(run, "approve")) for name, run in runs.items()}
    assert answers == dict.fromkeys(CLIENTS, "sent")
    assert [len(tools.received(name)) for name in CLIENTS] == [1] * len(CLIENTS)
