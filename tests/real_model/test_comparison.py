"""Reprise's code agent and smolagents' CodeAgent on the same questions, model and sampling.

Run with `scripts/test real-model-comparison`. smolagents runs the model's code on this machine,
in its own restricted interpreter.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest
import smolagents

from tests.real_model.common import AT_ONCE, MAX_STEPS, SAMPLING, answer, is_right
from tests.support import gsm8k


@pytest.fixture
def cases():
    return gsm8k.load()[:40]


def with_reprise(server, case):
    run = answer(server, case)
    return run["answer"], run["usage"]["input_tokens"], run["usage"]["output_tokens"]


def with_smolagents(provider, key, case):
    model = smolagents.OpenAIServerModel(
        provider["model"], provider["base_url"], key, client_kwargs={"timeout": 3600}, **SAMPLING
    )
    agent = smolagents.CodeAgent([], model, max_steps=MAX_STEPS, verbosity_level=-1)
    try:
        output = agent.run(case["question"])
    except smolagents.AgentError as error:
        output = error
    used = [step.token_usage for step in agent.memory.steps if getattr(step, "token_usage", None)]
    print(f"smolagents: {str(output)[:300]!r} for {case['answer']:g}", flush=True)
    return output, sum(u.input_tokens for u in used), sum(u.output_tokens for u in used)


def measure(name, solve, cases):
    with ThreadPoolExecutor(AT_ONCE) as pool:
        answers, inputs, outputs = zip(*pool.map(solve, cases), strict=True)
    right = sum(map(is_right, answers, cases))
    tokens = f"{sum(inputs)} input and {sum(outputs)} output tokens"
    print(f"{name}: {right} of {len(cases)} right; {tokens}", flush=True)
    return sum(inputs)


def test_reprise_needs_at_most_half_the_input_tokens(cases, server, provider):
    key = server.env["OPENAI_API_KEY"] or "none"
    print()
    ours = measure("Reprise", lambda case: with_reprise(server, case), cases)
    theirs = measure(
        f"smolagents {smolagents.__version__}",
        lambda case: with_smolagents(provider, key, case),
        cases,
    )
    assert 0 < ours <= theirs / 2
