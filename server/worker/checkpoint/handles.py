"""Objects that stand for something outside Python's heap: files, threads, connections.

Most that steps leave behind are finished, like the file of a `with` statement, and are made again
as finished ones. The others cannot be saved; see `descriptions`.
"""

from __future__ import annotations

import _thread
import gc
import io
import itertools
import posix
import sys
import types

from .. import session
from .loading import import_module
from .settings import dialect_options

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

FILES = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)

live_threads: set[int] = set()
row_cursors: dict[tuple[str, ...], Any] = {}  # A row gets its columns' names from one.


class Unfinished(Exception):
    pass


def note_threads() -> None:
    """Call before the fork, after which every thread seems to have ended."""
    threading = sys.modules.get("threading")
    live_threads.clear()
    live_threads.update(map(id, threading.enumerate() if threading else ()))


def require(condition: object) -> None:
    if not condition:
        raise Unfinished


def by_class(value: Any, table: dict[str, Callable[[Any], Any]]) -> Any:
    for kind in type(value).__mro__:
        if function := table.get(f"{kind.__module__}.{kind.__name__}"):
            return function(value)
    return None


def closed(thing: Any) -> Any:
    thing.close()
    return thing


def closed_file(kind: type, name: Any, mode: str, encoding: str | None) -> Any:
    file: Any = open("/dev/null", mode.replace("x", "w"), -(kind is not io.FileIO), encoding)  # noqa: SIM115
    buffer = getattr(file, "buffer", file)
    getattr(buffer, "raw", buffer).name = name
    return closed(file)


def closed_new(kind: Any) -> Any:
    return closed(kind())


def bare(kind: Any) -> Any:
    return kind.__new__(kind)


def set_members(target: Any, members: dict[str, Any]) -> None:
    vars(target).update(members)


def reduce_stream(stream: Any) -> Any:
    kind = type(stream)
    if kind in (io.StringIO, io.BytesIO):
        return (closed_new, (kind,)) if stream.closed else None
    if kind in FILES:
        require(stream.closed)
        is_text = kind is io.TextIOWrapper
        mode = getattr(stream, "mode", "r")
        name = getattr(stream, "name", None)
        return closed_file, (kind, name, mode, stream.encoding if is_text else None)
    if isinstance(stream, (*FILES, io.StringIO, io.BytesIO)):
        return None
    require(stream.closed)
    members = {k: v for k, v in vars(stream).items() if k not in ("compress", "_buffer")}
    return bare, (kind,), members, None, None, set_members


def finished_generator() -> Iterator[None]:
    generator = (item for item in [None])
    list(generator)
    return generator


def reduce_generator(generator: Any) -> Any:
    require(generator.gi_frame is None)
    return finished_generator, ()


def reduce_lock(lock: Any) -> Any:
    require(not lock.locked())
    return _thread.allocate_lock, ()


def reduce_reentrant_lock(lock: Any) -> Any:
    require(repr(lock).startswith("<unlocked"))
    return _thread.RLock, ()


def finished_thread(kind: type, name: str, daemon: bool) -> Any:
    thread = import_module("threading").Thread(name=name, daemon=daemon)
    thread.start()
    thread.join()
    thread.__class__ = kind
    return thread


def reduce_thread(thread: Any) -> Any:
    require(id(thread) not in live_threads)
    if thread.ident is None:
        return None
    usual = {*vars(sys.modules["threading"].main_thread()), "_reprise_work"}
    members = {name: value for name, value in vars(thread).items() if name not in usual}
    arguments = (type(thread), thread.name, thread.daemon)
    return finished_thread, arguments, members, None, None, set_members


def idle_pool(kind: Any, arguments: Any, is_shut: bool) -> Any:
    pool = kind(*arguments)
    if is_shut:
        pool.shutdown()
    return pool


def reduce_pool(pool: Any) -> Any:
    require(type(pool).__name__ == "ThreadPoolExecutor")
    require(not any(not work.daemon for work in (session.work.alive if session.work else ())))
    arguments = (pool._max_workers, pool._thread_name_prefix, pool._initializer, pool._initargs)
    return idle_pool, (type(pool), arguments, pool._shutdown)


def reduce_process_pool(pool: Any) -> Any:
    require(pool._shutdown_thread and not pool._processes)
    return idle_pool, (type(pool), (pool._max_workers,), True)


def reduce_worker_pool(pool: Any) -> Any:
    require(pool._state != "RUN" and id(pool._worker_handler) not in live_threads)
    names = ("_state", "_processes", "_worker_handler", "_task_handler", "_result_handler")
    members = {name: getattr(pool, name) for name in names} | {"_pool": [], "_terminate": tuple}
    return bare, (type(pool),), members, None, None, set_members


def adopt(process: Any, members: dict[str, Any]) -> None:
    vars(process).update(members, _parent_pid=posix.getpid())


def reduce_process(process: Any) -> Any:
    popen = process._popen
    require(popen.returncode is not None)
    popen.finalizer = None
    members = vars(process) | {"_config": {"daemon": process.daemon}}
    return bare, (type(process),), members, None, None, adopt


def reduce_work(work: Any) -> Any:
    """The server has yet to be told if the code takes a result that it gave up on."""
    require(not work.waiter)
    return type(None), ()


def finished_task(loop: Any, result: Any, error: BaseException | None) -> Any:
    """Takes a task's one turn here, since running its loop would run the other tasks too."""

    async def body() -> Any:
        if error:
            raise error
        return result

    asyncio = import_module("asyncio")
    turns = []
    loop.call_soon = lambda turn, *_, **__: turns.append(turn)
    asyncio._set_running_loop(loop)
    try:
        task = asyncio.Task(body(), loop=loop)
        turns[0]()
    finally:
        asyncio._set_running_loop(None)
        del loop.call_soon
    task._log_traceback = False
    return task


def reduce_task(task: Any) -> Any:
    require(task.done())
    error = sys.modules["asyncio"].CancelledError() if task.cancelled() else task.exception()
    return finished_task, (task.get_loop(), None if error else task.result(), error)


def closed_loop() -> Any:
    return closed(import_module("asyncio").new_event_loop())


def reduce_loop(loop: Any) -> Any:
    require(loop.is_closed())
    return closed_loop, ()


def is_closed_connection(connection: Any) -> bool:
    try:
        return bool(connection.total_changes < 0)
    except sys.modules["sqlite3"].ProgrammingError:
        return True


def closed_cursor() -> Any:
    cursor = import_module("sqlite3").connect(":memory:").cursor()
    cursor.connection.close()
    return cursor


def closed_connection() -> Any:
    return closed_cursor().connection


def reduce_connection(connection: Any) -> Any:
    require(is_closed_connection(connection))
    return closed_connection, ()


def reduce_cursor(cursor: Any) -> Any:
    require(is_closed_connection(cursor.connection))
    return closed_cursor, ()


def database_row(names: list[str], values: tuple[Any, ...]) -> Any:
    sqlite3 = import_module("sqlite3")
    if (key := tuple(names)) not in row_cursors:
        columns = ",".join('0 "{}"'.format(name.replace('"', '""')) for name in names)
        row_cursors[key] = sqlite3.connect(":memory:").execute(f"SELECT {columns}")
    return sqlite3.Row(row_cursors[key], values)


def closed_socket() -> Any:
    return closed(import_module("socket").socket())


def reduce_socket(connection: Any) -> Any:
    require(connection.fileno() < 0)
    return closed_socket, ()


def csv_reader(lines: Any, options: dict[str, Any], line_number: int) -> Any:
    blanks = itertools.repeat("", line_number)
    reader = import_module("csv").reader(itertools.chain(blanks, lines), **options)
    for _ in range(line_number):
        next(reader)
    return reader


def csv_writer(write: Any, options: dict[str, Any]) -> Any:
    return import_module("csv").writer(types.SimpleNamespace(write=write), **options)


def source_of(reader_or_writer: Any) -> Any:
    held = gc.get_referents(reader_or_writer)
    return next(x for x in held if not isinstance(x, (type, list, type(reader_or_writer.dialect))))


def match(pattern: Any, text: Any, start: int, end: int, spans: Any) -> Any:
    anchored = (pattern.match(text, start, end), pattern.fullmatch(text, start, end))
    later = (pattern.search(text, spans[0][0], end),)
    return next(m for m in (*anchored, *later) if m and m.regs == spans)


def weak_mapping(mapping: Any) -> Any:
    return type(mapping), (), None, None, iter(list(mapping.items()))


def reduce_reference(reference: Any) -> Any:
    require(not reference.__callback__ and reference() is not None)
    return type(reference), (reference(),)


REDUCERS: dict[str, Callable[[Any], Any]] = {
    "_io._IOBase": reduce_stream,
    "builtins.generator": reduce_generator,
    "_thread.lock": reduce_lock,
    "_thread.RLock": reduce_reentrant_lock,
    "threading.Condition": lambda c: (type(c), (c._lock,)),  # Its waiters are not saved.
    "threading.Thread": reduce_thread,
    "concurrent.futures.thread.ThreadPoolExecutor": reduce_pool,
    "concurrent.futures.process.ProcessPoolExecutor": reduce_process_pool,
    "concurrent.futures._base.Future": lambda future: require(future.done()),
    "multiprocessing.pool.Pool": reduce_worker_pool,
    "multiprocessing.process.BaseProcess": reduce_process,
    "subprocess.Popen": lambda process: require(process.returncode is not None),
    "_reprise.work.Work": reduce_work,
    "_asyncio.Future": reduce_task,
    "asyncio.base_events.BaseEventLoop": reduce_loop,
    "sqlite3.Connection": reduce_connection,
    "sqlite3.Cursor": reduce_cursor,
    "sqlite3.Row": lambda row: (database_row, (row.keys(), tuple(row))),
    "socket.socket": reduce_socket,
    "_csv.reader": lambda r: (csv_reader, (source_of(r), dialect_options(r.dialect), r.line_num)),
    "_csv.writer": lambda w: (csv_writer, (source_of(w), dialect_options(w.dialect))),
    "re.Match": lambda m: (match, (m.re, m.string, m.pos, m.endpos, m.regs)),
    "_struct.Struct": lambda layout: (type(layout), (layout.format,)),
    "weakref.ReferenceType": reduce_reference,
    "weakref.WeakKeyDictionary": weak_mapping,
    "weakref.WeakValueDictionary": weak_mapping,
}


def reduce(value: Any) -> Any:
    """A recipe, or None for the usual one. Raises if the object is still in use."""
    return by_class(value, REDUCERS)
