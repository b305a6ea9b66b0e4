"""JSON for the types that it lacks. No library is imported: one that made a value is loaded."""

from __future__ import annotations

import sys
from _collections_abc import Iterator, Mapping, MappingView, Sequence, Set

from . import describe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from . import Encoder


def is_a(value: object, module: str, *names: str) -> bool:
    kinds = (getattr(sys.modules.get(module), name, None) for name in names)
    return any(isinstance(kind, type) and isinstance(value, kind) for kind in kinds)


def encode(encoder: Encoder, value: Any) -> str:
    if is_a(value, "decimal", "Decimal") and value.is_finite():
        return encoder.literal(str(value))
    for simplify in (from_numpy, from_pandas, from_scalar, from_record):
        simpler = simplify(encoder, value)
        if simpler is not NotImplemented:
            return encoder.encode(simpler)
    if isinstance(value, Mapping):
        return encoder.members(value.items())
    if is_collection(value) or (encoder.consume and isinstance(value, Iterator)):
        parts = encoder.items(value)
        if isinstance(value, Set) and not isinstance(value, MappingView):
            parts.sort(key=order)
        return f"[{','.join(parts)}]"
    if hasattr(type(value), "__await__") and encoder.consume:
        raise TypeError(f"{encoder.subject} holds a {type(value).__name__}: await it first")
    encoder.approximate(f"a value of type {type(value).__name__}")
    has_text = any("__str__" in vars(kind) for kind in type(value).__mro__[:-1])
    return encoder.string(str(value) if has_text else describe(value))


def is_collection(value: object) -> bool:
    return isinstance(value, Sequence | Set | MappingView) or is_a(value, "array", "array")


def order(text: str) -> tuple[int, float, str]:
    """Sorts a set's members by their JSON: numbers by value, then strings, then the rest."""
    if text[0] in "-0123456789":
        return 0, int(text) if text.lstrip("-").isdigit() else float(text), text
    return (1, 0, text[1:-1]) if text[0] == '"' else (2, 0, text)


def from_scalar(encoder: Encoder, value: Any) -> Any:
    if is_a(value, "enum", "Enum"):
        return value.value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return from_bytes(encoder, bytes(value))
    if is_a(value, "datetime", "date", "time"):
        return value.isoformat()
    if is_a(value, "datetime", "timedelta"):
        return value.total_seconds()
    if (
        is_a(value, "pathlib", "PurePath")
        or is_a(value, "uuid", "UUID")
        or is_a(value, "collections", "UserString")
    ):
        return str(value)
    return from_number(encoder, value)


def from_bytes(encoder: Encoder, data: bytes) -> Any:
    encoder.require_room(len(data))
    try:
        return data.decode()
    except UnicodeDecodeError:
        pass
    encoder.approximate("bytes that are not UTF-8")
    from binascii import b2a_base64

    return {"base64": b2a_base64(data, newline=False).decode()}


def from_number(encoder: Encoder, value: Any) -> Any:
    if isinstance(value, int) or is_a(value, "numbers", "Integral"):
        return int(value)
    if is_a(value, "decimal", "Decimal"):
        return float("nan") if value.is_nan() else float(value)
    if is_a(value, "numbers", "Rational"):
        if value.denominator == 1:
            return int(value.numerator)
        if float(value).as_integer_ratio() != (value.numerator, value.denominator):
            encoder.approximate(f"the fraction {value}")
        return float(value)
    if isinstance(value, float) or is_a(value, "numbers", "Real") or is_a(value, "sympy", "Float"):
        return float(value)
    if isinstance(value, complex):
        encoder.approximate("a complex number")
        return {"real": value.real, "imag": value.imag}
    return NotImplemented


def from_record(encoder: Encoder, value: Any) -> Any:
    if hasattr(type(value), "__dataclass_fields__"):
        fields = sys.modules["dataclasses"].fields(value)
        return {field.name: getattr(value, field.name) for field in fields}
    if is_a(value, "pydantic.main", "BaseModel") or is_a(value, "pydantic.v1.main", "BaseModel"):
        return value.model_dump() if hasattr(value, "model_dump") else value.dict()
    if is_a(value, "types", "SimpleNamespace"):
        return vars(value)
    return NotImplemented


def from_numpy(encoder: Encoder, value: Any) -> Any:
    if not is_a(value, "numpy", "ndarray", "generic"):
        return NotImplemented
    encoder.require_room(value.size)
    kind = value.dtype.kind
    if kind not in "Mm":
        plain = value.tolist()
        if type(plain) is type(value):  # Extended precision has no Python type.
            return float(plain) if kind == "f" else complex(plain)
        return plain
    numpy = sys.modules["numpy"]
    if value.ndim:
        return list(numpy.asarray(value))
    if numpy.isnat(value):
        return None
    return str(value) if kind == "M" else float(value / numpy.timedelta64(1, "s"))


def from_pandas(encoder: Encoder, value: Any) -> Any:
    pandas = sys.modules.get("pandas")
    if value is getattr(pandas, "NA", None) or value is getattr(pandas, "NaT", None):
        return None
    if is_a(value, "pandas", "Index") or is_a(value, "pandas.api.extensions", "ExtensionArray"):
        encoder.require_room(value.size)
        return list(value)
    if not is_a(value, "pandas", "DataFrame", "Series"):
        return NotImplemented
    encoder.require_room(value.size)
    index = value.index
    labelled = index.name is not None or index.dtype.kind not in "iu"
    if value.ndim == 1:
        if labelled and index.is_unique:
            return dict(value.items())
        return list(value.items()) if labelled else list(value)
    if labelled:
        value = value.reset_index(drop=all(name in value.columns for name in index.names))
    if not value.columns.is_unique:
        raise ValueError(f"a DataFrame in {encoder.subject} has two columns of the same name")
    return value.to_dict("records")
