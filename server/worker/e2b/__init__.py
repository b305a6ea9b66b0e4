"""What makes a run an E2B sandbox: its steps are a notebook's cells, and the built-in `_e2b` does
the SDK's calls on files and commands. Both answer the caller in the step's `displays`."""

from __future__ import annotations

import builtins
import sys

from .. import masks, session, values
from ..steps import grants

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MOST_DISPLAYED = 15 << 20  # Bytes, in a step. They go in one frame.

displayed = 0  # So far, by the last step that had any.
masked: dict[str, str] = {}  # The sandbox's variables, until their masks have come.


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def install(settings: dict[str, Any]) -> None:
    from . import cells

    masked.update(settings.get("envs") or {})
    grants.set_environment(masked)
    session.cells = cells
    vars(builtins)["_e2b"] = sys.modules[__name__]


def take_masks(frame: dict[str, Any]) -> None:
    masks.take(frame)
    session.masks = masks
    grants.set_environment(masks.remove(masked))
    masked.clear()


def display(item: dict[str, Any]) -> None:
    """Raises ValueError if it does not fit."""
    global displayed
    text = values.Encoder("a result", MOST_DISPLAYED, consume=False).encode(item)
    shown = session.step.extras.setdefault("displays", [])
    total = (displayed if shown else 0) + len(values.quote(text).encode())
    if total > MOST_DISPLAYED:
        raise ValueError(f"a step's results may have {MOST_DISPLAYED >> 20} MiB")
    displayed = total
    shown.append(text)


def call(name: str, request: str, *body: str) -> object:
    """Returns only what a replay can expect to get again: a command's exit code."""
    from ..steps import prepare_imports

    prepare_imports()
    from . import calls

    return calls.answer(name, request, *body)
