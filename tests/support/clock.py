"""A calendar that a test moves, for a server that is started with its `env`."""

import ctypes
import math
import mmap
import os
import time

from tests.support.server import BINARY

LIBRARY = BINARY.resolve().parent / "libclock_shift.so"
MINUTE, HOUR, DAY = 60, 3600, 86400


class Clock:
    def __init__(self, directory):
        assert LIBRARY.exists(), "build with -DREPRISE_TESTS=ON"
        path = directory / "clock-shift"
        path.write_bytes(bytes(8))
        # Mapped, since a server could read half of what write() was storing.
        with path.open("r+b") as file:
            self.shift_ms = ctypes.c_int64.from_buffer(mmap.mmap(file.fileno(), 8))
        self.env = {
            "LD_PRELOAD": str(LIBRARY),
            "CLOCK_SHIFT": str(path),
            "ASAN_OPTIONS": os.environ.get("ASAN_OPTIONS", "") + ":verify_asan_link_order=0",
        }

    def now(self):
        return time.time() + self.shift_ms.value / 1000

    def advance(self, seconds):
        """Never stops short: to a server that looks at once, the time would not have come."""
        self.shift_ms.value += math.ceil(seconds * 1000)

    def set(self, unix_seconds):
        self.advance(unix_seconds - self.now())
