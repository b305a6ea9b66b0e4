import pytest

MAX_STEPS = 3
# A slow machine is no reason for a run to fail.
AGENT = {"max_steps": MAX_STEPS, "policy": {"run_wall_seconds": 7200}}
SAMPLING = {"max_tokens": 400, "temperature": 0}
AT_ONCE = 4


def is_right(answer, case):
    try:
        return float(answer) == pytest.approx(case["answer"])
    except (TypeError, ValueError, OverflowError):
        return False


def answer(server, case):
    run = server.run(task=case["question"], agent=AGENT)
    while run["status"] in ("queued", "running"):
        run = server.wait(run)
    outcome = run["error"]["code"] if run["error"] else repr(run["answer"])[:60]
    verdict = "right" if is_right(run["answer"], case) else "wrong"
    print(f"{verdict}: {outcome} for {case['answer']:g}; steps: {run['step_count']}", flush=True)
    return run
