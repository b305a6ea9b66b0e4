"""Writes the run's inputs. This runs in the supervisor, which keeps the right to."""

from __future__ import annotations

import posix

from .channel import scan

ROOT = b"/inputs"
MODIFIED = 946_684_800  # The same in every sandbox, and late enough for a zip archive.


class Writer:
    """The files that are sent together: the first run's, or a follow-up's."""

    def __init__(self) -> None:
        self.fd = -1
        self.folders: dict[bytes, bool] = {}  # Those that were opened, and whether they are ours.

    def take(self, frame: bytearray) -> bool:
        """Returns whether that frame was the last."""
        end = 8 + int.from_bytes(frame[:4], "big")
        header = scan(frame[8:end].decode(), 0)[0]
        if header["type"] == "input":
            self.begin(header["path"].encode())
        elif header["type"] == "piece":
            self.write(frame[end:])
        else:
            self.close()
            return True
        return False

    def open_folder(self, folder: bytes) -> None:
        if folder in self.folders:
            return
        try:
            posix.chmod(folder, 0o755)
        except FileNotFoundError:
            posix.mkdir(folder)
        except PermissionError:  # A pod's volumes are root's.
            self.folders[folder] = False
        self.folders.setdefault(folder, True)

    def begin(self, path: bytes) -> None:
        self.end()
        place = ROOT
        for name in path.split(b"/"):
            self.open_folder(place)
            place += b"/" + name
        if posix.access(place, posix.F_OK, follow_symlinks=False):
            posix.unlink(place)
        self.fd = posix.open(place, posix.O_WRONLY | posix.O_CREAT | posix.O_EXCL, 0o444)

    def write(self, data: bytearray) -> None:
        view = memoryview(data)
        while view:
            view = view[posix.write(self.fd, view) :]

    def end(self) -> None:
        if self.fd >= 0:
            posix.utime(self.fd, (MODIFIED, MODIFIED))
            posix.close(self.fd)
            self.fd = -1

    def close(self) -> None:
        self.end()
        self.open_folder(ROOT)
        for folder, ours in self.folders.items():
            if ours:
                posix.utime(folder, (MODIFIED, MODIFIED))
                posix.chmod(folder, 0o555)
