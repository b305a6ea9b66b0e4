"""Describes what a step raised."""

from __future__ import annotations

import errno
import posix
import sys

from .. import session, streams, values

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

MAX_MESSAGE = 8000
MAX_TRACEBACK = 16000
MAX_FRAMES = 40
SPAWNERS = {"fork", "forkpty", "fork_exec", "_fork_exec", "posix_spawn", "posix_spawnp"}


def standard_module(name: str) -> Any:
    """Imports from the standard library, whatever the code has put first on the path."""
    path = sys.path
    sys.path = sorted(path, key=lambda entry: not str(entry).startswith(sys.base_prefix))
    try:
        return __import__(name)
    finally:
        sys.path = path


def frames_of(error: BaseException) -> list[Any]:
    frames = []
    entry = error.__traceback__
    while entry:
        frames.append(entry)
        entry = entry.tb_next
    return frames


def failed_to_spawn(error: BaseException) -> bool:
    if isinstance(error, BlockingIOError):
        return any(SPAWNERS & {*entry.tb_frame.f_code.co_names} for entry in frames_of(error)[-1:])
    return type(error) is RuntimeError and text_of(error) == "can't start new thread"


def code_of(error: BaseException) -> str:
    number = error.errno if isinstance(error, OSError) else None
    if isinstance(error, SystemExit):
        return "exit"
    if isinstance(error, ModuleNotFoundError):
        return "missing_dependency"
    if isinstance(error, MemoryError) or number == errno.ENOMEM:
        return "memory_limit"
    if number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return "workspace_limit"
    return "process_limit" if failed_to_spawn(error) else "exception"


def text_of(error: BaseException) -> str:
    try:
        return str(error)
    except BaseException:
        return "<its __str__ failed>"


def is_ours(filename: str) -> bool:
    return filename.startswith(("<_reprise", "<frozen importlib"))


def tidy(summary: Any) -> None:
    """Takes the worker's frames out of a TracebackException and of those chained to it."""
    pending = [summary]
    while pending:
        summary = pending.pop()
        frames = list(summary.stack)
        if any(frame.filename == "<_reprise.awaiting>" for frame in frames):
            while frames and frames[0].filename not in session.sources:
                del frames[0]
        summary.stack[:] = [frame for frame in frames if not is_ours(frame.filename)]
        linked = [summary.__cause__, summary.__context__]
        pending += filter(None, linked + (getattr(summary, "exceptions", None) or []))


def plain_traceback(error: BaseException, message: str) -> str:
    places = ((entry.tb_frame.f_code, entry.tb_lineno) for entry in frames_of(error))
    lines = [
        f'  File "{code.co_filename}", line {line}, in {code.co_name}\n'
        for code, line in places
        if not is_ours(code.co_filename)
    ]
    return f"Traceback (most recent call last):\n{''.join(lines[-MAX_FRAMES:])}{message}\n"


def format_traceback(error: BaseException, message: str) -> str:
    try:
        traceback = standard_module("traceback")
        if isinstance(error, SyntaxError) and error.filename in session.sources and not error.text:
            error.text = sys.modules["linecache"].getline(error.filename, error.lineno or 0) or None
        summary = traceback.TracebackException.from_exception(error, lookup_lines=False)
        tidy(summary)
        return "".join(summary.format())
    except BaseException:  # The exception misbehaves, or `traceback` is not the library's.
        return plain_traceback(error, message)


def hint(error: BaseException) -> str:
    line = error.text if isinstance(error, SyntaxError) else None
    if isinstance(line, str) and line.lstrip().startswith(("%", "!")):
        return (
            "This is plain Python, with no notebook's % or ! lines. Use subprocess for commands.\n"
        )
    return ""


def to_json(error: BaseException, compiled: bool) -> str:
    name = type(error).__name__
    text = values.shorten(text_of(error), MAX_MESSAGE)
    message = f"{name}: {text}" if text else name
    missing = isinstance(error, ModuleNotFoundError)
    where = f' in the runtime "{session.runtime}"' if missing else ""
    fields = {
        "code": code_of(error) if compiled or isinstance(error, MemoryError) else "syntax_error",
        "type": values.shorten(name, 200),
        "message": values.shorten(message, MAX_MESSAGE + 400) + where,
        "traceback": values.shorten(format_traceback(error, message) + hint(error), MAX_TRACEBACK),
    }
    return "{" + ",".join(f'"{key}":{values.quote(value)}' for key, value in fields.items()) + "}"


def exit_process(error: BaseException | None) -> NoReturn:
    status = 1
    try:
        if error is None:
            status = 0
        elif not isinstance(error, SystemExit):
            sys.stderr.write(format_traceback(error, type(error).__name__))
        elif error.code is None or isinstance(error.code, int):
            status = (error.code or 0) & 0xFF
        else:
            print(error.code, file=sys.stderr)
        streams.flush()
    finally:
        posix._exit(status)
