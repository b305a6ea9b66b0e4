"""The rest of `smolagents` that tools import: its helpers, and stand-ins for what needs more."""

from __future__ import annotations

import base64
import importlib.util
import io
import json
import keyword
import os
import sys
import tempfile
import time
from typing import Any

from ..notebook import StandIn
from ..steps import images
from . import tool_shim


def truncate_content(content: str, max_length: int = 20000) -> str:
    if len(content) <= max_length:
        return content
    note = f"..._This content has been truncated to stay below {max_length} characters_..."
    return "\n".join([content[: max_length // 2], note, content[-max_length // 2 :]])


def encode_image_base64(image: Any) -> str:
    return base64.b64encode(images.read(image)).decode()


def make_image_url(base64_image: str) -> str:
    return f"data:image/png;base64,{base64_image}"


def make_json_serializable(value: Any) -> Any:
    return json.loads(json.dumps(value, default=lambda item: getattr(item, "__dict__", str(item))))


def is_valid_name(name: object) -> bool:
    return isinstance(name, str) and name.isidentifier() and not keyword.iskeyword(name)


def _is_package_available(package_name: str) -> bool:
    return importlib.util.find_spec(package_name) is not None


class RateLimiter:
    def __init__(self, requests_per_minute: float | None = None) -> None:
        self.pause = 60 / requests_per_minute if requests_per_minute else 0.0
        self.next_at = 0.0

    def throttle(self) -> None:
        time.sleep(max(self.next_at - time.time(), 0))
        self.next_at = time.time() + self.pause


class AgentError(Exception):
    def __init__(self, message: str, logger: object = None) -> None:
        super().__init__(message)
        self.message = message


class AgentExecutionError(AgentError):
    pass


class AgentToolCallError(AgentExecutionError):
    pass


class AgentToolExecutionError(AgentExecutionError):
    pass


class AgentParsingError(AgentError):
    pass


class AgentType:
    def __init__(self, value: Any) -> None:
        self.value = value

    def to_raw(self) -> Any:
        return self.value

    def to_string(self) -> str:
        return str(self.value)

    def __str__(self) -> str:
        return self.to_string()


class AgentText(AgentType, str):
    pass


class AgentImage(AgentType):
    """Stands for the PIL image, and as text for the path of its file."""

    def to_raw(self) -> Any:
        return importlib.import_module("PIL.Image").open(io.BytesIO(images.read(self.value)))

    def to_string(self) -> str:
        if not isinstance(self.value, str | os.PathLike):
            with tempfile.NamedTemporaryFile(suffix=".png", delete=False) as file:
                file.write(images.read(self.value))
            self.value = file.name
        return str(self.value)

    __fspath__ = to_string

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("value", "read"):
            raise AttributeError(name)
        return getattr(self.to_raw(), name)


class Absent(type):
    """A name that may be imported, since tools often import more than they use."""

    def refuse(cls, *args: Any, **options: Any) -> Any:
        raise ImportError(f"{cls.__name__} needs the package smolagents in the run's runtime")

    __call__ = refuse

    def __init__(cls, name: str, bases: tuple[type, ...], members: dict[str, Any]) -> None:
        for base in bases:
            if isinstance(base, Absent):
                base.refuse()

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return cls.refuse()


PROVIDED: list[Any] = [
    *(truncate_content, encode_image_base64, make_image_url, make_json_serializable),
    *(is_valid_name, _is_package_available, RateLimiter, AgentType, AgentText, AgentImage),
    *(AgentError, AgentExecutionError, AgentToolCallError, AgentToolExecutionError),
    AgentParsingError,
]
NAMES = {thing.__name__: thing for thing in PROVIDED} | {
    "Tool": tool_shim.Tool,
    "BaseTool": tool_shim.Tool,
    "tool": tool_shim.FunctionTool,
    "MAX_LENGTH_TRUNCATE_CONTENT": 20000,
}
MODULES = ("utils", "agent_types", "default_tools", "agents", "models", "monitoring", "memory")


def look_up(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return (
        importlib.import_module(f"smolagents.{name}") if name in MODULES else Absent(name, (), {})
    )


def fill(module: Any) -> None:
    vars(module).update(NAMES, __getattr__=look_up)


def install() -> None:
    """Adds to the modules that `tool_shim` has made."""
    if "truncate_content" not in vars(sys.modules["smolagents"]):
        fill(sys.modules["smolagents"])
        fill(sys.modules["smolagents.tools"])
        sys.meta_path.append(StandIn("smolagents", fill))
