"""Follows threads and futures: their start, their end, and the waits for them."""

from __future__ import annotations

import sys

from ..patching import wrap
from . import Work, here, spawn

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any


def after_wait(waited: Any, ended: bool) -> None:
    work: Work | None = getattr(waited, "_reprise_work", None)
    if work and ended:
        work.deliver()
    elif work:
        work.give_up()


def patch_threading(module: Any) -> None:
    plain_is_alive = module.Thread.is_alive

    @wrap(module.Thread)
    def start(plain: Any, thread: Any) -> None:
        if thread.ident is not None:
            plain(thread)  # Which raises.
        work = thread._reprise_work = spawn()
        if not here.submitting:
            work.begin(thread.daemon)
        try:
            plain(thread)
        except RuntimeError:
            work.end()
            raise

    @wrap(module.Thread)
    def _bootstrap_inner(plain: Any, thread: Any) -> None:
        work = getattr(thread, "_reprise_work", None) or spawn()
        try:
            work.run(plain, thread)
        finally:
            work.end()

    @wrap(module.Thread)
    def join(plain: Any, thread: Any, timeout: float | None = None) -> None:
        try:
            plain(thread, timeout)
        except BaseException:
            after_wait(thread, False)
            raise
        after_wait(thread, not plain_is_alive(thread))

    @wrap(module.Thread)
    def is_alive(plain: Any, thread: Any) -> Any:
        alive = plain(thread)
        if not alive:
            after_wait(thread, True)
        return alive


def patch_futures(module: Any) -> None:
    def take(plain: Any, future: Any, timeout: float | None = None) -> Any:
        try:
            value = plain(future, timeout)
        except BaseException as error:
            after_wait(future, error is future._exception)
            raise
        after_wait(future, True)
        return value

    wrap(module.Future, "result")(take)
    wrap(module.Future, "exception")(take)

    @wrap(module.Future)
    def _invoke_callbacks(plain: Any, future: Any) -> None:
        work = getattr(future, "_reprise_work", None)
        try:
            (work or here.work).run(plain, future)
        finally:
            if work:
                work.end()

    @wrap(module.Future)
    def cancel(plain: Any, future: Any) -> Any:
        # asyncio drops a result that was on its way to a future that has been cancelled.
        if not future.done() or sys._getframe(2).f_globals.get("__name__") == "asyncio.futures":
            after_wait(future, False)
        return plain(future)

    @wrap(module)
    def wait(plain: Any, fs: Any, timeout: Any = None, return_when: str = "ALL_COMPLETED") -> Any:
        futures = list(fs)
        try:
            outcome = plain(futures, timeout, return_when)
        except BaseException:
            for future in futures:
                after_wait(future, False)
            raise
        for future in outcome.done:
            after_wait(future, True)
        satisfied = {
            module.FIRST_COMPLETED: bool(outcome.done),
            module.FIRST_EXCEPTION: any(future._exception for future in outcome.done),
        }
        for future in () if satisfied.get(return_when) else outcome.not_done:
            after_wait(future, False)
        return outcome

    @wrap(module)
    def as_completed(plain: Any, fs: Any, timeout: float | None = None) -> Iterator[Any]:
        left = dict.fromkeys(fs)
        try:
            for future in plain(list(left), timeout):
                del left[future]
                after_wait(future, True)
                yield future
        except GeneratorExit:
            raise
        except BaseException:
            for future in left:
                after_wait(future, False)
            raise

    vars(sys.modules["concurrent.futures"]).update(
        wait=module.wait, as_completed=module.as_completed
    )


def submit(work: Work, plain: Any, /, *args: Any, **kwargs: Any) -> Any:
    work.begin(daemon=False)
    here.submitting = True
    try:
        future = plain(*args, **kwargs)
    except BaseException:
        work.end()
        raise
    finally:
        here.submitting = False
    future._reprise_work = work
    if future.done():
        work.end()
    return future


def patch_executor(module: Any) -> None:
    @wrap(module.ThreadPoolExecutor, "submit")
    def submit_item(plain: Any, pool: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        work = spawn()
        return submit(work, plain, pool, work.run, fn, *args, **kwargs)


def patch_process_executor(module: Any) -> None:
    @wrap(module.ProcessPoolExecutor, "submit")
    def submit_item(plain: Any, /, *args: Any, **kwargs: Any) -> Any:
        return submit(spawn(), plain, *args, **kwargs)
