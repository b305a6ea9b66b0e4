"""Images that the code shows to the model."""

from __future__ import annotations

import binascii
import io

from .. import session

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MOST_IMAGES = 4
MOST_BYTES = 2_800_000  # Four of them, in Base64, fit a frame.
SIGNATURES = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"GIF8": "gif", b"RIFF": "webp"}


def encoded(image: Any) -> bytes:
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, str) or hasattr(image, "__fspath__"):
        with open(image, "rb") as file:
            return file.read(MOST_BYTES + 1)
    save = getattr(image, "savefig", None) or getattr(image, "save", None)
    if not save:
        raise TypeError("show_image() takes a path, bytes, a PIL image or a matplotlib figure")
    buffer = io.BytesIO()
    save(buffer, format="png")
    return buffer.getvalue()


def show_image(image: Any) -> None:
    session.require_open("show_image")
    data = encoded(image)
    kind = next((kind for start, kind in SIGNATURES.items() if data.startswith(start)), None)
    shown = session.step.extras.setdefault("images", [])
    if not kind:
        raise ValueError("show_image() takes a PNG, JPEG, GIF or WebP image")
    if len(data) > MOST_BYTES or len(shown) >= MOST_IMAGES:
        raise ValueError(f"a step can show {MOST_IMAGES} images, of {MOST_BYTES} bytes each")
    shown.append(f"data:image/{kind};base64,{binascii.b2a_base64(data, newline=False).decode()}")
