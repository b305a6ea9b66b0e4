"""The sandbox's HTTP proxy, which turns each request into a call.

It is loaded when a client first connects. Each connection is a generator in the supervisor's loop,
so it takes none of the run's processes or threads. A generator yields the socket that it waits to
read or write, or the id of the call whose result it waits for, or NEXT_STEP.
"""

from __future__ import annotations

import json
import select
import socket
import ssl
from contextlib import ExitStack, suppress

from .. import supervisor
from ..supervisor import CHUNK, FIRST_PROXY_CALL, PROXY
from . import messages
from .hangups import Watch
from .messages import MAX_BODY, MAX_HEAD, Origin, Refusal, Request

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Generator
    from typing import Any, TypeVar

    from .certificates import Authority

    T = TypeVar("T")
    Wait = tuple[list[int], list[int]]  # Descriptors to read, and to write.
    Task = Generator[Wait | int, Any, T]

MAX_CONNECTIONS = 400  # Each may take two descriptors, and select() stops at 1024.
NEXT_STEP = 0
TLS_HANDSHAKE = b"\x16"
ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"
LOOPBACK_NAMES = {
    "localhost": ("127.0.0.1", "::1"),
    "sandbox": ("127.0.0.1",),
    "0.0.0.0": ("127.0.0.1",),
    "::1": ("::1",),
}


class Link:
    """A socket that never blocks, and what has been read from it but not yet used."""

    def __init__(self, connection: socket.socket, port: int = 0) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self.port = port  # A client's own.
        self.unread = bytearray()
        self.reset = False

    def was_reset(self) -> bool:
        self.reset = self.reset or self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) != 0
        return self.reset

    def close(self) -> None:
        self.socket.close()

    def attempt(self, operation: str, *arguments: object) -> Task[Any]:
        while True:
            try:
                return getattr(self.socket, operation)(*arguments)
            except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError) as error:
                writing = isinstance(error, ssl.SSLWantWriteError) or (
                    isinstance(error, BlockingIOError) and operation == "send"
                )
            except ConnectionError:
                self.reset = True
                raise
            yield ([], [self.socket.fileno()]) if writing else ([self.socket.fileno()], [])

    def fill(self) -> Task[None]:
        data = yield from self.attempt("recv", CHUNK)
        if not data:
            raise ConnectionResetError
        self.unread += data

    def take(self, size: int) -> Task[bytes]:
        while len(self.unread) < size:
            yield from self.fill()
        data = bytes(self.unread[:size])
        del self.unread[:size]
        return data

    def take_through(self, end: bytes) -> Task[bytes]:
        while (at := self.unread.find(end, 0, MAX_HEAD)) < 0:
            if len(self.unread) >= MAX_HEAD:
                raise Refusal("The request's head is larger than 64 KiB", "request_too_large")
            yield from self.fill()
        return (yield from self.take(at + len(end)))

    def write(self, data: bytes) -> Task[None]:
        view = memoryview(data)
        while view:
            view = view[(yield from self.attempt("send", view[:CHUNK])) :]


def read_size(text: str | bytes, base: int, so_far: int) -> int:
    try:
        size = int(text, base)
    except ValueError:
        size = -1
    if size < 0:
        raise Refusal("The length of the request's body is not a number")
    if so_far + size > MAX_BODY:
        raise Refusal("The request's body is larger than 10 MiB", "request_too_large")
    return size


def read_body(client: Link, request: Request) -> Task[bytes]:
    coding = request.words("transfer-encoding")
    if coding not in ([], ["chunked"]):
        raise Refusal("The only Transfer-Encoding that is understood is chunked")
    size = read_size(",".join(set(request.words("content-length"))) or "0", 10, 0)
    if "100-continue" in request.words("expect"):
        yield from client.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    if not coding:
        return (yield from client.take(size))
    body = bytearray()
    while size := read_size(
        (yield from client.take_through(b"\r\n")).split(b";")[0], 16, len(body)
    ):
        body += (yield from client.take(size + 2))[:-2]
    while (yield from client.take_through(b"\r\n")) != b"\r\n":
        continue  # Trailers.
    return bytes(body)


def connect_inside(origin: Origin) -> Task[Link | None]:
    """A connection to the code's own server, if it has one at that loopback address."""
    literal = origin.host.startswith("127.") and origin.host.replace(".", "").isdigit()
    if origin.port == PROXY[1]:
        return None
    for address in (origin.host,) if literal else LOOPBACK_NAMES.get(origin.host, ()):
        with suppress(OSError, OverflowError), ExitStack() as attempt:
            link = Link(socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET))
            attempt.callback(link.close)
            with suppress(BlockingIOError):
                link.socket.connect((address, origin.port))
            yield [], [link.socket.fileno()]
            link.socket.getpeername()  # Fails if nothing was listening.
            attempt.pop_all()
            return link
    return None


def carry(source: Link, sink: Link) -> Task[None]:
    with suppress(OSError):
        while True:
            yield from sink.write((yield from source.take(len(source.unread))))
            yield from source.fill()
    with suppress(OSError):
        sink.socket.shutdown(socket.SHUT_WR)


def with_close(lines: list[bytes]) -> bytes:
    """A message's head that ends its connection, which the client might next use for elsewhere."""
    named = (b"connection:", b"proxy-connection:")
    if not any(line.lower().startswith(b"upgrade:") for line in lines):
        lines = [line for line in lines if not line.lower().startswith(named)]
        lines.append(b"Connection: close")
    return b"\r\n".join([*lines, b"", b""])


def carry_response(server: Link, client: Link) -> Task[None]:
    with suppress(OSError, Refusal):
        while (head := (yield from server.take_through(b"\r\n\r\n")))[9:12] == b"100":
            yield from client.write(head)
        server.unread[:0] = with_close(head[:-4].split(b"\r\n"))
    yield from carry(server, client)


def relay(client: Link, request: Request, server: Link) -> Task[None]:
    """Joins a client to the code's own server, until the server has finished."""
    if request.method == "CONNECT":
        yield from client.write(ESTABLISHED)
        down = carry(server, client)
    else:
        first = f"{request.method} {request.path} {request.version}".encode()
        client.unread[:0] = with_close([first, *request.lines])
        down = carry_response(server, client)
    up = carry(client, server)
    # Either may be woken early: it then only asks to wait again.
    while isinstance(wait := next(down, None), tuple):
        other = next(up, None)
        yield (wait[0] + other[0], wait[1] + other[1]) if isinstance(other, tuple) else wait


class Proxy:
    def __init__(self, owner: supervisor.Supervisor) -> None:
        self.owner = owner
        self.listener = socket.socket(fileno=owner.listener.detach())
        self.listener.setblocking(False)
        self.waiting: dict[Task[None], Wait] = {}
        self.calling: dict[int, Task[None]] = {}
        # A read is under its call's number: its reply may have crossed its step's end.
        self.parked: dict[object, Task[None]] = {}  # Until the next step,
        self.due: dict[object, Task[None]] = {}  # which has begun for these.
        self.thread_reads: set[int] = set()  # The step's calls that are not the main thread's.
        self.thread_writes: set[int] = set()
        self.last_call = FIRST_PROXY_CALL
        self.authority: Authority | None = None
        self.watch = Watch(owner)

    def wait(self, readers: list[int], writers: list[int], timeout: float | None) -> list[int]:
        """Waits for the supervisor's descriptors and the proxy's, and serves the latter."""
        reads, writes = readers + self.watch.descriptors(), list(writers)
        for wait in self.waiting.values():
            reads += wait[0]
            writes += wait[1]
        if len(self.waiting) + len(self.calling) + len(self.parked) < MAX_CONNECTIONS:
            reads.append(self.listener.fileno())
        busy = supervisor.to_proxy or self.due
        reads, writes, _ = select.select(reads, writes, [], 0 if busy else timeout)
        self.advance({*reads, *writes})
        # Sending a call may have read what was ready.
        return select.select(readers, [], [], 0)[0]

    def advance(self, ready: set[int]) -> None:
        if not ready.isdisjoint(self.watch.descriptors()):
            self.watch.sweep()
        for task, (reads, writes) in list(self.waiting.items()):
            if not ready.isdisjoint(reads + writes):
                del self.waiting[task]
                self.resume(task, None)
        if self.listener.fileno() in ready:
            with suppress(OSError):
                connection, address = self.listener.accept()
                self.resume(self.serve(Link(connection, address[1])), None)
        while supervisor.to_proxy or self.due:
            if supervisor.to_proxy:
                self.deliver(json.loads(supervisor.to_proxy.pop(0)))
            else:
                self.resume(self.due.pop(next(iter(self.due))), None)

    def deliver(self, answer: dict[str, Any]) -> None:
        """A reply that is on record must reach its client, as it will when the step runs again."""
        number = answer["id"]
        for tasks in (self.calling, self.parked, self.due):
            if number in tasks:
                return self.resume(tasks.pop(number), answer)
        return None

    def resume(self, task: Task[None], value: object) -> None:
        try:
            wait = task.send(value)
        except Exception:
            return  # Whether it ended or failed, its connection is closed.
        if wait == NEXT_STEP:
            self.parked[task] = task
        elif isinstance(wait, int):
            self.calling[wait] = task
        else:
            self.waiting[task] = wait

    def begin_step(self) -> None:
        self.due |= self.parked
        self.parked.clear()

    def is_writing(self) -> bool:
        """Whether a thread waits for the reply to a write, which cannot be asked for again."""
        return not self.thread_writes.isdisjoint(self.watch.awaiting.values())

    def end_step(self) -> None:
        """The server answers no call of a step that it knows has ended."""
        for number, task in self.calling.items():
            if self.owner.paused and number in self.thread_reads:
                self.parked[number] = task
            else:
                task.close()
        for known in (self.calling, self.thread_reads, self.thread_writes):
            known.clear()
        while self.parked and not self.owner.paused:
            self.parked.popitem()[1].close()

    def send_call(self, client: Link, number: int, origin: Origin, request: dict[str, Any]) -> None:
        tracker = self.owner.tracking
        lane, thread, path = (tracker.ports.get(client.port) if tracker else None) or ("", 0, ())
        reads = request["method"] in ("GET", "HEAD", "OPTIONS")
        frame = {"type": "call", "id": number, "target": origin.target, "arguments": request}
        frame |= {"thread": thread, "lane": lane}
        header = json.dumps(frame, ensure_ascii=False, separators=(",", ":"))
        self.watch.sweep()
        if tracker:
            tracker.before_call(number, "-" if reads else request["url"].split("?")[0], path)
        supervisor.send(header.encode())
        if tracker:
            tracker.after_call()
        if thread:
            (self.thread_reads if reads else self.thread_writes).add(number)

    def call(self, client: Link, origin: Origin, request: dict[str, Any]) -> Task[dict[str, Any]]:
        self.watch.settle(client)
        while True:
            # The step's start, its clock readings and its end may all be on their way.
            self.owner.catch_up()
            number = self.last_call = self.last_call + 1
            in_step = self.owner.in_step and not self.owner.done
            if not (in_step or self.owner.paused):
                raise Refusal("The request came after its step had ended", "cancelled")
            if in_step:
                self.send_call(client, number, origin, request)
            self.watch.awaiting[client] = number
            answer: dict[str, Any] | None = yield number if in_step else NEXT_STEP
            if answer and not answer.get("later"):
                return answer
            if answer:
                self.thread_writes.discard(number)
                yield NEXT_STEP
            self.watch.sweep()
            if client not in self.watch.awaiting:
                raise ConnectionResetError

    def serve(self, client: Link) -> Task[None]:
        with ExitStack() as stack:
            stack.callback(self.watch.close, client)
            try:
                yield from self.converse(client, stack)
            except Refusal as refusal:
                yield from client.write(messages.response({"error": refusal.error}, "", False))
                # Most clients send all of their body before they look for a reply.
                while (yield from client.attempt("recv", CHUNK)):
                    yield [], [client.socket.fileno()]

    def converse(self, client: Link, stack: ExitStack) -> Task[None]:
        tunnel = None
        while True:
            request = Request((yield from client.take_through(b"\r\n\r\n")))
            connecting = request.method == "CONNECT" and not tunnel
            origin = Origin("https", request.path) if connecting else request.locate(tunnel)
            inside = None if tunnel else (yield from connect_inside(origin))
            if inside:
                stack.callback(inside.close)
                return (yield from relay(client, request, inside))
            if connecting:
                tunnel = yield from self.open_tunnel(client, origin)
                continue
            arguments = request.arguments(origin, (yield from read_body(client, request)))
            answer = yield from self.call(client, origin, arguments)
            reply = messages.response(answer, request.method, request.keep_alive)
            self.watch.before_reply(client, answer["id"], len(reply))
            yield from client.write(reply)
            if not request.keep_alive:
                return None

    def open_tunnel(self, client: Link, origin: Origin) -> Task[Origin]:
        """Stands in for any host, allowed or not, so that what the code sees depends on the
        journal alone and a fork can change allow_hosts."""
        if not self.authority:
            from .certificates import Authority

            self.authority = Authority()
        self.authority.publish()
        yield from client.write(ESTABLISHED)
        if (yield from client.attempt("recv", 1, socket.MSG_PEEK)) != TLS_HANDSHAKE:
            return Origin("http", f"{origin.authority}{':443' if origin.port == 443 else ''}")
        client.socket = self.authority.context(origin.host).wrap_socket(
            client.socket, server_side=True, do_handshake_on_connect=False
        )
        yield from client.attempt("do_handshake")
        return origin
