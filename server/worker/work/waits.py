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


def after_wait_for_several(done: Any, pending: Any, return_when: str) -> None:
    for future in done:
        after_wait(future, True)
    satisfied = {
        "FIRST_COMPLETED": bool(done),
        "FIRST_EXCEPTION": any(future._exception for future in done),
    }
    for future in () if satisfied.get(return_when) else pending:
        after_wait(future, False)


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


def called_by_asyncio() -> bool:
    """Of the wrapped function that asks."""
    return sys._getframe(3).f_globals.get("__name__") == "asyncio.futures"


def patch_futures(module: Any) -> None:
    def take(plain: Any, future: Any, timeout: float | None = None) -> Any:
        work = getattr(future, "_reprise_work", None)
        # asyncio only copies the result to a future of its own, which the code has given up on.
        if work and work.waiter and called_by_asyncio():
            return plain(future, timeout)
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
        if not future.done() or called_by_asyncio():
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
        after_wait_for_several(outcome.done, outcome.not_done, return_when)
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


def patch_thread_pool(module: Any) -> None:
    """Its threads are daemons, so its items hold nothing up."""

    @wrap(module.ThreadPool)
    def apply_async(
        plain: Any, pool: Any, func: Any, args: Any = (), *more: Any, **named: Any
    ) -> Any:
        work = spawn()
        work.use()
        result = plain(pool, work.run, (func, *args), *more, **named)
        result._reprise_work = work
        return result

    @wrap(module.ApplyResult)
    def wait(plain: Any, result: Any, timeout: float | None = None) -> None:
        try:
            plain(result, timeout)
        finally:
            after_wait(result, result.ready())
