"""Tells the server which replies the code did not get. Runs in the supervisor.

A wait that ran out may be a poll, and the record of an abandoned write answers the next write like
it. So the writes of work that was given up on are reported only when one comes that could be their
retry: a write to the same place, by whoever gave up or by work begun since.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

READ = "-"  # In place of where a call writes.
ANYWHERE = "*"  # Likewise for a call to a sub-agent.


class Call:
    def __init__(self, number: int, place: str, path: tuple[int, ...]) -> None:
        self.number = number
        self.place = place
        self.path = path
        self.overdue = False
        self.reported = False


class GivenUp:
    def __init__(self, moment: int) -> None:
        self.moment = moment
        self.knowing: set[int] = set()  # The work that started it or gave up on it.
        self.unreported: list[Call] = []
        self.delegated = False  # A sub-agent may retry it, unseen from here.

    def may_be_retried_by(self, path: tuple[int, ...]) -> bool:
        branch = next((number for number in path if number not in self.knowing), None)
        return branch is None or branch > self.moment


class Tracker:
    def __init__(self, send: Callable[[bytes], None]) -> None:
        self.send = send
        self.calls: dict[int, list[Call]] = {}  # Under each piece of work on their path.
        self.given_up: dict[int, GivenUp] = {}
        self.pending: dict[GivenUp, None] = {}  # Those of them that have unreported writes.
        self.lost: set[int] = set()  # Calls whose replies nothing can get any more.
        # Who last wrote to the proxy from each port: its lane, its thread's step, and its path.
        self.ports: dict[int, tuple[str, int, tuple[int, ...]]] = {}
        self.newest: Call | None = None

    def take(self, message: str) -> None:
        kind, first, *rest = message.split()
        if kind == "call":
            self.before_call(int(first), rest[0], tuple(map(int, rest[1:])))
        elif kind == "port":
            self.ports[int(first)] = (rest[0][1:], int(rest[1]), tuple(map(int, rest[2:])))
        elif kind == "given_up":
            self.give_up(int(first), int(rest[0]), set(map(int, rest[1:])))
        elif kind == "delivered":
            self.deliver(int(first))
        elif kind == "lost":
            self.lose(int(first))
        else:
            for work in list(self.pending):
                self.report(work, ANYWHERE)

    def notify(self, kind: bytes, number: int, more: bytes = b"") -> None:
        self.send(b'{"type":"%s","id":%d%s}' % (kind, number, more))

    def before_call(self, number: int, place: str, path: tuple[int, ...]) -> None:
        concerned = self.given_up.values() if place == ANYWHERE else self.pending
        for work in list(concerned) if place != READ else ():
            if work.may_be_retried_by(path):
                work.delegated |= place == ANYWHERE
                self.report(work, place)
        self.newest = Call(number, place, path)

    def after_call(self) -> None:
        call, self.newest = self.newest, None
        if not call:
            return
        for number in call.path:
            self.calls.setdefault(number, []).append(call)
            if work := self.given_up.get(number):
                self.mark_overdue(call)
                self.add(work, [call])
                if work.delegated:
                    self.report(work, ANYWHERE)

    def mark_overdue(self, call: Call) -> None:
        if not call.overdue:
            call.overdue = True
            self.notify(b"overdue", call.number)

    def add(self, work: GivenUp, calls: list[Call]) -> None:
        work.unreported += [call for call in calls if call.place != READ]
        if work.unreported:
            self.pending[work] = None

    def report(self, work: GivenUp, place: str) -> None:
        left = []
        for call in work.unreported:
            if call.reported:
                continue
            if place == call.place or ANYWHERE in (place, call.place):
                call.reported = True
                self.notify(b"abandoned", call.number, b',"implied":true')
            else:
                left.append(call)
        work.unreported = left
        if not left:
            self.pending.pop(work, None)

    def give_up(self, number: int, moment: int, knowing: set[int]) -> None:
        calls = self.calls.get(number, [])
        if number not in self.given_up:
            self.given_up[number] = GivenUp(moment)
            self.add(self.given_up[number], calls)
        self.given_up[number].knowing |= knowing
        # The wait was for the latest call of each thread of the work.
        for call in {call.path: call for call in calls}.values():
            self.mark_overdue(call)

    def deliver(self, number: int) -> None:
        if work := self.given_up.pop(number, None):
            self.pending.pop(work, None)
        for call in self.calls.get(number, []):
            if call.reported and self.given_up.keys().isdisjoint(call.path):
                call.reported = False
                if call.number not in self.lost:
                    self.notify(b"reclaimed", call.number)

    def lose(self, number: int) -> None:
        if number not in self.lost:
            self.lost.add(number)
            self.notify(b"abandoned", number)

    def find(self, number: int) -> None:
        """The reply was taken for lost, and was not."""
        self.lost.discard(number)
        self.notify(b"reclaimed", number)
