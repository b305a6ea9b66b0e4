"""The state as values by key, and how each is put back.

"total" is a variable of the steps. "helper:cache" is one of a module of the code's own, or an
attribute of a library that the code has set. ":pandas options" is one of `settings`.
"""

from __future__ import annotations

import sys

from .. import preloading
from . import files, history, process, settings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

SKIPPED = ("__builtins__", "__warningregistry__")
WRITABLE = tuple(f"{root}/" for root in files.ROOTS)

main: dict[str, Any] = {}  # The steps' namespace.
provided: dict[str, Any] = {}  # Tools and the like, which each sandbox gets anew.
searched = 0  # How many modules there were when none of them was the code's own.


def is_own(name: str, module: Any) -> bool:
    """Whether it is a working file or a Python tool, which an import would run again."""
    # To look into a preloaded module would copy the pages that it shares with its template.
    if preloading.modules.get(name) is module or type(module) is not type(sys):
        return False
    path = vars(module).get("__file__")
    if type(path) is str:
        is_working = path.startswith(WRITABLE) or not path.startswith("/")
        return is_working and path.endswith(".py") and not path.startswith(files.INSTALLATION)
    return name.startswith("tool_") and vars(module).get("__spec__") is None


def own_modules() -> dict[str, dict[str, Any]]:
    global searched
    if searched == len(sys.modules) or not process.has_imported():
        return {}
    found = {name: vars(m) for name, m in list(sys.modules.items()) if is_own(name, m)}
    searched = 0 if found else len(sys.modules)
    return found


def module_name(value: Any) -> str | None:
    """The name under which `value` can be imported."""
    name = vars(value).get("__name__") if issubclass(type(value), type(sys)) else None
    return name if type(name) is str and sys.modules.get(name) is value else None


def named(namespace: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    return {
        prefix + name: value
        for name, value in list(namespace.items())
        if type(name) is str
        and name not in SKIPPED
        and ":" not in name
        and not (name in provided and provided[name] is value and not prefix)
    }


def gather() -> dict[str, Any]:
    """All that can be had without running any of the code. `gather_rest` has the remainder."""
    state = named(main)
    for name, namespace in own_modules().items():
        state |= named(namespace, f"{name}:")
    for key in history.attributes:
        module, path = key.split(":")
        members = vars(sys.modules[module]) if module in sys.modules else {}
        if path in members:
            state[key] = members[path]
    return state | settings.gather(settings.LIGHT)


def needs_child() -> bool:
    nested = any("." in key.partition(":")[2] for key in history.attributes)
    return nested or bool(own_modules()) or any(row[0] in sys.modules for row in settings.HEAVY)


def holder(key: str) -> tuple[Any, str]:
    module, path = key.split(":")
    *steps, name = path.split(".")
    found = sys.modules[module]
    for step in steps:
        found = getattr(found, step)
    return found, name


def gather_rest() -> dict[str, Any]:
    state = {}
    for key in history.attributes:
        try:
            owner, name = holder(key)
            state[key] = vars(owner)[name] if isinstance(owner, type) else getattr(owner, name)
        except Exception:
            continue  # The statement that sets it has not run.
    return state | settings.gather(settings.HEAVY)


def get(key: str) -> Any:
    return getattr(*holder(key)) if ":" in key else main[key]


def put(key: str, value: Any) -> None:
    if key.startswith(":"):
        settings.restore(key, value)
    elif ":" in key:
        setattr(*holder(key), value)
    else:
        main[key] = value


def shown(key: str) -> str:
    return key.lstrip(":").replace(":", ".")
