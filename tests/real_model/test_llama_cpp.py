"""llama.cpp's own server, in both agent styles. Run with `scripts/test real-model`.

A small model seldom calls a tool by choice, so grammars and examples steer what it writes.
"""

import json
from pathlib import Path

import pytest

from tests.real_model.common import SLOT_TOKENS, check_guarantees, finish, local_model
from tests.support.doctor import examine

TASK = "Call lookup with the key north."
CALLING = {"style": "tool_calling", "tools": ["lookup"]}
KEY = {
    "type": "object",
    "properties": {"key": {"type": "string", "enum": ["north", "south"]}},
    "required": ["key"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    template = str(Path(__file__).with_name("tools.jinja"))
    with local_model(
        tmp_path_factory.mktemp("llama"), LLAMA_ARG_CHAT_TEMPLATE_FILE=template
    ) as url:
        yield {"provider": "llama.cpp", "base_url": url, "temperature": 0, "max_tokens": 100}


@pytest.fixture
def serve_llama(serve, tools, llama):
    lookup = tools.config("lookup", parameters=KEY, effect="read")
    return lambda **model: serve(models={"default": llama | model}, tools={"lookup": lookup})


def with_either_key(before, after):
    """A grammar that leaves the model only the key to choose."""
    before, after = (json.dumps(text, ensure_ascii=False) for text in (before, after))
    return {"grammar": f'root ::= {before} ("north" | "south") {after}'}


def check_lookups(server, run, tools):
    check_guarantees(server, run)
    received = [request.json for request in tools.received("lookup")]
    assert received and all(call in ({"key": "north"}, {"key": "south"}) for call in received)
    assert len(received) == len(server.calls(run))
    assert run["usage"]["input_tokens"] > run["usage"]["output_tokens"] > 0


def test_code(serve_llama, tools):
    reply = with_either_key("```python\nfinal_answer([lookup('", "')['echo'], 'é😀'])\n```")
    server = serve_llama(extra_body=reply)
    run = finish(server, TASK, tools=["lookup"])
    check_lookups(server, run, tools)
    assert run["answer"] == [tools.received("lookup")[0].json, "é😀"]


def test_native_calls(serve_llama, tools):
    server = serve_llama(extra_body={"tool_choice": "required", "parallel_tool_calls": False})
    run = finish(server, TASK, **CALLING)
    check_lookups(server, run, tools)
    assert run["step_count"] > 1, "no call went back with its result"


def test_calls_as_text(serve_llama, tools):
    reply = with_either_key(
        '<tool_call>{"name": "lookup", "arguments": {"key": "', '"}}</tool_call>'
    )
    server = serve_llama(native_tools=False, extra_body=reply)
    check_lookups(server, finish(server, TASK, **CALLING), tools)


def test_an_overflow_is_recognised(serve_llama):
    run = finish(serve_llama(), "one " * 2 * SLOT_TOKENS)
    assert run["error"]["code"] == "context_overflow", run["error"]
    assert "--model" not in run["error"]["message"]


def test_doctor(llama, tmp_path):
    marks, text = examine(tmp_path, llama)
    print(text)
    assert (marks["model"], marks["streaming"]) == ("ok", "ok")
    assert "the provider counts tokens" in text
    # Whether it calls a tool, or repeats words up to a stop sequence, is up to the model.
    assert {"tools", "stop sequences"} <= marks.keys() and "tools is rejected" not in text
    assert marks["images"] == "note" and "they are rejected" in text
    assert marks["context size"] == "note" and "8000 tokens are rejected" in text
