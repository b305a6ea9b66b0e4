"""All that differs between the two clients. `async_NAME` is to one what `NAME` is to the other."""

import asyncio
import contextvars
import inspect
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


def sleep(seconds: float) -> None:
    time.sleep(seconds)


async def async_sleep(seconds: float) -> None:
    await asyncio.sleep(seconds)


def blocking(function: Callable[..., T], *args: object) -> T:
    """Calls a function that may take long."""
    return function(*args)


async def async_blocking(function: Callable[..., T], *args: object) -> T:
    return await asyncio.to_thread(function, *args)


def resolve(value: object) -> Any:
    """The result of a user's function, which may have been async."""
    if not inspect.isawaitable(value):
        return value
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # As in a notebook. A thread can run only one loop.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(contextvars.copy_context().run, _run, value).result()
    return _run(value)


async def async_resolve(value: object) -> Any:
    return await value if inspect.isawaitable(value) else value


def _run(value: Awaitable[object]) -> object:
    return asyncio.run(async_resolve(value))
