"""What goes over the wire: JSON, server-sent events, paths and queries. No I/O."""

import json
import urllib.parse
from collections.abc import Iterator, Mapping
from datetime import datetime
from decimal import Decimal
from typing import Any

from .shapes import Event, Object


def dumps(value: object) -> str:
    """As `json.dumps`, but for numbers of any length: `Decimal` has no limit on digits."""
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            raise TypeError("the keys of a JSON object must be strings")
        return "{" + ",".join(f"{json.dumps(k)}:{dumps(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(dumps, value)) + "]"
    if isinstance(value, int | Decimal) and not isinstance(value, bool):
        if not (number := Decimal(value)).is_finite():
            raise ValueError(f"JSON has no {number}")
        return str(number)
    return json.dumps(value, allow_nan=False)


def loads(text: bytes) -> Any:
    return json.loads(text, parse_int=lambda n: int(n) if len(n) < 600 else int(Decimal(n)))


def time_text(name: str, time: datetime) -> str:
    if time.utcoffset() is None:
        raise ValueError(f"{name} needs a time zone, as in datetime.now(timezone.utc)")
    return time.isoformat()


def with_times_as_text(fields: Mapping[str, object]) -> Object:
    return {k: time_text(k, v) if isinstance(v, datetime) else v for k, v in fields.items()}


def query_of(fields: Mapping[str, object]) -> dict[str, str]:
    """Leaves out None, and spells a dict as one `name.key` for each of its members."""
    query: dict[str, str] = {}
    for name, value in with_times_as_text(fields).items():
        if isinstance(value, Mapping):
            query |= query_of({f"{name}.{key}": member for key, member in value.items()})
        elif value is not None:
            query[name] = dumps(value) if isinstance(value, bool) else str(value)
    return query


def path(collection: str, item: Mapping[str, Any] | str, below: str = "") -> str:
    """Of a document, or of an id or name."""
    name = item if isinstance(item, str) else item["id"]
    if name in ("", ".", ".."):  # It would be another route's path.
        raise ValueError(f"{name!r} cannot name one of the {collection}")
    return f"/v1/{collection}/{urllib.parse.quote(name, safe='@')}{below}"


class EventParser:
    """Takes a stream in pieces of any size. An event that is cut short is never given."""

    def __init__(self) -> None:
        self._line = bytearray()
        self._fields: dict[bytes, bytes] = {}

    def feed(self, piece: bytes) -> Iterator[Event]:
        # Not httpx's lines, which also end at characters that JSON may hold, such as U+2028.
        *ends, rest = piece.split(b"\n")
        for end in ends:
            line = bytes(self._line + end).removesuffix(b"\r")
            self._line.clear()
            if line:
                name, _, value = line.partition(b":")
                self._fields[name] = value.removeprefix(b" ")
                continue
            fields, self._fields = self._fields, {}
            if b"data" in fields:
                kind = fields.get(b"event", b"message").decode()
                yield Event(fields.get(b"id", b"").decode() or None, kind, loads(fields[b"data"]))
        self._line += rest
