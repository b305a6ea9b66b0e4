"""A trial shows where a changed agent's writes would differ, and changes nothing outside."""

import json
import re

import pytest
from reprise_client import Client

from tests.e2e.server.notify.test_webhooks import hook, settle
from tests.e2e.server.tools.test_mcp import stand_in
from tests.support.access import refusal
from tests.support.durability import Gate, answer, charged, crash
from tests.support.pages import Visitor
from tests.support.rows import sql
from tests.support.server import KEY
from tests.support.services import block
from tests.support.site import FETCH, Site

FEE = "Keep a fee."
MARKUP = "<img src=x>"


def by_prompt(usual, changed):
    def reply(exchange):
        system = exchange.received.json["messages"][0]["content"]
        exchange.say(block(changed if FEE in system else usual))

    return reply


def compared(server, trial):
    comparison = server.get(f"/v1/runs/{trial['id']}/trial")
    return comparison, [(d["change"], d["target"]) for d in comparison["differences"]]


def ledger(server):
    return [sql(server, f"SELECT * FROM {t}") for t in ("ledger", "ledger_holds")]


def test_a_read_that_a_rule_stops_or_that_lacks_a_credential_raises(serve, tools):
    as_user = {"Authorization": {"credential": "token"}}
    read = {name: tools.config(name, effect="read") for name in ("asked", "denied")}
    server = serve(tools=read | {"mine": tools.config("mine", effect="read", headers=as_user)})
    rules = [
        {"name": "a", "tool": "asked", "action": "ask"},
        {"name": "d", "tool": "denied", "action": "deny"},
    ]
    run = server.script("final_answer(1)", tools=[*read, "mine"], rules=rules)
    code = """
codes = []
for tool in asked, denied, mine:
    try: tool()
    except ToolError as error: codes.append(error.code)
final_answer(codes)
"""
    trial = server.fork(run, trial=True, code=code)
    assert answer(trial) == ["rejected", "rule_denied", "credential_missing"] and not tools.requests


def test_a_prompt_that_would_refund_another_amount_is_caught(serve, model, tools):
    server = serve(webhooks={"all": hook(tools, "hook")})
    tools.handlers["lookup"] = lambda exchange: exchange.respond(0 if charged(tools) else 4200)
    task = model.task(
        by_prompt(
            "paid = charge(lookup(key='owed'), 'refund')",
            f"paid = charge(lookup(key='owed') - 200, {MARKUP!r})",
        ),
        block("upsert(key=paid['receipt'])\nfinal_answer(lookup(key='owed'))"),
    )
    run = server.run(task=task, agent={"tools": ["charge", "upsert", "lookup"]})
    settle(server)
    sent, recorded = len(tools.requests), ledger(server)

    assert server.cli("eval", "--run", run["id"], "--require", "100").returncode == 0
    first, again = model.conversations(task)[1::2]
    assert first == again
    done = server.cli("eval", "--run", run["id"], "--instructions", FEE, "--require", "100")
    assert done.returncode == 1 and "Failed: writes_differ" in done.stdout
    assert "in cents\n         |   earlier: 4200\n         |   now:     4000\n" in done.stdout

    client = Client(server.url, KEY)
    trial = next(client.list(kind="fork"))
    comparison = client.compare_trial(trial)
    assert comparison["writes"] == {"same": 1, "changed": 1, "added": 0, "missing": 0}
    assert comparison["reads"] == {"recorded": 2, "live": 0, "withheld": 0}
    assert (answer(trial), trial["write_counts"]["done"]) == (0, 0)
    visitor = Visitor(server).sign_in()
    assert visitor.show(trial).find("a", href=f"/runs/{trial['id']}/trial")
    page = visitor.show(trial, "/trial")
    assert "would differ" in page.text and MARKUP in page.text and not page.find("img", src="x")

    failed = server.fork(run, trial=True, code="1 / 0", agent={"max_steps": 1})
    assert compared(server, failed)[1] == [("missing", "charge"), ("missing", "upsert")]
    counted = re.findall(
        rb"runs_finished_total\S* ([1-9]\d*)", server.request("GET", "/metrics").body
    )
    assert counted == [b"1"]
    assert (failed["status"], failed["cause"], trial["cause"]) == ("failed", None, None)
    broken = server.script("1 / 0")
    assert answer(server.fork(broken, trial=True, code="final_answer(1)")) == 1
    assert [group["runs"] for group in server.items("/v1/failures")] == [[broken["id"]]]
    assert server.wait(broken)["resolved_by"] is None
    assert server.replay(trial)["replay"]["verdict"] == "identical"
    for target, route, body, expected in [
        (trial, "fork", {"writes": "live"}, (409, "is_a_trial")),
        (failed, "retry", {}, (409, "cannot_retry")),
        (trial, "follow_up", {"task": "More"}, (409, "is_a_trial")),
        (run, "fork", {"trial": True, "writes": "live"}, (400, "invalid_field")),
        (run, "fork", {"trial": "yes"}, (400, "invalid_field")),
    ]:
        assert refusal(server.request("POST", f"/v1/runs/{target['id']}/{route}", body)) == expected
    assert refusal(server.request("GET", f"/v1/runs/{run['id']}/trial")) == (409, "not_a_trial")
    settle(server)
    told = {request.json["data"].get("id") for request in tools.requests[sent:]}
    assert told <= {broken["id"], None} and charged(tools) == [4200]
    assert (len(tools.received("upsert")), len(tools.received("lookup"))) == (1, 2)
    assert ledger(server) == recorded
    assert server.cli("verify", "--all").returncode == 0


@pytest.fixture
def site():
    with Site() as service:
        yield service


def test_no_path_sends_a_write_or_waits_even_across_a_crash(serve, model, tools, site):
    server = serve(mcp_servers={"shop": stand_in()}, policy_ceiling={"allow_hosts": [site.host]})
    tools.handlers["lookup"] = lambda exchange: exchange.respond(len(tools.received("lookup")))
    clerks = model.task(by_prompt(*(f"final_answer(charge(lookup() + {n}))" for n in (10, 20))))
    every_path = f"""{FETCH}
first = lookup()
charge(n)
fetch({site.url!r} + '/pay'), fetch({site.url!r} + '/pay', b'cents=%d' % n)
pay(cents=n), ask_user('Is %d right?' % n)
clerk({clerks!r})
"""
    refused = "for call in (about, upsert, peek):\n try: call()\n except ToolError: pass\n"
    gate = Gate(by_prompt("final_answer([first, lookup()])", "final_answer([first, lookup()])"))
    gate.first.acquire()
    task = model.task(
        by_prompt(f"n = 1\n{every_path}", f"n = 2\n{every_path}{refused}lookup(key='new')"), gate
    )
    clerk = {"name": "clerk", "tools": ["charge", "lookup"]}
    agent = {
        "tools": ["charge", "upsert", "lookup", "about", "ask_user"],
        "caller_tools": [{"name": "pay"}, {"name": "peek", "effect": "read"}],
        "agents": [clerk],
        "policy": {"allow_hosts": [site.host]},
    }
    run = server.run(task=task, agent=agent)
    while run["waiting"]:
        run = server.decide(run, "answer", answer="yes")
    assert (answer(run), charged(tools)) == ([1, 3], [1, 12])

    gate.first.release()
    changed = {
        "instructions": FEE,
        "agents": [clerk | {"instructions": FEE}],
        "policy": {"approval": "writes"},
    }
    trial = server.post(f"/v1/runs/{run['id']}/fork", {"trial": True, "agent": changed}, 201)
    gate.wait()
    crash(server)
    gate.open()
    assert answer(server.wait(trial)) == [1, 3]
    comparison, changes = compared(server, trial)
    assert changes == [
        ("changed", "charge"),
        ("changed", site.url),
        ("changed", "pay"),
        ("added", "about"),
        ("added", "upsert"),
        ("changed", "charge"),
    ]
    assert comparison["differences"][-1]["differences"] == {"cents": {"earlier": 12, "now": 22}}
    assert comparison["reads"] == {"recorded": 5, "live": 1, "withheld": 1}
    assert (charged(tools), tools.received("upsert"), len(site.requests)) == ([1, 12], [], 2)
    assert "run.waiting" not in json.dumps(server.events(trial))

    # Code that would need approval runs, but reaches nothing.
    code = "charge(1)\ntry: lookup(key='newer')\nexcept ToolError as e: final_answer(e.code)"
    unapproved = {"policy": {"approval": "every_step"}}
    assert answer(server.fork(run, trial=True, code=code, agent=unapproved)) == "rejected"
    assert len(tools.received("lookup")) == 4

    # A write that the guard would answer from a record is not a second one.
    paid = server.run(task=model.task(block("charge(7)\nfinal_answer(1)")), agent=agent)
    model.scripts[paid["task"]] = [block("charge(7)\n1 / 0"), block("charge(7)\nfinal_answer(1)")]
    assert compared(server, server.fork(paid, trial=True))[1] == []
    twice = server.fork(paid, trial=True, code="charge(7), charge(7)\nfinal_answer(1)")
    assert compared(server, twice)[1] == [("added", "charge")]
