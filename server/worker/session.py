"""The step in progress, and the frames that it sends: calls, and one `done`."""

from __future__ import annotations

import posix

from . import streams, values
from .channel import Channel
from .supervisor import BEGIN, CALL, DONE, WORK

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class Finished(SystemExit):
    """Unwinds the code after `final_answer`. Unlike most exceptions, it stops an event loop."""


class Step:
    def __init__(self, command: dict[str, Any]) -> None:
        self.number: int = command["step"]
        self.source: str = command["code"]
        self.filename = f"<step {self.number}>"
        self.mode: str = command.get("mode", "live")
        self.clock: list[dict[str, list[int]] | None] = command.get("clock") or []
        self.recorded_calls: int = command.get("recorded_calls", 0)
        self.answer_checks: list[str] = command.get("answer_checks") or []
        self.salt: str = command.get("salt") or ""
        self.calls = 0
        self.extras: dict[str, list[str]] = {}  # More members for `done`.
        self.open = True
        self.final = False


channel: Channel
step: Step
seed = ""
runtime = "default"
pid = 0  # Of the step process.
last_call = 0
sources: dict[str, str] = {}  # Each step's code, by the file name that it was compiled under.
threads: set[object] = set()  # One member for each thread besides the main one.
on_step: list[Callable[[], None]] = []
tools: list[dict[str, Any]] = []
describe_caller: Callable[..., None] | None = None  # Set once there is more than one: see `work`.


def take_clock() -> str:
    """The unreported clock readings, as JSON. The clock replaces this when it is installed."""
    return "null"


def is_busy() -> bool:
    """Whether work is under way that could yet make a call."""
    return bool(threads)


def connect(reader: int, writer: int) -> Channel:
    global channel, pid
    pid = posix.getpid()
    channel = Channel(reader, writer)
    posix.register_at_fork(after_in_child=channel.close)
    return channel


def forked() -> bool:
    return posix.getpid() != pid


def begin(command: dict[str, Any], output_kb: int) -> None:
    global step
    with channel.sending:
        channel.unanswered.clear()
        step = Step(command)
        sources[step.filename] = step.source
        for listener in on_step:
            listener()
        channel.send(BEGIN, f"{output_kb * 512} {command.get('capture_bytes', 0)}")


def require_open(name: str) -> None:
    if forked():
        raise RuntimeError(
            f"{name}() cannot be called in a child process: "
            "return the value to the main process, or use threads"
        )
    if step.final:
        raise Finished
    if not step.open:
        raise RuntimeError(f"{name}() was called after its step had ended")


def call(name: str, target: str, arguments: str) -> dict[str, Any]:
    """Takes `target` and `arguments` as JSON, and returns the `result` frame."""
    global last_call
    number = 0
    try:
        with channel.sending:
            require_open(name)
            caller = step
            caller.calls += 1
            number = last_call = last_call + 1
            if describe_caller:
                describe_caller("call", number, place_of(name))
            channel.unanswered.add(number)
            channel.send(
                CALL,
                f'{{"type":"call","id":{number},"target":{target},"arguments":{arguments},'
                f'"clock":{take_clock()},"alone":{"false" if threads else "true"}}}',
            )
        channel.wait(lambda: number in channel.results or caller.final)
    except BaseException:  # A signal's handler raised.
        if number:
            channel.send(WORK, f"lost {number}")
        raise
    if caller.final:
        raise Finished
    return channel.results.pop(number)


def place_of(name: str) -> str:
    """Where a tool writes, as `abandonment` takes it."""
    tool = next((tool for tool in tools if tool["name"] == name), {})
    return "*" if tool.get("type") == "agent" else "-" if tool.get("effect") == "read" else name


def send_done(result: str, text: str, error: str) -> None:
    if describe_caller and not is_busy():
        channel.send(WORK, "idle 0")
    extras = "".join(
        f',"{name}":[{",".join(map(values.quote, items))}]'
        for name, items in step.extras.items()
        if not (step.final and name == "images")
    )
    channel.send(
        DONE,
        f'{{"type":"done","step":{step.number},"final":{"true" if step.final else "false"},'
        f'"result":{result},"result_text":{text},"error":{error},"clock":{take_clock()}{extras}}}',
    )


def finish(result: str, text: str, error: str) -> None:
    """Ends the step with these JSON values, unless `final_answer` has ended it."""
    with channel.sending:
        if step.final:
            return
        step.open = False
    channel.wait(lambda: not channel.unanswered)
    streams.flush()
    with channel.sending:
        send_done(result, text, error)


def finish_with_answer(answer: str, text: str) -> None:
    streams.flush()
    streams.flush_files()
    with channel.sending:
        require_open("final_answer")
        step.open = False
        step.final = True
        streams.silence()
        send_done(answer, text, "null")
