"""Runs a step that awaits at its top level. One loop serves them all, so tasks outlive a step."""

from __future__ import annotations

import asyncio
from inspect import CO_COROUTINE
from types import CodeType
from typing import Any

loop = asyncio.new_event_loop()


async def evaluate(parts: list[CodeType], namespace: dict[str, Any]) -> object:
    value: Any = None
    for part in parts:
        value = eval(part, namespace)
        if part.co_flags & CO_COROUTINE:
            value = await value
    return value


def run(parts: list[CodeType], namespace: dict[str, Any]) -> object:
    global loop
    if loop.is_closed():
        loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    task = loop.create_task(evaluate(parts, namespace))
    try:
        return loop.run_until_complete(task)
    finally:
        task.cancel()  # If another task ended the step, the rest must not run in a later one.
