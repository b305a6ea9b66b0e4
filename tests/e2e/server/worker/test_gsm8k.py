"""Programs that a real model wrote give their recorded outcomes, and replay identically."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import gsm8k
from tests.support.services import block


@pytest.mark.long
def test_recorded_outcomes(server, model):
    cases = gsm8k.load()
    tasks = [model.task(block(case["program"] + "\nfinal_answer(ans)")) for case in cases]

    def check(case, task):
        run = server.run(task=f"{task}\n{case['question']}", agent={"max_steps": 1})
        [step] = server.steps(run)
        assert step["executed_code"] == case["program"].lstrip("\n") + "\nfinal_answer(ans)"
        if case["executed"] is None:
            assert (run["status"], run["error"]["code"]) == ("failed", "max_steps"), case
            assert step["error"]["type"] == "NameError", case
        else:
            assert run["status"] == "succeeded", (case, step)
            assert run["answer"] == pytest.approx(case["executed"]), case
        assert server.replay(run)["replay"]["verdict"] == "identical", case

    with ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(check, cases, tasks))) == 300
    assert len(model.requests) == 300, "a replay asks no model"
