import json

import pytest

from tests.e2e.server.agent.test_conversation import PNG, PNG_URL
from tests.support.calling import final
from tests.support.services import block


def task_set(tmp_path, *cases, line_end="\n", start=""):
    path = tmp_path / "tasks.jsonl"
    path.write_bytes((start + "".join(json.dumps(c) + line_end for c in cases)).encode())
    return path


def evaluate(server, *args):
    done = server.cli("eval", "--json", *args)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def by_style(code, answer):
    def reply(exchange):
        if "tools" in exchange.received.json:
            final(answer)(exchange)
        else:
            exchange.say(block(code))

    return reply


def test_agents_are_compared_side_by_side_and_nothing_is_written(server, model, tools, tmp_path):
    server.request("PUT", "/v1/agents/coder", {"tools": ["charge", "ask_user"], "max_steps": 2})
    (tmp_path / "caller.json").write_text('{"style": "tool_calling"}')
    path = task_set(
        tmp_path,
        {
            "task": model.task(by_style("final_answer(n * 2)", "8")),
            "variables": {"n": 4},
            "expected": 8,
        },
        {"question": model.task(by_style("charge(5)", 1)), "answer": 2, "id": "pay"},
        {"task": model.task(by_style("ask_user('?')", "any"))},
        line_end="\r\n\r\n",
        start="\ufeff",
    )
    agents = ["--agent", "coder", "--agent", tmp_path / "caller.json"]
    coder, caller = evaluate(server, path, *agents)

    assert (coder["passed"], coder["steps"], coder["writes_attempted"]) == (1, 4, 2)
    assert coder["failures"] == {"max_steps": 1, "waiting_for_question": 1}
    assert (caller["passed"], caller["failures"]) == (1, {"wrong_answer": 1, "unchecked": 1})
    assert (caller["input_tokens"], caller["results"][1]["case"]) == (300, "pay")
    assert tools.requests == [] and server.items("/v1/runs?status=waiting") == []

    shown = server.cli("eval", path, *agents, "--require", "50")
    rows = [line.split() for line in shown.stdout.splitlines()]
    assert ["Failed:", "wrong_answer", "0", "1"] in rows and "1 of 3 (33%)" in shown.stdout
    assert shown.returncode == 1 and "[6/6]" in shown.stderr
    denied = server.fork({"id": coder["results"][1]["run"]}, from_step=1)
    assert {call["status"] for call in server.calls(denied)} == {"denied"}


def test_a_past_run_is_done_again_on_its_recorded_writes(server, model, tools):
    run = server.run(task=model.task(block("final_answer(charge(5))")), agent={"tools": ["charge"]})
    (again,) = evaluate(server, "--run", run["id"], "--instructions", "Be terse.")
    assert (again["passed"], again["writes_attempted"], len(tools.requests)) == (1, 1, 1)
    assert "Be terse." in model.requests[-1].json["messages"][0]["content"]


def test_how_answers_are_judged(server, model, tmp_path):
    judged = [
        (0.3, "0.1 + 0.2", True),
        (18.0, "18", True),
        ("18", "18.0", True),
        ({"a": [1, "x"], "b": None}, "{'b': None, 'a': (1.0, ' x ')}", True),
        (2**53 + 1, "2**53", False),
        (10_000_000.0, "10_000_001", False),
        (1, "True", False),
        ([1], "[1, 2]", False),
        ("Paris", "'paris'", False),
        (None, "0", False),
        ("7*8=<<7*8=56>>56 jars.\n#### 56", "56", True),
        ("So 56.\n#### 1,056", "'1,056'", True),
        ("So 56.\n#### -3", "56", False),
        (r"It is $\boxed{2.5}$.", "2.5", True),
        (12, "'1,2'", False),
    ]
    cases = ({"task": model.task(block(f"final_answer({c})")), "expected": e} for e, c, _ in judged)
    (summary,) = evaluate(server, task_set(tmp_path, *cases))
    assert [r["failure"] is None for r in summary["results"]] == [right for *_, right in judged]


@pytest.mark.parametrize("line", ['{"task": "a",}', '{"prompt": "a"}', "[]"])
def test_a_bad_line_is_named_before_anything_runs(server, tmp_path, line):
    (tmp_path / "tasks.jsonl").write_text(f'{{"task": "a"}}\n{line}\n')
    done = server.cli("eval", tmp_path / "tasks.jsonl")
    assert done.returncode == 2 and "tasks.jsonl, line 2" in done.stderr
    assert server.items("/v1/runs") == []


def test_agents_questions_and_follow_ups_from_the_command_line(server, model, tmp_path):
    (tmp_path / "a.json").write_text('{"tools": ["ask_user"], "description": "Asks."}')
    (tmp_path / "a.png").write_bytes(PNG)
    assert server.cli("agent", "put", "asker", tmp_path / "a.json").returncode == 0
    assert server.cli("agent", "list").stdout == "asker@1  Asks.\n"
    task = model.task(
        block("n = ask_user('How many?')\nfinal_answer(n)"), block("final_answer(n + 1)")
    )

    asked = server.cli("run", task, "--agent", "asker", "--image", tmp_path / "a.png", "--json")
    run = json.loads(asked.stdout)["id"]
    assert asked.returncode == 4 and PNG_URL in model.requests[0].body.decode()
    assert server.cli("decide", run, "answer", "--answer", "6").stdout == "6\n"
    assert server.cli("follow-up", run, "One more").stdout == "7\n"
    assert len(json.loads(server.cli("list", "--search", "more", "--json").stdout)) == 1
    assert server.cli("agent", "delete", "asker").returncode == 0
    assert server.cli("agent", "get", "asker").returncode == 2


def test_a_bad_line_is_named_before_any_run_starts(server, tmp_path):
    faults = {
        '{"task": }': "at column 10",
        "[": "not an array",
        '{"task": ""}': '"question"',
        '{"task": "a", "Expected": 7}': '"Expected" is not read',
        '{"task": "a", "answer": "So.\\n#### half"}': "worked solution",
    }
    for line, words in faults.items():
        (tmp_path / "tasks.jsonl").write_text(f'{{"task": "Go."}}\n{line}\n')
        said = server.cli("eval", tmp_path / "tasks.jsonl").stderr
        assert "tasks.jsonl, line 2" in said and words in said
    assert not server.items("/v1/runs")
