"""Does for a forked sandbox what bwrap does for a fresh one. Any failure ends the sandbox.

The template's jail has the read-only mounts, the user and the environment already. The kernel locks
those mounts in a new user namespace, so they cannot be undone or made writable from here.
"""

from __future__ import annotations

import _socket
import posix
import sys

from ..supervisor import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

SYS_CLONE = {"x86_64": 56, "aarch64": 220}[posix.uname().machine]
SYS_PIDFD_OPEN, SYS_CLOSE_RANGE = 434, 436  # Not every build of Python has these two.
NEW_USER, NEW_PID, NEW_NET, NEW_IPC = 0x10000000, 0x20000000, 0x40000000, 0x08000000
NEW_MOUNT, NEW_UTS, NEW_CGROUP = 0x00020000, 0x04000000, 0x02000000
READ_ONLY, NO_SUID, NO_DEV, NO_EXEC, REMOUNT, BIND = 1, 2, 4, 8, 32, 4096
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
PR_SET_SECCOMP, PR_CAPBSET_DROP, PR_SET_NO_NEW_PRIVS, SECCOMP_MODE_FILTER = 22, 24, 38, 2
CAPABILITY_VERSION_3 = 0x20080522

# `ctypes` itself would load much of the library before the worker has patched it.
native: Any = __import__("_ctypes")


class Long(native._SimpleCData):  # type: ignore[misc]
    _type_ = "l"


class Pointer(native._SimpleCData):  # type: ignore[misc]
    _type_ = "z"


class Int(native._SimpleCData):  # type: ignore[misc]
    _type_ = "i"


class Function(native.CFuncPtr):  # type: ignore[misc]
    _flags_ = native.FUNCFLAG_CDECL | native.FUNCFLAG_USE_ERRNO
    _restype_ = Int


def libc(name: str) -> Callable[..., int]:
    function = Function(native.dlsym(native.dlopen(None), name))

    def call(*arguments: int | bytes) -> int:
        result: int = function(*[Long(a) if isinstance(a, int) else a for a in arguments])
        if result < 0:
            number = native.get_errno()
            raise OSError(number, f"{name}: {posix.strerror(number)}")
        return result

    return call


syscall, unshare, mount, ioctl = map(libc, ("syscall", "unshare", "mount", "ioctl"))
prctl, capset, setrlimit = map(libc, ("prctl", "capset", "setrlimit"))


def words(size: int, *values: int) -> bytes:
    return b"".join([value.to_bytes(size, sys.byteorder, signed=True) for value in values])


def read_number(path: str) -> int:
    with open(path, "rb", buffering=0) as file:
        return int(file.readall())


CAPABILITIES = range(read_number("/proc/sys/kernel/cap_last_cap") + 1)
SETTINGS = (
    ("/proc/self/setgroups", b"deny"),
    ("/proc/self/uid_map", b"%d %d 1" % (posix.getuid(), posix.getuid())),
    ("/proc/self/gid_map", b"%d %d 1" % (posix.getgid(), posix.getgid())),
    ("/proc/sys/user/max_user_namespaces", b"0"),
    ("/proc/sys/kernel/ns_last_pid", b"2"),  # The step process has the id 3 in a fresh jail too.
)


def clone() -> int:
    """As fork(), for a process with one thread. The child is process 1 of a new namespace, in which
    it has every capability. It makes the other namespaces itself, once its cgroup pays for them."""
    return syscall(SYS_CLONE, NEW_USER | NEW_PID | signal.SIGCHLD, 0, 0, 0, 0)


def mount_proc() -> None:
    """It is writable only for as long as it takes to set up the namespaces."""
    flags = NO_SUID | NO_DEV | NO_EXEC
    mount(b"proc", b"/proc", b"proc", flags, 0)
    for path, text in SETTINGS:
        fd = posix.open(path, posix.O_WRONLY)
        posix.write(fd, text)
        posix.close(fd)
    mount(0, b"/proc", 0, REMOUNT | BIND | READ_ONLY | flags, 0)


def mount_writable(order: dict[str, Any]) -> None:
    folder = posix.getcwd()
    terminals = b"newinstance,ptmxmode=0666,mode=620"
    mount(b"devpts", b"/dev/pts", b"devpts", NO_SUID | NO_EXEC, terminals)
    options = b"mode=0755,size=%dm" % order["workspace_mb"]
    for path in order["writable"]:
        mount(b"tmpfs", path.encode(), b"tmpfs", NO_SUID | NO_DEV, options)
    posix.chdir(folder)


def raise_loopback() -> None:
    probe = _socket.socket(type=_socket.SOCK_DGRAM)
    ioctl(
        probe.fileno(), SIOCSIFFLAGS, (b"lo".ljust(16, b"\0") + words(2, IFF_UP)).ljust(40, b"\0")
    )
    probe.close()


def drop_capabilities() -> None:
    for capability in CAPABILITIES:
        prctl(PR_CAPBSET_DROP, capability, 0, 0, 0)
    capset(words(4, CAPABILITY_VERSION_3, 0), bytes(24))


def apply_filter(program: bytes) -> None:
    address = bytes(memoryview(Pointer(program)))
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, words(8, len(program) // 8) + address, 0, 0)


def confine(order: dict[str, Any], program: bytes) -> None:
    """For the child of `clone`, once it is in its cgroup."""
    syscall(SYS_CLOSE_RANGE, 3, -1, 0)
    posix.setsid()
    unshare(NEW_MOUNT | NEW_NET | NEW_IPC | NEW_UTS | NEW_CGROUP)
    mount_proc()
    mount_writable(order)
    raise_loopback()
    for resource, value in order["rlimits"]:
        setrlimit(resource, words(8, value, value))
    drop_capabilities()
    apply_filter(program)
