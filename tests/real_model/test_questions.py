"""A real model answers GSM8K questions through Reprise. Run with `scripts/test real-model`.

The score is the model's, and is only printed. What is asserted is what Reprise guarantees.
"""

import os
import socket
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import gsm8k
from tests.support.server import ROOT, Server, eventually

# Prompts are tuned on other questions, by setting this to a range such as 100:120.
QUESTIONS = slice(*map(int, os.environ.get("REPRISE_QUESTIONS", "0:20").split(":")))
AGENT = {"max_steps": 3, "policy": {"step_wall_seconds": 30}}
SAMPLING = {"max_tokens": 400, "temperature": 0}
AT_ONCE = 4


@pytest.fixture
def cases():
    return gsm8k.load()[QUESTIONS]


def is_ready(process, url, log):
    assert process.poll() is None, log.read_text(errors="replace")[-4000:]
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=10):
            return True
    except OSError:
        return False


@pytest.fixture
def provider(cases, tmp_path):
    """The model's configuration. Asks for `cases` so that nothing is downloaded without them."""
    if url := os.environ.get("OPENAI_BASE_URL"):
        key = os.environ.get("OPENAI_API_KEY")
        named = {"base_url": url, "model": os.environ.get("REPRISE_MODEL", "local")}
        yield named | ({"api_key": {"env": "OPENAI_API_KEY"}} if key else {})
        return

    script = ROOT / "scripts" / "local-model"
    subprocess.run([script, "--prepare"], check=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, log = f"http://127.0.0.1:{port}/v1", tmp_path / "model.log"
    with log.open("wb") as output:
        process = subprocess.Popen([script, "--port", str(port)], stdout=output, stderr=output)
    try:
        eventually(lambda: is_ready(process, f"{url}/models", log), 600)
        yield {"base_url": url, "model": "local"}
    finally:
        process.kill()
        process.wait()


@pytest.fixture
def server(provider, tmp_path):
    config = {"models": {"default": {"provider": "openai"} | provider | SAMPLING}}
    env = {"OPENAI_API_KEY": os.environ.get("OPENAI_API_KEY")}
    started = Server(tmp_path / "server", config, env).start()
    yield started
    started.stop()


def is_right(run, case):
    try:
        return float(run["answer"]) == pytest.approx(case["answer"])
    except (TypeError, ValueError, OverflowError):
        return False


def answer(server, case):
    run = server.run(task=case["question"], agent=AGENT)
    while run["status"] in ("queued", "running"):
        run = server.wait(run)
    outcome = run["error"]["code"] if run["error"] else repr(run["answer"])[:60]
    verdict = "right" if is_right(run, case) else "wrong"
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
        assert len(steps) == AGENT["max_steps"] and not steps[-1]["final"]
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

    print(
        f"Score: {sum(map(is_right, runs, cases))} of {len(runs)} right; "
        f"{sum(run['status'] == 'succeeded' for run in runs)} answered; "
        f"{sum(run['step_count'] for run in runs)} steps; "
        f"{sum(run['usage']['input_tokens'] for run in runs)} input and "
        f"{sum(run['usage']['output_tokens'] for run in runs)} output tokens; "
        f"{time.monotonic() - start:.0f} s"
    )
    for run in runs:
        check_guarantees(server, run)
