"""Records clock readings, and gives the same ones back when a step runs again.

Readings form one stream for each clock, lane and calling module. A stream is stored as ticks:
"reading I was V". A reading between ticks is the one before it plus a small increment, live as
well as in a replay, so a loop that watches the clock repeats exactly. The more ticks there are,
the more time must pass before the next.

A fragment maps each stream to [readings so far, I, V, I, V, ...], where every pair but the first
is the difference from the pair before.
"""

from __future__ import annotations

import time
from _thread import RLock

from .. import session
from ..values import quote

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

MAX_FRAGMENT = 250 << 10
MAX_TOTAL = 2 << 20
FINEST_NS = 1000
# The time between ticks doubles with each of these.
TICKS_PER_LEVEL = 256
FRAGMENT_BYTES_PER_LEVEL = 10 << 10
TOTAL_BYTES_PER_LEVEL = 96 << 10
ENTRY_BYTES = 48  # At most this, besides its key, for a stream's count and first tick.

real_monotonic = time.monotonic_ns
lock = RLock()


def stored_name(module: str) -> str:
    """A module as a stream's key names it. The worker's own may move between packages."""
    if module.startswith("_reprise."):
        return f"_reprise.{module.rpartition('.')[2]}"
    return "" if module == "__main__" else module


class Source:
    def __init__(self, name: str, real: Callable[[], int], steady: bool) -> None:
        self.name = name
        self.real = real
        self.steady = steady
        self.offset = 0
        self.latest = 0

    def now(self) -> int:
        """A steady clock carries on from recorded readings, which another boot may have made."""
        value = self.real() + self.offset
        if self.steady and value < self.latest:
            self.offset += self.latest - value
            return self.latest
        return value


class Stream:
    def __init__(self, key: str) -> None:
        self.key = key
        self.count = 0
        self.value = 0
        self.recorded_count = 0
        self.recorded: dict[int, int] = {}
        self.ticks = 0
        self.tick = (0, 0)
        self.pauses = -1
        self.drift = 0


class Recording:
    """The readings of one step."""

    def __init__(self, step: session.Step) -> None:
        self.repeating = step.mode == "repeat"
        self.step = step.number
        self.may_carry = step.waits is not None
        # Begins the keys of the threads that outlived the step, after the clock's letter.
        self.outliving = f"{step.number}." if step.later_clock is not None else None
        self.streams: dict[str, Stream] = {}
        self.unsent: dict[Stream, list[int]] = {}
        self.unsent_bytes = 0
        self.total_bytes = 0
        self.pauses = 0  # Sleeps and calls: the reading after one is exact while there is room.
        self.skipped_ns = 0
        for fragment in step.clock:
            for key, numbers in (fragment or {}).items():
                self.load(self.stream(key), numbers)
        for fragment in step.later_clock or ():
            for key, numbers in fragment.items():
                if self.outlives(key):
                    self.load(self.stream(key), numbers)

    def outlives(self, key: str) -> bool:
        return self.outliving is not None and key.startswith(self.outliving, 1)

    def stream(self, key: str) -> Stream:
        return self.streams.get(key) or self.streams.setdefault(key, Stream(key))

    def load(self, stream: Stream, numbers: list[int]) -> None:
        stream.recorded_count = max(stream.recorded_count, numbers[0])
        self.total_bytes += len(stream.key) + len(str(numbers))
        index = value = 0
        for at in range(1, len(numbers), 2):
            index += numbers[at]
            value += numbers[at + 1]
            stream.recorded[index] = value

    def read(self, source: Source, key: str, increment: int) -> int:
        with lock:
            stream = self.stream(key)
            value = stream.value + increment
            if stream.count < stream.recorded_count:
                value = stream.recorded.get(stream.count, value)
                if stream.count + 1 == stream.recorded_count:
                    stream.drift = real_monotonic() + self.skipped_ns
            elif self.repeating and not self.outlives(key):
                value = self.extrapolate(source, stream, value)
            else:
                value = self.record(source, stream, value)
            stream.count += 1
            stream.value = value
            if value > source.latest:
                source.latest = value
            return value

    def extrapolate(self, source: Source, stream: Stream, least: int) -> int:
        """Past its record, a stream moves on at the real rate, so that loops end."""
        before, stream.drift = stream.drift, real_monotonic() + self.skipped_ns
        if not stream.count:
            return source.latest or source.real()
        return max(least, stream.value + stream.drift - before)

    def record(self, source: Source, stream: Stream, least: int) -> int:
        now = max(source.now(), least)
        if self.unsent_bytes > MAX_FRAGMENT or self.total_bytes > MAX_TOTAL:
            return now  # A true time that will not repeat does less harm than a stopped clock.
        numbers = self.unsent.get(stream)
        if numbers is None:
            numbers = self.unsent[stream] = [0]
            self.charge(len(quote(stream.key).encode()) + ENTRY_BYTES)
        numbers[0] = stream.count + 1
        level = max(
            self.unsent_bytes // FRAGMENT_BYTES_PER_LEVEL,
            self.total_bytes // TOTAL_BYTES_PER_LEVEL,
        )
        if stream.pauses == self.pauses:
            level = max(level, stream.ticks // TICKS_PER_LEVEL)
        index, value = stream.tick
        if now - value < FINEST_NS << level:
            return least
        if len(numbers) == 1:
            numbers += (stream.count, now)
        else:
            numbers += (stream.count - index, now - value)
            self.charge(len(f",{numbers[-2]},{numbers[-1]}"))
        stream.tick = (stream.count, now)
        stream.ticks += 1
        stream.pauses = self.pauses
        return now

    def charge(self, size: int) -> None:
        self.unsent_bytes += size
        self.total_bytes += size

    def take(self) -> list[str]:
        """The members of a fragment."""
        with lock:
            unsent, self.unsent, self.unsent_bytes = self.unsent, {}, 0
            self.pauses += 1
        return [f"{quote(s.key)}:[{','.join(map(str, n))}]" for s, n in unsent.items()]
