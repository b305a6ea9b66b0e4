"""A lane is a line of execution, named by how it was created and not by when it ran.

A step's main thread, each thread, each work item of a thread pool and each forked child has one.
Entropy and clock readings belong to a lane, so the scheduler cannot change who gets which.
"""

from __future__ import annotations

import _thread
import posix

from .. import session
from ..patching import replace, when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

MAX_NAME = 60  # In a call's frame.


class Lane:
    def __init__(self, name: str) -> None:
        self.name, self.step = name, name.partition(".")[0]
        self.children = 0
        self.draws = 0
        self.generator: Any = None

    def spawn(self) -> Lane:
        self.children += 1
        return Lane(f"{self.name}.{self.children}")

    def aside(self) -> Lane:
        """A lane for work that may or may not happen, which leaves this one as it was."""
        return Lane(f"{self.name}.{self.children}~{self.draws}")

    def run(self, function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        outer, current.lane = current.lane, self
        try:
            return function(*args, **options)
        finally:
            current.lane = outer


class Current(_thread._local):
    lane = Lane("native")  # Shared by the threads that C code starts.
    child = lane


current = Current()
main = current.lane
on_thread: list[Callable[[], None]] = []


def begin_step() -> None:
    global main
    main = current.lane = Lane(str(session.step.number))


def name_unless_main() -> str:
    return "" if current.lane is main else current.lane.name[-MAX_NAME:]


def patch_starter(name: str) -> None:
    plain_start = getattr(_thread, name)

    def start(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        lane = current.lane.spawn()

        def run(*args: Any, **options: Any) -> None:
            try:
                lane.run(function, *args, **options)
            finally:
                session.threads.discard(lane)

        for listener in on_thread:
            listener()
        session.threads.add(lane)
        try:
            return plain_start(run, *args, **options)
        except (RuntimeError, TypeError):
            session.threads.discard(lane)
            raise

    replace(_thread, name, start)


def patch_executor(module: Any) -> None:
    plain_submit = module.ThreadPoolExecutor.submit

    def submit(self: Any, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        item = current.lane.spawn()
        # Whether the pool starts a thread depends on timing.
        return current.lane.aside().run(plain_submit, self, item.run, fn, *args, **kwargs)

    module.ThreadPoolExecutor.submit = submit


def before_fork() -> None:
    current.child = current.lane.spawn()


def enter_child() -> None:
    global main
    main = current.lane = current.child


def install() -> None:
    begin_step()
    session.on_step.append(begin_step)
    session.lane = name_unless_main
    for name in ("start_new_thread", "start_joinable_thread"):
        if hasattr(_thread, name):
            patch_starter(name)
    when_imported("concurrent.futures.thread", patch_executor)
    posix.register_at_fork(before=before_fork, after_in_child=enter_child)
