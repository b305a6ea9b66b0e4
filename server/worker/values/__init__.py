"""Python values as JSON text (docs/reference/agents/python.md). Rarer types are in `convert`."""

from __future__ import annotations

import sys
from _json import encode_basestring

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

MAX_BYTES = 16 << 20
MAX_DEPTH = 120
MAX_PREVIEW_BYTES = 64 << 10
MAX_TEXT = 16000
NOT_FINITE = {"nan": "null", "inf": '"Infinity"', "-inf": '"-Infinity"'}


class ToolError(Exception):
    """A tool call failed or was refused. `code` says why."""

    __module__ = "builtins"

    def __init__(self, message: str = "", code: str = "tool_error") -> None:
        super().__init__(message)
        self.code = code


def lift_digit_limit() -> None:
    """Lets integers of any size be read and written. The step's time limit bounds the cost."""
    if hasattr(sys, "set_int_max_str_digits"):
        sys.set_int_max_str_digits(0)


def shorten(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]} ... [{len(text) - 2 * half} characters left out] ... {text[-half:]}"


def quote(text: str) -> str:
    """A JSON string for people to read, in which a lone surrogate shows as its escape."""
    return encode_basestring(text.encode("utf-8", "backslashreplace").decode())


def describe(value: object) -> str:
    if type(value) is int and value.bit_length() > 4 * MAX_PREVIEW_BYTES:
        return f"<int of {value.bit_length()} bits>"  # Its digits would take quadratic time.
    try:
        return shorten(repr(value), MAX_TEXT)
    except BaseException as error:
        return f"<{type(value).__name__} whose repr raised {type(error).__name__}>"


def preview(value: object) -> tuple[str, str]:
    """`result` and `result_text` for a step's last expression."""
    text = quote(describe(value))
    try:
        return Encoder("the result", MAX_PREVIEW_BYTES, consume=False).encode(value), text
    except BaseException:
        return text, text


class Encoder:
    """Encodes one value. `exact` refuses what JSON can only approximate, and `consume` allows
    iterators to be used up."""

    def __init__(
        self, subject: str, limit: int = MAX_BYTES, exact: bool = False, consume: bool = True
    ) -> None:
        self.subject = subject
        self.limit = self.room = limit
        self.exact = exact
        self.consume = consume
        self.parents: set[int] = set()
        self.depth = 0

    def spend(self, size: int) -> None:
        self.room -= size
        if self.room < 0:
            raise ValueError(
                f"{self.subject} is over {self.limit >> 20} MiB as JSON: make it smaller"
            )

    def require_room(self, size: int) -> None:
        """Refuses early what is known to need at least `size` bytes."""
        self.spend(size)
        self.room += size

    def approximate(self, what: str) -> None:
        if self.exact:
            raise TypeError(f"JSON has no form for {what}, found in {self.subject}")

    def literal(self, text: str) -> str:
        self.spend(len(text))
        return text

    def encode(self, value: Any) -> str:
        kind = type(value)
        if kind is str:
            return self.string(value)
        if kind is int:
            if value.bit_length() > 2000:
                self.require_room(value.bit_length() * 3 // 10)
                lift_digit_limit()
            return self.literal(repr(value))
        if kind is float:
            text = repr(value)
            if text in NOT_FINITE:
                self.approximate(text)
            return self.literal(NOT_FINITE.get(text, text))
        if value is None or kind is bool:
            return self.literal("null" if value is None else "true" if value else "false")
        if id(value) in self.parents:
            raise ValueError(f"{self.subject} contains itself, which JSON cannot express")
        self.parents.add(id(value))
        if kind is list or kind is tuple:
            text = f"[{','.join(self.items(value))}]"
        elif kind is dict:
            text = self.members(value.items())
        else:
            from . import convert

            text = convert.encode(self, value)
        self.parents.remove(id(value))
        return text

    def string(self, value: str) -> str:
        self.require_room(len(value))
        try:
            text = encode_basestring(value)
            self.spend(len(text) if text.isascii() else len(text.encode()))
        except UnicodeEncodeError:
            units = value.encode("utf-16", "surrogatepass")
            repaired = units.decode("utf-16", "replace")
            if repaired.count("\ufffd") > value.count("\ufffd"):
                self.approximate("a lone surrogate")
            return self.string(repaired)
        return text

    def descend(self) -> None:
        self.spend(1)
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise ValueError(f"{self.subject} is nested more than {MAX_DEPTH} deep: flatten it")

    def items(self, values: Iterable[Any]) -> list[str]:
        self.descend()
        parts = []
        for value in values:
            self.room -= 1
            parts.append(self.encode(value))
        self.depth -= 1
        return parts

    def members(self, pairs: Iterable[tuple[Any, Any]]) -> str:
        self.descend()
        parts: dict[str, str] = {}
        for key, value in pairs:
            self.room -= 2
            name = self.encode(key)
            if not name.startswith('"'):
                self.room += len(name)
                name = self.string(name)
            if name in parts:
                raise (TypeError if self.exact else ValueError)(
                    f"two keys in {self.subject} would both be {shorten(name, 200)} in JSON"
                )
            parts[name] = f"{name}:{self.encode(value)}"
        self.depth -= 1
        return f"{{{','.join(parts.values())}}}"
