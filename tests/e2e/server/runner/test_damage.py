"""A damaged journal stops its run, the runs above and below it, and its family's writes."""

import pytest

from tests.support.durability import answer, charged, failure
from tests.support.rows import sql
from tests.support.server import eventually
from tests.support.services import block

TOOLS = ["charge", "ask_user"]
CLERK = {"name": "clerk", "tools": TOOLS}
MANAGER = {"name": "manager", "tools": TOOLS, "agents": [CLERK]}
DAMAGE = {
    "changed": "UPDATE events SET at = at + 1 WHERE run = ? AND seq = 3",
    "gone": "DELETE FROM events WHERE run = ?",
    "cut short": "DELETE FROM events WHERE run = ?1 AND "
    "seq >= (SELECT min(seq) FROM events WHERE run = ?1 AND type = 'call.sent')",
}


def retrying(call):
    return f"try:\n    {call}\nexcept BaseException:\n    {call}"


def start_chain(server, model):
    """A run, its manager and that one's clerk, who has charged and now asks a question."""
    clerk = model.task(block("charge(5)\nask_user('More?')\nfinal_answer(charge(6))"))
    manager = model.task(block(retrying(f"clerk({clerk!r})")))
    agent = {"tools": TOOLS, "agents": [MANAGER]}
    top = server.submit(script=[retrying(f"manager({manager!r})")], agent=agent)
    (waiting,) = eventually(lambda: server.items(f"/v1/runs?status=waiting&family={top['id']}"))
    return top, {"id": waiting["parent"]}, waiting


def ended(server, run):
    ends = ("failed", "cancelled", "succeeded")
    return eventually(lambda: (now := server.wait(run))["status"] in ends and now)


def test_no_code_above_a_damaged_sub_agent_can_try_again(server, model, tools):
    chains = [start_chain(server, model) for _ in DAMAGE]
    server.stop()
    for statement, (_, _, clerk) in zip(DAMAGE.values(), chains, strict=True):
        sql(server, statement, clerk["id"])
    server.start()
    for chain in chains:
        assert [failure(ended(server, run)) for run in chain] == ["journal_damaged"] * 3
        fork = server.fork(chain[0], from_step=1, code="charge(5)", writes="live")
        assert fork["waiting"]["cause"] == "damaged_journal"
        assert answer(server.decide(fork, "happened", result="seen")) == "seen"
    assert charged(tools) == [5] * 3
    assert answer(server.script("charge(7)['receipt']", tools=TOOLS)) == 4


def test_damage_that_a_decision_finds_stops_the_parents_too(serve, model, tools):
    server = serve(keep={"idle_seconds": 0})
    top, manager, clerk = start_chain(server, model)
    eventually(lambda: b"\nreprise_sandboxes 0\n" in server.request("GET", "/metrics").body)
    sql(server, DAMAGE["changed"], clerk["id"])
    body = {"id": clerk["waiting"]["id"], "decision": "answer", "answer": "yes"}
    assert server.post(f"/v1/runs/{clerk['id']}/decisions", body, 409)["code"] == "journal_damaged"
    assert [failure(ended(server, run)) for run in (top, manager)] == ["journal_damaged"] * 2
    assert charged(tools) == [5]


def test_sub_agents_stop_with_a_damaged_run(server, model, tools):
    top, manager, clerk = start_chain(server, model)
    server.stop()
    sql(server, DAMAGE["changed"], top["id"])
    server.start()
    assert failure(ended(server, top)) == "journal_damaged"
    assert [ended(server, run)["status"] for run in (manager, clerk)] == ["cancelled"] * 2
    assert charged(tools) == [5]


def test_a_damaged_run_is_a_failure_that_ended_when_it_was_found(serve):
    server = serve(retention_days=1)
    old = server.script("1")
    runs = [server.script("charge(5)\nask_user('More?')", tools=TOOLS) for _ in DAMAGE]
    server.stop()
    for statement, run in zip(DAMAGE.values(), runs, strict=True):
        sql(server, statement, run["id"])
    server.start()
    for run in runs:
        assert server.post(f"/v1/runs/{run['id']}/cancel", {}, 409)["code"] == "journal_damaged"
        assert server.wait(run)["finished_at"] > run["created_at"]
    (group,) = server.items("/v1/failures")
    assert (group["cause"], group["count"]) == ("journal_damaged", 3)
    forecast = server.post("/v1/retries", {"filter": {}, "dry_run": True})
    assert (forecast["total"], forecast["skipped"]) == (0, 3)
    server.stop()
    sql(server, "UPDATE events SET at = 0 WHERE run = ?", old["id"])
    sql(server, "UPDATE events SET at = at - 1 WHERE run = ? AND seq = 3", runs[0]["id"])
    server.start()
    # Retention takes the newest family first, so it has passed the one with no events.
    eventually(lambda: "retention_days" in server.log)
    server.post(f"/v1/runs/{runs[0]['id']}/cancel", {})
    eventually(lambda: server.items("/v1/failures")[0]["count"] == 2)
    assert {run["id"] for run in server.items("/v1/runs")} == {run["id"] for run in runs}


@pytest.mark.parametrize("kind", ["call.requested", "call.finished"])
def test_a_changed_record_answers_no_call(server, model, tools, kind):
    task = model.task(block("final_answer(charge(5))"))
    run = server.script(f"clerk({task!r})", tools=TOOLS, agents=[CLERK])
    edit = "UPDATE events SET data = replace(data, 'cents\":5', 'cents\":9') WHERE type = ?"
    sql(server, f"{edit} AND run != ?", kind, run["id"])
    fork = server.fork(run, from_step=1, code="charge(5)")
    assert fork["waiting"]["cause"] == "damaged_journal" and charged(tools) == [5]
