"""A calendar that a test moves, for a server that is started with its `env`."""

import os
import struct
import time

from tests.support.server import BINARY

LIBRARY = BINARY.resolve().parent / "libclock_shift.so"
MINUTE, HOUR, DAY = 60, 3600, 86400


class Clock:
    def __init__(self, directory):
        assert LIBRARY.exists(), "build with -DREPRISE_TESTS=ON"
        self.path, self.shift = directory / "clock-shift", 0
        self.path.write_bytes(bytes(8))
        self.env = {
            "LD_PRELOAD": str(LIBRARY),
            "CLOCK_SHIFT": str(self.path),
            "ASAN_OPTIONS": os.environ.get("ASAN_OPTIONS", "") + ":verify_asan_link_order=0",
        }

    def now(self):
        return time.time() + self.shift

    def advance(self, seconds):
        self.shift += seconds
        with self.path.open("r+b") as file:
            file.write(struct.pack("q", round(self.shift * 1000)))

    def set(self, unix_seconds):
        self.advance(unix_seconds - self.now())
