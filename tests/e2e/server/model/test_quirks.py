"""Requests keep to rules that a provider has beyond its API's types."""

import base64
import io
import json
import re

import jsonschema
from PIL import Image

from tests.support.providers import TYPES, Provider, Reply, check_types, refuse
from tests.support.services import block

FINISH = Reply(calls=(("b", "final_answer", '{"answer": 7}'),))
LOOK = Reply(calls=(("call_a", "lookup", '{"key": 1}'),))
AGENT = {"style": "tool_calling", "tools": ["lookup"]}
LONG = "list_" + "overdue_" * 9
TEXT, LIST = {"type": "string"}, {"type": "array"}
ANY_LIST = LIST | {"items": {}}
SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {"items": LIST, "free": True, "nested": {"anyOf": [{"type": ["array", "null"]}]}},
    "allOf": [{"$ref": "#/$defs/owned"}],
    "oneOf": [
        {"properties": {"key": TEXT}, "required": ["key"]},
        {"properties": {"key": LIST | {"default": []}}, "required": ["free"]},
    ],
    "$defs": {"owned": {"properties": {"owner": TEXT, "tags": LIST}, "required": ["owner"]}},
}
OFFERED = {
    "type": "object",
    "properties": {
        "items": ANY_LIST,
        "free": {},
        "nested": {"anyOf": [{"type": ["array", "null"], "items": {}}]},
        "owner": TEXT,
        "tags": ANY_LIST,
        "key": {"anyOf": [TEXT, ANY_LIST | {"default": []}]},
    },
    "required": ["owner"],
    "$defs": {"owned": {"properties": {"owner": TEXT, "tags": ANY_LIST}, "required": ["owner"]}},
}


def offers(request):
    return [tool.get("function", tool) for tool in request.json["tools"]]


def test_tools_are_offered_in_a_form_that_every_provider_takes(serve, tools):
    def call_second(exchange):
        name = offers(exchange.received)[1]["name"]
        Reply(calls=(("a", name, '{"owner": "me", "key": "k"}'),))(exchange)

    names = [LONG + "a", LONG + "b"]
    with Provider() as provider:
        server = serve(
            models={kind: provider.config(kind) for kind in TYPES},
            tools={name: tools.config(name, parameters=SCHEMA, effect="read") for name in names},
        )
        for kind in TYPES:
            provider.replies, provider.requests[:] = [call_second, FINISH], []
            run = server.run(task="Go.", agent=AGENT | {"model": kind, "tools": names})
            assert [call["target"] for call in server.calls(run)] == names[1:]
            first, second, _ = offers(provider.requests[1])
            assert first["name"] != second["name"] and len(first["name"]) == 64
            assert provider.requests[1].body.count(second["name"].encode()) == 2
            assert first.get("parameters", first.get("input_schema")) == OFFERED
            assert '"oneOf"' in first["description"]
            check_types(kind, provider.requests)
    jsonschema.Draft202012Validator.check_schema(OFFERED)


def test_mistrals_rules_are_known_or_learnt(serve):
    rule = "Tool call id was call_a but must be a-z, A-Z, 0-9, with a length of 9."
    with Provider() as provider:
        models = {"known": provider.config("mistral"), "learnt": provider.config("openai")}
        server = serve(models=models)
        for name, rejections in ("known", []), ("learnt", [refuse(400, "bad_request", rule)]):
            provider.replies = [LOOK, *rejections, FINISH]
            run = server.run(task="Go.", agent=AGENT | {"model": name})
            server.post(f"/v1/runs/{run['id']}/follow_up?wait=60", {"task": "More."}, 201)
            messages = provider.requests[-1].json["messages"]
            calls = [call["id"] for m in messages for call in m.get("tool_calls", [])]
            assert calls == [m["tool_call_id"] for m in messages if m["role"] == "tool"]
            assert [bool(re.fullmatch("[a-zA-Z0-9]{9}", id_)) for id_ in calls] == [True, True]
            assert [m["role"] for m in messages[-3:]] == ["tool", "assistant", "user"]


def test_claude_is_cached_through_openrouter(serve):
    with Provider() as provider:
        claude = provider.config("openrouter", model="anthropic/claude-x")
        models = {
            "claude": claude,
            "off": claude | {"extra_body": {"cache_control": False}},
            "other": provider.config("openrouter"),
        }
        server = serve(models=models)
        for name in models:
            provider.replies = [LOOK, LOOK, FINISH]
            assert server.run(task="Go.", agent=AGENT | {"model": name})["answer"] == 7
            body = provider.requests[-1].json
            marked = [n for n, m in enumerate(body["messages"]) if "cache_control" in str(m)]
            assert (marked, "cache_control" in body) == ([0, 3, 5] * (name == "claude"), False)


def picture(form, size, **options):
    file = io.BytesIO()
    Image.new("RGB", size).save(file, form, **options)
    return f"data:image/{form};base64,{base64.b64encode(file.getvalue()).decode()}"


def test_claude_gets_at_most_twenty_images_if_one_is_large(serve):
    small = picture("png", (1, 1))
    show = f"import base64\nshow_image(base64.b64decode('{picture('png', (2, 2)).split(',')[1]}'))"
    forms = [("png", {}), ("jpeg", {}), ("gif", {}), ("webp", {}), ("webp", {"lossless": True})]
    with Provider() as provider:
        server = serve(models={"default": provider.config("anthropic")})
        for form, options in forms:
            for size, kept in ((2000, 9), 21), ((9, 2001), 16):
                provider.replies = [Reply(block(show)), Reply(block("final_answer(7)"))]
                images = [picture(form, size, **options)] + [small] * 19
                assert server.run(task="Go.", images=images, agent={"vision": True})["answer"] == 7
                task, _, last = (m["content"] for m in provider.requests[-1].json["messages"])
                assert (len(task) - 1, last[-1]["type"]) == (kept - 1, "image"), (form, size)
                assert ("left out" in json.dumps(task[0])) == (kept < 21)
