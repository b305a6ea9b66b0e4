"""Notices when an asyncio task is cancelled, or a block under `asyncio.timeout` runs out."""

from __future__ import annotations

from .. import work
from ..patching import wrap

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

    if hasattr(asyncio, "Timeout"):
        patch_timeout(asyncio)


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
