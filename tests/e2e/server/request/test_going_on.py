"""Follow-ups and forks of runs that ended badly, or go on with another model, style or server."""

import json

import pytest

from tests.support.calling import calls, final
from tests.support.durability import Gate, answer, charged, failure, reason
from tests.support.exports import Export, Signer, export_of
from tests.support.providers import Provider, Reply
from tests.support.services import block

pytestmark = pytest.mark.shared_server

PAYING = {"tools": ["charge"]}


def follow_up(server, run, task="Go on.", **body):
    return server.post(f"/v1/runs/{run['id']}/follow_up?wait=120", {"task": task} | body, 201)


def test_a_follow_up_of_a_failed_run_sees_its_last_step(server, model):
    task = model.task(block("x = 6; print('seen')"), block("final_answer(x)"))
    run = server.run(task=task, agent={"max_steps": 1})
    assert failure(run) == "max_steps" and answer(follow_up(server, run)) == 6
    assert "seen" in model.conversations(task)[-1][-1]["content"]


def test_a_follow_up_of_a_cancelled_run_repeats_no_write(server, model, tools):
    gate = tools.handlers["lookup"] = Gate()
    task = model.task(block("charge(5); lookup()"), block("charge(6)\nfinal_answer(charge(5))"))
    run = server.submit(task=task, agent={"tools": ["charge", "lookup"]})
    gate.wait()
    server.cancel(run)
    gate.open()
    turn = follow_up(server, run)
    assert reason(turn) == "approval" and charged(tools) == [5]
    assert answer(server.decide(turn, "approve"))["receipt"] == 1 and charged(tools) == [5, 6]


def test_two_follow_ups_of_one_run_each_make_their_writes(server, model, tools):
    steps = ["import os; os._exit(1)", "final_answer(0)", "final_answer(charge(5)['receipt'])"]
    run = server.run(task=model.task(*map(block, steps)), agent=PAYING)
    assert [answer(follow_up(server, run)) for _ in range(2)] == [1, 2]
    denied = follow_up(server, server.fork(run, writes="deny"), agent={"max_steps": 1})
    assert server.calls(denied)[0]["status"] == "denied"


def test_a_forks_message_keeps_a_follow_ups_task_when_there_was_no_step(server, model):
    task = model.task(lambda exchange: exchange.respond({"error": "No."}, 400))
    server.fork(follow_up(server, server.run(task=task), "Second."), message="Carefully.")
    assert model.conversations(task)[-1][-1]["content"].endswith("Second.\n\nCarefully.")


def test_a_fork_uses_its_new_task_template(server, model):
    task = model.task(block("final_answer(1)"))
    server.fork(server.run(task=task), agent={"prompts": {"task": "Please: {task}"}})
    assert model.conversations(task)[-1][1]["content"] == f"Please: {task}"


def test_a_follow_up_of_a_tool_calling_run_answers_every_call(server, model):
    task = model.task(calls(("lookup", {"key": 1})), final(1), final(2))
    run = server.run(task=task, agent={"style": "tool_calling", "tools": ["lookup"]})
    assert answer(follow_up(server, run)) == 2
    roles = [message["role"] for message in model.conversations(task)[-1]]
    assert roles == ["system", "user", "assistant", "tool", "assistant", "tool", "user"]


@pytest.mark.parametrize("kinds", [("anthropic", "openai"), ("openai", "anthropic")])
def test_a_fork_changes_provider_and_style_in_mid_conversation(serve, tools, kinds):
    look = Reply("Looking.", [("call.1", "lookup", '{"key": 1}')], thinks=True)
    done = Reply(calls=[("end", "final_answer", '{"answer": 1}')])
    with (
        Provider(look, look, done) as first,
        Provider(done, Reply(block("final_answer(2)")), done) as second,
    ):
        models = {"default": first.config(kinds[0]), "other": second.config(kinds[1])}
        server = serve(models=models)
        run = server.run(task="Look.", agent={"style": "tool_calling", "tools": ["lookup"]})
        assert answer(server.fork(run, agent={"model": "other"})) == 1
        coded = server.fork(run, agent={"model": "other", "style": "code"})
        back = server.fork(coded, from_step=4, agent={"style": "tool_calling"})

    assert (answer(coded), answer(back), len(tools.received("lookup"))) == (2, 1, 2)
    native, as_code, _ = (request.json for request in second.requests)
    said = json.dumps(native)
    assert "signature" not in said and "receipt" in said
    if kinds[1] == "anthropic":
        parts = [part for message in native["messages"] for part in message["content"]]
        ids = [part["id"] for part in parts if part["type"] == "tool_use"]
        assert ids == [part["tool_use_id"] for part in parts if part["type"] == "tool_result"]
        assert len(set(ids)) == 2 and "." not in "".join(ids)
    assert "tools" not in as_code and "receipt" in json.dumps(as_code)
    assert {message["role"] for message in as_code["messages"]} <= {"system", "user", "assistant"}


def test_follow_ups_and_interactive_runs_go_on_after_an_import(serve, model, tools):
    first, second = serve(), serve()
    paying = block("paid.append(charge(5)['receipt'])\nfinal_answer(paid)")
    run = first.run(task=model.task(paying), variables={"paid": []}, agent=PAYING)
    later = follow_up(first, run)
    session = first.decide(first.decide(first.run(interactive=True), "run", code="x = 2"), "finish")
    unused = first.decide(first.run(interactive=True), "finish")

    for exported in (later, session, unused):
        second.post("/v1/imports", export_of(first, exported), 201)
        assert second.replay(exported)["replay"]["verdict"] == "identical"
    assert answer(second.fork(later)) == [1, 2]
    assert answer(follow_up(second, later)) == [1, 2, 3]
    assert second.steps(second.fork(session, from_step=2, code="x * 3"))[1]["result"] == 6


def test_an_import_cannot_send_a_provider_to_fetch_an_image(server, model, tmp_path):
    run = server.run(task=model.task(block("final_answer(1)")))
    export = Export.parse(export_of(server, run)).renamed()
    export.first("run.created")["images"] = [f"{model.url}/a.png"]
    refused = server.request("POST", "/v1/imports", export.write(Signer(tmp_path)))
    assert refused.json.get("code") == "invalid_export" and b"image 1" in refused.body
