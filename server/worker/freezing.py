"""Stops and continues the code's processes while their run waits. This runs in the supervisor.

It saves work, and guards nothing: code that slips out is still held to the sandbox's limits.
"""

from __future__ import annotations

import posix

from .supervisor import signal

MAX_ROUNDS = 16  # A process may start another before it has stopped.
PENDING_SIGNALS, KILLED = 28, 1 << signal.SIGKILL - 1  # In /proc/PID/stat, after the name.
PAGE_KB = posix.sysconf("SC_PAGE_SIZE") >> 10
FOLDERS = ("/workspace", "/tmp", "/dev/shm", "/inputs", "/outputs")

preloaded_kb = 0  # Both the supervisor and the step process show these pages, and they share them.


def read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""  # The process has gone.


def family(ours: int) -> dict[int, bytes]:
    """The state of each of the supervisor's descendants, and of the orphans that its parent has
    adopted as the sandbox's first process. One that has been killed counts as stopped."""
    children: dict[int, list[tuple[int, bytes]]] = {}
    for pid in (int(name) for name in posix.listdir("/proc") if name.isdigit()):
        if fields := read(f"/proc/{pid}/stat").rpartition(b")")[2].split():
            state = b"T" if int(fields[PENDING_SIGNALS]) & KILLED else fields[0]
            children.setdefault(int(fields[1]), []).append((pid, state))
    found = children.pop(ours, [])
    adopted = children.pop(1, [])
    if any(pid == ours for pid, _ in adopted):
        found += [(pid, state) for pid, state in adopted if pid != ours]
    for pid, _ in found:
        found += children.pop(pid, [])
    return dict(found)


def send(pid: int, number: int) -> None:
    try:
        posix.kill(pid, number)
    except OSError:
        return


def freeze(child: int) -> set[int]:
    """Returns the processes that it stopped, which leaves out those that the code had."""
    stopped = {child}
    send(child, signal.SIGSTOP)
    for _ in range(MAX_ROUNDS):
        running = {pid for pid, state in family(posix.getpid()).items() if state != b"T"} - stopped
        if not running:
            break
        for pid in running:
            send(pid, signal.SIGSTOP)
        stopped |= running
    return stopped


def thaw(stopped: set[int]) -> None:
    for pid in stopped:
        send(pid, signal.SIGCONT)


def private_kb(pid: object) -> int:
    pages = read(f"/proc/{pid}/statm").split()
    return (int(pages[1]) - int(pages[2])) * PAGE_KB if pages else 0


def memory_kb(stopped: set[int]) -> int:
    """Of those processes and this one, without libraries, and of the files that are in memory."""
    total, used = max(sum(map(private_kb, (*stopped, "self"))) - preloaded_kb, 0), {}
    mounts = read("/proc/self/mounts")
    for folder in FOLDERS:
        if f" {folder} tmpfs ".encode() in mounts:
            space = posix.statvfs(folder)
            used[posix.stat(folder).st_dev] = (space.f_blocks - space.f_bfree) * space.f_frsize
    return total + (sum(used.values()) >> 10)
