"""Replaces functions of the standard library, without importing a module to do so."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

RUNTIME = "/opt/runtime"

patches: dict[str, list[Callable[[Any], None]]] = {}


class Builtin(staticmethod):  # type: ignore[type-arg]
    """Acts as a function written in C does: a class does not bind it, and it pickles by name."""

    def __reduce__(self) -> str:
        return self.__name__

    def __repr__(self) -> str:
        return f"<built-in function {self.__name__}>"


def replace(module: Any, name: str, function: Callable[..., Any]) -> None:
    function.__name__ = function.__qualname__ = name
    function.__module__ = module.__name__
    function.__doc__ = getattr(module, name).__doc__
    setattr(module, name, builtin(module, function))


def wrap(owner: Any, name: str = "") -> Callable[[Callable[..., Any]], None]:
    """Replaces a Python function by the decorated one, which is given the plain one first."""

    def install(function: Callable[..., Any]) -> None:
        plain = getattr(owner, name or function.__name__)

        def wrapper(*args: Any, **options: Any) -> Any:
            return function(plain, *args, **options)

        for detail in ("__module__", "__name__", "__qualname__", "__doc__"):
            setattr(wrapper, detail, getattr(plain, detail))
        vars(wrapper)["__wrapped__"] = plain
        setattr(owner, name or function.__name__, wrapper)

    return install


def when_imported(name: str, patch: Callable[[Any], None]) -> None:
    if name in sys.modules:
        patch(sys.modules[name])
    else:
        patches.setdefault(name, []).append(patch)


class PatchingLoader:
    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        spec = module.__spec__
        module.__loader__ = spec.loader = self.loader
        self.loader.exec_module(module)
        if not (spec.origin or "").startswith((sys.base_prefix, RUNTIME)) and spec.has_location:
            return  # The code's own module of the same name.
        for patch in patches[spec.name]:
            patch(module)


class PatchingFinder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in patches:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec: Any = hasattr(finder, "find_spec") and finder.find_spec(name, path, target)
            if spec:
                spec.loader = PatchingLoader(spec.loader)
                return spec
        return None


# What preloaded modules were given in place of functions that are replaced only later.
stand_ins: dict[tuple[str, str], Builtin] = {}


def builtin(module: Any, function: Callable[..., Any]) -> Builtin:
    result = stand_ins.pop((module.__name__, function.__name__), None) or Builtin(function)
    Builtin.__init__(result, function)
    return result
