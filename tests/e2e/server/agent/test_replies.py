"""What models really send, and what they are told in return."""

import json
from pathlib import Path

import pytest

from tests.support.services import block

pytestmark = pytest.mark.shared_server

LINES = Path(__file__).with_name("replies.jsonl").read_bytes().splitlines()


@pytest.mark.parametrize("case", [json.loads(line) for line in LINES], ids=lambda case: case["id"])
def test_case(server, model, case):
    task = model.task(*case["replies"])
    run = server.run(task=task)
    steps = server.steps(run)

    assert run["status"] == "succeeded", (run, steps)
    # As text, since in Python True == 1 and 2.0 == 2.
    assert json.dumps(run["answer"]) == json.dumps(case["answer"])
    assert [step["model_output"] for step in steps] == case["replies"]
    conversations = model.conversations(task)
    assert run["step_count"] == len(conversations) == case["steps"]
    for part in case.get("observation_contains", []):
        assert part in conversations[1][-1]["content"]
    for message in conversations[-1]:
        assert message["content"].strip() and "\0" not in message["content"]
        assert len(message["content"].encode()) < 17 * 1024


def test_half_a_program_is_not_run(server, model, tools):
    cut = "```python\ncharge(1)\n```\n```python\ncharge(2"
    task = model.task(lambda exchange: exchange.say(cut, "length"), block("final_answer(1)"))
    run = server.run(task=task, agent={"tools": ["charge"]})

    assert (run["answer"], tools.requests) == (1, [])
    assert server.steps(run)[0]["error"]["code"] == "reply_cut_short"
    assert "length limit" in model.conversations(task)[1][-1]["content"]


def test_history_leaves_out_reasoning_and_invented_output(server, model):
    said = block("print(6 * 7)")
    task = model.task(f"<think>Hm.</think>{said}\nObservation: 41", block("final_answer(1)"))
    server.run(task=task)

    repeated, observed = (message["content"] for message in model.conversations(task)[1][2:])
    assert repeated == said
    assert observed.startswith("Observation:\n42\n")


def test_the_prompt_describes_the_run(server, model, tools):
    task = model.task(block("final_answer(charge(cents, 'rent')['echo'])"))
    agent = {"tools": ["charge"], "instructions": "Be frugal.", "max_steps": 4}
    run = server.run(task=task, agent=agent, variables={"cents": 5})
    system, user = (message["content"] for message in model.conversations(task)[0])

    assert "def charge(cents: int, note: str = ...):  # write" in system
    assert run["answer"] == {"cents": 5, "note": "rent"}, "arguments go in the signature's order"
    assert "Be frugal." in system and "4 steps, of 30 seconds" in system
    assert "lookup" not in system and tools.url not in system
    assert "- cents (int): 5" in user


def test_a_killed_step_is_explained(server, model):
    task = model.task(block("charge(7)\nwhile True: pass"), block("final_answer(1)"))
    server.run(task=task, agent={"tools": ["charge"], "policy": {"step_cpu_seconds": 1}})
    told = model.conversations(task)[1][-1]["content"]

    assert "too much processor time" in told and "are gone" in told
    assert '- charge {"cents":7}' in told
