"""Notices a client that hangs up without its reply."""

from __future__ import annotations

import select
import socket
import ssl
from contextlib import suppress

from ..supervisor import CHUNK
from .messages import MAX_BODY

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..supervisor import Supervisor
    from . import Link

# A socket that is closed with bytes unread resets its connection. Clients take a reply of this size
# in one read, so a reset means that they took none of it.
ONE_READ = 4096
MAX_REPLIED = 32


class Watch:
    def __init__(self, owner: Supervisor) -> None:
        self.owner = owner
        self.awaiting: dict[Link, int] = {}  # Clients, and the calls that they wait for.
        self.replied: dict[Link, int] = {}  # Those that may have given up as the reply came.
        self.half_closed: set[Link] = set()  # They stopped sending, and may yet be listening.
        self.finished: set[Link] = set()  # Kept open only to be watched.

    def descriptors(self) -> list[int]:
        return [link.socket.fileno() for link in self.awaiting if len(link.unread) < MAX_BODY]

    def sweep(self) -> None:
        """Reports every hang-up so far."""
        if self.awaiting:
            ready = set(select.select(self.descriptors(), [], [], 0)[0])
            for link in [link for link in self.awaiting if link.socket.fileno() in ready]:
                self.listen(link)
        for link in list(self.replied):
            if link.was_reset():
                self.settle(link)
            elif link in self.half_closed:
                self.owner.tracker().find(self.replied[link])
                self.forget(link)

    def listen(self, link: Link) -> None:
        try:
            data = link.socket.recv(CHUNK)
            if data:
                link.unread += data
                return
            if not isinstance(link.socket, ssl.SSLSocket):
                self.half_closed.add(link)
        except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
            return
        except OSError:
            link.reset = True
        self.owner.tracker().lose(self.awaiting.pop(link))

    def before_reply(self, link: Link, number: int, size: int) -> None:
        if link in self.awaiting:
            self.listen(link)
        listening = self.awaiting.pop(link, None) and (size <= ONE_READ or self.owner.frozen)
        if listening or link in self.half_closed:
            self.replied[link] = number
        if len(self.replied) > MAX_REPLIED:
            self.settle(next(iter(self.replied)))

    def settle(self, link: Link) -> None:
        if link in self.replied and link.was_reset():
            self.owner.tracker().lose(self.replied[link])
        self.forget(link)

    def forget(self, link: Link) -> None:
        self.replied.pop(link, None)
        self.half_closed.discard(link)
        if link in self.finished:
            self.finished.remove(link)
            link.close()

    def close(self, link: Link) -> None:
        self.awaiting.pop(link, None)
        self.finished.add(link)
        if link not in self.replied:
            self.forget(link)
            return
        with suppress(OSError):
            socket.socket.shutdown(link.socket, socket.SHUT_WR)
