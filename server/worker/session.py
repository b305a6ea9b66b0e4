"""The step in progress, and the frames that it sends: calls, and one `done`."""

from __future__ import annotations

import posix
from _thread import LockType, allocate_lock

from . import streams, values
from .channel import Channel
from .supervisor import BEGIN, CALL, DONE, PAUSE, WORK

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar

    T = TypeVar("T")


class Finished(SystemExit):
    """Unwinds the code after `final_answer`. Unlike most exceptions, it stops an event loop."""


class MayRepeat(Finished):
    """Unwinds the code after a write that may be an earlier one in other words."""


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
        self.saves: bool = "checkpoint" in command
        self.statements: list[Any] = []  # The code's, once it has been parsed.
        self.reported = allocate_lock()  # Held until `done` has been sent.
        self.reported.acquire()
        self.calls = 0
        self.extras: dict[str, list[str]] = {}  # More members for `done`.
        self.waits: str | None = command.get("waits")
        self.has_record: bool = command.get("has_record", False)
        self.later_clock: list[dict[str, list[int]]] | None = command.get("later_clock")
        # Whether it left its command running. None unless that command takes several steps.
        self.yielded: bool | None = command.get("yielded")
        self.outcome = ("null", "null", "null")  # `result`, `result_text` and `error`, as JSON.
        self.open = True
        self.final = False
        self.answerer: object = None
        self.lingering = False  # Its code has ended, and other threads keep it going.
        self.cut = False
        self.is_done = False  # `done` has been sent.
        self.dropped_calls = False  # It has ended without waiting for their results.


channel: Channel
step: Step
seed = ""
runtime = "default"
is_notebook = True  # False in a step of edition 1, which has none of `notebook`.
pid = 0  # Of the step process.
loader: int | None = None  # The thread that is loading a checkpoint, which may send nothing.
last_call = 0
sources: dict[str, str] = {}  # Each step's code, by the file name that it was compiled under.
environment = dict(posix.environ)  # As the sandbox gives it, without the code's changes.
threads: set[object] = set()  # One member for each thread besides the main one.
on_step: list[Callable[[], None]] = []
tools: list[dict[str, Any]] = []
work: Any = None  # That module, once the code has started a thread or a task.
parked: list[LockType] = []  # One for each thread whose call waits for the next step.


def take_clock() -> str:
    """The unreported clock readings, as JSON. The clock replaces this when it is installed."""
    return "null"


def lane() -> str:
    """The calling thread's lane, or "" for the main one. `lanes` replaces this."""
    return ""


def connect(reader: int, writer: int) -> Channel:
    global channel, pid
    pid = posix.getpid()
    channel = Channel(reader, writer)
    posix.register_at_fork(after_in_child=channel.close)
    return channel


def forked() -> bool:
    return posix.getpid() != pid


def begin(command: dict[str, Any], output_kb: int) -> None:
    global step, is_notebook
    with channel.sending:
        channel.unanswered.clear()
        channel.heard.clear()
        channel.probe = None
        step = Step(command)
        is_notebook = command.get("edition", 1) >= 2
        sources[step.filename] = step.source
        for listener in on_step:
            listener()
        channel.send(BEGIN, f"{output_kb * 512} {command.get('capture_bytes', 0)}")
        wake_parked()


def wake_parked() -> None:
    while parked:
        parked.pop().release()


def must_wait(name: str, refused: Step | None) -> bool:
    """Whether a call has to wait for another step. Raises if it cannot be made at all."""
    thread = work.here.work if work and step.waits else None
    if thread and thread.step:
        if thread.stopped or thread is step.answerer:
            raise Finished
        if step.open and step is not refused:
            return False
        # The main thread may be waiting for it, on its way out.
        if step.final and not step.open and not thread.daemon:
            raise Finished
        return True
    if step.final:
        raise Finished
    if not step.open or step is refused:
        raise RuntimeError(f"{name}() was called after its step had ended")
    return False


def when_open(name: str, action: Callable[[], T], refused: Step | None = None) -> T:
    """Does `action` in a step that takes calls and is not `refused`. It cannot end meanwhile."""
    if forked():
        raise RuntimeError(
            f"{name}() cannot be called in a child process: "
            "return the value to the main process, or use threads"
        )
    while True:
        with channel.sending:
            if not must_wait(name, refused):
                return action()
            gate = allocate_lock()
            gate.acquire()
            parked.append(gate)
        gate.acquire()


def require_open(name: str) -> None:
    when_open(name, tuple)


def call(name: str, target: str, arguments: str) -> dict[str, Any]:
    """Takes `target` and `arguments` as JSON, and returns the `result` frame."""
    number, caller, refused = 0, step, None

    def send() -> None:
        global last_call
        nonlocal number, caller
        caller = step
        caller.calls += 1
        number = last_call = last_call + 1
        if work:
            work.tell("call", number, place_of(name), *work.current().use())
        channel.unanswered.add(number)
        channel.send(
            CALL,
            f'{{"type":"call","id":{number},"target":{target},"arguments":{arguments},'
            f'"clock":{take_clock()},"alone":{"false" if threads else "true"},'
            f'"thread":{work.here.work.step if work else 0},"lane":"{lane()}"}}',
        )

    while True:
        try:
            when_open(name, send, refused)
            channel.wait(lambda: number in channel.results or caller.dropped_calls)
        except Finished:
            raise
        except BaseException:  # A signal's handler raised.
            if number:
                channel.send(WORK, f"lost {number}")
            raise
        result = channel.results.pop(number, None)
        if result is None or (caller.final and not (work and work.here.work.step)):
            raise Finished
        if not result.get("later"):
            return raise_if_stopped(result)
        refused = caller


def raise_if_stopped(result: dict[str, Any]) -> dict[str, Any]:
    error = result.get("error")
    if error and error["code"] == "may_repeat":
        raise MayRepeat(error["message"])
    return result


def place_of(name: str) -> str:
    """Where a tool writes, as `abandonment` takes it."""
    tool = next((tool for tool in tools if tool["name"] == name), {})
    return "*" if tool.get("type") == "agent" else "-" if tool.get("effect") == "read" else name


def outcome_frame(kind: str, more: str = "") -> str:
    result, text, error = step.outcome
    members = step.extras
    if masks:
        result, text = masks.on_json(result), masks.on_json(text)
        error = masks.on_json(error, ("message", "traceback"))
        members = members | {"displays": masks.on_value(members.get("displays", []))}
    extras = "".join(
        f',"{name}":[{",".join(map(values.quote, items))}]'
        for name, items in members.items()
        if not (step.final and name == "images")
    )
    return (
        f'{{"type":"{kind}","step":{step.number},"final":{"true" if step.final else "false"},'
        f'"result":{result},"result_text":{text},"error":{error},"clock":{take_clock()}'
        f"{extras}{more}}}"
    )


def send_done() -> None:
    left = "work" if step.cut else work and step.waits and work.left_running()
    more = f',"left_running":"{left}"' if left else ""
    more += ',"work_cut_off":true' if step.cut else ""
    more += "" if step.yielded is None else f',"yielded":{"true" if step.yielded else "false"}'
    more += ',"checkpoint":true' if step.saves else ""
    streams.flush()
    if work and left != "work":
        work.tell("idle", 0)
    step.is_done = True
    step.dropped_calls = step.final or "cut" in channel.heard
    channel.send(PAUSE if left and not step.dropped_calls else DONE, outcome_frame("done", more))
    if step.reported.locked():
        step.reported.release()
    wake_parked()


def ending() -> Any:
    """The module that ends the step, if other threads could keep it going."""
    if not (work and work.alive and step.waits) and not step.lingering:
        return None
    from .work import ending

    return ending if ending.announce(step) else None


def finish(result: str, text: str, error: str) -> None:
    """Ends the step with these JSON values, unless `final_answer` has ended it."""
    with channel.sending:
        if step.final:
            return
        step.outcome = (result, text, error)
        module = ending()
        step.open = step.lingering = bool(module)
    if module:
        module.linger(step)
        return
    channel.wait(lambda: not channel.unanswered)
    with channel.sending:
        send_done()


def finish_with_answer(answer: str, text: str) -> None:
    def decide() -> Any:
        if step.final:
            raise Finished
        step.final = True
        step.outcome = (answer, text, "null")
        streams.silence()
        if work:
            step.answerer = work.here.work
            work.excuse(step.answerer)
        module = ending()
        if step.lingering:
            return None
        step.open = step.lingering = bool(module)
        if not module:
            send_done()
        return module

    streams.flush()
    streams.flush_files()
    if module := when_open("final_answer", decide):
        module.linger_apart(step)


cells: Any = None  # That module, in an E2B sandbox.
masks: Any = None  # That module, if the run has any.
