"""The SDK's calls on files and commands. Each takes its request, and returns its reply."""

from __future__ import annotations

import binascii
import contextlib
import errno
import json
import os
import stat
import time
from typing import Any

from ..steps import workspace
from . import Refusal, commands, display

E2B_HOME = "/home/user"
MOST_FILE_BYTES = 10 << 20
STATUSES = {errno.ENOENT: 404, errno.EEXIST: 409, errno.ENOSPC: 507, errno.EFBIG: 507}

Request = dict[str, Any]


def resolve(path: object) -> str:
    """Relative to the workspace, wherever the code has gone. E2B's home is another name for it."""
    if not isinstance(path, str):
        raise Refusal(400, "a path is required")
    for home in ("~", E2B_HOME):
        if f"{path}/".startswith(f"{home}/"):
            path = workspace + path.removeprefix(home)
    return os.path.normpath(os.path.join(workspace, path))


def entry_of(path: str) -> dict[str, Any]:
    own = os.lstat(path)
    kind = "DIRECTORY" if os.path.isdir(path) else "FILE" if os.path.exists(path) else "SYMLINK"
    owner = "root" if own.st_uid == 0 else "agent"
    seconds, nanoseconds = divmod(own.st_mtime_ns, 10**9)
    entry = {
        "name": os.path.basename(path),
        "path": path,
        "type": f"FILE_TYPE_{kind}",
        "size": own.st_size,
        "mode": stat.S_IMODE(own.st_mode),
        "permissions": stat.filemode(own.st_mode),
        "owner": owner,
        "group": owner,
        "modifiedTime": time.strftime(f"%Y-%m-%dT%H:%M:%S.{nanoseconds:09}Z", time.gmtime(seconds)),
    }
    if stat.S_ISLNK(own.st_mode):
        entry |= {"isSymlink": True, "symlinkTarget": os.path.realpath(path)}
    return entry


def get_info(request: Request) -> object:
    return {"entry": entry_of(resolve(request.get("path")))}


def list_dir(request: Request) -> object:
    entries = []

    def walk(folder: str, depth: int) -> None:
        for name in sorted(os.listdir(folder)):
            entries.append(entry := entry_of(path := os.path.join(folder, name)))
            if depth > 1 and entry["permissions"].startswith("d"):
                with contextlib.suppress(PermissionError):
                    walk(path, depth - 1)

    walk(resolve(request.get("path")), request.get("depth") or 1)
    return {"entries": entries}


def make_dir(request: Request) -> object:
    path = resolve(request.get("path"))
    if os.path.lexists(path) and not os.path.isdir(path):
        raise Refusal(400, f"{path} exists, and is not a directory")
    os.makedirs(path)
    return {"entry": entry_of(path)}


def make_parent(path: str) -> None:
    with contextlib.suppress(FileExistsError):  # If it is a file, what follows says so.
        os.makedirs(os.path.dirname(path))


def move(request: Request) -> object:
    source, destination = resolve(request.get("source")), resolve(request.get("destination"))
    os.lstat(source)
    make_parent(destination)
    try:
        os.rename(source, destination)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        __import__("shutil").move(source, destination)  # Each writable directory is a file system.
    return {"entry": entry_of(destination)}


def remove(request: Request) -> object:
    path = resolve(request.get("path"))
    with contextlib.suppress(FileNotFoundError):
        if stat.S_ISDIR(os.lstat(path).st_mode):
            __import__("shutil").rmtree(path)
        else:
            os.unlink(path)
    return {}


def check_size(data: bytes) -> bytes:
    if len(data) > MOST_FILE_BYTES:
        raise Refusal(422, f"one call may read or write at most {MOST_FILE_BYTES >> 20} MiB")
    return data


def without_waiting(path: str, flags: int) -> int:
    """A pipe with nobody at its other end would hold the step until its limit."""
    return os.open(path, flags | os.O_NONBLOCK, 0o666)


def read(request: Request) -> object:
    with open(resolve(request.get("path")), "rb", opener=without_waiting) as file:
        data = check_size(file.read(MOST_FILE_BYTES + 1) or b"")
    return binascii.b2a_base64(data, newline=False).decode()


def parts_of(content_type: str, body: bytes) -> list[tuple[str | None, bytes]]:
    """The file name and the bytes of each part of a form."""
    from email import message_from_string

    boundary = message_from_string(f"Content-Type: {content_type}").get_boundary() or ""
    _, *parts = (b"\r\n" + body).split(b"\r\n--" + boundary.encode())
    if not (boundary and parts and parts.pop().startswith(b"--")):
        raise Refusal(400, "the form does not end with its boundary")
    files = []
    for part in parts:
        head, gap, data = part.partition(b"\r\n\r\n")
        if not gap:
            raise Refusal(400, "a part of the form has no headers")
        name = message_from_string(head.decode().lstrip()).get_filename()
        files.append((name and name.replace("%22", '"'), data))
    return files


def write(request: Request, encoded: str) -> object:
    body, content_type = binascii.a2b_base64(encoded), request["type"] or ""
    if request["encoding"] == "gzip":
        import gzip
        import io

        with gzip.open(io.BytesIO(body)) as unpacked:
            body = check_size(unpacked.read(MOST_FILE_BYTES + 1))
    elif request["encoding"] not in (None, "identity"):
        raise Refusal(501, f"Reprise does not serve the encoding {request['encoding']}")
    parts = parts_of(content_type, body) if "multipart/" in content_type else [(None, body)]
    named = request["path"] if len(parts) == 1 else None
    files = [(resolve(named or name), check_size(data)) for name, data in parts]
    for path, data in files:
        make_parent(path)
        with open(path, "wb", opener=without_waiting) as file:
            file.write(data)
    return [{"name": os.path.basename(path), "type": "file", "path": path} for path, _ in files]


def run(request: Request) -> dict[str, Any] | None:
    if not os.path.isdir(cwd := resolve(request.get("cwd") or "")):
        raise Refusal(400, f"cwd '{cwd}' does not exist")
    return commands.run(request, cwd)


CALLS: dict[str, Any] = {"stat": get_info} | {
    call.__name__: call
    for call in (
        *(list_dir, make_dir, move, remove, read, write),
        *(run, commands.wait, commands.list_commands, commands.send_signal),
    )
}


def answer(name: str, request: str, *body: str) -> object:
    """A missing file or a failed command is an answer, and not the step's error."""
    try:
        reply = CALLS[name](json.loads(request), *body)
        display({"reply": reply})
    except Refusal as refusal:
        display({"status": refusal.status, "message": str(refusal)})
    except OSError as error:
        display({"status": STATUSES.get(error.errno or 0, 400), "message": str(error)})
    except (ValueError, TypeError, KeyError, EOFError) as error:
        display({"status": 400, "message": f"{type(error).__name__}: {error}"})
    else:
        return reply["exitCode"] if name in ("run", "wait") and reply else None
    return None
