"""A real model answers GSM8K questions through Reprise. Run with `scripts/test real-model`.

The score is the model's, and is only printed. What is asserted is what Reprise guarantees.
"""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.real_model.common import AT_ONCE, answer, check_guarantees, is_right, questions


@pytest.fixture
def cases():
    return questions("0:20")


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
