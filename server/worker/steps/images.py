"""Images that the code shows to the model."""

from __future__ import annotations

import binascii
import io

from .. import session
from ..values.convert import is_a

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

MOST_IMAGES = 4
MOST_BYTES = 2_800_000  # Four of them, in Base64, fit a frame.
MOST_READ = 64 << 20
LONGEST_SIDE = 1568  # Of one that has to be made smaller. Providers scale down to about this.
SIGNATURES = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"GIF8": "gif", b"RIFF": "webp"}
URL_START = "data:image/"
BASE64_STARTS = ("iVBORw0KGgo", "/9j/", "R0lGOD", "UklGR")


def kind_of(data: bytes) -> str | None:
    return next((kind for start, kind in SIGNATURES.items() if data.startswith(start)), None)


def encoded(image: Any, limit: int) -> bytes:
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, str) or hasattr(image, "__fspath__"):
        with open(image, "rb") as file:
            return file.read(limit + 1)
    save = getattr(image, "savefig", None) or getattr(image, "save", None)
    if not save:
        raise TypeError("show_image() takes a path, bytes, a PIL image or a matplotlib figure")
    buffer = io.BytesIO()
    save(buffer, format="png")
    return buffer.getvalue()


def read(image: Any) -> bytes:
    """As `encoded`, and from the other things that code takes for an image."""
    if isinstance(image, str) and image.startswith(BASE64_STARTS):
        return binascii.a2b_base64(image)
    if isinstance(image, str) and image.startswith("data:"):
        return binascii.a2b_base64(image.partition(",")[2])
    if isinstance(image, str) and image.startswith(("http://", "https://", "file://")):
        from urllib.request import urlopen

        with urlopen(image) as response:
            return bytes(response.read(MOST_READ))
    if is_a(image, "matplotlib.axes", "Axes"):
        image = image.figure
    elif is_a(image, "numpy", "ndarray"):
        from_array = __import__("PIL.Image").Image.fromarray
        image = from_array((image * 255 if image.max() <= 1 else image).astype("uint8"))
    elif is_a(image, "PIL.Image", "Image") and image.mode in ("CMYK", "YCbCr", "HSV", "F"):
        image = image.convert("RGB")  # PNG has none of these.
    elif isinstance(image, io.BytesIO):
        image = image.getvalue()
    elif hasattr(image, "read"):
        image = image.read(MOST_READ)
    return encoded(image, MOST_READ)


def fitted(data: bytes) -> bytes:
    """In a format and a size that can be shown, if Pillow is there to make it so."""
    if kind_of(data) and len(data) <= MOST_BYTES:
        return data
    try:
        picture = __import__("PIL.Image").Image.open(io.BytesIO(data)).convert("RGB")
    except (ImportError, OSError):
        return data
    picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    picture.save(buffer := io.BytesIO(), format="jpeg", quality=85)
    return buffer.getvalue()


def urls_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from urls_in(item)
    elif isinstance(value, str) and value.startswith(URL_START):
        yield value


def show_image(image: Any) -> None:
    session.require_open("show_image")
    if not session.is_notebook:
        add(encoded(image, MOST_BYTES))
        return
    several = image if isinstance(image, list | tuple) and image else [image]
    # A tool's result may have text beside its images.
    for item in list(urls_in(image)) or several:
        add(fitted(read(item)))


def add(data: bytes) -> None:
    kind = kind_of(data)
    shown = session.step.extras.setdefault("images", [])
    if not kind:
        raise ValueError("show_image() takes a PNG, JPEG, GIF or WebP image")
    if len(data) > MOST_BYTES or len(shown) >= MOST_IMAGES:
        raise ValueError(f"a step can show {MOST_IMAGES} images, of {MOST_BYTES} bytes each")
    shown.append(f"data:image/{kind};base64,{binascii.b2a_base64(data, newline=False).decode()}")
