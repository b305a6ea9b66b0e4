"""The step process's end of its pipes. No thread is kept to read: whichever is waiting reads."""

from __future__ import annotations

import _json
import posix
import select
from _thread import LockType, RLock, allocate_lock

from .supervisor import CHUNK, signal
from .values import lift_digit_limit

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# A handler that raises, as timeouts built on alarms do, must not cut a message in two.
INTERRUPTS = (signal.SIGALRM, signal.SIGINT, signal.SIGVTALRM, signal.SIGPROF)


class Grammar:
    strict = False
    object_hook = object_pairs_hook = None
    parse_int = int
    parse_float = parse_constant = float


scan = _json.make_scanner(Grammar())  # type: ignore[arg-type]


class Channel:
    def __init__(self, reader: int, writer: int) -> None:
        self.reader = reader
        self.writer = writer
        self.sending = RLock()
        self.commands: list[dict[str, Any]] = []
        self.results: dict[int, dict[str, Any]] = {}
        self.unanswered: set[int] = set()
        self.heard: set[str] = set()  # The types of the frames about this step's end.
        self.buffer = bytearray()
        self.mutex = allocate_lock()
        self.reading = False
        self.sleepers: list[LockType] = []
        self.probe: int | None = None  # The id of a `probe` that has yet to be answered.
        self.step_to_yield = 0  # Another call is waiting for that step.
        self.watch: Callable[[], None] | None = None  # Answers it, unless a frame comes first.

    def close(self) -> None:
        if self.reader >= 0:
            posix.close(self.reader)
            posix.close(self.writer)
            self.reader = self.writer = -1

    def send(self, kind: bytes, text: str = "") -> None:
        self.send_bytes(kind, text.encode())

    def send_bytes(self, kind: bytes, payload: bytes | bytearray) -> None:
        view = memoryview(kind + len(payload).to_bytes(4, "big") + payload)
        with self.sending:
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, INTERRUPTS)
            try:
                while view:
                    view = view[posix.write(self.writer, view) :]
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def next_command(self) -> dict[str, Any]:
        while not self.commands:
            try:
                self.wait(lambda: self.commands)
            except KeyboardInterrupt:
                continue  # Sent by something that the last step left running.
        return self.commands.pop(0)

    def has_command(self) -> bool:
        """Takes a frame that has come, if no other thread is reading, and does not wait for one."""
        if not self.reading and (self.buffer or select.select([self.reader], [], [], 0)[0]):
            turns = iter((False,))
            self.wait(lambda: self.reading or next(turns, True))
        return bool(self.commands)

    def wait(self, ready: Callable[[], object]) -> None:
        while True:
            gate = None
            with self.mutex:
                if ready():
                    return
                if self.reading:
                    gate = allocate_lock()
                    gate.acquire()
                    self.sleepers.append(gate)
                self.reading = True
            if gate:
                gate.acquire()
                continue
            try:
                self.read_frame()
            finally:
                with self.mutex:
                    self.reading = False
                    while self.sleepers:
                        self.sleepers.pop().release()

    def read_frame(self) -> None:
        data = self.buffer
        while True:
            header_end = 8 + int.from_bytes(data[:4], "big")
            end = header_end + int.from_bytes(data[4:8], "big")
            if len(data) >= end:
                break
            if self.probe and self.watch and not data:
                self.watch()
            data += posix.read(self.reader, CHUNK) or posix._exit(0)
        lift_digit_limit()
        frame = scan(data[8:header_end].decode().lstrip(), 0)[0]
        if end > header_end:
            frame["body"] = data[header_end:end]
        del data[:end]
        if frame["type"] in ("cut", "caught_up", "wake"):
            self.heard.add(frame["type"])
        elif frame["type"] == "probe":
            self.probe = frame["id"]
        elif frame["type"] == "yield":
            self.step_to_yield = frame["step"]
        elif frame["type"] != "result":
            self.commands.append(frame)
        elif frame["id"] in self.unanswered:
            self.probe = None
            self.results[frame["id"]] = frame
            self.unanswered.discard(frame["id"])
