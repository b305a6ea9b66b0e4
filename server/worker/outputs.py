"""Sends the server what a step left in /outputs. This runs in the supervisor, which the code's
threads and patches cannot disturb. The server checks names and limits for itself."""

from __future__ import annotations

import _stat
import posix
import time

from .supervisor import OUTPUTS, send

PIECE = 256 << 10
MAX_ENTRIES = 20_000
MAX_PATH = 1024
MAX_DEPTH = 64
CLOCK_REALTIME_COARSE = 5
NO_FOLLOW = posix.O_RDONLY | posix.O_NOFOLLOW | posix.O_NONBLOCK | posix.O_NOCTTY

seen: dict[bytes, tuple[int, ...]] = {}  # How each entry stood at the end of the last step.


def mark(status: posix.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def outwait(status: posix.stat_result) -> None:
    """Waits until another change would get another time stamp, which takes a tick at most."""
    for _ in range(20):
        if time.clock_gettime_ns(CLOCK_REALTIME_COARSE) > status.st_ctime_ns:
            return
        time.sleep(0.001)


class Walk:
    def __init__(self, room: int) -> None:
        self.sending = room > 0
        self.room = room
        self.entries = 0
        self.found: dict[bytes, tuple[int, ...]] = {}

    def is_news(self, path: bytes, state: tuple[int, ...]) -> bool:
        self.found[path] = state
        return seen.get(path) != state

    def skip(self, path: bytes, reason: bytes) -> None:
        if self.sending:
            send(b'{"type":"skipped","reason":"%s"}' % reason, path)

    def folder(self, fd: int, prefix: bytes) -> None:
        for name in sorted(name.encode("utf-8", "surrogateescape") for name in posix.listdir(fd)):
            self.entries += 1
            if self.entries > MAX_ENTRIES:
                if self.entries == MAX_ENTRIES + 1 and self.is_news(prefix + name, ()):
                    self.skip(prefix + name, b"too_many")
                return
            try:
                self.entry(fd, name, prefix + name)
            except ConnectionError:
                raise
            except OSError:
                if self.is_news(prefix + name, ()):
                    self.skip(prefix + name, b"unreadable")

    def entry(self, parent: int, name: bytes, path: bytes) -> None:
        status = posix.stat(name, dir_fd=parent, follow_symlinks=False)
        is_folder = _stat.S_ISDIR(status.st_mode)
        too_long = len(path) > MAX_PATH or path.count(b"/") > MAX_DEPTH
        if too_long or not (is_folder or _stat.S_ISREG(status.st_mode)):
            if self.is_news(path, (status.st_ino,)):
                self.skip(path, b"bad_name" if too_long else b"not_a_file")
        elif is_folder or seen.get(path) != mark(status):
            fd = posix.open(name, NO_FOLLOW | (posix.O_DIRECTORY * is_folder), dir_fd=parent)
            try:
                if is_folder:
                    self.folder(fd, path + b"/")
                else:
                    self.file(fd, path)
            finally:
                posix.close(fd)
        else:
            self.found[path] = seen[path]

    def file(self, fd: int, path: bytes) -> None:
        status = posix.fstat(fd)
        self.found[path] = mark(status)
        outwait(status)
        left = status.st_size
        if not _stat.S_ISREG(status.st_mode):
            self.skip(path, b"not_a_file")
        elif left > self.room:
            self.skip(path, b"too_large")
        elif self.sending:
            self.room -= left
            send(b'{"type":"file","size":%d}' % left, path)
            while left and (piece := posix.read(fd, min(left, PIECE))):
                send(b'{"type":"piece"}', piece)
                left -= len(piece)
            if left:
                self.skip(path, b"unreadable")


def capture(room: int) -> None:
    """Sends up to `room` bytes of new and changed files. With 0, only notes what is there."""
    global seen
    walk = Walk(room)
    fd = posix.open(OUTPUTS, NO_FOLLOW)
    try:
        walk.folder(fd, b"")
    finally:
        posix.close(fd)
    seen = walk.found
