"""What a checkpoint needs to know of the steps so far, which their variables do not show."""

from __future__ import annotations

import _ast
import _stat
import posix
import sys

from . import files, process

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from ..session import Step

MAX_FILES = 20_000
BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")

cpu_ms = 0  # Of all steps, in whichever sandbox.
imports: dict[str, None] = {}  # `import a.b` leaves no variable for `b`.
attributes: dict[str, None] = {}  # Of libraries, which the code has set: "stripe:api_key".
ran: dict[int, list[str]] = {}  # The steps of this sandbox, and the files that a rerun wrote.
marks: dict[str, tuple[int, ...]] = {}
counted = 0.0


def skip_time() -> float:
    """Returns the processor's seconds since the last call."""
    global counted
    before, counted = counted, sum(posix.times()[:4])
    return counted - before


def written_files() -> list[str]:
    """Since the last call."""
    global marks
    before, marks = marks, {}
    for (path, status), _ in zip(files.walk([]), range(MAX_FILES), strict=False):
        if _stat.S_ISREG(status.st_mode):
            marks[path] = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return [path for path, mark in marks.items() if before.get(path) != mark]


def statements(block: list[Any]) -> Iterator[Any]:
    for node in block:
        yield node
        for name in BLOCKS:
            yield from statements(getattr(node, name, []))


def note_attribute(target: Any) -> None:
    path: list[str] = []
    while isinstance(target, _ast.Attribute):
        path.insert(0, target.attr)
        target = target.value
    root = (
        sys.modules["__main__"].__dict__.get(target.id) if isinstance(target, _ast.Name) else None
    )
    if path and issubclass(type(root), type):
        path.insert(0, root.__qualname__)  # type: ignore[union-attr]
        root = sys.modules.get(root.__module__)
    if path and issubclass(type(root), type(sys)) and vars(root).get("__name__") != "__main__":
        attributes[f"{vars(root).get('__name__')}:{'.'.join(path)}"] = None


def note(step: Step) -> None:
    global cpu_ms
    cpu_ms += round(skip_time() * 1000)
    ran[step.number] = written_files() if step.mode == "repeat" else []
    for node in statements(step.statements if process.has_imported() else []):
        if isinstance(node, _ast.Import):
            imports.update((alias.name, None) for alias in node.names)
        elif isinstance(node, _ast.ImportFrom) and node.module:
            imports[node.module] = None
        elif isinstance(node, _ast.Assign):
            for target in node.targets:
                note_attribute(target)
        elif isinstance(node, _ast.AugAssign):
            note_attribute(node.target)


def save() -> tuple[int, list[str], list[str]]:
    return cpu_ms, [name for name in imports if name in sys.modules], list(attributes)


def restore(saved: tuple[int, list[str], list[str]]) -> None:
    global cpu_ms
    cpu_ms = saved[0]
    imports.update(dict.fromkeys(saved[1]))
    attributes.update(dict.fromkeys(saved[2]))
