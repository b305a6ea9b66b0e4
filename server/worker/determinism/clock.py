"""Makes `time` and `datetime` read the recorded clock, and skips the sleeps of a rerun."""

from __future__ import annotations

import gc
import posix
import sys
import time
from _thread import get_ident

from .. import session
from ..patching import replace, when_imported
from ..supervisor import CALL, PROXY, signal
from .lanes import current
from .readings import MAX_FRAGMENT, Recording, Source, stored_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# These wait for real events, so their timeouts must pass in real time.
SCHEDULERS = {
    *("threading", "queue", "subprocess", "asyncio"),
    *("selectors", "socket", "concurrent", "multiprocessing"),
}
FLOAT_STEP_NS = 250  # Just over the precision of a float of seconds since 1970.
DATETIME_STEP_NS = 1000

WALL = Source("w", time.time_ns, steady=False)
STEADY = Source("m", time.monotonic_ns, steady=True)
PROCESSOR = Source("p", time.process_time_ns, steady=True)
THREAD = Source("t", time.thread_time_ns, steady=False)
CLOCK_IDS = {time.CLOCK_REALTIME: WALL, time.CLOCK_MONOTONIC: STEADY}

real_sleep = time.sleep
recording: Recording
# By step, those whose threads ran on. A thread keeps to one, whichever step it has got to.
carried: dict[str, Recording] = {}
in_child = False
displaced: list[object] = []  # The interpreter's caches may still point at these.


def caller() -> str:
    """The module that called the patched function that called our caller."""
    frame = sys._getframe(2).f_back
    return str(frame.f_globals.get("__name__"))[:100] if frame else ""


def read(source: Source, increment: int = FLOAT_STEP_NS) -> int:
    module = caller()
    if source is STEADY and module.partition(".")[0] in SCHEDULERS:
        return source.real()
    if in_child:
        return source.now()
    lane = current.lane
    key = f"{source.name}{lane.name} {stored_name(module)}"
    return carried.get(lane.step, recording).read(source, key, increment)


def has_children() -> bool:
    try:
        posix.waitid(posix.P_ALL, 0, posix.WEXITED | posix.WNOHANG | posix.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def may_skip_sleep() -> bool:
    """Only in a rerun, and only if nothing else could happen meanwhile."""
    step = session.step
    rerun = step.mode == "repeat" or (step.mode == "resume" and step.calls < step.recorded_calls)
    if not rerun or in_child or session.threads or has_children():
        return False
    return not signal.getitimer(signal.ITIMER_REAL)[0] and caller().split(".")[0] not in SCHEDULERS


def sleep(seconds: float, /) -> None:
    if isinstance(seconds, int | float) and 0 <= seconds < 1e9 and may_skip_sleep():
        recording.skipped_ns += int(seconds * 1e9)
    else:
        real_sleep(seconds)
    carried.get(current.lane.step, recording).pauses += 1


def mark() -> tuple[int, int]:
    """The clocks as a sleep or a wait for a signal begins. It is the same when that runs again."""
    return read(WALL), read(STEADY)


def move_on(before: tuple[int, int], waited_ns: int) -> None:
    """The steady clock stood still if the machine was down, and in a trial no time has passed."""
    for source, then in zip((WALL, STEADY), before, strict=True):
        source.offset += max(then + waited_ns - source.now(), 0)


def patch_counter(name: str, source: Source) -> None:
    replace(time, name, lambda: read(source) / 10**9)
    replace(time, f"{name}_ns", lambda: read(source))


def patch_converter(name: str) -> None:
    plain = getattr(time, name)
    replace(time, name, lambda at=None, /: plain(read(WALL) // 10**9 if at is None else at))


def patch_formatters() -> None:
    local, strftime, asctime = time.localtime, time.strftime, time.asctime
    replace(time, "strftime", lambda f, /, *at: strftime(f, *at or [local(read(WALL) // 10**9)]))
    replace(time, "asctime", lambda *at: asctime(*at or [local(read(WALL) // 10**9)]))


def patch_gettime() -> None:
    plain = time.clock_gettime_ns
    replace(time, "clock_gettime_ns", lambda n: read(CLOCK_IDS[n]) if n in CLOCK_IDS else plain(n))
    replace(
        time, "clock_gettime", lambda n: (read(CLOCK_IDS[n]) if n in CLOCK_IDS else plain(n)) / 1e9
    )


def patch_datetime(module: Any) -> None:
    """Changes the C type in place, because a subclass would show in `type`, pickles and numpy.
    `today` needs no patch: it calls `time.time`."""
    members = gc.get_referents(vars(module.datetime))[0]
    from_timestamp = members["fromtimestamp"]

    def now(cls: Any, tz: Any = None) -> Any:
        return from_timestamp(cls, read(WALL, DATETIME_STEP_NS) // 1000 / 1e6, tz)

    def utcnow(cls: Any) -> Any:
        seconds = read(WALL, DATETIME_STEP_NS) // 1000 / 1e6
        return from_timestamp(cls, seconds, module.timezone.utc).replace(tzinfo=None)

    for function in (now, utcnow):
        displaced.append(members[function.__name__])
        function.__qualname__ = f"datetime.{function.__name__}"
        members[function.__name__] = classmethod(function)
    sys._clear_type_cache()


def has_unsent() -> bool:
    return bool(recording.unsent) or any(other.unsent for other in list(carried.values()))


def take() -> str:
    """The server records nothing of a step that repeats, so readings wait for one that does not."""
    entries = [] if recording.repeating else recording.take()
    for other in () if recording.repeating else list(carried.values()):
        if sum(map(len, entries)) <= MAX_FRAGMENT:
            entries += other.take()
    return f"{{{','.join(entries)}}}" if entries else "null"


def report() -> None:
    """A call from the proxy carries no readings, so they must reach the journal ahead of it."""
    if has_unsent() and not in_child:
        with session.channel.sending:
            if session.step.open and (fragment := take()) != "null":
                session.channel.send(CALL, f'{{"type":"clock","clock":{fragment}}}')


def is_proxy(connection: Any) -> bool:
    try:
        return bool(connection.getpeername() == PROXY)
    except OSError:
        return False


def report_before(owner: Any, name: str, only_to_proxy: bool) -> None:
    plain = getattr(owner, name)

    def reporting(*args: Any, **options: Any) -> Any:
        if session.loader == get_ident() and (not only_to_proxy or is_proxy(args[0])):
            raise RuntimeError("nothing can be sent or started while a checkpoint is loaded")
        if has_unsent() and (not only_to_proxy or is_proxy(args[0])):
            report()
        return plain(*args, **options)

    if isinstance(owner, type):
        setattr(owner, name, reporting)
    else:
        replace(owner, name, reporting)


def patch_socket(module: Any) -> None:
    for name in ("send", "sendall", "sendmsg"):
        report_before(module.socket, name, True)


def begin_step() -> None:
    global recording
    if not (session.work and session.work.alive):
        carried.clear()
    elif recording.may_carry and any(w.step == recording.step for w in list(session.work.alive)):
        carried[str(recording.step)] = recording
    recording = Recording(session.step)


def enter_child() -> None:
    global in_child
    in_child = True


def install() -> None:
    begin_step()
    session.on_step.append(begin_step)
    session.take_clock = take
    posix.register_at_fork(before=report, after_in_child=enter_child)
    patch_counter("time", WALL)
    patch_counter("monotonic", STEADY)
    patch_counter("perf_counter", STEADY)
    patch_counter("process_time", PROCESSOR)
    patch_counter("thread_time", THREAD)
    patch_formatters()
    patch_gettime()
    for name in ("gmtime", "localtime", "ctime"):
        patch_converter(name)
    replace(time, "sleep", sleep)
    when_imported("_datetime", patch_datetime)
    when_imported("socket", patch_socket)
    when_imported("ssl", lambda module: report_before(module.SSLSocket, "send", True))
    when_imported("subprocess", lambda module: report_before(module.Popen, "_execute_child", False))
    report_before(posix, "system", False)
