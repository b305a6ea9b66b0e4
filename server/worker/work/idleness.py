"""Answers `probe` once nothing in the sandbox can go on without a reply from the server.

A thread counts as blocked only in a wait that is known to have no timeout. In doubt it is not, and
the server then parks the run later.
"""

from __future__ import annotations

import posix
import select
import sys
from _thread import get_ident, get_native_id

from .. import freezing, session
from ..supervisor import CALL, signal
from .ending import is_over

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

FIRST_PAUSE = 0.002
LONGEST_PAUSE = 0.1
# Functions, by module and name, that block only until another thread or the server does something.
UNTIMED = {
    ("_reprise.channel", "wait"),
    ("_reprise.checkpoint", "after_step"),
    ("_reprise.session", "when_open"),
    ("concurrent.futures.thread", "_worker"),
    ("multiprocessing.pool", "worker"),
    ("multiprocessing.pool", "_handle_tasks"),
    ("multiprocessing.pool", "_handle_results"),
}
# Those that do so unless they are given a `timeout`.
TIMED = {
    ("threading", "wait"),
    ("threading", "join"),
    ("threading", "_wait_for_tstate_lock"),
    ("selectors", "select"),
}


def is_entering_lock(frame: FrameType) -> bool:
    from opcode import opname

    return opname[frame.f_code.co_code[frame.f_lasti]] in ("BEFORE_WITH", "SETUP_WITH")


def is_blocked(frame: FrameType) -> bool:
    """Of a thread's innermost frame, if the kernel says that the thread sleeps."""
    place = frame.f_globals.get("__name__"), frame.f_code.co_name
    if place not in TIMED:
        return place in UNTIMED or is_entering_lock(frame)
    # An event loop has one socket of its own. Any other may have a request on its way to the proxy.
    if place[0] == "selectors" and len(frame.f_locals["self"].get_map() or ()) > 1:
        return False
    return frame.f_locals.get("timeout", 0) in (None, -1)


def snapshot() -> list[bytes] | None:
    """How often each other thread has run, or None if something may be under way."""
    step = session.step
    if step.lingering and step.open and is_over(step):
        return None  # The frame that says so is on its way from the supervisor.
    frames = sys._current_frames()
    del frames[get_ident()]
    if signal.getitimer(signal.ITIMER_REAL)[0] or not all(map(is_blocked, frames.values())):
        return None
    switches = []
    for thread in posix.listdir("/proc/self/task"):
        if int(thread) != get_native_id():
            status = freezing.read(f"/proc/self/task/{thread}/status")
            if b"State:\tS" not in status:
                return None
            switches.append(status.partition(b"voluntary_ctxt_switches")[2])
    others = freezing.family(posix.getppid()).items()
    return None if any(pid != session.pid and state != b"Z" for pid, state in others) else switches


def watch() -> None:
    """For the thread that is about to read. Returns when it has answered, or there is a frame."""
    channel, pause = session.channel, FIRST_PAUSE
    # A thread that has been released looks blocked until it has the interpreter's lock. So it takes
    # two looks, between which that is free and no thread has run.
    before = snapshot()
    while before != [] and not session.step.is_done:
        if select.select([channel.reader], [], [], pause if before is None else FIRST_PAUSE)[0]:
            return
        now = snapshot()
        if now is not None and now == before:
            break
        before, pause = now, min(2 * pause, LONGEST_PAUSE)
    with channel.sending:
        if not session.step.is_done:
            channel.send(CALL, f'{{"type":"idle","id":{channel.probe}}}')
        channel.probe = None
