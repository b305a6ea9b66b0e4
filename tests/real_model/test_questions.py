"""A real model answers GSM8K questions through Reprise. Run with `scripts/test real-model`.

The score is the model's, and is only printed. What is asserted is what Reprise guarantees.
"""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.real_model.common import AT_ONCE, MAX_STEPS, answer, is_right
from tests.support import gsm8k

# Prompts are tuned on other questions, by setting this to a range such as 100:120.
QUESTIONS = slice(*map(int, os.environ.get("REPRISE_QUESTIONS", "0:20").split(":")))


@pytest.fixture
def cases():
    return gsm8k.load()[QUESTIONS]


def check_guarantees(server, run):
    steps = server.steps(run)
    assert [step["number"] for step in steps] == list(range(1, run["step_count"] + 1))
    assert not any(step["final"] for step in steps[:-1])
    if run["status"] == "succeeded":
        assert steps[-1]["final"] and steps[-1]["result"] == run["answer"]
    else:
        assert (run["status"], run["error"]["code"]) == ("failed", "max_steps"), run
        assert len(steps) == MAX_STEPS and not steps[-1]["final"]
    replay = server.replay(run)
    # A step that a limit killed stopped at no fixed point, so there is nothing to compare it with.
    verdict = "inconclusive" if any(step["killed"] for step in steps) else "identical"
    assert replay["replay"]["verdict"] == verdict, replay
    assert replay["answer"] == run["answer"]


def test_questions(cases, server):
    print()
    start = time.monotonic()
    with ThreadPoolExecutor(AT_ONCE) as pool:
        runs = list(pool.map(lambda case: answer(server, case), cases))

    right = sum(map(is_right, (run["answer"] for run in runs), cases))
    print(
        f"Score: {right} of {len(runs)} right; "
        f"{sum(run['status'] == 'succeeded' for run in runs)} answered; "
        f"{sum(run['step_count'] for run in runs)} steps; "
        f"{sum(run['usage']['input_tokens'] for run in runs)} input and "
        f"{sum(run['usage']['output_tokens'] for run in runs)} output tokens; "
        f"{time.monotonic() - start:.0f} s"
    )
    for run in runs:
        check_guarantees(server, run)
