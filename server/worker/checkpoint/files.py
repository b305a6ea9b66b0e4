"""Finds the working files, and puts them back.

An entry is a mode, a time of modification and the content: a file's bytes or their place, a link's
target, or, for a file that has an earlier name, that name.
"""

from __future__ import annotations

import _stat
import posix
import sys

from ..supervisor import OUTPUTS, TRUSTED_BUNDLE, TRUSTED_DIRECTORY
from .parts import PART_BYTES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from .parts import Place, Reader, Writer

    Entry = tuple[int, int, Any]

WORKSPACE = posix.getcwd()
ROOTS = (WORKSPACE, "/tmp", OUTPUTS, TRUSTED_DIRECTORY)
INSTALLATION = f"{sys.base_prefix}/"  # Python's own may be mounted in one of them.
MAX_SMALL_FILES = 32
COST_OF_AN_ENTRY = 4 << 10  # As many bytes take as long to save.
NO_FOLLOW = posix.O_NOFOLLOW | posix.O_NONBLOCK


def is_authority(path: str) -> bool:
    """The proxy's certificate, which is another in each sandbox, or OpenSSL's name for it."""
    folder, _, name = path.rpartition("/")
    hashed = len(name) == 10 and name.endswith(".0")
    return folder == TRUSTED_DIRECTORY and (hashed or path.startswith(TRUSTED_BUNDLE))


def walk(unreadable: list[str]) -> Iterator[tuple[str, posix.stat_result]]:
    """A folder comes before what it holds."""
    folders = list(ROOTS)
    for folder in folders:
        try:
            names = sorted(posix.listdir(folder))
        except OSError:
            unreadable += [] if folder in ROOTS else [folder]
            continue
        for name in names:
            try:
                status = posix.lstat(path := f"{folder}/{name}")
            except OSError:
                unreadable.append(path)
                continue
            if path.startswith(INSTALLATION):
                continue
            if _stat.S_ISDIR(status.st_mode):
                folders.append(path)
            if not (is_authority(path) or _stat.S_ISSOCK(status.st_mode)):
                yield path, status


def entry_of(
    path: str, status: posix.stat_result, names: dict[tuple[int, int], str], writer: Writer | None
) -> Entry:
    content: Any = None
    if _stat.S_ISLNK(status.st_mode):
        content = posix.readlink(path)
    elif _stat.S_ISREG(status.st_mode):
        content = names.get(inode := (status.st_dev, status.st_ino))
        if content is None:
            content = read(path, status.st_size, writer)
            names[inode] = path
    return status.st_mode, status.st_mtime_ns, content


def read(path: str, size: int, writer: Writer | None) -> Place | bytes:
    fd = posix.open(path, posix.O_RDONLY | NO_FOLLOW)
    try:
        if not writer:
            return posix.read(fd, size)
        if size > writer.room:
            raise OSError("the file is too large")
        place: Place = []
        while size > 0 and (chunk := posix.read(fd, min(size, PART_BYTES))):
            place += writer.put(chunk)
            size -= len(chunk)
        return place
    finally:
        posix.close(fd)


def read_small(room: int) -> dict[str, Entry] | None:
    """Every file with its bytes, or None if that takes more than `room`."""
    found: dict[str, Entry] = {}
    names: dict[tuple[int, int], str] = {}
    unreadable: list[str] = []
    for path, status in walk(unreadable):
        room -= status.st_size if _stat.S_ISREG(status.st_mode) else 0
        if room < 0 or len(found) == MAX_SMALL_FILES:
            return None
        try:
            found[path] = entry_of(path, status, names, None)
        except OSError:
            return None
    return None if unreadable else found


def save(writer: Writer, unsaved: list[str]) -> dict[str, Entry]:
    found: dict[str, Entry] = {}
    names: dict[tuple[int, int], str] = {}
    for path, status in walk(unsaved):
        writer.expect(COST_OF_AN_ENTRY)
        try:
            found[path] = entry_of(path, status, names, writer)
        except OSError:
            unsaved.append(path)
    return found


def write(path: str, chunks: Iterator[memoryview]) -> None:
    """In place, since what was made again may have the file open."""
    fd, size = posix.open(path, posix.O_WRONLY | posix.O_CREAT | NO_FOLLOW, 0o600), 0
    try:
        for chunk in chunks:
            size += len(chunk)
            while chunk:
                chunk = chunk[posix.write(fd, chunk) :]
        posix.ftruncate(fd, size)
    finally:
        posix.close(fd)


def remove_extras(saved: dict[str, Entry], unsaved: list[str]) -> set[str]:
    """Leaves only what can be corrected in place, made writable, and returns that."""
    kept, extras = set(), []
    spared = tuple(f"{path}/" for path in unsaved)
    for path, status in walk([]):
        if f"{path}/".startswith(spared):
            kept.add(path)
            continue
        mode, _, content = saved.get(path, (0, 0, None))
        kind = _stat.S_IFMT(status.st_mode)
        if kind != _stat.S_IFLNK:
            posix.chmod(path, 0o700)
        if kind == _stat.S_IFMT(mode) and not isinstance(content, str):
            kept.add(path)
        else:
            extras.append((path, posix.rmdir if kind == _stat.S_IFDIR else posix.unlink))
    for path, remove in reversed(extras):
        remove(path)
    return kept


def restore(saved: dict[str, Entry], unsaved: list[str], reader: Reader) -> None:
    present = remove_extras(saved, unsaved)
    for path, (mode, _, content) in saved.items():
        if _stat.S_ISLNK(mode):
            posix.symlink(content, path)
        elif isinstance(content, str):
            posix.link(content, path)
        elif _stat.S_ISREG(mode):
            write(path, reader.chunks(content))
        elif path not in present:
            (posix.mkdir if _stat.S_ISDIR(mode) else posix.mkfifo)(path, 0o700)
    for path, (mode, modified, _) in reversed(saved.items()):
        posix.utime(path, ns=(modified, modified), follow_symlinks=False)
        if not _stat.S_ISLNK(mode):
            posix.chmod(path, _stat.S_IMODE(mode))
