"""The description and the parameters of a Python tool, as a model is shown them."""

from __future__ import annotations

import inspect
import json
import re
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Schema = dict[str, Any]

PLAIN = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
TYPES = {*PLAIN.values(), "array", "object"}
ARGUMENTS = re.compile(r"^(?:Args|Arguments|Parameters):[ \t]*\n((?:(?:[ \t].*)?(?:\n|$))*)", re.M)
ENTRY = re.compile(r"\s*(\w+)\s*(?:\(.*?\))?:(.*)")


def of_hint(hint: Any) -> Schema:
    origin, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin is typing.Annotated:
        return of_hint(parts[0])
    if origin is typing.Literal:
        return {"enum": list(parts)} if all(type(part) in PLAIN for part in parts) else {}
    if origin in (typing.Union, types.UnionType):
        return {"anyOf": [of_hint(part) for part in parts]}
    if not isinstance(origin, type):
        return {}
    if origin in PLAIN:
        return {"type": PLAIN[origin]}
    if issubclass(origin, Mapping):
        return {"type": "object"}
    if issubclass(origin, (Sequence, set)) and origin is not bytes:
        return {"type": "array"} | ({"items": of_hint(parts[0])} if len(parts) == 1 else {})
    return {}


def of_parameter(parameter: inspect.Parameter, namespace: dict[str, Any]) -> Schema:
    hint = parameter.annotation
    try:
        while isinstance(hint, str) and hint != (value := eval(hint, namespace)):
            hint = value
    except Exception:  # It names a package that only the run's runtime has.
        return {}
    return of_hint(hint)


def default_of(parameter: inspect.Parameter) -> Schema:
    try:
        return {"default": json.loads(json.dumps(parameter.default, allow_nan=False))}
    except (TypeError, ValueError):
        return {}


def split_docstring(text: str, names: set[str]) -> tuple[str, dict[str, str]]:
    """The text without its "Args:" section, and what that says of each parameter."""
    section = ARGUMENTS.search(text)
    if not section:
        return text, {}
    notes: dict[str, str] = {}
    name = None
    for line in section[1].splitlines():
        if (entry := ENTRY.match(line)) and entry[1] in names:
            name, line = entry[1], entry[2]
        if name:
            notes[name] = f"{notes.get(name, '')} {line.strip()}".strip()
    return (text[: section.start()] + text[section.end() :]).strip(), notes


def named_parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    every = inspect.signature(function).parameters
    return {name: p for name, p in every.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def of_function(function: Callable[..., Any]) -> tuple[str, Schema]:
    parameters = named_parameters(function)
    description, notes = split_docstring(inspect.getdoc(function) or "", set(parameters))
    namespace = getattr(inspect.unwrap(function), "__globals__", {})
    properties = {
        name: of_parameter(parameter, namespace)
        | default_of(parameter)
        | ({"description": notes[name]} if name in notes else {})
        for name, parameter in parameters.items()
    }
    required = [name for name, p in parameters.items() if p.default is p.empty]
    return description, {"type": "object", "properties": properties, "required": required}


def of_input(given: Schema) -> Schema:
    kinds = given.get("type", [])
    kinds = [kinds] if isinstance(kinds, str) else list(kinds)
    schema: Schema = {key: given[key] for key in ("description", "enum") if key in given}
    if kinds and TYPES.issuperset(kinds):  # Not "any", "image" or "audio".
        schema["type"] = kinds[0] if len(kinds) == 1 else kinds
    return schema


def of_tool(tool: Any) -> tuple[str, Schema]:
    """`tool` is a Tool, or its class. The order is that of forward(), which takes the call."""
    parameters = named_parameters(tool.forward)
    properties, required = {}, []
    for name in dict.fromkeys(
        [*(name for name in parameters if name in tool.inputs), *tool.inputs]
    ):
        given, parameter = tool.inputs[name], parameters.get(name)
        properties[name] = of_input(given) | (default_of(parameter) if parameter else {})
        if parameter.default is parameter.empty if parameter else not given.get("nullable"):
            required.append(name)
    return tool.description, {"type": "object", "properties": properties, "required": required}
