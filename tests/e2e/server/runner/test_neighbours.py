"""No caller brings the server down, and no shortage fails a run."""

import http.client
import json
import os
import resource
import threading

from tests.support.access import make_key, member
from tests.support.rows import sql
from tests.support.server import KEY, eventually
from tests.support.services import block


def leave_descriptors(server, spare):
    """Lowers the server's limit to what it has open and `spare`, or with None restores it."""
    pid = server.process.pid
    _, hard = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    soft = hard if spare is None else len(os.listdir(f"/proc/{pid}/fd")) + spare
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (soft, hard))


def hold(tools, name):
    """Makes the tool answer only once the event that this returns is set."""
    gate = threading.Event()
    tools.handlers[name] = lambda exchange: (gate.wait(60), exchange.respond(1))
    return gate


def test_a_key_is_revoked_as_its_chat_begins(server, model):
    server.request("PUT", "/v1/agents/clerk", {})
    message = {"role": "user", "content": model.task(block("final_answer(1)"))}
    chat = json.dumps({"model": "clerk", "messages": [message]})
    for number in range(10):
        key = make_key(server, f"k{number}", "run")
        links = [http.client.HTTPConnection("127.0.0.1", server.port) for _ in range(2)]
        for link in links:
            link.connect()
        links[0].request("DELETE", f"/v1/keys/k{number}", None, {"Authorization": f"Bearer {KEY}"})
        links[1].request("POST", "/v1/chat/completions", chat, {"Authorization": f"Bearer {key}"})
        assert links[0].getresponse().status == 200
        for link in links:
            link.close()
    assert {server.wait(run)["status"] for run in server.items("/v1/runs")} <= {
        "cancelled",
        "succeeded",
    }
    assert server.script("final_answer(2)")["answer"] == 2


def test_runs_queue_and_say_why_while_descriptors_are_short(server, tools):
    gate = hold(tools, "lookup")
    server.script("1")
    leave_descriptors(server, 40)
    runs = [server.submit(script=["lookup()"], agent={"tools": ["lookup"]}) for _ in range(12)]
    last = f"/v1/runs/{runs[-1]['id']}"

    assert "file descriptors" in eventually(lambda: server.get(last).get("sandbox_delay"))
    assert server.get(last)["status"] == "queued"
    gate.set()
    ended = [server.wait(run) for run in runs]
    assert [(run["status"], run.get("sandbox_delay")) for run in ended] == [
        ("succeeded", None)
    ] * 12


def test_calls_wait_for_a_descriptor(server, tools):
    first, rest = hold(tools, "charge"), hold(tools, "lookup")
    code = """\
from concurrent.futures import ThreadPoolExecutor
charge(1)
with ThreadPoolExecutor(20) as pool:
    final_answer(sum(pool.map(lambda n: lookup(key=n), range(20))))"""
    run = server.submit(script=[code], agent={"tools": ["charge", "lookup"]})
    eventually(lambda: tools.received("charge"))
    leave_descriptors(server, 5)
    first.set()
    eventually(
        lambda: sql(server, "SELECT count(*) FROM events WHERE type = 'call.requested'") == [(21,)]
    )

    assert len(tools.received("lookup")) < 20
    leave_descriptors(server, None)
    rest.set()
    assert server.wait(run)["answer"] == 20


def test_projects_take_turns_at_previews(serve):
    server = serve(projects={"other": {}})
    other = member(server, "other")
    large = {
        "script": ["if 0:\n" + " x = [a + b for a in c]\n" * 2000],
        "agent": {"policy": {"approval": "every_step"}},
    }
    for _ in range(8):
        server.submit(**large)

    assert other.run(**large)["status"] == "waiting"
    assert len(server.items("/v1/runs?status=waiting")) < 8


def test_a_sub_agent_starts_without_reading_its_parents_journal(server, model, tools):
    gate = hold(tools, "lookup")
    code = f"lookup()\nfinal_answer(helper('{model.task(block('final_answer(7)'))}'))"
    run = server.submit(script=[code], agent={"tools": ["lookup"], "agents": [{"name": "helper"}]})
    eventually(lambda: tools.received("lookup"))
    sql(server, "UPDATE events SET hash = 'unreadable' WHERE seq = 1")
    gate.set()

    assert server.wait(run)["answer"] == 7
