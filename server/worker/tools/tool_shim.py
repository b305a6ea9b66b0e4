"""As much of `smolagents` as the source of a tool needs, for runtimes that do not have it."""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

from .. import session


class Tool:
    name: str
    description: str
    inputs: dict[str, dict[str, Any]]
    output_type: str
    output_schema: dict[str, Any] | None = None
    is_initialized = False

    def __init__(self, *args: Any, **options: Any) -> None:
        self.is_initialized = False

    def setup(self) -> None:
        self.is_initialized = True

    def forward(self, *args: Any, **named: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward() method")

    def __call__(self, *args: Any, sanitize_inputs_outputs: bool = False, **named: Any) -> Any:
        if not self.is_initialized:
            self.setup()
            self.is_initialized = True
        packed = len(args) == 1 and not named and isinstance(args[0], dict)
        if packed and args[0].keys() <= self.inputs.keys():
            return self.forward(**args[0])
        return self.forward(*args, **named)


class FunctionTool(Tool):
    def __init__(self, function: Callable[..., Any]) -> None:
        from . import tool_schema

        functools.update_wrapper(self, function)
        self.function = function
        self.name = function.__name__
        self.description, schema = tool_schema.of_function(function)
        self.inputs = schema["properties"]
        self.output_type = "any"

    def forward(self, *args: Any, **named: Any) -> Any:
        return self.function(*args, **named)


def install() -> None:
    if "smolagents" not in sys.modules and not importlib.util.find_spec("smolagents"):
        make_modules()
    if session.is_notebook and getattr(sys.modules.get("smolagents"), "Tool", None) is Tool:
        from . import tool_extras

        tool_extras.install()


def make_modules() -> None:
    package, tools = type(sys)("smolagents"), type(sys)("smolagents.tools")
    for module in (package, tools):
        vars(module).update(Tool=Tool, tool=FunctionTool)
        sys.modules[module.__name__] = module
    vars(package).update(tools=tools, __path__=[])
