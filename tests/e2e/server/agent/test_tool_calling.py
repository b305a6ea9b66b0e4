import json
import threading

import pytest

from tests.support.calling import calls, final

pytestmark = pytest.mark.shared_server

AGENT = {"style": "tool_calling", "tools": ["charge", "lookup"]}


def results(model, task):
    return [m["content"] for m in model.conversations(task)[-1] if m["role"] == "tool"]


def test_calls_go_through_the_broker_and_replay(server, model, tools):
    note = 'say "hi"\n\\ ☃ \U0001f600 \0'
    task = model.task(
        calls(("charge", {"cents": 2**60, "note": note}), text="Paying."), final([1, None])
    )
    run = server.run(task=task, agent=AGENT)

    assert run["answer"] == [1, None]
    assert [r.json for r in tools.received("charge")] == [{"cents": 2**60, "note": note}]
    assert json.loads(results(model, task)[0])["receipt"] == 1
    offered = [tool["function"]["name"] for tool in model.requests[0].json["tools"]]
    assert offered == ["charge", "lookup", "final_answer"]
    assert server.steps(run)[0]["preview"]["tools"] == ["charge"]
    assert server.replay(run)["replay"]["verdict"] == "identical"
    assert server.fork(run, from_step=1)["answer"] == [1, None]
    assert len(tools.received("charge")) == 1


def test_one_bad_call_loses_no_other_result(server, model, tools):
    reply = calls(
        ("final_answer", {"answer": "too early"}),
        ("lookup", ""),
        ("missing", {}),
        ("charge", '{"cents": '),
        ("charge", {"cents": "five"}),
        ("charge", "[1]"),
        ("charge", json.dumps(json.dumps({"cents": 5}))),
    )
    task = model.task(reply, final("done"))
    assert server.run(task=task, agent=AGENT)["answer"] == "done"

    wanted = [
        "receipt",
        "no tool named missing",
        "not valid JSON",
        "cents",
        "object",
        "receipt",
        "Not given",
    ]
    for result, part in zip(results(model, task), wanted, strict=True):
        assert part in result
    assert [r.json for r in tools.received("charge")] == [{"cents": 5}]


def test_reads_run_at_once_and_writes_in_order(server, model, tools):
    together = threading.Barrier(3, timeout=60)
    tools.handlers["lookup"] = lambda exchange: exchange.respond(together.wait() >= 0)
    task = model.task(
        calls(*(("lookup", {"key": n}) for n in range(3))),
        calls(*(("charge", {"cents": n}) for n in range(5)), ("final_answer", {"answer": 0})),
    )
    assert server.run(task=task, agent=AGENT)["answer"] == 0
    assert results(model, task) == ["true"] * 3
    assert [r.json["cents"] for r in tools.received("charge")] == list(range(5))


def test_a_huge_result_is_shortened_and_spares_the_others(server, model, tools):
    tools.handlers["lookup"] = lambda exchange: exchange.respond("\x01" * 500_000)
    task = model.task(calls(("lookup", {}), ("charge", {"cents": 1})), final(0))
    server.run(task=task, agent=AGENT)
    large, small = results(model, task)
    assert len(large) < 30_000 and json.loads(small)["receipt"] == 1


@pytest.mark.parametrize(
    "text", ["Paris.", 'It is {"name": "Paris"}', "Use:\n```python\nprint(1)\n```\nOutput: 1"]
)
def test_plain_text_is_an_answer(server, model, text):
    assert server.run(task=model.task("", text), agent=AGENT)["answer"] == text


@pytest.mark.parametrize(
    "spelling",
    [
        '<tool_call>{"name": "charge", "arguments": {"cents": 5, "note": "}"}}</tool_call>',
        'I pay.\n```json\n{"name": "charge", "parameters": {"cents": 5, "note": "}"}}\n```',
        '<think>{"name": "charge", "arguments": {"cents": 9}}</think><tool_call>\n'
        '{"function": {"name": "charge", "arguments": "{\\"cents\\": 5, \\"note\\": \\"}\\"}"}}',
    ],
)
def test_a_model_without_native_calls_writes_them_as_text(serve, model, tools, spelling):
    server = serve(models={"default": model.config(native_tools=False)})
    broken = '<tool_call>{"name": "charge", "arguments": {cents: 1}}</tool_call>'
    last = '<tool_call>{"name": "final_answer", "arguments": {"answer": 7}}</tool_call>'
    task = model.task(broken, spelling, last)

    assert server.run(task=task, agent=AGENT)["answer"] == 7
    assert [r.json for r in tools.received("charge")] == [{"cents": 5, "note": "}"}]
    messages = model.conversations(task)[-1]
    assert "tools" not in model.requests[-1].json and '"name":"charge"' in messages[0]["content"]
    assert "not valid JSON" in messages[3]["content"] and "receipt" in messages[5]["content"]


def test_a_refused_answer_goes_back_with_the_other_results(server, model):
    schema = {"$ref": "#/$defs/N", "$defs": {"N": {"type": "integer"}}}
    task = model.task(
        calls(("charge", {"cents": 1}), ("final_answer", {"answer": "x"})), "41", final(42)
    )
    agent = AGENT | {"answer_schema": schema, "answer_checks": ["assert answer != 41, 'too small'"]}

    assert server.run(task=task, agent=agent)["answer"] == 42
    paid, refusal = results(model, task)
    assert "receipt" in paid and "not accepted" in refusal
    assert "too small" in model.conversations(task)[-1][-1]["content"]
    assert model.requests[0].json["tools"][-1]["function"]["parameters"]["$defs"] == schema["$defs"]


@pytest.mark.parametrize(
    "last",
    [
        calls(("final_answer", {"answer": 7}), text="Here it is."),
        '<tool_call>{"name": "final_answer", "arguments": {"answer": 7}}</tool_call>',
    ],
    ids=["native", "text"],
)
def test_a_best_effort_answer_may_come_as_a_call(server, model, last):
    agent = {"style": "tool_calling", "tools": ["lookup"], "best_effort_answer": True}
    run = server.run(task=model.task(calls(("lookup", {})), last), agent=agent | {"max_steps": 1})
    assert (run["error"]["code"], run["answer"]) == ("max_steps", 7)


def test_a_stray_brace_hides_no_call(server, model):
    reply = 'It ends in {. <tool_call>{"name": "final_answer", "arguments": {"answer": 7}}'
    assert server.run(task=model.task(reply), agent={"style": "tool_calling"})["answer"] == 7


def test_calls_in_text_are_made_or_sent_back_and_never_the_answer(server, model, tools):
    task = model.task(
        "<think>Only thought.</think>",
        '{"name": "charge", "parameters": {"cents": 1}',
        "I pay.\n<function=charge><parameter=cents>\n2\n</parameter><parameter=note>3</parameter>"
        '</function>\n<tool_response>9</tool_response>\nfinal_answer{"answer": 9}',
        '[TOOL_CALLS]charge[ARGS]{"cents": "4"}',
        '<think>\n</think>\n```json\n{"paid": 6}',
    )
    run = server.run(task=task, agent=AGENT | {"answer_schema": {"type": "object"}})

    assert run["answer"] == {"paid": 6}
    assert [r.json for r in tools.received("charge")] == [{"cents": 2, "note": "3"}, {"cents": 4}]
    assert "was not made" in results(model, task)[0]
    assert "tool_response" not in json.dumps(model.conversations(task)[-1])
    assert server.replay(run)["replay"]["verdict"] == "identical"


def test_a_call_that_succeeded_before_a_cancel_keeps_its_result(server, model):
    paid = [("charge", {"cents": "five"}), ("charge", {"cents": 5}), ("charge", {"cents": "5"})]
    task = model.task(calls(*paid, ("ask_user", {"question": "More?"})), "Done.")
    run = server.cancel(server.run(task=task, agent=AGENT | {"tools": ["charge", "ask_user"]}))
    server.post(f"/v1/runs/{run['id']}/follow_up?wait=60", {"task": "And?"}, 201)

    bad, first, second, asked = results(model, task)
    assert [json.loads(result)["receipt"] for result in (first, second)] == [1, 2]
    assert bad.startswith("Error") and "cancelled" in asked


@pytest.mark.parametrize("last", ["<think>Perhaps 7", '<tool_call>{"name": "lookup"}'])
def test_a_best_effort_answer_is_not_reasoning_or_a_call(server, model, last):
    agent = AGENT | {"best_effort_answer": True, "max_steps": 1}
    assert server.run(task=model.task(calls(("lookup", {})), last), agent=agent)["answer"] is None


@pytest.mark.parametrize(
    ("text", "reason", "told"),
    [
        ("Let me charge that.", "tool_calls", "before any call arrived"),
        ("Let me charge that.", "pause_turn", "before any call arrived"),
        ("name: charge\narguments:\n  cents: 5", "stop", "The call was not made"),
    ],
)
def test_a_call_that_was_meant_is_no_answer(server, model, tools, text, reason, told):
    def meant(exchange):
        exchange.say(text, reason)

    task = model.task(meant, calls(("charge", {"cents": 5})), "Paid.")
    assert server.run(task=task, agent=AGENT)["answer"] == "Paid."
    assert told in json.dumps(model.conversations(task)[1][-1])
    assert len(tools.received("charge")) == 1
    last_try = server.run(
        task=model.task(meant), agent=AGENT | {"max_steps": 1, "best_effort_answer": True}
    )
    assert (last_try["status"], last_try["answer"]) == ("failed", None)
