"""What shapes a task's conversation: prompts, plans, answers, images, follow-ups and budgets."""

import base64
import json

import pytest

from tests.support.services import block

pytestmark = pytest.mark.shared_server

PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)
PNG_URL = "data:image/png;base64," + base64.b64encode(PNG).decode()
PRICE = {"input": 1000, "output": 10000}  # $0.20 for each scripted reply.


def last_words(exchange):
    return json.dumps(exchange.received.json["messages"][-1]["content"])


def either(marker, first, otherwise):
    """A reply that depends on whether the last message ends with `marker`."""
    return lambda e: e.say(first if last_words(e).endswith(f'{marker}"') else otherwise)


def test_templates_wrap_the_usual_prompts(server, model):
    task = model.task(block("final_answer(1)"))
    prompts = {"system": "A {tools} B {instructions} C {default}", "task": "Please: {task} {x}"}
    server.run(
        task=task, agent={"prompts": prompts, "instructions": "{tools}", "tools": ["charge"]}
    )
    system, user = (message["content"] for message in model.conversations(task)[0])
    assert system.startswith("A def charge(") and " B {tools} C You solve" in system
    assert user == f"Please: {task} {{x}}"


def test_a_plan_is_made_every_few_steps_and_kept(server, model):
    steps = ["x = 1", "x += 1", "final_answer(x)"]
    task = model.task(*(either("PLAN?", f"plan {n}", block(c)) for n, c in enumerate(steps)))
    run = server.run(task=task, agent={"planning_interval": 2, "prompts": {"planning": "PLAN?"}})

    assert [step["plan"] for step in server.steps(run)] == ["plan 0", None, "plan 2"]
    assert run["answer"] == 2 and run["usage"]["input_tokens"] == 500
    told = json.dumps(model.conversations(task)[-1])
    assert "plan 0" in told and "plan 2" in told and "PLAN?" not in told
    replay = server.replay(run)
    assert (
        replay["replay"]["verdict"] == "identical" and server.steps(replay)[2]["plan"] == "plan 2"
    )


def test_structured_replies(server, model):
    first = json.dumps({"thought": "Set it.", "code": "x = '```'\ny = 2"})
    second = "```json\n" + json.dumps({"thought": "", "code": "```python\ny += 1\n```"}) + "\n```"
    task = model.task(first, second, block("final_answer([x, y])"))
    assert server.run(task=task, agent={"structured_replies": True})["answer"] == ["```", 3]
    assert model.requests[0].json["response_format"]["type"] == "json_schema"


def test_a_best_effort_answer_comes_with_the_failure(server, model):
    task = model.task(block("print(6 * 7)"), "<think>hm</think>42")
    agent = {"max_steps": 1, "best_effort_answer": True, "answer_schema": {"type": "integer"}}
    run = server.run(task=task, agent=agent)

    assert (run["status"], run["error"]["code"], run["answer"]) == ("failed", "max_steps", 42)
    assert run["usage"]["input_tokens"] == 200
    assert "42" in model.conversations(task)[-1][-1]["content"]
    replay = server.replay(run)
    assert (replay["answer"], replay["usage"]["input_tokens"]) == (42, 0)


def test_an_answer_is_sent_back_until_it_fits_and_passes(server, model):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    check = "def check(answer):\n    return answer.get('n', 0) % 2 == 0"
    answers = [
        "x = 3\nfinal_answer({'m': x})",
        "final_answer({'n': x})",
        "final_answer({'n': x + 1})",
    ]
    task = model.task(*map(block, answers))
    run = server.run(task=task, agent={"answer_schema": schema, "answer_checks": [check]})

    assert run["answer"] == {"n": 4}
    first, second, _ = (step["observation"] for step in server.steps(run))
    assert "not accepted" in first and "failed check 1" in second
    assert server.replay(run)["replay"]["verdict"] == "identical"
    assert server.fork(run, agent={"answer_checks": []})["answer"] == {"n": 4}
    assert (
        server.script("final_answer(1)", answer_schema=schema)["error"]["code"] == "answer_refused"
    )


@pytest.mark.parametrize(
    ("agent", "field"),
    [
        ({"answer_schema": {"type": "integr"}}, "agent.answer_schema"),
        ({"answer_schema": {"unevaluatedItems": False}}, "agent.answer_schema"),
        ({"answer_checks": [1]}, "agent.answer_checks"),
        ({"prompts": {"task": "no slot"}}, "agent.prompts.task"),
        ({"prompts": {"system": "{default}" * 50}}, "agent.prompts"),
        ({"style": "tool_calling", "structured_replies": True}, "agent.structured_replies"),
        ({"policy": {"max_cost_usd": 1}}, "agent.policy.max_cost_usd"),
        ({"bind": {"chrage": {}}}, "agent.bind"),
        ({"caller_tools": [{"name": "a b"}]}, "agent.caller_tools.name"),
    ],
)
def test_a_bad_agent_is_refused_by_field(server, agent, field):
    assert server.post("/v1/runs", {"task": "x", "agent": agent}, 400)["field"].startswith(field)
    assert server.items("/v1/runs") == []


def test_images_reach_the_model_from_the_task_and_from_the_code(server, model):
    task = model.task(
        block(f"open('a.png', 'wb').write({PNG!r})\nshow_image('a.png')"), block("final_answer(0)")
    )
    run = server.run(task=task, images=[PNG_URL], agent={"vision": True})

    messages = model.conversations(task)[-1]
    assert [PNG_URL in json.dumps(message) for message in messages] == [False, True, False, True]
    assert server.steps(run)[0]["images"] == [PNG_URL]
    for url in ["https://example.com/a.png", "data:image/png;base64,PHN2Zz4=", PNG_URL + '"']:
        assert server.post("/v1/runs", {"task": "x", "images": [url]}, 400)["field"] == "images"
    assert "PNG" in server.script("show_image(b'<svg>')")["error"]["message"]


def follow_up(server, run, **body):
    return server.post(f"/v1/runs/{run['id']}/follow_up?wait=120", body, 201)


def test_a_follow_up_continues_the_conversation_and_its_variables(server, model, tools):
    paying = block("paid.append(charge(5)['receipt'])\nfinal_answer(paid)")
    task = model.task(paying, paying, paying)
    first = server.run(
        task=task, variables={"paid": []}, agent={"tools": ["charge"], "max_steps": 1}
    )
    server.kill()
    server.start()
    second = follow_up(server, first, task="Once more.")
    third = follow_up(server, second, task="And again.")

    assert [run["answer"] for run in (first, second, third)] == [[1], [1, 2], [1, 2, 3]]
    assert (third["kind"], third["follows"], third["task"]) == (
        "follow_up",
        second["id"],
        "And again.",
    )
    said = [m["content"] for m in model.conversations(task)[-1] if m["role"] == "user"]
    assert task in said[0] and said[1].endswith("Once more.") and said[2].endswith("And again.")
    assert server.replay(third)["replay"]["verdict"] == "identical"
    assert server.fork(third, message="Carefully.")["answer"] == [1, 2, 3]
    assert model.conversations(task)[-1][-1]["content"].endswith("And again.\n\nCarefully.")
    assert len(tools.received("charge")) == 3
    script = server.script("1")
    refused = server.post(f"/v1/runs/{script['id']}/follow_up", {"task": "x"}, 409)
    assert refused["code"] == "cannot_follow_up"


@pytest.mark.parametrize(
    ("policy", "code"),
    [({"max_tokens": 200}, "token_budget"), ({"max_cost_usd": 0.3}, "cost_budget")],
)
def test_a_spent_budget_ends_the_run_with_its_record_whole(serve, model, policy, code):
    server = serve(models={"default": model.config(price=PRICE)})
    run = server.run(task=model.task(block("1")), agent={"policy": policy})

    assert (run["error"]["code"], run["step_count"], len(model.requests)) == (code, 2, 2)
    assert run["usage"] == {
        "input_tokens": 200,
        "output_tokens": 20,
        "cost_usd": pytest.approx(0.4),
    }
    assert [step["usage"]["cost_usd"] for step in server.steps(run)] == [pytest.approx(0.2)] * 2
    assert server.replay(run)["replay"]["verdict"] == "identical"


@pytest.mark.parametrize("usage", [None, {"prompt_tokens": 0, "completion_tokens": 0}])
def test_a_budget_binds_where_the_provider_counts_nothing(serve, model, usage):
    def uncounted(exchange):
        choice = {"delta": {"content": block("1")}, "finish_reason": "stop"}
        exchange.stream({"choices": [choice], "usage": usage})

    server = serve(models={"default": model.config(price={"input": 1000, "output": 1000})})
    for policy, code in [({"max_tokens": 100}, "token"), ({"max_cost_usd": 0.1}, "cost")]:
        run = server.run(task=model.task(uncounted), agent={"policy": policy})
        assert (run["error"]["code"], run["step_count"]) == (f"{code}_budget", 1)
    tokens = len(model.requests[-1].body) / 3
    assert run["usage"]["estimated_tokens"] == pytest.approx(tokens, rel=0.2)
    assert run["usage"]["cost_usd"] == pytest.approx(tokens / 1000, rel=0.2)


def talkative(model, room):
    """A task of eight long steps, on a model that overflows past `room` bytes."""

    def reply(exchange):
        if len(exchange.received.body) > room:
            error = {"code": "context_length_exceeded", "message": "maximum context length"}
            exchange.respond({"error": error}, 400)
        else:
            exchange.say(block("n += 1\nif n == 8: final_answer(n)\nprint('word ' * 1000)"))

    return model.task(reply)


def compactions(server, run):
    return [e["data"] for e in server.events(run) if e["type"] == "run.compacted"]


def test_old_steps_are_compacted_after_an_overflow_and_stay_in_the_journal(server, model):
    run = server.run(task=talkative(model, 9000), variables={"n": 0})
    assert run["answer"] == 8
    assert {c["reason"] for c in compactions(server, run)} == {"overflow"}
    assert "left out to save room" in model.requests[-1].body.decode()
    assert all(len(step["stdout"]) == 5001 for step in server.steps(run)[:-1])
    assert server.run(task=talkative(model, 100))["error"]["code"] == "context_overflow"


def test_old_steps_are_compacted_before_the_limit(serve, model):
    server = serve(models={"default": model.config(context_tokens=7000)})
    run = server.run(task=talkative(model, 21000), variables={"n": 0})
    assert run["answer"] == 8 and len(model.requests) == 8
    assert {c["reason"] for c in compactions(server, run)} == {"near_limit"}
