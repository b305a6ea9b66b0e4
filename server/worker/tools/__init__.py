"""Tools as Python functions. The server checks the arguments against the schema."""

from __future__ import annotations

from .. import session, values

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def allows_null(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return bool(schema)
    if schema.get("nullable") is True:
        return True
    types = schema.get("type", "null")
    return (
        "null" in (types if isinstance(types, list) else [types])
        and None in schema.get("enum", [None])
        and schema.get("const") is None
        and "$ref" not in schema
        and all(map(allows_null, schema.get("allOf", [])))
        and all(any(map(allows_null, schema.get(key, [True]))) for key in ("anyOf", "oneOf"))
    )


def bind(
    name: str, order: list[str], positional: tuple[Any, ...], named: dict[str, Any]
) -> dict[str, Any]:
    if not order and len(positional) == 1 and isinstance(positional[0], dict):
        arguments = dict(positional[0])
    elif len(positional) > len(order):
        takes = f"at most {len(order)} ({', '.join(order)})" if order else "a dict, or keywords"
        raise TypeError(f"{name}() got {len(positional)} positional arguments but takes {takes}")
    else:
        arguments = dict(zip(order, positional, strict=False))
    for key in named:
        if key in arguments:
            raise TypeError(f"{name}() got multiple values for argument {key!r}")
    return arguments | named


def answer_probes() -> None:
    from ..steps import prepare_imports

    prepare_imports()
    from ..work import idleness

    session.channel.watch = idleness.watch


def wait(name: str, target: str, arguments: str) -> dict[str, Any]:
    answer_probes()
    from ..determinism import clock

    before = clock.mark()
    result = session.call(name, target, arguments)
    clock.move_on(before, result.get("waited_ms", 0) * 10**6)
    return result


def delegate(name: str, target: str, arguments: str) -> dict[str, Any]:
    if session.threads:
        answer_probes()
    return session.call(name, target, arguments)


CALLERS = {"sleep": wait, "signal": wait, "agent": delegate}


def make(definition: dict[str, Any]) -> Callable[..., Any]:
    name = definition["name"]
    schema = definition.get("parameters") or {}
    properties = schema.get("properties") or {}
    required = schema.get("required") or []
    order = sorted(properties, key=lambda key: key not in required)
    omissible = {key for key in order if key not in required and not allows_null(properties[key])}
    call = CALLERS.get(definition.get("type", ""), session.call)

    def tool(*positional: Any, **named: Any) -> Any:
        session.require_open(name)
        given = bind(name, order, positional, named).items()
        arguments = {key: v for key, v in given if v is not None or key not in omissible}
        encoded = values.Encoder(f"the call to {name}()", exact=True).encode(arguments)
        result = call(name, values.quote(name), encoded)
        if result.get("error"):
            raise values.ToolError(result["error"]["message"], result["error"]["code"])
        return result.get("value")

    def local(*positional: Any, **named: Any) -> Any:
        from . import tool_source

        return tool_source.load(name, definition["source"])(*positional, **named)

    function = local if definition.get("type") == "python" else tool
    parameters = (key if key in required else f"{key}=None" for key in order)
    vars(function)["__text_signature__"] = f"({', '.join(parameters) or '**arguments'})"
    function.__name__ = function.__qualname__ = name
    function.__module__ = "__main__"
    function.__doc__ = definition.get("description")
    return function
