"""Notices when an asyncio task is cancelled, or a wait for it runs out."""

from __future__ import annotations

from .. import work
from ..patching import wrap
from .waits import after_wait, after_wait_for_several

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def patch_asyncio(asyncio: Any) -> None:
    def of_task() -> work.Work | None:
        loop = asyncio._get_running_loop()
        return getattr(loop and asyncio.current_task(loop), "_reprise_work", None)

    work.of_task = of_task

    @wrap(asyncio.BaseEventLoop)
    def create_task(plain: Any, *args: Any, **options: Any) -> Any:
        own = work.spawn()
        task = plain(*args, **options)
        task._reprise_work = own
        # As the first callback, this comes before whatever awaits the task.
        task.add_done_callback(lambda done: own.give_up() if done.cancelled() else None)
        return task

    patch_waits(asyncio)
    if hasattr(asyncio, "Timeout"):
        patch_timeout(asyncio)


def watch(asyncio: Any, future: Any) -> None:
    """Notices if the result of a future that was given up on is taken after all. Futures are
    written in C, so `await` shows only as a task that is waiting when the future ends."""
    own = getattr(future, "_reprise_work", None)
    if not (own and own.waiter) or hasattr(future, "_reprise_watched"):
        return
    plain, future._reprise_watched = future.result, True

    def result() -> Any:
        if future.done() and not future.cancelled():
            after_wait(future, True)
        return plain()

    def on_done(_: Any) -> None:
        if not future.cancelled() and any(t._fut_waiter is future for t in asyncio.all_tasks()):
            after_wait(future, True)

    future.result = result
    future.add_done_callback(on_done)


def patch_waits(asyncio: Any) -> None:
    """These leave the work running when their wait ends."""

    @wrap(asyncio.futures)
    def wrap_future(plain: Any, future: Any, **options: Any) -> Any:
        wrapped = plain(future, **options)
        if hasattr(future, "_reprise_work"):
            wrapped._reprise_work = future._reprise_work
        return wrapped

    # Under asyncio.wait, which stays a coroutine function.
    @wrap(asyncio.tasks)
    async def _wait(plain: Any, fs: Any, timeout: Any, return_when: str, loop: Any) -> Any:
        done, pending = await plain(fs, timeout, return_when, loop)
        after_wait_for_several([f for f in done if not f.cancelled()], pending, return_when)
        for future in pending:
            watch(asyncio, future)
        return done, pending

    @wrap(asyncio.tasks)
    def shield(plain: Any, arg: Any) -> Any:
        inner = asyncio.ensure_future(arg)
        outer = plain(inner)

        def on_done(_: Any) -> None:
            after_wait(inner, not outer.cancelled())
            watch(asyncio, inner)

        if outer is inner:  # It has ended.
            after_wait(inner, not inner.cancelled())
        else:
            outer.add_done_callback(on_done)
        return outer

    asyncio.shield, asyncio.wrap_future = asyncio.tasks.shield, asyncio.futures.wrap_future


def patch_timeout(asyncio: Any) -> None:
    @wrap(asyncio.Timeout)
    async def __aenter__(plain: Any, timeout: Any) -> Any:
        entered = await plain(timeout)
        timeout._reprise_outer = work.current()
        asyncio.current_task()._reprise_work = timeout._reprise_work = work.spawn()
        return entered

    @wrap(asyncio.Timeout)
    async def __aexit__(plain: Any, timeout: Any, kind: Any, *details: Any) -> Any:
        timeout._task._reprise_work = timeout._reprise_outer
        if kind and timeout.expired():
            timeout._reprise_work.give_up()
        return await plain(timeout, kind, *details)
