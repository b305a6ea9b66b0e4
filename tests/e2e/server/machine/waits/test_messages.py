"""Messages to a run's model."""

import json

import pytest

from tests.support.access import refusal
from tests.support.calling import calls, final
from tests.support.durability import Gate, answer, charged, failure, reason
from tests.support.server import PATIENCE, eventually
from tests.support.services import block
from tests.support.waiting import PATIENT, WAITS, message, parked, post, show

pytestmark = pytest.mark.shared_server


def told(model, task, text):
    """How often the model's last request says that."""
    return json.dumps(model.conversations(task)[-1]).count(text)


def test_a_task_does_not_succeed_with_a_message_unread_even_on_its_last_step(server, model):
    gate = Gate.saying(block("final_answer('Monday')"))
    task = model.task(gate, block("final_answer('Friday')"))
    run = server.submit(task=task, agent={"max_steps": 1})
    gate.wait()
    for text, key in ("Make it Friday", "1"), ("Make it Friday", "1"), ("Thanks", None):
        unread = message(server, run, text, key)["unread_messages"]
    assert [(each["text"], each["author"]) for each in unread] == [
        ("Make it Friday", "admin"),
        ("Thanks", "admin"),
    ]
    gate.open()

    run = server.wait(run)
    assert answer(run) == "Friday" and "unread_messages" not in run
    last = model.conversations(task)[-1][-1]["content"]
    assert last.index("not been delivered") < last.index("Make it Friday") < last.index("Thanks")
    assert told(model, task, "Make it Friday") == 1 and "Thanks" in server.steps(run)[1]["message"]
    assert refusal(post(server, run, "messages", {"text": "More"})) == (409, "run_ended")
    assert server.replay(run)["replay"]["verdict"] == "identical"

    # Every later run of the family has heard it, once.
    for body in {"from_step": 2}, {"from_step": 2, "message": "Other"}, {"from_step": 1}:
        fork = server.fork(run, agent={"max_steps": 2}, **body)
        assert fork["status"] == "succeeded" and told(model, task, "Make it Friday") == 1
    server.post(f"/v1/runs/{run['id']}/follow_up?wait={PATIENCE}", {"task": "On."}, 201)
    assert told(model, task, "Make it Friday") == 1


def test_a_run_that_ends_otherwise_lists_them_and_only_so_many_are_held(server, model):
    run = server.run(task=model.task(block("wait_for_signal('a')")), agent=PATIENT)
    for body in {}, {"text": " "}, {"text": "x" * 65537}, {"text": "a", "interrupt": "yes"}:
        assert post(server, run, "messages", body).status == 400
    for _ in range(3):
        assert message(server, run, "x" * 65536)["waiting"] == run["waiting"]
    assert refusal(post(server, run, "messages", {"text": "x" * 65536})) == (409, "mailbox_full")
    assert len(server.cancel(run)["unread_messages"]) == 3


def test_an_interrupt_raises_once_in_each_thread_even_if_it_comes_early(server, model, tools):
    code = """from concurrent.futures import ThreadPoolExecutor
def attempt(wait, *arguments):
    try: wait(*arguments)
    except ToolError as error: return error.code
with ThreadPoolExecutor() as pool:
    print(*pool.map(attempt, [sleep, wait_for_signal], [86400, 'a']))
print(attempt(sleep, 86400), attempt(sleep, 0.01))"""
    task = model.task(block(code), block("final_answer(sleep(0.01))"))
    run = server.run(task=task, agent=PATIENT)
    assert reason(run) == "signal"
    message(server, run, "Stop waiting", interrupt=True)
    assert answer(server.wait(run)) is None and told(model, task, "Stop waiting") == 1
    assert server.steps(run)[0]["stdout"] == "interrupted interrupted\ninterrupted None\n"


def test_what_was_to_follow_an_interrupted_wait_is_not_done_nor_by_a_retry(server, model, tools):
    task = model.task(calls(("sleep", {"seconds": 86400}), ("charge", {"cents": 1})), final("off"))
    agent = {"tools": WAITS, "style": "tool_calling", "max_steps": 1}
    run = server.submit(task=task, agent=agent)
    parked(server, run, "sleep")
    message(server, run, "Do not charge", interrupt=True)
    assert failure(server.wait(run)) == "max_steps"
    assert show(server, run)["unread_messages"][0]["text"] == "Do not charge"

    body = {"agent": {"max_steps": 2}}
    retry = server.post(f"/v1/runs/{run['id']}/retry?wait={PATIENCE}", body, 201)
    assert answer(retry) == "off" and charged(tools) == []
    assert told(model, task, "Do not charge") == told(model, task, "Not made") == 1


def test_an_interrupt_reaches_the_sub_agent_that_sleeps_and_is_read_once(server, model, tools):
    reminding = model.task(block("sleep(86400)\ncharge(1)"), block("final_answer('not sent')"))
    task = model.task(block(f"said = helper({reminding!r})"), block("final_answer(said)"))
    run = server.submit(task=task, agent=PATIENT | {"agents": [{"name": "helper", "tools": WAITS}]})
    (child,) = eventually(lambda: server.get(f"/v1/runs?kind=child&family={run['id']}")["data"])
    parked(server, child, "sleep")
    message(server, run, "For the parent")
    message(server, run, "They have paid", interrupt=True)

    assert answer(server.wait(run)) == "not sent" and charged(tools) == []
    assert told(model, task, "They have paid") == told(model, reminding, "They have paid") == 1
    assert (told(model, task, "For the parent"), told(model, reminding, "For the parent")) == (1, 0)
    assert server.replay(run)["replay"]["verdict"] == "identical"


def test_rules_trust_a_message_as_they_do_the_task(server, model, tools):
    rule = {"name": "known", "tool": "charge", "action": "deny"}
    rule["unless_from"] = {"argument": "note", "sources": ["task"]}
    attempt = "try: charge(1, note='DE44500105')\nexcept ToolError: wait_for_signal('word')"
    task = model.task(
        block(attempt), block("final_answer(charge(2, note='DE44500105')['receipt'])")
    )
    run = server.run(task=task, agent=PATIENT | {"rules": [rule]})
    message(server, run, "The account is DE44500105", interrupt=True)
    assert answer(server.wait(run)) == 1 and charged(tools) == [2]
