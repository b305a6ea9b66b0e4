"""No failure of a sub-agent, or of the step that called it, repeats or loses a write."""

import pytest

from tests.support.durability import answer, charged, failure, reason
from tests.support.exports import export_of
from tests.support.rows import accept_events, refuse_events
from tests.support.server import eventually
from tests.support.services import block

MANAGER = {"tools": ["charge"], "agents": [{"name": "clerk", "tools": ["charge"]}]}
DIE = "import os; os._exit(1)"


def paying(model, arguments):
    return model.task(block(f"final_answer(charge({arguments})['receipt'])"))


def waiting_run(server):
    return eventually(lambda: server.items("/v1/runs?status=waiting"), 20)[0]


def managing(server, model, *steps):
    return server.submit(task=model.task(*map(block, steps)), agent=MANAGER)


@pytest.mark.parametrize("ending", ["fail", "cancel"])
def test_a_childs_doubt_never_reaches_its_parents_code(server, model, tools, ending):
    tools.handlers["charge"] = lambda exchange: exchange.hang_up()
    code = f"try: clerk('{paying(model, 5)}')\nexcept ToolError: charge(5)"
    run = server.submit(script=[code], agent=MANAGER)
    child = waiting_run(server)
    server.decide(child, "fail") if ending == "fail" else server.cancel(child)

    assert failure(server.wait(run)) == "effect_in_doubt" and charged(tools) == [5]


def test_a_failed_child_says_what_it_wrote_to(server, model):
    clerk = {"name": "clerk", "tools": ["charge"], "max_steps": 1}
    task = model.task(block("charge(5)"))
    run = server.script(f"clerk('{task}')", tools=["charge"], agents=[clerk])
    assert run["error"]["message"].endswith("It had already written to: charge")


def test_the_writes_of_a_killed_steps_child_are_guarded(server, model, tools):
    same = paying(model, 5)
    steps = [f"clerk('{same}')\n{DIE}", "charge(6)", f"final_answer(clerk('{same}'))"]
    run = server.wait(managing(server, model, *steps))
    assert (reason(run), run["waiting"]["step"], charged(tools)) == ("approval", 2, [5])
    assert (answer(server.decide(run, "reject")), charged(tools)) == (1, [5])


def test_a_child_is_guarded_against_its_parents_killed_step(server, model, tools):
    both = f"final_answer([clerk('{paying(model, 6)}'), clerk('{paying(model, 5)}')])"
    run = managing(server, model, f"charge(5)\n{DIE}", both)
    child = waiting_run(server)
    assert child["waiting"]["arguments"] == {"cents": 6} and charged(tools) == [5]
    server.decide(child, "approve")
    assert (answer(server.wait(run)), charged(tools)) == ([2, 1], [5, 6])


def test_a_killed_step_that_wrote_nothing_holds_up_no_child(server, model):
    task = paying(model, 5)
    run = managing(server, model, "charge(5)", DIE, f"final_answer(clerk('{task}'))")
    assert answer(server.get(f"/v1/runs/{run['id']}?wait=20")) == 2


def test_a_child_waits_for_approval_across_a_stop_and_a_crash(serve, model, tools):
    server = serve(max_active_runs=1)
    agent = MANAGER | {"policy": {"approval": "writes"}}
    run = server.submit(script=[f"final_answer(clerk('{paying(model, 5)}'))"], agent=agent)
    child = waiting_run(server)
    for halt in (server.stop, server.kill):
        halt()
        server.start()
    server.decide(child, "approve")
    assert answer(server.wait(run)) == 1 and charged(tools) == [5]


def test_a_fork_of_an_imported_parent_repeats_no_write_of_its_child(serve, model, tools):
    first, second, third = serve(), serve(), serve()
    run = first.script(f"final_answer(clerk('{paying(model, 5)}'))", **MANAGER)
    child = {"id": first.calls(run)[0]["child"]}

    second.post("/v1/imports", export_of(first, run), 201)
    assert second.replay(run)["replay"]["verdict"] == "identical"
    second.post(f"/v1/runs/{run['id']}/fork", {}, 201)
    assert reason(waiting_run(second)) == "approval"

    for member in (child, run):
        third.post("/v1/imports", export_of(first, member), 201)
    assert answer(third.fork(run)) == 1 and charged(tools) == [5]


# The commits of a call to a sub-agent, in order, each by an event in it.
COMMITS = [
    "NEW.type = 'call.delegated'",
    "NEW.type = 'run.created' AND NEW.data LIKE '%\"kind\":\"child\"%'",
    "NEW.type = 'call.sent'",
    "NEW.type = 'run.finished'",
    "NEW.type = 'call.finished' AND NEW.data LIKE '%\"child\"%'",
    "NEW.type = 'run.finished'",
]


def test_a_crash_before_each_commit_of_a_sub_agents_call(serve, model, tools):
    server = serve(max_active_runs=1)
    run = None
    for condition in COMMITS:
        server.kill()
        refuse_events(server, condition)
        seen = len(server.log)
        server.start()
        code = f"final_answer(clerk('{paying(model, 5)}'))"
        run = run or server.submit(script=[code], agent=MANAGER)
        # A run's first commit is refused without a word in the log.
        if "run.created" in condition:
            eventually(lambda run=run: any(call["child"] for call in server.calls(run)))
        else:
            eventually(lambda seen=seen: "cannot commit" in server.log[seen:], 30)
    server.kill()
    accept_events(server)
    server.start()

    assert answer(server.wait(run)) == 1 and charged(tools) == [5]
    assert len(server.items("/v1/runs")) == 2
