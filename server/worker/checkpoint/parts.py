"""Turns bytes into a checkpoint's parts, which the server stores by their digests, and back.

Large data is cut into parts of its own. Small data is gathered in packs, and the last pack stays in
the index if it fits. A place is a list of spans, each a slot, an offset and a size. The index says
which part each slot is.
"""

from __future__ import annotations

import binascii
import marshal
import sys

from .. import session
from ..supervisor import BODY, CALL, MAX_BODY

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    Place = list[tuple[int, int, int]]

# The format, and the version of Python, whose bytecode a checkpoint holds.
VERSION = (1, sys.hexversion >> 16)
INLINE_BYTES = 32 << 10
MAX_INDEX_BYTES = 35 << 10  # Before Base64.
PART_BYTES = 4 << 20
OWN_PART_BYTES = 64 << 10
MAX_PACK_BYTES = 1 << 20
MAX_PARTS = 2048
CROWDED_PARTS = 256  # From here on, only what is large gets a part of its own.
LARGE_BYTES = 4 << 20
PACKS_CACHED = 8


class TooLarge(BaseException):
    """Not an `Exception`, which would be put down to one variable."""


def sha256(data: Any = b"") -> Any:
    try:
        return __import__("_hashlib").openssl_sha256(data)
    except ImportError:
        return __import__("hashlib").sha256(data)


class Writer:
    """Until it is given `send`, it sends nothing, which is enough to compare digests."""

    def __init__(self, room: int, stored: list[str] | None = None) -> None:
        self.room = room
        self.stored = set(stored or ())
        self.send: Callable[[bytes, Any], None] | None = None
        self.parts: dict[str, int] = {}
        self.slots: list[int | bytes] = [b""]
        self.pack = bytearray()
        self.pack_slot = 0
        self.volume = 0

    def expect(self, size: int) -> None:
        """Counts work, so that the server learns early that it should not wait."""
        if self.send and self.volume <= LARGE_BYTES < self.volume + size:
            self.send(CALL, b'{"type":"saving"}')
        self.volume += size

    def part(self, data: Any, digest: str) -> int:
        if digest not in self.parts:
            self.room -= len(data)
            if self.room < 0 or len(self.parts) == MAX_PARTS:
                raise TooLarge("the state is too large")
            self.parts[digest] = len(self.parts)
            if self.send and digest not in self.stored:
                self.send(CALL, b'{"type":"part","size":%d}' % len(data))
                for start in range(0, len(data), MAX_BODY):
                    self.send(BODY, data[start : start + MAX_BODY])
        return self.parts[digest]

    def close_pack(self) -> None:
        self.slots[self.pack_slot] = self.part(self.pack, sha256(self.pack).hexdigest())
        self.pack, self.pack_slot = bytearray(), len(self.slots)
        self.slots.append(b"")

    def add_to_pack(self, data: Any) -> tuple[int, int, int]:
        span = (self.pack_slot, len(self.pack), len(data))
        self.pack += data
        return span

    def put(self, data: Any, total: Any = None) -> Place:
        """Also feeds the hash `total`."""
        view, place = memoryview(data), []
        self.expect(len(view))
        for start in range(0, len(view), PART_BYTES):
            chunk = view[start : start + PART_BYTES]
            digest = sha256(chunk)
            if total:
                total.update(digest.digest())
            crowded = len(self.parts) >= CROWDED_PARTS
            if len(chunk) >= (MAX_PACK_BYTES if crowded else OWN_PART_BYTES):
                place.append((len(self.slots), 0, len(chunk)))
                self.slots.append(self.part(chunk, digest.hexdigest()))
                continue
            place.append(self.add_to_pack(chunk))
            # Where a pack ends depends on its content, so that a change leaves the others alone.
            may_end = len(self.pack) >= OWN_PART_BYTES and digest.digest()[0] < 32 and not crowded
            if may_end or len(self.pack) >= MAX_PACK_BYTES:
                self.close_pack()
        return place

    def finish(self, manifest: bytes, complete: bool) -> str:
        """The members of the `checkpoint` frame."""
        if self.pack and len(self.pack) + len(manifest) > INLINE_BYTES:
            self.close_pack()  # The manifest changes at every step, and the rest may not.
        place = self.put(manifest) if len(manifest) > INLINE_BYTES else [self.add_to_pack(manifest)]
        self.slots[self.pack_slot] = bytes(self.pack)
        data = marshal.dumps((VERSION, self.slots, place))
        if len(data) > MAX_INDEX_BYTES:
            self.close_pack()
            data = marshal.dumps((VERSION, self.slots, place))
        index = binascii.b2a_base64(checksum(data) + data, newline=False).decode()
        parts = ",".join(f'"{digest}"' for digest in self.parts)
        return f'"complete":{"true" if complete else "false"},"parts":[{parts}],"index":"{index}"'


def checksum(data: bytes) -> bytes:
    return binascii.crc32(data).to_bytes(4, "big")


class Reader:
    """Fetches parts as they are needed. The server checks their digests."""

    def __init__(self, command: dict[str, Any]) -> None:
        data = binascii.a2b_base64(command["index"])
        if data[:4] != checksum(data[4:]):
            raise ValueError("the checkpoint is damaged")
        version, self.slots, place = marshal.loads(data[4:])
        if version != VERSION:
            raise ValueError("the checkpoint is from another version of Python or of the worker")
        self.parts = command["parts"]
        if any(isinstance(part, int) and part >= len(self.parts) for part in self.slots):
            raise ValueError("a part of the checkpoint is missing")
        self.recent: dict[int, bytearray] = {}
        self.manifest: dict[str, Any] = marshal.loads(self.read(place))

    def fetch(self, number: int) -> bytearray:
        data = self.recent.pop(number, None)
        if data is None:
            channel, data = session.channel, bytearray()
            channel.send(CALL, f'{{"type":"fetch","digest":"{self.parts[number]["digest"]}"}}')
            while (frame := channel.next_command())["type"] == "piece":
                channel.send(CALL, '{"type":"taken"}')
                data += frame["body"]
        if len(data) < PART_BYTES:
            self.recent[number] = data
            if len(self.recent) > PACKS_CACHED:
                del self.recent[next(iter(self.recent))]
        return data

    def chunks(self, place: Place | bytes) -> Iterator[memoryview]:
        if isinstance(place, bytes):  # A file of an inline checkpoint.
            yield memoryview(place)
            return
        for slot, start, size in place:
            part = self.slots[slot]
            data = part if isinstance(part, bytes) else self.fetch(part)
            yield memoryview(data)[start : start + size]

    def read(self, place: Place) -> bytearray:
        data, at = bytearray(sum(span[2] for span in place)), 0
        for chunk in self.chunks(place):
            data[at : at + len(chunk)] = chunk
            at += len(chunk)
        return data
