"""A disk that fails, or loses power, at one operation. fault_injection.c asks it about each."""

import errno
import os
import re
import shutil
import signal
import socket
import struct
import tempfile
import threading
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from tests.support.server import BINARY

LIBRARY = BINARY.resolve().parent / "libfault_injection.so"
TAKE_SPACE = {"create", "allocate", "write", "sync", "rename"}


@dataclass(frozen=True)
class Point:
    """An operation is named by its place among its like, since threads run in no fixed order."""

    operation: str
    file: str
    number: int


@dataclass(frozen=True)
class Fault:
    point: Point
    cause: str  # "ENOSPC", "EIO" or "power".
    lasting: bool = False

    def applies_to(self, operation):
        """Before a read, a loss of power leaves what it would before the next change."""
        if self.cause == "power":
            return operation not in ("open", "read")
        return self.cause != "ENOSPC" or operation in TAKE_SPACE


def general_name(path):
    """Without what is drawn at random."""
    return re.sub(r"[0-9a-f]{64}|(?<=drafts/)\w{6}$|(?<=[.-])(?!commit)\w{6}(?=/|$)", "*", path)


class FaultyDisk:
    """`root` is on a tmpfs, which never gives an inode's number out twice."""

    def __init__(self, fault=None, ignored_sync=None):
        """Syncs of the files that `ignored_sync` names keep nothing."""
        assert LIBRARY.exists(), "build with -DREPRISE_TESTS=ON"
        self.fault, self.ignored_sync = fault, ignored_sync
        self.home = Path(tempfile.mkdtemp(prefix="reprise-faults-", dir="/dev/shm"))
        self.root = self.home / "disk"
        self.root.mkdir()
        self.points = []
        self.counts = Counter()
        self.struck_at = None
        self.failing = False
        # By inode: a file's bytes, or a directory's entries, when it was last synced.
        self.synced = {}
        self.listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.listener.bind(str(self.home / "socket"))
        self.listener.listen(64)
        self.thread = threading.Thread(target=self.serve)
        self.thread.start()
        self.env = {
            "LD_PRELOAD": str(LIBRARY),
            "FAULTS_ROOT": str(self.root),
            "FAULTS_SOCKET": str(self.home / "socket"),
            "ASAN_OPTIONS": os.environ.get("ASAN_OPTIONS", "") + ":verify_asan_link_order=0",
        }

    def __enter__(self):
        return self

    def __exit__(self, *details):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.thread.join()
        self.listener.close()
        shutil.rmtree(self.home)

    def serve(self):
        while True:
            try:
                connection, _ = self.listener.accept()
            except OSError:
                return
            with connection:
                try:
                    self.answer(connection)
                except ConnectionError:
                    continue

    def answer(self, connection):
        operation, _, path = connection.recv(8192).decode().partition(" ")
        if not path:
            return
        file = general_name(os.path.relpath(path, self.root))
        self.counts[operation, file] += 1
        point = Point(operation, file, self.counts[operation, file])
        self.points.append(point)
        fault = self.fault
        strikes = fault and fault.point == point
        if strikes:
            self.struck_at = time.monotonic()
            self.failing = fault.lasting or fault.cause == "power"
        lasts = fault and self.failing and (fault.cause == "power" or fault.applies_to(operation))
        if not strikes and not lasts:
            if operation == "sync" and file != self.ignored_sync:
                self.keep(Path(path))
            connection.send(struct.pack("ii", 0, 0))
        elif fault.cause == "power":
            peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            os.kill(struct.unpack("iii", peer)[0], signal.SIGKILL)
        else:
            # A commit is torn at different places.
            delay = point.number % 4 if strikes and operation == "write" and "-wal" in file else 0
            connection.send(struct.pack("ii", getattr(errno, fault.cause), delay))

    def keep(self, path):
        """Syncing a file keeps nothing of its name, and syncing a directory only names."""
        if not self.fault or self.fault.cause != "power":
            return
        if path.is_dir():
            kept = {entry.name: (entry.inode(), entry.is_dir()) for entry in os.scandir(path)}
        else:
            kept = path.read_bytes()
        self.synced[path.stat().st_ino] = kept

    def restore(self, directory, inode):
        directory.mkdir(0o700)
        for name, (inner, is_directory) in self.synced.get(inode, {}).items():
            if is_directory:
                self.restore(directory / name, inner)
            else:
                (directory / name).touch(0o600)
                (directory / name).write_bytes(self.synced.get(inner, b""))

    def lift(self):
        """Ends the fault. For a loss of power, no process may be using the disk."""
        if self.fault and self.fault.cause == "power":
            inode = self.root.stat().st_ino
            shutil.rmtree(self.root)
            self.restore(self.root, inode)
        self.fault, self.failing = None, False
