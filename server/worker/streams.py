"""The code's standard streams. Output is unbuffered, so that a crash or a hang loses none."""

from __future__ import annotations

import builtins
import gc
import io
import posix
import sys

from .patching import replace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

NAMES = ("stdin", "stdout", "stderr")
SMALL_HEAP_BLOCKS = 2_000_000

ours: dict[str, io.TextIOWrapper] = {}
spares: list[int] = []
plain_print = print


def print_whole(*values: object, file: Any = None, **options: Any) -> None:
    # One write for each call is quicker than one for each value, and keeps threads' lines whole.
    target = sys.stdout if file is None else file
    if target is ours["stdout"] or target is ours["stderr"]:
        text = io.StringIO()
        plain_print(*values, file=text, **options)
        target.write(text.getvalue())
    else:
        plain_print(*values, file=file, **options)


def install(descriptors: tuple[int, ...]) -> None:
    """`descriptors` are spare copies of the standard three, of which the first is /dev/null."""
    spares.extend(descriptors)
    restore()


def replace_print() -> None:
    replace(builtins, "print", print_whole)


def usable(stream: io.TextIOWrapper | None) -> bool:
    try:
        return stream is not None and not stream.closed and stream.write_through
    except ValueError:  # It was detached.
        return False


def use_ours(number: int) -> None:
    name = NAMES[number]
    setattr(sys, name, None)  # Dropping a wrapper around our buffer closes the buffer.
    if not usable(ours.get(name)):
        raw = io.FileIO(number, "w" if number else "r", closefd=False)
        ours[name] = io.TextIOWrapper(
            raw if number else io.BufferedReader(raw),
            "utf-8",
            "backslashreplace",
            write_through=True,
        )
    setattr(sys, name, ours[name])
    setattr(sys, f"__{name}__", ours[name])


def restore() -> None:
    """Undoes whatever an earlier step closed, redirected or replaced."""
    for number, spare in enumerate(spares):
        posix.dup2(spare, number)
        use_ours(number)


def silence() -> None:
    posix.dup2(spares[0], 1)
    posix.dup2(spares[0], 2)


def try_flush(stream: Any, only_files: bool = False) -> None:
    try:
        if not only_files or (stream.writable() and stream.seekable()):
            stream.flush()
    except Exception:
        return  # The code closed it, or put something else in its place.


def flush() -> None:
    for name in NAMES[1:]:
        try_flush(getattr(sys, name, None))
        try_flush(ours[name])
    if hasattr(sys.modules.get("ctypes"), "pythonapi"):
        sys.modules["ctypes"].pythonapi.fflush(None)  # What C code has printed.


def flush_files() -> None:
    """Flushes files that the code has open, unless finding them would take long."""
    if sys.getallocatedblocks() < SMALL_HEAP_BLOCKS:
        kinds = {id(kind) for kind in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)}
        for stream in [item for item in gc.get_objects() if id(type(item)) in kinds]:
            try_flush(stream, only_files=True)
