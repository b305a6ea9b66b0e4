"""help() for a run whose tools are too many to list, and whose docs the server has."""

from __future__ import annotations

from ..steps import grants

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def make_help(definitions: list[dict[str, Any]], provided: dict[str, Any]) -> Callable[..., None]:
    describe = next(tool["name"] for tool in definitions if tool.get("action") == "describe")
    names = {tool["name"] for tool in definitions}

    def help(*subjects: Any) -> None:
        subject = subjects[0] if subjects else None
        name = subject if isinstance(subject, str) else getattr(subject, "__name__", "")
        if name in names and (isinstance(subject, str) or provided[name] is subject):
            print(provided[describe](name=name), end="")
            return
        grants.help(*subjects)

    return help
