"""A journal that a newer version wrote is left as it is, and damage is still damage."""

import hashlib
import json

import pytest

from tests.support.clock import DAY, Clock
from tests.support.durability import answer
from tests.support.pages import Visitor
from tests.support.rows import sql
from tests.support.server import eventually
from tests.support.services import block

NEWER = [("run.pondered", {"about": 1}), ("run.message", {"format": 99, "text": "hello"})]


def append(server, run, kind, data, hashed=True):
    """As a newer server would have."""
    last = "SELECT seq + 1, at, hash FROM events WHERE run = ? ORDER BY seq DESC LIMIT 1"
    [(seq, at, before)] = sql(server, last, run["id"])
    text = json.dumps(data, separators=(",", ":"))
    covered = "\n".join(map(str, [before, run["id"], seq, kind, at, text if hashed else ""]))
    digest = hashlib.sha256(covered.encode()).hexdigest()
    insert = "INSERT INTO events (run, seq, type, at, hash, in_ledger, data) VALUES (?,?,?,?,?,0,?)"
    sql(server, insert, run["id"], seq, kind, at, digest, text)


def everything(server, run):
    return [
        sql(server, "SELECT * FROM events WHERE run = ? ORDER BY seq", run["id"]),
        sql(server, "SELECT * FROM runs WHERE id = ?", run["id"]),
        sql(server, "SELECT * FROM damaged_runs WHERE run = ?", run["id"]),
    ]


def refusal(server, method, path, body=None):
    response = server.request(method, path, body)
    return response.status, response.json.get("code")


@pytest.mark.parametrize(("kind", "data"), NEWER)
def test_an_unfinished_run_is_left_alone(serve, tmp_path, kind, data):
    clock = Clock(tmp_path)
    server = serve(env=clock.env)
    sleeper = {"script": ["sleep(3600)\nfinal_answer(1)"], "agent": {"tools": ["sleep"]}}
    newer, damaged, plain = (server.submit(**sleeper) for _ in range(3))
    eventually(lambda: len(server.items("/v1/runs?status=waiting")) == 3)
    server.stop()
    append(server, newer, kind, data)
    append(server, damaged, kind, data, hashed=False)
    before = everything(server, newer)
    clock.advance(DAY)
    server.start()

    path = f"/v1/runs/{newer['id']}"
    eventually(lambda: "a newer Reprise" in server.log)
    eventually(lambda: server.get(f"/v1/runs/{damaged['id']}")["status"] == "failed")
    eventually(lambda: server.get(f"/v1/runs/{plain['id']}")["status"] == "succeeded")
    assert server.get(f"/v1/runs/{damaged['id']}")["error"]["code"] == "journal_damaged"
    assert server.get(path)["status"] == "waiting"
    for method, tail in ("POST", "cancel"), ("GET", "steps"), ("GET", "verification"):
        body = {} if method == "POST" else None
        assert refusal(server, method, f"{path}/{tail}", body) == (409, "journal_too_new")
    page = Visitor(server).sign_in().show(newer).text
    assert "too new" in page and "damaged" not in page
    assert "a newer Reprise wrote them: 1" in server.cli("verify", "--all").stderr
    checked = server.cli("check", "--data", server.data)
    assert "runs hurt: 1." in checked.stdout and "seals were checked: 1." in checked.stdout
    assert damaged["id"] in checked.stderr and newer["id"] not in checked.stderr
    assert everything(server, newer) == before
    assert server.log.count("a newer Reprise") == 1

    # Damage that comes after what cannot be read is found too.
    append(server, newer, kind, data, hashed=False)
    assert "does not match its hash" in server.get(f"{path}/verification")["problem"]


@pytest.mark.long
def test_a_parent_goes_on_waiting_for_its_sub_agent(serve, model):
    server = serve()
    task = model.task(block("final_answer(wait_for_signal('go'))"))
    tools = {"tools": ["wait_for_signal"]}
    agent = tools | {"agents": [tools | {"name": "helper"}]}
    parent = server.submit(script=[f"helper('{task}')\nfinal_answer(1)"], agent=agent)
    [child] = eventually(lambda: server.items("/v1/runs?kind=child&status=waiting"))
    server.stop()
    append(server, child, *NEWER[0])
    before = everything(server, child)

    server.start()
    # This has the parent read, whereupon it asks after its sub-agent.
    server.post(f"/v1/runs/{parent['id']}/signals", {"name": "other", "value": 1})
    eventually(lambda: "a newer Reprise" in server.log)
    server.script("1")
    server.stop()
    assert everything(server, child) == before
    assert not sql(
        server, "SELECT 1 FROM events WHERE run = ? AND type = 'call.finished'", parent["id"]
    )

    # As if the server had been upgraded.
    sql(server, "DELETE FROM events WHERE type = ?", NEWER[0][0])
    server.start().post(f"/v1/runs/{child['id']}/signals", {"name": "go", "value": 1})
    eventually(lambda: server.get(f"/v1/runs/{parent['id']}")["status"] == "succeeded")


@pytest.mark.long
def test_the_timeouts_of_sandboxes_are_left_and_hold_up_no_other(serve):
    server = serve()
    # As many as are dealt with at once, and one more.
    *newer, plain = (server.submit(interactive=True) for _ in range(33))
    eventually(lambda: len(server.items("/v1/runs?status=waiting")) == 33)
    server.stop()
    for run in newer:
        append(server, run, *NEWER[0])
    rows = "SELECT id, project, 'base', 'admin', CASE id WHEN ? THEN 2 ELSE 1 END, 0, 0 FROM runs"
    sql(server, f"INSERT INTO e2b_sandboxes {rows}", plain["id"])

    server.start()
    eventually(lambda: len(sql(server, "SELECT run FROM e2b_sandboxes")) == 32)
    assert server.get(f"/v1/runs/{plain['id']}")["status"] == "succeeded"
    assert len(server.items("/v1/runs?status=waiting")) == 32


def test_an_ended_run_is_not_deleted(serve, tmp_path):
    clock = Clock(tmp_path)
    server = serve(env=clock.env, retention_days=1)
    newer, plain = (server.script("final_answer(1)") for _ in range(2))
    assert answer(newer) == answer(plain)
    server.stop()
    append(server, newer, *NEWER[0])
    before = everything(server, newer)
    clock.advance(2 * DAY)
    server.start()
    eventually(lambda: server.request("GET", f"/v1/runs/{plain['id']}").status == 404)
    assert refusal(server, "DELETE", f"/v1/runs/{newer['id']}") == (409, "journal_too_new")
    assert everything(server, newer) == before
    # Its seal does not cover what was added.
    assert "was rewritten" in server.get(f"/v1/runs/{newer['id']}/verification")["problem"]
