"""The official OpenAI SDK, with a stored agent as its model."""

import json
import threading
import time

import openai
import pytest

from tests.support.server import KEY, eventually
from tests.support.services import block

PNG = "data:image/png;base64,iVBORw0KGgo"


@pytest.fixture
def sdk(server):
    agent = {"tools": ["charge", "ask_user"], "max_steps": 1, "vision": True}
    assert server.request("PUT", "/v1/agents/clerk", agent).status == 200
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY) as client:
        yield client


def ask(sdk, content, *earlier, model="clerk", **options):
    messages = [*earlier, {"role": "user", "content": content}]
    return sdk.chat.completions.create(model=model, messages=messages, **options)


def test_models_are_the_stored_agents(server, sdk):
    names = [f"a{number:03}" for number in range(101)]
    for name in names:
        server.request("PUT", f"/v1/agents/{name}", {})
    assert [model.id for model in sdk.models.list()] == [*names, "clerk"]
    model = sdk.models.retrieve("clerk@1")
    assert model.id == "clerk@1" and abs(model.created - time.time()) < 3600
    with pytest.raises(openai.NotFoundError):
        sdk.models.retrieve("nobody")
    with pytest.raises(openai.NotFoundError) as caught:
        ask(sdk, "Hello", model="nobody")
    assert caught.value.code == "model_not_found"
    with pytest.raises(openai.AuthenticationError) as caught:
        sdk.with_options(api_key="wrong").models.list()
    assert (caught.value.code, caught.value.type) == ("unauthorized", "invalid_request_error")


def test_a_conversation_becomes_a_task(server, sdk, model):
    task = model.task(block("final_answer({'n': 2**70})"))
    images = [{"type": "image_url", "image_url": {"url": f"{PNG}{n:05}"}} for n in range(21)]
    reply = ask(
        sdk,
        [{"type": "text", "text": task}, images[-1]],
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": images[:-1]},
        {"role": "assistant", "content": 'A "cat".\nTwenty times.'},
        temperature=0.2,
        max_tokens=5,
        n=1,
        tools=[{"type": "function", "function": {"name": "f"}}],
        tool_choice="auto",
        metadata={"ticket": "T-1"},
        extra_body={"chat_id": 7},
    )
    assert json.loads(reply.choices[0].message.content) == {"n": 2**70}
    assert (reply.model, reply.choices[0].finish_reason) == ("clerk", "stop")
    assert reply.usage.total_tokens == 110
    run = server.get(f"/v1/runs/{reply.id}")
    assert run["metadata"] == {"ticket": "T-1"}
    assert run["task"].index("Be brief.") < run["task"].index(r'"A \"cat\".\nTwenty times."')
    assert f"{task}\n[image 21]" in run["task"]
    sent = server.events(run)[0]["data"]["images"]
    assert sent == [image["image_url"]["url"] for image in images[1:]]


@pytest.mark.parametrize("usage", [False, True])
def test_a_stream_gives_the_answer(server, sdk, model, usage):
    task = model.task(block(r"final_answer('Two\n\nlines: é')"))
    chunks = list(ask(sdk, task, stream=True, stream_options={"include_usage": usage}))
    if usage:
        last = chunks.pop()
        assert (last.choices, last.usage.prompt_tokens) == ([], 100)
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.delta.content or "" for choice in choices) == "Two\n\nlines: é"
    assert (choices[0].delta.role, choices[-1].finish_reason) == ("assistant", "stop")
    assert server.get(f"/v1/runs/{chunks[0].id}")["task"] == task


def test_a_stream_shows_what_the_model_writes_while_the_run_goes_on(server, sdk, model, tools):
    seen, reply = threading.Event(), block("final_answer(charge(1))")
    tools.handlers["charge"] = lambda exchange: exchange.respond(seen.wait(60))
    written = content = ""
    for chunk in ask(sdk, model.task(reply), stream=True):
        written += getattr(chunk.choices[0].delta, "reasoning_content", "")
        content += chunk.choices[0].delta.content or ""
        if written == reply:
            seen.set()
    assert (written, content) == (reply, "true")


def test_what_cannot_be_honoured_is_refused(server, sdk):
    for options in (
        {"tool_choice": "required"},
        {"function_call": {"name": "f"}},
        {"n": 2},
        {"logprobs": True},
        {"response_format": {"type": "json_object"}},
        {"modalities": ["audio"]},
    ):
        with pytest.raises(openai.BadRequestError) as caught:
            ask(sdk, "Hello", **options)
        assert (caught.value.code, caught.value.param) == ("unsupported_parameter", *options)
    for content, words in (
        ([{"type": "image_url", "image_url": {"url": f"{server.url}/cat.png"}}], "no address"),
        ([{"type": "input_audio"}], "text and image_url"),
        (" ", "not empty"),
        ("x" * (2**20 + 1), "maximum context length"),
    ):
        with pytest.raises(openai.BadRequestError, match=words):
            ask(sdk, content)
    assert server.items("/v1/runs") == []


def test_a_failed_run_is_not_tried_again(server, sdk, model, tools):
    task = model.task(block("charge(1)"))
    for _ in range(2):
        with pytest.raises(openai.APIStatusError, match="max_steps") as caught:
            ask(sdk, task, extra_headers={"Idempotency-Key": "one"})
    (run,) = server.items("/v1/runs")
    headers = caught.value.response.headers
    assert (headers["x-should-retry"], headers["reprise-run-id"]) == ("false", run["id"])
    assert len(tools.received("charge")) == 1
    with pytest.raises(openai.APIError, match="max_steps"):
        list(ask(sdk, task, stream=True))


def test_a_waiting_run_says_what_it_waits_for(server, sdk, model):
    with pytest.raises(openai.APIStatusError, match="Which month") as caught:
        ask(sdk, model.task(block("final_answer(ask_user('Which month?'))")))
    assert caught.value.code == "run_waiting"
    run = server.get(f"/v1/runs/{caught.value.response.headers['reprise-run-id']}")
    assert server.decide(run, "answer", answer="May")["answer"] == "May"


def test_a_client_that_leaves_cancels_its_run(server, sdk, model):
    task = model.task(block("import time; time.sleep(25)"))
    with ask(sdk, task, stream=True) as stream:
        next(stream)
    with pytest.raises(openai.APITimeoutError):
        ask(sdk.with_options(max_retries=0), task, timeout=1)
    eventually(lambda: len(server.items("/v1/runs?status=cancelled")) == 2, 20)


def test_a_key_reaches_only_its_own_projects_agents(serve, model):
    server = serve(projects={"shop": {"models": ["default"]}})
    server.request("PUT", "/v1/agents/clerk", {})
    key = server.post("/v1/keys", {"name": "ui", "project": "shop", "scopes": ["read", "run"]}, 201)
    server.request("PUT", "/v1/agents/seller", {}, key=key["key"])
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=key["key"]) as sdk:
        assert [model.id for model in sdk.models.list()] == ["seller"]
        for refused in (lambda: ask(sdk, "Hello"), lambda: sdk.models.retrieve("clerk")):
            with pytest.raises(openai.NotFoundError):
                refused()
        run = ask(sdk, model.task(block("final_answer(1)")), model="seller").id
    assert server.request("GET", f"/v1/runs/{run}", key=key["key"]).json["author"] == "ui"
    assert server.items("/v1/runs") == []
