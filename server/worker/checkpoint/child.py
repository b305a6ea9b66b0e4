"""Runs a job in a forked child, so that what it runs of the code changes nothing and sends nothing.

This guards against accidents. Code that means to get out has no more than a step has.
"""

from __future__ import annotations

import _stat
import builtins
import gc
import marshal
import posix
import resource
import select
import sys
from time import monotonic

from .. import freezing, session, values
from ..supervisor import CHUNK, signal
from .process import killed, plain_import, reap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

    Send = Callable[[bytes, Any], None]

RESULT, FAILURE = b"=", b"!"
MAX_SECONDS = 55
WATCH_SECONDS = 0.02
MEMORY_SHARE = 0.7  # Of what is free. Past the limit, the kernel would kill the whole sandbox.
MIN_SPARE_KB = 12 << 10
RECURSION_LIMIT = 10_000
WRITING = posix.O_WRONLY | posix.O_RDWR | posix.O_CREAT | posix.O_TRUNC
REFUSED = {
    *("socket.connect", "socket.sendto", "socket.sendmsg", "subprocess.Popen", "os.system"),
    *("os.exec", "os.fork", "os.forkpty", "os.posix_spawn", "os.kill", "os.killpg"),
    *("os.remove", "os.rename", "os.rmdir", "os.mkdir", "os.link", "os.symlink", "os.truncate"),
    *("os.chmod", "os.utime"),
}


class Failed(Exception):
    pass


def audit(event: str, arguments: tuple[Any, ...]) -> None:
    if (
        event in REFUSED
        or (event == "open" and arguments[2] & WRITING and arguments[0] != "/dev/null")
        or (event == "sqlite3.connect" and arguments[0] not in (":memory:", b":memory:"))
    ):
        raise RuntimeError(f"{event} is not allowed while a checkpoint is taken")


def detach(fd: int, null: int) -> None:
    """Leaves a file readable at a position of its own, and anything else as /dev/null."""
    try:
        is_file = _stat.S_ISREG(posix.fstat(fd).st_mode)
    except OSError:
        return  # It was the listing's own.
    try:
        copy = posix.open(f"/proc/self/fd/{fd}", posix.O_RDONLY) if is_file else null
    except OSError:
        copy = null
    if copy != null:
        posix.lseek(copy, posix.lseek(fd, 0, 1), 0)
    posix.dup2(copy, fd)
    if copy != null:
        posix.close(copy)


def limit_memory(spare_kb: int) -> None:
    """This stops a large allocation at once. The parent watches the pages that are copied."""
    data_kb = int(freezing.read("/proc/self/statm").split()[5]) * freezing.PAGE_KB
    wanted, (soft, hard) = (data_kb + spare_kb) << 10, resource.getrlimit(resource.RLIMIT_DATA)
    if data_kb and not 0 <= soft <= wanted:
        resource.setrlimit(resource.RLIMIT_DATA, (wanted, hard))


def cut_off(pipe: int) -> None:
    gc.disable()  # No finalizer may run twice.
    signal.set_wakeup_fd(-1)
    sys.settrace(None)
    sys.setprofile(None)
    sys.setrecursionlimit(RECURSION_LIMIT)
    builtins.__import__ = plain_import
    null = posix.open("/dev/null", posix.O_RDWR)
    for fd in {*map(int, posix.listdir("/proc/self/fd"))} - {pipe, null}:
        detach(fd, null)
    sys.addaudithook(audit)


def work(job: Callable[[Send], Any], pipe: int, spare_kb: int) -> NoReturn:
    def send(kind: bytes, payload: Any) -> None:
        view = memoryview(kind + len(payload).to_bytes(4, "big") + payload)
        while view:
            view = view[posix.write(pipe, view) :]

    try:
        limit_memory(spare_kb)
        cut_off(pipe)
        send(RESULT, marshal.dumps(job(send)))
    except BaseException as error:
        send(FAILURE, values.describe(error).encode("utf-8", "replace"))
    finally:
        posix._exit(0)


def own_kb(pid: int) -> int:
    """The memory that the child has copied or taken."""
    report = freezing.read(f"/proc/{pid}/smaps_rollup")
    return int((report.partition(b"Private_Dirty:")[2] or b"0").split()[0])


def relay(pid: int, pipe: int, spare_kb: int) -> Any:
    """Passes the child's frames on whole, so that it can be stopped between any two."""
    channel, data = session.channel, bytearray()
    began = watched = monotonic()
    while not channel.has_command():
        if pipe in select.select([pipe, channel.reader], [], [], WATCH_SECONDS)[0]:
            if not (more := posix.read(pipe, CHUNK)):
                raise Failed("the process that took the checkpoint died")
            data += more
        while len(data) >= (end := 5 + int.from_bytes(data[1:5], "big")):
            kind, payload = bytes(data[:1]), data[5:end]
            del data[:end]
            if kind == RESULT:
                return marshal.loads(payload)
            if kind == FAILURE:
                raise Failed(payload.decode())
            channel.send_bytes(kind, payload)
        if monotonic() - watched >= WATCH_SECONDS:
            # The first is an upper bound, and needs no walk over the child's pages.
            if freezing.private_kb(pid) > spare_kb and own_kb(pid) > spare_kb:
                raise Failed("there is not enough memory for a checkpoint")
            if (watched := monotonic()) - began > MAX_SECONDS:
                raise Failed("the checkpoint took too long")
    raise Failed("the next command came first")


def run(job: Callable[[Send], Any], memory_mb: int) -> Any:
    """Returns the job's result, which must be plain data. Call `process.reap` afterwards."""
    used_kb = freezing.memory_kb({posix.getppid()})
    spare_kb = int((memory_mb * 1024 - used_kb) * MEMORY_SHARE)
    if spare_kb < MIN_SPARE_KB:
        raise Failed("there is not enough memory for a checkpoint")
    ours, theirs = posix.pipe()
    try:
        try:
            if (pid := posix.fork()) == 0:
                work(job, theirs, spare_kb)
        finally:
            posix.close(theirs)
        try:
            return relay(pid, ours, spare_kb)
        finally:
            end(pid)
    finally:
        posix.close(ours)


def end(pid: int) -> None:
    try:
        posix.kill(pid, signal.SIGKILL)
    except ProcessLookupError:
        return  # The code reaps every child, or ignores SIGCHLD.
    killed.append(pid)
    if callable(signal.getsignal(signal.SIGCHLD)):
        reap()  # Later, a handler that raises would end the worker.
