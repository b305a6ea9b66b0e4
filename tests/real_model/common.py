import contextlib
import os
import subprocess

import pytest

from tests.support import gsm8k
from tests.support.programs import free_port, running
from tests.support.server import ROOT

MAX_STEPS = int(os.environ.get("REPRISE_MAX_STEPS", "3"))
# A slow machine is no reason for a run to fail.
AGENT = {"max_steps": MAX_STEPS, "policy": {"run_wall_seconds": 7200}}
REPLY_SECONDS = 3600
SAMPLING = {"max_tokens": int(os.environ.get("REPRISE_MAX_TOKENS", "400")), "temperature": 0}
AT_ONCE = int(os.environ.get("REPRISE_AT_ONCE", "4"))
SLOT_TOKENS = 5120  # The context of each request that goes at once. smolagents' are long.


@contextlib.contextmanager
def local_model(folder, **settings):
    """Gives the base URL. `settings` are more environment variables for llama-server."""
    script, port = ROOT / "scripts" / "local-model", free_port()
    subprocess.run([script, "--prepare"], check=True)
    url = f"http://127.0.0.1:{port}/v1"
    env = os.environ | settings
    env["REPRISE_LOCAL_CONTEXT"] = str(SLOT_TOKENS * AT_ONCE)
    env["LLAMA_ARG_N_PARALLEL"] = str(AT_ONCE)
    with running([script, "--port", str(port)], env, f"{url}/models", folder / "model.log"):
        yield url


def questions(default):
    """Prompts are tuned on other questions, by setting the variable to a range such as 100:120."""
    return gsm8k.load()[slice(*map(int, os.environ.get("REPRISE_QUESTIONS", default).split(":")))]


def is_right(answer, case):
    try:
        return float(answer) == pytest.approx(case["answer"])
    except (TypeError, ValueError, OverflowError):
        return False


def finish(server, task, **agent):
    run = server.run(task=task, agent=AGENT | agent)
    while run["status"] in ("queued", "running"):
        run = server.wait(run)
    return run


def answer(server, case):
    run = finish(server, case["question"])
    outcome = run["error"]["code"] if run["error"] else repr(run["answer"])[:60]
    verdict = "right" if is_right(run["answer"], case) else "wrong"
    print(f"{verdict}: {outcome} for {case['answer']:g}; steps: {run['step_count']}", flush=True)
    return run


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
