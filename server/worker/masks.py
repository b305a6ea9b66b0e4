"""Keeps values that the code may see out of the journal; see server/egress/masks.h.

This prevents accidents. Code that has a value can always print it in another form.
"""

from __future__ import annotations

from . import values
from .channel import scan

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

OPENING = "[masked:"
LENGTH = 25
SHORTEST_SOUGHT = 8  # Bytes. A shorter piece would turn up in ordinary text.

pieces: dict[str, str] = {}  # By their masks.
sought: list[tuple[bytes, bytes]] = []  # Each piece with its mask, longest first.


def take(frame: dict[str, Any]) -> None:
    pieces.update(frame["masks"])
    pairs = ((piece.encode(), mask.encode()) for mask, piece in pieces.items())
    sought[:] = (pair for pair in pairs if len(pair[0]) >= SHORTEST_SOUGHT)
    sought.sort(key=lambda pair: -len(pair[0]))


def remove(variables: dict[str, str]) -> dict[str, str]:
    """A mask that the run has no piece for stays."""

    def plain(value: str) -> str:
        first, *parts = value.split(OPENING)
        for part in parts:
            digits, bracket, rest = part.partition("]")
            mask = OPENING + digits + bracket
            first += pieces.get(mask, mask) + rest
        return first

    return {name: plain(value) for name, value in variables.items()}


def split(data: bytes) -> list[bytes]:
    """Plain text and masks in turn, with plain text at both ends."""
    parts = [data]
    for piece, mask in sought:
        if piece in data:
            earlier, parts = parts, []
            for index, part in enumerate(earlier):
                first, *others = [part] if index % 2 else part.split(piece)
                parts += [first, *(item for other in others for item in (mask, other))]
    return parts


def on_stream(data: bytes) -> tuple[bytes, bytes]:
    """The masked text, and an end that must wait for more because it may begin a piece."""
    *parts, last = split(data)
    cut = len(last)
    for piece, _ in sought:
        at = max(len(last) - len(piece), -1)
        while (at := last.find(piece[0], at + 1, cut)) >= 0:
            if piece.startswith(last[at:]):
                cut = at
    return b"".join([*parts, last[:cut]]), last[cut:]


def cut(data: bytes | bytearray, most: int) -> int:
    """The last place up to `most` that is not within a mask."""
    start = data.find(OPENING.encode(), max(most - LENGTH + 1, 0), most + len(OPENING) - 1)
    return most if start < 0 else start


def on_text(text: str) -> str:
    return b"".join(split(text.encode(errors="surrogatepass"))).decode(errors="surrogatepass")


def on_header(name: str, value: str) -> str:
    """As masks_cover_header() has it."""
    is_covered = any(word in name.lower() for word in ("auth", "key", "token"))
    return on_text(value) if is_covered else value


def on_value(value: Any) -> Any:
    if isinstance(value, dict):
        return {on_text(name): on_value(item) for name, item in value.items()}
    if isinstance(value, list):
        return [on_value(item) for item in value]
    return on_text(value) if isinstance(value, str) else value


def on_json(text: str, members: tuple[str, ...] = ()) -> str:
    """Masks every string, or only those members of an object."""
    if on_text(text) == text:
        return text
    value = scan(text, 0)[0]
    value = value | {name: on_text(value[name]) for name in members} if members else on_value(value)
    return values.Encoder("the result", 4 * values.MAX_BYTES).encode(value)
