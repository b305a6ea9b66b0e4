"""Loads a value's pickle, and names the objects that each sandbox has its own of."""

from __future__ import annotations

import builtins
import sys
from _pickle import Unpickler

from .. import streams
from . import variables

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Container
    from typing import Any

SYSTEM = ("path", "modules", "argv", "meta_path")


def import_module(name: str) -> Any:
    if name not in sys.modules:
        __import__(name)
    return sys.modules[name]


def namespace_names() -> dict[int, str]:
    """The fixtures that are modules' globals. A forked process copies a page or two for each."""
    names: dict[int, str] = {}
    for name, module in list(sys.modules.items()):
        if isinstance(module, type(sys)):
            names.setdefault(id(object.__getattribute__(module, "__dict__")), f"globals {name}")
    return names


def fixture_names() -> dict[int, str]:
    """The others, by the ids of the objects."""
    names = {id(getattr(sys, name)): f"sys {name}" for name in SYSTEM}
    for name, stream in streams.ours.items():
        names |= {id(stream): f"stream {name}", id(stream.buffer): f"buffer {name}"}
    if awaiting := sys.modules.get("_reprise.steps.awaiting"):
        names[id(awaiting.loop)] = "loop of steps"
    names[id(variables.main)] = "globals __main__"
    return names


def fixture(name: str) -> Any:
    kind, _, name = name.partition(" ")
    if kind == "loop":
        return import_module("_reprise.steps.awaiting").loop
    if kind == "globals":
        return variables.main if name == "__main__" else vars(import_module(name))
    if kind == "sys":
        return getattr(sys, name)
    return streams.ours[name] if kind == "stream" else streams.ours[name].buffer


def tool(name: str) -> Any:
    return variables.provided.get(name) or getattr(builtins, name)


class Loader(Unpickler):
    own_modules: Container[str] = ()

    def __init__(self, file: Any, buffers: list[Any], shared: Callable[[Any], Any]) -> None:
        super().__init__(file, buffers=buffers)
        self.shared = shared

    def persistent_load(self, name: Any) -> Any:
        if isinstance(name, str):
            return name
        return fixture(*name) if len(name) == 1 else self.shared(name)

    def find_class(self, module: str, name: str) -> Any:
        if module == "__main__" or module in self.own_modules:
            raise LookupError(f"{name} is saved by a name that a new sandbox does not have")
        return super().find_class(module, name)
