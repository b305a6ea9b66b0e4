"""The SDK's commands, whose requests do not say which are meant for the background.

So a step follows its command until that ends, unless another call is waiting. Then the step
yields, the command runs on, and the server follows it in a later step.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import signal
import subprocess
from typing import Any

from .. import masks, session
from ..supervisor import real_seconds
from . import Refusal

GRACE_SECONDS = 0.25  # In which most commands end, and so take one step.
LONGEST_PAUSE_MS = 32
PIPE_BYTES = 1 << 20
MOST_UNSENT = 4 << 20  # Of each stream of a command that no step follows.
SIGNALS = {"SIGNAL_SIGKILL": signal.SIGKILL, "SIGNAL_SIGTERM": signal.SIGTERM}

Request = dict[str, Any]


class Stream:
    """A pipe of its own keeps a command's output out of other calls' replies."""

    def __init__(self, target: int) -> None:
        self.target = target
        self.unsent = bytearray()
        self.skipped = 0
        self.is_wanted = True
        self.reader, self.writer = os.pipe()
        os.set_blocking(self.reader, False)
        with contextlib.suppress(OSError):  # Nothing reads it while a cell runs.
            fcntl.fcntl(self.reader, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
        streams[self.reader] = self

    def read(self) -> None:
        if not (data := os.read(self.reader, PIPE_BYTES)):
            del streams[self.reader]
            os.close(self.reader)
        elif self.is_wanted:
            self.unsent += data
            excess = max(len(self.unsent) - MOST_UNSENT, 0)
            self.skipped += excess
            del self.unsent[:excess]

    def send(self) -> None:
        if self.skipped:
            self.unsent[:0] = b"\n[%d bytes of output left out]\n" % self.skipped
            self.skipped = 0
        while self.unsent:
            del self.unsent[: os.write(self.target, self.unsent)]


class Command:
    def __init__(self, request: Request, cwd: str) -> None:
        arguments = list(request.get("args") or [])
        if arguments[:2] == ["-l", "-c"]:
            del arguments[0]  # A login shell's profile would take the sandbox's commands off PATH.
        self.pid = session.step.number  # As the server tells the SDK.
        self.config = {"cmd": request["cmd"], "args": request.get("args") or [], "cwd": cwd}
        self.deadline = real_seconds() + (request["timeout_ms"] / 1000 or float("inf"))
        self.timed_out = False
        self.yielded_to: set[int] = set()
        self.streams = Stream(1), Stream(2)
        try:
            self.process = subprocess.Popen(
                [request["cmd"], *arguments],
                stdout=self.streams[0].writer,
                stderr=self.streams[1].writer,
                cwd=cwd,
                env=os.environ | masks.remove(request.get("envs") or {}),
                start_new_session=True,
            )
        finally:
            for stream in self.streams:
                os.close(stream.writer)

    def has_ended(self) -> bool:
        return self.process.poll() is not None

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def is_in_the_way(self) -> bool:
        """Of a call, or of another command's end. Nobody may want that end, so it counts once."""
        session.channel.has_command()
        ended = {pid for pid, other in commands.items() if other is not self and other.has_ended()}
        is_news = not ended <= self.yielded_to
        self.yielded_to |= ended
        return is_news or session.channel.step_to_yield == session.step.number

    def follow(self, grace: float) -> dict[str, Any] | None:
        """None if the step has yielded. One that is repeated ends as it did the first time."""
        step, patient_until, pause_ms = session.step, real_seconds() + grace, 1
        while True:
            has_ended = self.has_ended() and not step.yielded
            is_busy = tend(0 if has_ended else pause_ms)
            pause_ms = 1 if is_busy else min(2 * pause_ms, LONGEST_PAUSE_MS)
            for stream in self.streams:
                stream.send()
            if has_ended:
                return self.end()
            if real_seconds() >= patient_until and (
                step.yielded if step.mode == "repeat" else self.is_in_the_way()
            ):
                step.yielded = True
                return None

    def end(self) -> dict[str, Any]:
        del commands[self.pid]
        for stream in self.streams:
            stream.is_wanted = False  # It stays open for whatever the command has left running.
        if self.timed_out:
            raise Refusal(504, "the command was killed at its timeout")
        code = self.process.returncode
        status = f"exit status {code}" if code >= 0 else f"signal: {signal.strsignal(-code)}"
        end = {"exitCode": max(code, -1), "exited": code >= 0, "status": status.lower()}
        return end | {"error": status.lower()} if code else end


commands: dict[int, Command] = {}  # Until a step has reported their ends.
streams: dict[int, Stream] = {}  # Those that are open, by their readers.


def tend(wait_ms: int = 0) -> bool:
    """Kills the commands that are overdue, and takes output. Returns whether there was any."""
    for command in commands.values():
        if real_seconds() >= command.deadline and not command.has_ended():
            command.timed_out = True
            command.signal(signal.SIGKILL)
    poll = select.poll()
    for reader in streams:
        poll.register(reader, select.POLLIN)
    ready = poll.poll(wait_ms)
    for reader, _ in ready:
        streams[reader].read()
    return bool(ready)


def run(request: Request, cwd: str) -> dict[str, Any] | None:
    command = commands[session.step.number] = Command(request, cwd)
    return command.follow(GRACE_SECONDS)


def wait(request: Request) -> dict[str, Any] | None:
    session.step.yielded = bool(session.step.yielded)
    if request["pid"] not in commands:
        raise Refusal(422, "the command's outcome was lost when its sandbox was restored")
    return commands[request["pid"]].follow(0)


def list_commands(request: Request) -> object:
    running = (command for command in commands.values() if not command.has_ended())
    return {"processes": [{"pid": command.pid, "config": command.config} for command in running]}


def send_signal(request: Request) -> object:
    command = commands.get(request["process"]["pid"])
    if not command or command.has_ended():
        raise Refusal(404, "no such command is running")
    command.signal(SIGNALS[request["signal"]])
    return {}
