"""Runs a step that awaits at its top level. One loop serves them all, so tasks outlive a step."""

from __future__ import annotations

import asyncio
from contextvars import Context, copy_context
from inspect import CO_COROUTINE
from types import CodeType
from typing import Any

loop = asyncio.new_event_loop()


async def evaluate(parts: list[CodeType], namespace: dict[str, Any], left: list[Context]) -> object:
    value: Any = None
    try:
        for part in parts:
            value = eval(part, namespace)
            if part.co_flags & CO_COROUTINE:
                value = await value
    finally:
        left.append(copy_context())
    return value


def run(parts: list[CodeType], namespace: dict[str, Any]) -> object:
    global loop
    if loop.is_closed():
        loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    left: list[Context] = []
    task = loop.create_task(evaluate(parts, namespace, left))
    try:
        return loop.run_until_complete(task)
    finally:
        task.cancel()  # If another task ended the step, the rest must not run in a later one.
        # The task had a copy of the context, where `decimal` and NumPy keep their settings.
        for variable, value in left[0].items() if left else ():
            variable.set(value)
