"""Writes the run's inputs, then gives up the right to change them. No agent code has run yet."""

from __future__ import annotations

import posix
import sys

from .supervisor import CALL

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .channel import Channel

ROOT = b"/inputs"
MODIFIED = 946_684_800  # The same in every sandbox, and late enough for a zip archive.

# System calls, which have these numbers on every supported architecture.
CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446
QUERY_VERSION = PATH_BENEATH = 1
PR_SET_NO_NEW_PRIVS = 38
# Every right to change files that Landlock's versions 1, 2 and 3 know. Only 3 covers truncation.
WRITE_RIGHTS = (0x1FF2, 0x3FF2, 0x7FF2)


def restrict() -> bool:
    """Leaves this process and its children able to write anywhere that they could but /inputs."""
    # `ctypes` itself would load much of the library before the worker has patched it.
    native: Any = __import__("_ctypes")
    library = native.dlopen(None)

    def call(name: str, *arguments: int | bytes | None) -> int:
        return int(native.call_function(native.dlsym(library, name), arguments))

    version = min(call("syscall", CREATE_RULESET, None, 0, QUERY_VERSION), len(WRITE_RIGHTS))
    if version < 1:
        return False
    rights = WRITE_RIGHTS[version - 1].to_bytes(8, sys.byteorder)
    ruleset = call("syscall", CREATE_RULESET, rights, len(rights), 0)
    if ruleset < 0:
        return False
    for entry in posix.scandir(b"/"):
        if entry.path != ROOT and entry.is_dir(follow_symlinks=False):
            fd = posix.open(entry.path, posix.O_PATH)
            rule = rights + fd.to_bytes(4, sys.byteorder)
            call("syscall", ADD_RULE, ruleset, PATH_BENEATH, rule, 0)
            posix.close(fd)
    call("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    restricted = call("syscall", RESTRICT_SELF, ruleset, 0) == 0
    posix.close(ruleset)
    return restricted and version == len(WRITE_RIGHTS)


def protection() -> str:
    try:
        return "landlock" if restrict() else "none"
    except (ImportError, AttributeError, OSError):
        return "none"


def create(path: bytes, folders: set[bytes]) -> int:
    folder = ROOT
    for name in path.split(b"/")[:-1]:
        folder += b"/" + name
        if folder not in folders:
            posix.mkdir(folder)
            folders.add(folder)
    return posix.open(ROOT + b"/" + path, posix.O_WRONLY | posix.O_CREAT | posix.O_EXCL, 0o444)


def store(channel: Channel, frame: dict[str, Any]) -> None:
    folders = {ROOT}
    while frame["type"] == "input":
        fd = create(frame["path"].encode(), folders)
        while (frame := channel.next_command())["type"] == "piece":
            view = memoryview(frame["body"])
            while view:
                view = view[posix.write(fd, view) :]
            channel.send(CALL, '{"type":"taken"}')
        posix.utime(fd, (MODIFIED, MODIFIED))
        posix.close(fd)
    for folder in folders:
        posix.utime(folder, (MODIFIED, MODIFIED))
        posix.chmod(folder, 0o555)


def receive(channel: Channel, first: dict[str, Any]) -> None:
    """Takes the frames from the first `input` to `seal`."""
    try:
        store(channel, first)
    except OSError as error:
        reason = posix.strerror(error.errno or 0)
        channel.send(CALL, f'{{"type":"died","message":"cannot write to /inputs: {reason}"}}')
        posix._exit(1)
    channel.send(CALL, f'{{"type":"sealed","by":"{protection()}"}}')
