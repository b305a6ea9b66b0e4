"""Finds the tool in a Python tool's source: to call it in a run, or to describe it at the start."""

from __future__ import annotations

import ast
import inspect
import linecache
import sys
import threading
from collections.abc import Callable
from typing import Any

from . import tool_outline, tool_schema, tool_shim

loaded: dict[tuple[str, str], Callable[..., Any]] = {}
loading = threading.RLock()


def prepare(name: str, source: str) -> tuple[ast.Module, str, dict[str, Any]]:
    """The source's tree, its file name, and the namespace of a new module to run it in."""
    tool_shim.install()
    source = source.removeprefix("\ufeff")
    filename = f"<tool {name}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
    module = sys.modules[f"tool_{name}"] = type(sys)(f"tool_{name}")
    return ast.parse(source, filename), filename, vars(module)


def is_tool(value: object) -> bool:
    kind = value if isinstance(value, type) else type(value)
    return any(base.__name__ == "Tool" for base in kind.__mro__[1:])


def find(name: str, namespace: dict[str, Any]) -> Any:
    """What is called `name`, or else the only candidate of the likeliest sort."""
    own = {
        key: value
        for key, value in namespace.items()
        if getattr(value, "__module__", None) == namespace["__name__"]
        or (is_tool(value) and not isinstance(value, type))
    }
    instances = {k: v for k, v in own.items() if is_tool(v) and not isinstance(v, type)}
    classes = {k: v for k, v in own.items() if is_tool(v) and isinstance(v, type)}
    leaves = {k: v for k, v in classes.items() if not v.__subclasses__()}
    functions = {k: v for k, v in own.items() if inspect.isfunction(v) and k[0] != "_"}
    wrapped = {k: v for k, v in own.items() if hasattr(v, "__wrapped__") and k[0] != "_"}
    for key, value in (instances | leaves | classes | functions | wrapped).items():
        if name in (key, getattr(value, "name", None)):
            return value
    candidates = instances or leaves or functions or wrapped
    if len(candidates) == 1:
        return next(iter(candidates.values()))
    found = f"could mean any of {', '.join(candidates)}" if candidates else "has no tool"
    raise LookupError(f"the source {found}: expected a function, @tool or Tool called {name}")


def load(name: str, source: str) -> Callable[..., Any]:
    with loading:
        if (name, source) not in loaded:
            tree, filename, namespace = prepare(name, source)
            exec(compile(tree, filename, "exec", dont_inherit=True), namespace)
            found = find(name, namespace)
            loaded[name, source] = found() if isinstance(found, type) else found
        return loaded[name, source]


def describable(kind: type, failures: list[tool_outline.Failure]) -> Any:
    """A Tool subclass itself if it has all that is shown of it, or else an instance."""
    # A run will have the instance that the source could not make here.
    if not any(kind.__name__ in failure.calls for failure in failures):
        try:
            inspect.signature(kind).bind()
        except TypeError as error:
            raise TypeError(
                f"{kind.__name__}() is {error}; end the source with an instance of it"
            ) from None
    return kind if hasattr(kind, "description") and hasattr(kind, "inputs") else kind()


def describe(name: str, source: str) -> dict[str, Any]:
    tree, filename, namespace = prepare(name, source)
    failures = tool_outline.run(name, tree, filename, namespace)
    try:
        found = find(name, namespace)
        if isinstance(found, type):
            found = describable(found, failures)
        if isinstance(found, tool_shim.FunctionTool):
            found = found.function
        of = tool_schema.of_tool if is_tool(found) else tool_schema.of_function
        text, schema = of(found)
    except (LookupError, TypeError, AttributeError) as error:
        raise LookupError("; ".join([str(error), *(f.words for f in failures)])) from None
    return {"description": text, "parameters": schema}
