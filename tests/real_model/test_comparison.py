"""Reprise's code agent and smolagents' CodeAgent on the same questions, model and sampling.

Run with `scripts/test real-model-comparison`. smolagents runs the model's code on this machine,
in its own restricted interpreter.
"""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import smolagents

from tests.real_model.common import (
    AT_ONCE,
    MAX_STEPS,
    REPLY_SECONDS,
    SAMPLING,
    answer,
    is_right,
    questions,
)
from tests.real_model.intervals import paired_difference, wilson


@pytest.fixture
def cases():
    return questions("0:100")


def with_reprise(server, case):
    run = answer(server, case)
    return run["answer"], run["usage"]["input_tokens"], run["usage"]["output_tokens"]


def with_smolagents(provider, key, case):
    model = smolagents.OpenAIServerModel(
        provider["model"],
        provider["base_url"],
        key,
        client_kwargs={"timeout": REPLY_SECONDS},
        **SAMPLING,
    )
    agent = smolagents.CodeAgent([], model, max_steps=MAX_STEPS, verbosity_level=-1)
    try:
        output = agent.run(case["question"])
    except smolagents.AgentError as error:
        output = error
    used = [step.token_usage for step in agent.memory.steps if getattr(step, "token_usage", None)]
    print(f"smolagents: {str(output)[:300]!r} for {case['answer']:g}", flush=True)
    return output, sum(u.input_tokens for u in used), sum(u.output_tokens for u in used)


def percent(low, high):
    return f"95% interval {100 * low:.1f} to {100 * high:.1f}"


def measure(name, solve, cases):
    """Gives whether each answer was right, and the input tokens of all."""
    start = time.monotonic()
    with ThreadPoolExecutor(AT_ONCE) as pool:
        answers, inputs, outputs = zip(*pool.map(solve, cases), strict=True)
    marks = list(map(is_right, answers, cases))
    right, count = sum(marks), len(cases)
    print(
        f"{name}: {right} of {count} right ({percent(*wilson(right, count))}%); "
        f"{sum(inputs)} input and {sum(outputs)} output tokens; {time.monotonic() - start:.0f} s",
        flush=True,
    )
    return marks, sum(inputs)


def test_reprise_needs_at_most_half_the_input_tokens(cases, server, provider):
    key = server.env["OPENAI_API_KEY"] or "none"
    print()
    ours, our_tokens = measure("Reprise", lambda case: with_reprise(server, case), cases)
    theirs, their_tokens = measure(
        f"smolagents {smolagents.__version__}",
        lambda case: with_smolagents(provider, key, case),
        cases,
    )
    pairs = list(zip(ours, theirs, strict=True))
    difference, low, high = paired_difference(pairs)
    print(
        f"Reprise minus smolagents: {100 * difference:+.1f} points ({percent(low, high)}); "
        f"only Reprise was right on {pairs.count((True, False))}, "
        f"only smolagents on {pairs.count((False, True))}"
    )
    assert 0 < our_tokens <= their_tokens / 2
