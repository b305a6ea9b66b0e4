"""Modules that were imported before the run began, and that code cannot tell from new ones.

They are kept out of `sys.modules` until the code imports them. An import then does again all that
the real one did to the run: it brings in the modules that that one did, reads the same clocks,
draws the same entropy, and applies the worker's patches, all in the same order. `rehearsal` finds
out what those are.
"""

from __future__ import annotations

import sys

from .. import session
from ..patching import patches

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

bootstrap: Any = sys.modules["_frozen_importlib"]


class Preloaded:
    __slots__ = ("effects", "is_attribute", "module", "spec")

    def __init__(self) -> None:
        self.module: Any = None
        self.spec: Any = None  # None if another module put it in `sys.modules`.
        self.effects: list[str | Callable[[], object]] = []  # A name stands for an import.
        self.is_attribute = False  # Of its package, but only once it has been imported.


hidden: dict[str, Preloaded] = {}
modules: dict[str, Any] = {}  # Hidden or not.


def redo(effects: list[str | Callable[[], object]]) -> None:
    for effect in effects:
        if not isinstance(effect, str):
            effect()
        elif effect in hidden:
            reveal(effect)


def reveal(name: str) -> None:
    """As an import, in a tenth of the time."""
    if session.threads and hidden[name].spec:
        bootstrap._gcd_import(name)  # Its locks keep other threads from a module that is not ready.
        return
    package, _, last = name.rpartition(".")
    if package in hidden:
        reveal(package)
    found = hidden.pop(name, None)
    if not found or sys.modules.setdefault(name, found.module) is not found.module:
        return
    redo(found.effects)
    for patch in patches.get(name, ()):
        patch(found.module)
    if found.is_attribute and package in sys.modules:
        setattr(sys.modules[package], last, found.module)


class Loader:
    def __init__(self, found: Preloaded) -> None:
        self.found = found

    def __getattr__(self, name: str) -> Any:
        return getattr(self.found.spec.loader, name)

    def create_module(self, spec: Any) -> Any:
        return self.found.module

    def exec_module(self, module: Any) -> None:
        module.__spec__, module.__loader__ = self.found.spec, self.found.spec.loader
        if hidden.pop(self.found.spec.name, None):
            redo(self.found.effects)


class Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        found = hidden.get(name)
        if not (found and found.spec):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec: Any = hasattr(finder, "find_spec") and finder.find_spec(name, path, target)
            if spec:
                if spec.origin == found.spec.origin:  # Else it is the code's own.
                    spec.loader = Loader(found)
                return spec
        return None
