"""POST /v1/runs/{id}/retry, with the forecast of each case."""

import pytest

from tests.support.calling import calls
from tests.support.durability import answer, failure
from tests.support.pages import Visitor
from tests.support.server import PATIENCE
from tests.support.services import block
from tests.support.shop import GRANTS, Shop, counts, fates, retry, settled


@pytest.fixture
def shop(model, tools):
    return Shop(model, tools)


@pytest.fixture
def server(serve, shop):
    return serve(**shop.settings())


def forecast(server, run):
    return fates(server.post("/v1/retries?dry_run=true", {"runs": [run["id"]]}))


def refusal(server, run, **body):
    problem = server.post(f"/v1/runs/{run['id']}/retry", body, 409)
    return problem["code"], problem["detail"]


def test_it_runs_the_recorded_code_once_and_sends_only_what_was_refused(server, shop, model):
    task = shop.task("x = 1", "refund('a')\nmail('a')", "mail('a')")
    polite = server.run(task=task, agent=GRANTS)
    script = server.script("refund('b')\nmail('b')", "mail('b2')", **GRANTS)
    assert (answer(polite), failure(script)) == ("Sorry", "exception")
    job = model.task(calls(("mail", {"order": "c"})), "Over.")
    caller = server.run(task=job, agent=GRANTS | {"style": "tool_calling"})
    again = retry(server, script)
    assert failure(again) == "exception"
    # Looking into a failure does not hold its retry up.
    for run in (
        server.replay(script),
        server.fork(script, writes="deny"),
        server.fork(script, trial=True),
    ):
        assert refusal(server, run)[0] == "cannot_retry"
    assert server.post(f"/v1/runs/{polite['id']}/retry", {"code": "1"}, 400)["field"] == "code"
    assert forecast(server, polite) == forecast(server, again) == (1, 1, 0)

    shop.down = False
    model.scripts[task] = [block("final_answer('Done')")]
    asked = len(model.requests)
    mended = retry(server, polite)
    assert answer(mended) == "Done" and len(model.requests) == asked + 1
    assert mended["fork"] == {"of": polite["id"], "from_step": 2, "writes": None, "retry": True}
    assert retry(server, polite)["id"] == mended["id"]
    assert refusal(server, polite, agent={"max_steps": 9})[0] == "already_retried"
    assert refusal(server, mended)[0] == "nothing_to_retry"
    assert server.replay(mended)["replay"]["verdict"] == "identical"
    # The last step has never run, and its write is sent too.
    assert answer(retry(server, again)) == "sent"
    assert answer(retry(server, caller)) == "Over."
    refused, accepted = (messages[2:] for messages in model.conversations(job)[1:])
    assert accepted[0] == refused[0] and accepted[1]["role"] == "tool"
    assert "sent" in accepted[1]["content"]
    assert (shop.refunds, shop.mails) == (["a", "b"], ["a", "b", "b2", "c"])


def test_it_asks_before_a_write_that_may_not_be_wanted(server, shop):
    first = "pay('{}', 'first card')"
    fallback = f"try:\n    {first}\nexcept Exception:\n    refund('{{}}')"
    later_step = shop.task(first.format("a"), "pay('a', 'second card')")
    superseded = [
        server.run(task=later_step, agent=GRANTS),
        server.script(fallback.format("b", "b"), **GRANTS),
        by_hand := server.script(first.format("c"), **GRANTS),
    ]
    server.fork(by_hand, code="pay('c', 'second card')\n1 / 0")
    held = server.script("pay('d', 'cash')", **GRANTS, policy={"approval": "writes"})
    rejected = server.decide(held, "reject")
    reworded = server.script("import time\nrefund('e', time.time_ns())\nmail('e')", **GRANTS)
    shop.declined, shop.down = set(), False

    for run in superseded:
        assert forecast(server, run)[1:] == (0, 1)
        waiting = retry(server, run)["waiting"]
        assert (waiting["cause"], waiting["earlier"]["outcome"]) == ("superseded", "done")
    # Nor does a retry of that retry forget.
    cancelled = server.cancel(retry(server, by_hand))
    assert retry(server, cancelled)["waiting"]["cause"] == "superseded"
    lenient = retry(server, rejected, agent={"policy": {"approval": "never"}})
    assert lenient["waiting"]["cause"] == "stopped_before"
    changed = retry(server, reworded)
    assert (
        changed["waiting"]["cause"] == "unaccounted" and "how" in changed["waiting"]["differences"]
    )
    assert answer(server.decide(changed, "same")) == "sent"
    assert answer(server.decide(lenient, "approve")) == "paid"
    assert shop.paid == [("a", "second card"), ("c", "second card"), ("d", "cash")]
    assert (shop.refunds, shop.mails) == (["b", "e"], ["e"])


def test_rules_bind_retries_and_their_forecast_but_not_a_trials_writes(server, shop, tools):
    def rule(name, tool, action, **conditions):
        return {"name": name, "tool": tool, "action": action} | conditions

    plain = [server.script(f"refund('{n}')\nmail('{n}')", **GRANTS) for n in "abc"]
    each = rule("each", ["refund", "mail"], "ask", total={"over": 2, "per": "run"})
    denied = server.script("pay('d', 'cash')", **GRANTS, rules=[rule("no", "pay", "deny")])
    held = server.script("pay('e', 'cash')", **GRANTS, rules=[rule("hm", "pay", "ask")])
    rejected = server.decide(held, "reject")
    kept = server.script("refund('f')", "refund('g')\nmail('f')", **GRANTS, rules=[each])
    kept = server.decide(kept, "approve")
    shop.down = False

    sent = len(tools.requests)
    trial = server.fork(rejected, trial=True, code="pay('e', 'card')")
    assert trial["status"] == "failed" and len(tools.requests) == sent
    assert forecast(server, kept) == (2, 0, 1) and retry(server, kept)["waiting"]["cause"] == "rule"
    assert "0 sent, 0 asked, 1 denied" in server.cli("retry", denied["id"], "--dry-run").stdout
    assert "1 denied" in Visitor(server).sign_in().open(f"/retries/new?run={denied['id']}").text
    assert retry(server, denied)["cause"] == "pay: rule_denied"
    assert forecast(server, rejected) == (0, 0, 1)
    assert retry(server, rejected)["waiting"]["cause"] == "stopped_before"

    two = rule("two", "mail", "deny", total={"over": 2, "per": "project"})
    body = {"runs": [run["id"] for run in plain], "agent": {"rules": [two]}, "rate": 1000}
    batch = settled(server, server.post("/v1/retries", body, 201))
    assert (*fates(batch["forecast"]), batch["forecast"]["denied"]) == (3, 2, 0, 1)
    assert counts(batch) == {"succeeded": 2, "failed": 1}
    assert (len(shop.mails), shop.paid) == (2, [])


def test_a_sub_agents_failure_an_earlier_turns_and_a_write_in_doubt(server, shop, tools):
    job = shop.task("refund('a')\nmail('a')")
    clerk = {"name": "clerk", "description": "Refunds."} | GRANTS
    manager = server.script(f"clerk({job!r})", agents=[clerk], **GRANTS)
    child = {"id": server.calls(manager)[0]["child"]}

    turn = server.run(task=shop.task("refund('b')\nmail('b')"), agent=GRANTS)
    path = f"/v1/runs/{turn['id']}/follow_up?wait={PATIENCE}"
    next_turn = server.post(path, {"task": "Thanks."}, 201)

    for name in ("pay", "mail"):
        tools.handlers[name] = lambda exchange: exchange.respond("busy", 503)
    unsure, safe = (server.script(code, **GRANTS) for code in ("pay('c', 'cash')", "mail('d')"))
    replaced = server.run(task=shop.task("mail('e')", "refund('e')"), agent=GRANTS)
    tools.handlers |= {"pay": shop.pay, "mail": shop.mail}
    shop.down = False

    code, message = refusal(server, child)
    assert code == "cannot_retry" and manager["id"] in message
    assert forecast(server, manager) == (1, 1, 0) and answer(retry(server, manager)) == "Done"

    code, message = refusal(server, next_turn)
    assert code == "nothing_to_retry" and "earlier turn" in message
    assert forecast(server, turn) == (1, 1, 0) and answer(retry(server, turn)) == "Done"

    assert (forecast(server, unsure), forecast(server, safe)) == ((0, 0, 1), (0, 1, 0))
    doubt = retry(server, unsure)
    assert doubt["waiting"]["cause"] == "unknown_outcome"
    assert answer(server.decide(doubt, "happened", result="found")) == "found"
    assert answer(retry(server, safe)) == "sent"
    assert shop.delivered[server.calls(safe)[0]["effect_id"]] == "d"
    assert forecast(server, replaced) == (1, 0, 1)
    assert retry(server, replaced)["waiting"]["cause"] == "unknown_outcome"
    assert (shop.refunds, shop.mails, shop.paid) == (["a", "b", "e"], ["a", "b", "d"], [])
