"""A worker that runs no code and is forked to make sandboxes. See bubblewrap/forking.h.

Every sandbox gets a copy of this process's memory, so nothing of a run may come here: a request
holds only limits, and its descriptors are closed before the next is read.
"""

from __future__ import annotations

import _socket
import gc
import posix
import sys

from .. import preloading, steps, values
from ..channel import scan
from ..preloading import rehearsal
from ..supervisor import send, signal
from . import confining

MAX_REQUEST = 16 << 10
MAX_DESCRIPTORS = 8
ROW_BYTES = 8 << 10
MAX_FILLING = 200_000
# The worker's modules that most runs come to need, and whose import does nothing but define things.
OURS = ("determinism", "work.waits", "notebook", "tools")
# These are hidden until they are imported, as a runtime's are.
COMMON = ["site", "collections", "datetime", "json", "math", "re"]
COMMON += ["_reprise.environment", "_reprise.checkpoint.saving"]

filling: list[object] = []


def run(preload: list[str]) -> None:
    """Returns in each new sandbox, as its process 1, which is to be the supervisor."""
    leave_keeper()
    for name in OURS:
        __import__(f"_reprise.{name}")
    rehearsal.preload(COMMON + preload)
    steps.prepare()
    fill_holes()
    filling.extend(rehearsal.pack())
    fill_holes()
    serve()


def fill_holes() -> None:
    """A sandbox's new objects would go into the free places among the old, and each would cost it
    the copy of a page. A long row of neighbours shows that few such places are left for a size."""
    for size in range(48, 513, 16):
        row = last = 0
        while row * size < ROW_BYTES and len(filling) < MAX_FILLING:
            filling.append(item := bytes(size - sys.getsizeof(b"")))
            row, last = row + 1 if id(item) == last + size else 0, id(item)


def leave_keeper() -> None:
    """Returns in a child. The jail, with every sandbox in it, ends when its process 1 does, so that
    one does nothing but wait. It never leaves by itself: the server takes a sandbox whose keeper is
    gone for lost, whatever else may have ended it."""
    template = posix.fork()
    if template == 0:
        return
    server = _socket.socket(fileno=0)
    try:
        while True:
            if posix.wait()[0] == template:
                # bwrap holds the stream too. Reading a request closes its descriptors.
                server.shutdown(_socket.SHUT_RDWR)
                while server.recv(MAX_REQUEST):
                    continue
    except ChildProcessError:
        while True:
            signal.pause()
    finally:
        posix._exit(0)


def serve() -> None:
    server = _socket.socket(fileno=0)
    room = _socket.CMSG_SPACE(4 * MAX_DESCRIPTORS)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # It is the server that waits for them.
    send(b'{"type":"hello","python":"%s"}' % sys.version.split()[0].encode())
    gc.freeze()
    while True:
        request, attached, flags, _ = server.recvmsg(MAX_REQUEST, room)
        if not request:
            posix._exit(0)
        fds = memoryview(attached[0][2]).cast("i")
        if flags & _socket.MSG_CTRUNC:  # It would run outside its cgroup.
            refuse(fds[0], "some of a new sandbox's descriptors did not arrive")
        else:
            try:
                if confining.clone() == 0:
                    break
            except OSError as error:
                refuse(fds[0], f"cannot fork into new namespaces: {error}")
        for fd in fds:
            posix.close(fd)
    try:
        answer(server, fds[0])
    except BaseException:
        posix._exit(1)
    try:
        become_sandbox(request, fds[1:])
    except BaseException as error:
        message = values.quote(f"cannot confine a forked sandbox: {error}")
        send(f'{{"type":"died","message":{message}}}'.encode())
        posix._exit(1)


def refuse(stream: int, reason: str) -> None:
    try:
        posix.write(stream, reason.encode())
    except OSError:
        return  # The server no longer wants it.


def answer(server: _socket.socket, stream: int) -> None:
    """Takes the new stream in place of the template's, and sends this process's pidfd on it."""
    for number, fd in enumerate((stream, stream, posix.open("/dev/null", posix.O_WRONLY))):
        posix.dup2(fd, number)
    pidfd = confining.syscall(confining.SYS_PIDFD_OPEN, 1, 0)
    server.sendmsg([b"!"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, confining.words(4, pidfd))])
    server.detach()


def become_sandbox(request: bytes, cgroups: memoryview) -> None:
    for fd in cgroups:
        posix.write(fd, b"0")
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    end = 8 + int.from_bytes(request[:4], "big")
    confining.confine(scan(request[8:end].decode(), 0)[0], request[end:])
    if ssl := preloading.modules.get("_ssl"):
        # OpenSSL tells a fork by the process's id, which each sandbox gives out anew.
        ssl.RAND_add(posix.urandom(32), 32.0)
