"""Runs steps, one after another, in one `__main__` module."""

from __future__ import annotations

import _ast
import builtins
import posix
import sys

from .. import checkpoint, session, streams, values
from ..supervisor import CALL, signal
from . import grants

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any, NoReturn

CO_COROUTINE = 0x80
RESERVE_BYTES = 8 << 20
RECURSION_LIMIT = sys.getrecursionlimit()
BARE_ERROR = '{{"code":"{0}","type":{1},"message":{1},"traceback":{1}}}'

plain_import = builtins.__import__
workspace = posix.getcwd()
# Address space, never touched, that is given back so that a MemoryError can be reported.
reserve: list[bytes] = []


def prepare_imports() -> None:
    if builtins.__import__ is first_import:
        builtins.__import__ = plain_import
        from .. import environment

        environment.prepare(workspace)


def first_import(name: str, *args: Any, **options: Any) -> Any:
    """Stands in for `__import__`, so that code that imports nothing pays for no preparation."""
    internal = sys._getframe(1).f_code.co_filename.startswith("<_reprise.")
    relative = len(args) > 3 and args[3]
    if not (internal and (relative or name in sys.modules)):
        prepare_imports()
    return plain_import(name, *args, **options)


def compile_step(source: str, filename: str) -> list[CodeType]:
    """The statements and, apart so that its value can be had, a closing expression."""
    flags = _ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    source = source.removeprefix("\ufeff")  # As Python does for a file.
    tree: Any = compile(source, filename, "exec", flags | _ast.PyCF_ONLY_AST, dont_inherit=True)
    session.step.statements = list(tree.body)
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], _ast.Expr) else None
    parts = [compile(tree, filename, "exec", flags, dont_inherit=True)]
    if last:
        expression = _ast.Expression(last.value)
        parts.append(compile(expression, filename, "eval", flags, dont_inherit=True))
    return parts


def evaluate(parts: list[CodeType], namespace: dict[str, Any]) -> object:
    if any(part.co_flags & CO_COROUTINE for part in parts):
        from . import awaiting

        return awaiting.run(parts, namespace)
    value = None
    for part in parts:
        value = eval(part, namespace)
    return value


def refill_reserve() -> None:
    try:
        if not reserve:
            # In this order, malloc maps the reserve, and clears none of its heap for it.
            reserve.append(bytes(RESERVE_BYTES))
            bytes(2 * RESERVE_BYTES)  # Never take the last of it: the code needs room to free more.
    except MemoryError:
        reserve.clear()


def report(error: BaseException, compiled: bool) -> str:
    """The `error` field for what the code raised."""
    reserve.clear()
    if isinstance(error, SystemExit):
        status = None if isinstance(error, session.MayRepeat) else error.code
        if status is None or (isinstance(status, int) and status == 0):
            return "null"
    try:
        from . import errors

        return errors.to_json(error, compiled)
    except BaseException as failure:
        if isinstance(failure, MemoryError) or isinstance(error, MemoryError):
            return BARE_ERROR.format("memory_limit", '"MemoryError"')
        return BARE_ERROR.format("exception", values.quote(type(error).__name__[:200]))


def leave_if_forked(error: BaseException | None) -> None:
    """A child of `os.fork()` that reaches the end of the step ends as a script would."""
    if session.forked():
        from . import errors

        errors.exit_process(error)


def disarm() -> None:
    """Undoes the settings that would break the worker once the step's code has returned."""
    for timer in (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF):
        signal.setitimer(timer, 0)
    sys.setrecursionlimit(max(sys.getrecursionlimit(), RECURSION_LIMIT))


def run(namespace: dict[str, Any]) -> tuple[str, str, str]:
    """Returns `result`, `result_text` and `error`, as JSON."""
    parts = None
    try:
        cell = session.cells and session.cells.Cell(session.step)
        parts = compile_step(session.step.source, session.step.filename)
        try:
            value = cell.run(evaluate, parts, namespace) if cell else evaluate(parts, namespace)
        finally:
            disarm()
    except BaseException as error:
        leave_if_forked(error)
        return "null", "null", "null" if session.step.final else report(error, bool(parts))
    leave_if_forked(None)
    if value is None or session.step.final:
        return "null", "null", "null"
    return *values.preview(value), "null"


def close_inputs() -> None:
    """A write to /inputs should fail in a run without inputs too."""
    try:
        posix.chmod("/inputs", 0o555)
    except PermissionError:  # A pod's volumes are root's.
        from .. import landlock

        landlock.protection(oldest_version=2)  # Version 1 would forbid moves between folders.
    except OSError:
        return  # It holds nothing to protect.


def prepare() -> None:
    """What is the same for every run. A template does it once for all its sandboxes."""
    posix.environ[b"PYTHONUNBUFFERED"] = b"1"
    posix.putenv("PYTHONUNBUFFERED", "1")
    grants.set_environment(grants.PROXY_VARIABLES)
    sys.dont_write_bytecode = True
    sys.argv = [""]
    main = sys.modules["__main__"] = type(sys)("__main__")
    vars(main)["__builtins__"] = builtins
    streams.replace_print()


def serve(reader: int, writer: int, standard: tuple[int, ...]) -> NoReturn:
    """Call `prepare` first."""
    channel = session.connect(reader, writer)
    values.lift_digit_limit()
    namespace = vars(sys.modules["__main__"])
    streams.install(standard)
    channel.send(CALL, f'{{"type":"hello","python":"{sys.version.split()[0]}"}}')

    start = channel.next_command()
    if start["type"] == "seal":
        from .. import landlock

        channel.send(CALL, f'{{"type":"sealed","by":"{landlock.protection()}"}}')
        start = channel.next_command()
    else:
        close_inputs()
    session.seed = start["seed"]
    session.runtime = start.get("runtime") or session.runtime
    grants.take(start, namespace)
    namespace.update(start.pop("variables", None) or {})
    if "_e2b" in namespace:
        from .. import e2b

        e2b.install(namespace.pop("_e2b"))
    checkpoint.install(namespace, grants.provided, start.get("memory_mb", 0))
    builtins.__import__ = first_import
    while True:
        command = channel.next_command()
        if command["type"] == "turn":
            grants.take(command, namespace)
            continue
        if command["type"] == "masks":
            from .. import e2b

            e2b.take_masks(command)
            continue
        if command["type"] in ("restore", "assess"):
            checkpoint.answer(command)
            continue
        for variables in command.pop("variables", None) or ():
            namespace.update(variables)
        grants.renew(namespace)
        refill_reserve()
        streams.restore()
        session.begin(command, grants.output_kb)
        grants.add_notebook_names()
        session.finish(*run(namespace))
        if session.step.final:
            streams.flush()  # Into /dev/null, before the streams are restored.
        checkpoint.after_step(command)
