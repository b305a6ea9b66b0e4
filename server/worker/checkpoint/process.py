"""The state of the process that has to be back before any library is imported."""

from __future__ import annotations

import builtins
import posix
import sys

from .. import freezing, session

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

plain_import = builtins.__import__
killed: list[int] = []  # Children of `child.run`.


class UnnoticedImports:
    """For modules that need none of the preparation which the code's first import sets off."""

    def __enter__(self) -> None:
        self.hook = builtins.__import__
        builtins.__import__ = plain_import

    def __exit__(self, *_: object) -> None:
        builtins.__import__ = self.hook


def reap() -> None:
    """A large child takes milliseconds to end, which its result need not wait for."""
    try:
        while killed:
            posix.waitpid(killed.pop(), 0)
    except BaseException:
        return  # The code reaps every child or ignores SIGCHLD, or a handler of its has raised.


def has_imported() -> bool:
    return "_reprise.environment" in sys.modules


def has_other_processes() -> bool:
    """The code's came after this one. One whose parent is 0 came from outside the sandbox."""
    for name in posix.listdir("/proc"):
        if name.isdigit() and int(name) > session.pid:
            fields = freezing.read(f"/proc/{name}/stat").rpartition(b")")[2].split()
            if fields and fields[0] != b"Z" and fields[1] != b"0":
                return True
    return False


def running() -> list[str]:
    """What is under way, and so in no checkpoint."""
    if not has_imported():
        return []
    awaiting = sys.modules.get("_reprise.steps.awaiting")
    found = {
        "background threads": session.work and session.work.alive,
        "background tasks": awaiting and awaiting.asyncio.all_tasks(awaiting.loop),
        "background processes": has_other_processes(),
    }
    return [name for name, present in found.items() if present]


def steady_clocks() -> list[Any]:
    from ..determinism import clock

    return [clock.STEADY, clock.PROCESSOR]


def save() -> dict[str, Any] | None:
    """Code that has imported nothing can have changed none of this."""
    if not has_imported():
        return None
    try:
        folder = posix.getcwd()
    except FileNotFoundError:
        folder = None
    posix.umask(mask := posix.umask(0o022))
    given, now = session.environment, posix.environ
    return {
        "folder": folder,
        "umask": mask,
        "environment": {k: now.get(k) for k in (*given, *now) if now.get(k) != given.get(k)},
        "path": [entry for entry in sys.path if type(entry) is str],
        "recursion_limit": sys.getrecursionlimit(),
        "clocks": [source.latest for source in steady_clocks()],
    }


def restore(saved: dict[str, Any] | None) -> None:
    if saved is None:
        return
    from ..steps import prepare_imports

    prepare_imports()
    if saved["folder"] and posix.access(saved["folder"], posix.X_OK):
        posix.chdir(saved["folder"])
    posix.umask(saved["umask"])
    for name, value in saved["environment"].items():
        if value is None:
            posix.environ.pop(name, None)
            posix.unsetenv(name)
        else:
            posix.environ[name] = value
            posix.putenv(name, value)
    sys.modules["time"].tzset()
    sys.path[:] = saved["path"]
    sys.setrecursionlimit(saved["recursion_limit"])
    for source, latest in zip(steady_clocks(), saved["clocks"], strict=True):
        source.latest = max(source.latest, latest)
