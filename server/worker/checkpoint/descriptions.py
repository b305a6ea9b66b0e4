"""Describes objects that cannot be saved. This runs in the child, so it may use them up."""

from __future__ import annotations

import _stat
import gc
import io
import posix
import types

from .handles import FILES, by_class
from .parts import PART_BYTES, sha256

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

LOOK_AHEAD = 64 << 10
ROWS_AHEAD = 1000


def describe_stream(stream: Any) -> tuple[Any, bool]:
    """Where it is, what it has yet to write, and what it would read next."""
    if not isinstance(stream, FILES):
        return vars(stream), False
    if not _stat.S_ISREG(posix.fstat(stream.fileno()).st_mode):
        return None, True
    buffer: Any = getattr(stream, "buffer", stream)
    unwritten = io.BytesIO()
    getattr(buffer, "raw", buffer).write = unwritten.write
    stream.flush()
    ahead = stream.read(LOOK_AHEAD) if stream.readable() else None
    return (posix.lseek(stream.fileno(), 0, 1), unwritten.getvalue(), ahead), False


def database_file(connection: Any) -> str:
    connection.row_factory, connection.text_factory = None, str
    return str(connection.execute("PRAGMA database_list").fetchone()[2])


def describe_connection(connection: Any) -> tuple[Any, bool]:
    """A database in a file is not queried, since the child does not hold its locks."""
    content, is_opaque = sha256(), False
    if path := database_file(connection):
        is_opaque = connection.in_transaction or posix.access(f"{path}-wal", posix.F_OK)
        with open(path, "rb") as file:
            while not is_opaque and (chunk := file.read(PART_BYTES)):
                content.update(chunk)
    elif hasattr(connection, "serialize"):
        if connection.execute("PRAGMA page_count").fetchone()[0]:
            content.update(connection.serialize())
    else:
        for line in connection.iterdump():
            content.update(line.encode())
    return (content.digest(), connection.total_changes, connection.in_transaction), is_opaque


def describe_cursor(cursor: Any) -> tuple[Any, bool]:
    cursor.row_factory = None
    ahead = None if database_file(cursor.connection) else cursor.fetchmany(ROWS_AHEAD)
    return (cursor.connection, cursor.lastrowid, cursor.rowcount, ahead), False


def describe_frame(generator: Any) -> tuple[Any, bool]:
    frame = getattr(generator, "gi_frame", None) or generator.cr_frame
    held = [x for x in gc.get_referents(generator, frame) if not isinstance(x, types.FrameType)]
    return (frame.f_lasti, held), False


def describe_hash(digest: Any) -> tuple[Any, bool]:
    return digest.digest(), False


DESCRIBERS: dict[str, Callable[[Any], Any]] = {
    "_io._IOBase": describe_stream,
    "builtins.generator": describe_frame,
    "builtins.coroutine": describe_frame,
    "builtins.memoryview": lambda view: (view.tobytes(), False),
    "_thread.lock": lambda _: (None, False),
    "_thread._local": lambda local: (local.__dict__, False),
    "threading.Thread": lambda t: (
        [getattr(t, k, 0) for k in ("_target", "_args", "_kwargs")],
        False,
    ),
    "subprocess.Popen": lambda process: (process.args, True),
    "sqlite3.Connection": describe_connection,
    "sqlite3.Cursor": describe_cursor,
    "_hashlib.HASH": describe_hash,
    "_hashlib.HMAC": describe_hash,
}


def describe(value: Any) -> tuple[Any, bool]:
    """What would be the same in a faithful copy, and whether that leaves something out."""
    try:
        return by_class(value, DESCRIBERS) or (None, True)
    except Exception:
        return None, True
