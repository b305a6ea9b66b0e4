"""Checkpoints: the variables, files and settings at a step's end.

A small state of plain data is saved here, with `marshal`, which runs none of the code. Any other
is pickled by a forked child (`saving`). Either way the result is a manifest, a dict of plain data.
"""

from __future__ import annotations

import gc
import marshal
import sys

from .. import session, values
from ..supervisor import CALL
from . import files, history, process, variables
from .parts import INLINE_BYTES, Writer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Not sets, whose order `marshal` loses.
PLAIN = {type(None), bool, int, float, complex, str, bytes, tuple, list, dict}
MAX_PLAIN_MEMORY = 256 << 10
MAX_PLAIN_DEPTH = 32

memory_mb = 0


def install(namespace: dict[str, Any], provided: dict[str, Any], memory: int) -> None:
    global memory_mb
    variables.main, variables.provided, memory_mb = namespace, provided, memory


def is_small_and_plain(level: list[Any]) -> bool:
    """What contains itself is too deep."""
    room = MAX_PLAIN_MEMORY
    for _ in range(MAX_PLAIN_DEPTH):
        if not level:
            return True
        if not PLAIN.issuperset(map(type, level)):
            return False
        room -= sum(map(sys.getsizeof, level))
        if room < 0:
            return False
        level = gc.get_referents(*level)
    return False


def save_inline(manifest: dict[str, Any], state: dict[str, Any], room: int) -> str | None:
    """The members of the `checkpoint` frame, or None if this is a job for a child."""
    if session.threads or variables.needs_child():
        return None
    modules = {key: name for key, value in state.items() if (name := variables.module_name(value))}
    plain = state | dict.fromkeys(modules)
    if not is_small_and_plain(list(plain.values())):
        return None
    found = files.read_small(INLINE_BYTES)
    if found is None:
        return None
    data = marshal.dumps(manifest | {"plain": plain, "named_modules": modules, "files": found})
    if len(data) > min(INLINE_BYTES, room):
        return None
    return Writer(room).finish(data, complete=not manifest["running"])


def save(room: int, stored: list[str]) -> str:
    manifest = {
        "history": history.save(),
        "process": process.save(),
        "running": process.running(),
    }
    state = variables.gather()
    if members := save_inline(manifest, state, room):
        return members
    with process.UnnoticedImports():
        from . import saving
    return saving.save(manifest, state, Writer(room, stored), memory_mb)


def failure(error: BaseException) -> str:
    return f'"failed":{values.quote(values.shorten(values.describe(error), 200))}'


def after_step(command: dict[str, Any]) -> None:
    """Sends the checkpoint, if the step's `exec` asked for one."""
    step = session.step
    history.note(step)
    if not step.saves:
        return
    step.reported.acquire()  # Another thread may be the one to send `done`.
    try:
        members = save(command["checkpoint"], command.get("stored") or [])
    except BaseException as error:
        members = failure(error)
    session.channel.send(
        CALL, f'{{"type":"checkpoint","step":{step.number},"cpu_ms":{history.cpu_ms},{members}}}'
    )
    process.reap()
    history.skip_time()


def answer(command: dict[str, Any]) -> None:
    """Answers `restore` or `assess`."""
    with process.UnnoticedImports():
        from . import assessing, restoring
    if command["type"] == "assess":
        assessing.answer(command)
    else:
        restoring.answer(command, memory_mb)
    history.skip_time()
