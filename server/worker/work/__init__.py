"""Work that code can wait for and give up on: a thread, an executor's item, an asyncio task.

The step process only says who makes each call and who gave up on what. The supervisor, which also
sees HTTP requests, works out what the server must be told (see `abandonment`).
"""

from __future__ import annotations

import _thread
import sys

from .. import session
from ..determinism.clock import is_proxy
from ..patching import when_imported
from ..supervisor import WAKE, WORK

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# Work that starts its own successor would otherwise have an ever longer path.
MAX_DEPTH = 32

next_number = iter(range(1, 1 << 62)).__next__


class Work:
    def __init__(self, parent: Work | None) -> None:
        # The numbers of the work that led to this, and its own. They rise with time.
        self.path: tuple[int, ...] = (*parent.use()[-MAX_DEPTH:], next_number()) if parent else ()
        self.waiter: Work | None = None  # The last that gave up on it.
        self.delivered = False
        # The step whose main thread it comes from, or 0 if it is the main thread.
        self.step: int = (here.work.step or session.step.number) if parent else 0
        self.daemon = False
        self.used = False  # Most tasks neither call nor start anything, and need no following.
        self.stopped: bool = bool(parent) and here.work.stopped  # It may make no more calls.

    def use(self) -> tuple[int, ...]:
        self.used = True
        return self.path

    def begin(self, daemon: bool) -> None:
        """Counts a thread or an executor's item as running."""
        self.daemon, self.used = daemon, True
        alive.add(self)
        # Once the code has ended, a daemon could keep the step going by starting ever more.
        if not (daemon or self.stopped or (session.step.lingering and here.work not in awaited)):
            awaited.add(self)

    def end(self) -> None:
        alive.discard(self)
        excuse(self)

    def run(self, function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        outer, here.work = here.work, self
        try:
            return function(*args, **options)
        finally:
            here.work = outer

    def give_up(self) -> None:
        waiter = current()
        if self.used and not self.delivered and self.waiter is not waiter:
            self.waiter = waiter
            tell("given_up", self.path[-1], next_number(), *self.path[:-1], *waiter.path)

    def deliver(self) -> None:
        self.delivered = True
        if self.waiter:
            self.waiter = None
            tell("delivered", self.path[-1])


class Here(_thread._local):
    work = Work(None)
    submitting = False  # A thread that starts now is a pool's.


here = Here()
alive: set[Work] = set()  # Threads, but for those of pools, and items that have not ended.
awaited: set[Work] = set()  # Those that Python would wait for at exit.


def excuse(work: Work) -> None:
    awaited.discard(work)
    if session.step.lingering and not (alive and awaited) and not session.forked():
        session.channel.send(WAKE)


def cut_off() -> bool:
    """Stops the awaited work at its next call. Returns whether there was any."""
    stopping = list(awaited)
    for work in stopping:
        work.stopped = True
    awaited.clear()
    return bool(stopping)


def left_running() -> str | None:
    if any(not work.delivered for work in list(awaited)):
        return "work"
    return "daemons" if any(not work.delivered for work in list(alive)) else None


def of_task() -> Work | None:
    """`tasks` replaces this when asyncio is imported."""
    return None


def current() -> Work:
    return of_task() or here.work


def spawn() -> Work:
    session.work = sys.modules[__name__]
    return Work(current())


def tell(*words: object) -> None:
    if not session.forked():
        session.channel.send(WORK, " ".join(map(str, words)))


def patch_sender(owner: Any, name: str) -> None:
    plain = getattr(owner, name)

    def send(connection: Any, *args: Any, **options: Any) -> Any:
        if session.work and not session.forked() and is_proxy(connection):
            if session.step.waits:
                session.require_open(name)
            port = connection.getsockname()[1]
            tell("port", port, f"={session.lane()}", here.work.step, *current().use())
        return plain(connection, *args, **options)

    setattr(owner, name, send)


def patch_socket(module: Any) -> None:
    for name in ("send", "sendall", "sendmsg"):
        patch_sender(module.socket, name)


def install_late() -> None:
    if session.step.waits:
        session.on_step = [listener for listener in session.on_step if listener != install_late]
        install()


def patch_on_import(name: str, module: str, function: str) -> None:
    def patch(target: Any) -> None:
        getattr(__import__(module, globals(), None, [function], 1), function)(target)

    when_imported(name, patch)


def install() -> None:
    """Waits for a step that has `waits`: the patches show in tracebacks, which code can read."""
    if not session.step.waits:
        session.on_step.append(install_late)
        return
    when_imported("socket", patch_socket)
    when_imported("ssl", lambda module: patch_sender(module.SSLSocket, "send"))
    patch_on_import("threading", "waits", "patch_threading")
    patch_on_import("concurrent.futures._base", "waits", "patch_futures")
    patch_on_import("concurrent.futures.thread", "waits", "patch_executor")
    patch_on_import("concurrent.futures.process", "waits", "patch_process_executor")
    patch_on_import("multiprocessing.pool", "waits", "patch_thread_pool")
    patch_on_import("asyncio", "tasks", "patch_asyncio")
