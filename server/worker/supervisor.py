"""Owns the stream to the server and collects output, so that logs outlive the code's process.

Frames from the server are passed on unread, but for the results of the proxy's calls, inputs,
`scan`, `freeze` and `thaw`. The step process sends messages of one byte of kind, four of length and
a payload.
"""

import _socket
import gc
import posix
import select
import sys
from time import monotonic

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .inputs import Writer
    from .proxy import Proxy
    from .work.abandonment import Tracker

signal = __import__("_signal")
real_seconds = monotonic  # For the step process, whose `time` records its readings.

BEGIN = b"B"  # A step starts. The payload is the size of a stream's head, and the room for files.
CALL = b"C"  # The payload is a frame's header.
DONE = b"D"  # The same, and the step is over.
PAUSE = b"P"  # The same as DONE, but threads run on, whose requests wait for the next step.
WAKE = b"K"  # Asks for a frame, to wake the thread that is reading.
BODY = b"Y"  # The payload is the body of a `piece`.
RESTORED = b"R"  # As CALL, and what has been printed and put in /outputs is no step's.
WORK = b"W"  # The payload is words for `abandonment`.

CHUNK = 1 << 16
MAX_BODY = 1 << 20
TAIL_SECONDS = 0.1
PR_SET_DUMPABLE = 4
OUTPUTS = "/outputs"
PIECE, SEAL = b'{"type":"piece"', b'{"type":"seal"'
INPUT_FRAMES = (b'{"type":"input', SEAL)  # The first also begins `inputs_end`.
WAKING = b'\0\0\0\x0f\0\0\0\0{"type":"wake"}'

PROXY = ("127.0.0.1", 31280)
FIRST_PROXY_CALL = 9 * 10**12  # Far above the ids that the step process uses.
PROXY_RESULT = b'{"type":"result","id":9000000'
TRUSTED_DIRECTORY = "/dev/shm"  # It must exist before the proxy has made its certificate.
TRUSTED_BUNDLE = f"{TRUSTED_DIRECTORY}/reprise-authority.pem"

from_server = bytearray()
arrived: list[bytearray] = []  # Whole frames.
to_child = bytearray()
to_proxy: list[bytearray] = []


def receive() -> None:
    data = posix.read(0, CHUNK)
    if not data:
        raise ConnectionResetError
    from_server.extend(data)
    while len(from_server) >= (
        end := 8 + int.from_bytes(from_server[:4], "big") + int.from_bytes(from_server[4:8], "big")
    ):
        arrived.append(from_server[:end])
        del from_server[:end]


def send(header: "bytes | bytearray", body: "bytes | bytearray" = b"") -> None:
    """Goes on reading while the stream is full, so that two large frames can cross."""
    sizes = len(header).to_bytes(4, "big") + len(body).to_bytes(4, "big")
    view = memoryview(sizes + header + body)
    while view:
        try:
            view = view[posix.write(1, view) :]
        except BlockingIOError:
            if select.select([0], [1], [])[0]:
                receive()


def capture_files(room: int) -> None:
    try:
        if not posix.listdir(OUTPUTS):
            return
    except PermissionError:
        posix.chmod(OUTPUTS, 0o755)
    except FileNotFoundError:
        return
    from . import outputs

    outputs.capture(room)


class Output:
    """What one stream has printed for the current step, or the next, and is not yet sent."""

    def __init__(self, name: bytes, fd: int) -> None:
        self.name = name
        self.fd = fd
        self.limit = 0
        self.masked = False
        self.reset()

    def reset(self) -> None:
        self.head = bytearray()
        self.tail = bytearray()
        self.held = b""  # What may be the start of something to mask.
        self.seen = 0
        self.skipped = 0

    def read(self) -> int:
        try:
            data = posix.read(self.fd, CHUNK)
        except BlockingIOError:
            return 0
        count = len(data)
        if self.masked:
            from . import masks

            data, self.held = masks.on_stream(self.held + data)
        self.add(data)
        return count

    def cut(self, data: "bytes | bytearray", most: int) -> int:
        """Where to part the data, so that the server finds each mask in one frame."""
        if not self.masked:
            return most
        from . import masks

        return masks.cut(data, most)

    def add(self, data: bytes) -> None:
        room = self.cut(data, max(self.limit - self.seen, 0))
        self.seen += len(data)
        self.head += data[:room]
        self.tail += data[room:]
        excess = max(len(self.tail) - self.limit, 0)
        self.skipped += excess
        del self.tail[:excess]

    def drain(self, is_last: bool = True) -> None:
        """Takes what is in the pipe, but does not chase a writer that never stops."""
        for _ in range(MAX_BODY // CHUNK):
            if self.read() < CHUNK:
                break
        if is_last:
            self.add(self.held)
            self.held = b""

    def flush(self, with_tail: bool) -> None:
        self.emit(self.head, 0)
        if with_tail and self.tail:
            self.emit(self.tail, self.skipped)
            self.skipped = 0

    def emit(self, data: bytearray, skipped: int) -> None:
        while data:
            header = b'{"type":"output","stream":"%s","skipped":%d}' % (self.name, skipped)
            end = self.cut(data, MAX_BODY)
            send(header, data[:end])
            del data[:end]
            skipped = 0


class Supervisor:
    def __init__(self, child: int, commands: int, messages: int, out: int, err: int) -> None:
        self.child = child
        self.commands = commands
        self.messages = messages
        self.outputs = (Output(b"stdout", out), Output(b"stderr", err))
        self.from_child = bytearray()
        self.in_step = False
        self.paused = False
        self.done: bytearray | None = None  # The frame, while it waits for threads' HTTP writes.
        self.after_done: list[tuple[bytearray, bytearray]] = []  # Its checkpoint, meanwhile.
        self.room = 0
        self.reaped = False
        self.tail_due = 0.0
        self.proxy: Proxy | None = None
        self.tracking: Tracker | None = None
        self.inputs: Writer | None = None
        self.frozen: set[int] = set()
        self.notices: list[bytes] = []  # Frames that wait for the next step.
        self.listener = _socket.socket()
        self.listener.bind(PROXY)
        self.listener.listen(1024)
        for fd in (1, commands, messages, out, err):
            posix.set_blocking(fd, False)

    def run(self) -> None:
        """Returns when the step process has ended. The end of the stream is a ConnectionError."""
        wakeup, alarm = posix.pipe2(posix.O_NONBLOCK)
        signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        posix.write(alarm, b"!")  # The child may have died already.
        readers = [0, wakeup, self.messages, *(output.fd for output in self.outputs)]
        while True:
            waiting = self.in_step and any(output.tail for output in self.outputs)
            timeout = max(self.tail_due - monotonic(), 0) if waiting else None
            writers = [self.commands] if to_child else []
            ready = self.wait(readers, writers, 0 if arrived else timeout)
            if 0 in ready:
                receive()
            while arrived:
                self.route(arrived.pop(0))
            if to_child:
                self.feed_child()
            printing = [output for output in self.outputs if output.fd in ready]
            if self.messages in ready or (printing and not self.in_step):
                self.read_child()  # First, because a step's BEGIN comes before its output.
            for output in printing:
                output.read()
            self.flush(monotonic() >= self.tail_due)
            self.end_if_ready()
            if wakeup in ready and posix.read(wakeup, CHUNK) and self.reap():
                return

    def wait(self, readers: list[int], writers: list[int], timeout: "float | None") -> list[int]:
        """Returns what can be read. The proxy does its work here."""
        if self.proxy:
            return self.proxy.wait(readers, writers, timeout)
        ready = select.select([*readers, self.listener.fileno()], writers, [], timeout)[0]
        if self.listener.fileno() in ready:
            from . import proxy

            self.proxy = proxy.Proxy(self)
        return ready

    def route(self, frame: bytearray) -> None:
        if frame.startswith(PROXY_RESULT, 8):
            to_proxy.append(frame[8:])
        elif frame.startswith(b'{"type":"freeze"', 8):
            self.freeze()
        elif frame.startswith(b'{"type":"thaw"', 8):
            self.thaw()
        elif frame.startswith(b'{"type":"masks"', 8):
            self.take_masks(frame)
        elif frame.startswith(b'{"type":"scan"', 8):
            from . import preview

            send(preview.answer(frame[8:].decode()).encode())
        elif frame.startswith(INPUT_FRAMES, 8) or (self.inputs and frame.startswith(PIECE, 8)):
            self.take_input(frame)
        else:
            to_child.extend(frame)

    def take_masks(self, frame: bytearray) -> None:
        from . import masks
        from .channel import scan

        masks.take(scan(frame[8:].decode(), 0)[0])
        for output in self.outputs:
            output.masked = True
        to_child.extend(frame)

    def freeze(self) -> None:
        from . import freezing

        self.frozen = freezing.freeze(self.child)
        send(b'{"type":"frozen","memory_kb":%d}' % freezing.memory_kb(self.frozen))

    def thaw(self) -> None:
        from . import freezing

        if self.proxy:
            self.proxy.advance(set())  # A client's time has run on, so its reply must be there.
        freezing.thaw(self.frozen)
        self.frozen = set()

    def take_input(self, frame: bytearray) -> None:
        from .inputs import Writer

        self.inputs = self.inputs or Writer()
        try:
            ended = self.inputs.take(frame)
        except OSError as error:
            reason = posix.strerror(error.errno or 0).encode()
            send(b'{"type":"died","message":"cannot write to /inputs: %s"}' % reason)
            raise ConnectionAbortedError from None
        if frame.startswith(PIECE, 8):
            send(b'{"type":"taken"}')
        elif frame.startswith(SEAL, 8):
            to_child.extend(frame)
        if ended:
            self.inputs = None

    def catch_up(self) -> None:
        for _ in range(MAX_BODY // CHUNK):
            if not self.read_child():
                break

    def feed_child(self) -> None:
        try:
            del to_child[: posix.write(self.commands, to_child)]
        except BlockingIOError:
            return

    def read_child(self) -> bool:
        try:
            self.from_child += posix.read(self.messages, CHUNK)
        except BlockingIOError:
            return False
        data = self.from_child
        while len(data) >= (end := 5 + int.from_bytes(data[1:5], "big")):
            self.handle(data[:1], data[5:end])
            del data[:end]
        return True

    def handle(self, kind: bytearray, payload: bytearray) -> None:
        if kind == BEGIN:
            self.in_step, self.paused = True, False
            limit, self.room = map(int, payload.split())
            for output in self.outputs:
                output.limit = limit
            while self.notices:
                send(self.notices.pop(0))
            if self.proxy:
                self.proxy.begin_step()
            return
        if kind == WAKE:
            to_child.extend(WAKING)
            return
        if kind == WORK:
            self.tracker().take(payload.decode())
            return
        if self.done:
            self.after_done.append((kind, payload))
            return
        if kind == BODY:
            send(PIECE + b"}", payload)
            return
        if kind == RESTORED:
            capture_files(0)
            for output in self.outputs:
                output.drain()
                output.reset()
        elif kind != CALL:
            self.done, self.paused = payload, kind == PAUSE
            self.end_if_ready()
            return
        self.gather(False)
        send(payload)
        if self.tracking:
            self.tracking.after_call()

    def gather(self, with_tail: bool) -> None:
        """Sends what must come before a frame of the step process."""
        if self.proxy:
            self.proxy.watch.sweep()
        if self.in_step:
            for output in self.outputs:
                output.drain(is_last=with_tail)
            self.flush(with_tail)

    def end_if_ready(self) -> None:
        if not self.done or (self.paused and self.proxy and self.proxy.is_writing()):
            return
        self.gather(True)
        capture_files(self.room)
        send(self.done)
        self.done, self.in_step = None, False
        if self.proxy:
            self.proxy.end_step()
        for output in self.outputs:
            output.reset()
        while self.after_done:
            self.handle(*self.after_done.pop(0))

    def tracker(self) -> "Tracker":
        if not self.tracking:
            from .work.abandonment import Tracker

            self.tracking = Tracker(self.notify)
        return self.tracking

    def notify(self, frame: bytes) -> None:
        if self.in_step:
            send(frame)
        else:
            self.notices.append(frame)

    def flush(self, with_tail: bool) -> None:
        if self.in_step:
            for output in self.outputs:
                output.flush(with_tail)
            if with_tail:
                self.tail_due = monotonic() + TAIL_SECONDS

    def reap(self) -> bool:
        """Collects orphans too, which are ours where this process is the sandbox's first."""
        while True:
            pid, status = posix.waitpid(-1, posix.WNOHANG)
            if pid == 0:
                return False
            if pid == self.child:
                self.reaped = True
                self.report_death(posix.waitstatus_to_exitcode(status))
                return True

    def report_death(self, code: int) -> None:
        self.catch_up()
        for output in self.outputs:
            output.drain()
        self.flush(True)
        how, number = f"exited with status {code}", "null"
        if code < 0:
            names = (n for n in dir(signal) if n[:3] == "SIG" and n.isalnum())
            name = next((n for n in names if getattr(signal, n) == -code), "unnamed")
            how, number = f"was killed by signal {-code} ({name})", str(-code)
        send(f'{{"type":"died","message":"the Python process {how}","signal":{number}}}'.encode())


def ask_to_be_killed_first() -> None:
    try:
        with open("/proc/self/oom_score_adj", "wb", buffering=0) as score:
            score.write(b"1000")
    except OSError:
        return  # Where /proc is read-only, the kernel picks the largest process.


def become_step_process(commands: int, messages: int, out: int, err: int, is_forked: bool) -> None:
    posix.setsid()  # A signal to the code's process group must not reach the supervisor.
    standard = (posix.open("/dev/null", posix.O_RDWR), out, err)
    for number, fd in enumerate(standard):
        posix.dup2(fd, number)
    try:
        from . import steps

        if not is_forked:  # That one's /proc is read-only, and its template has prepared it.
            ask_to_be_killed_first()
            steps.prepare()
        steps.serve(commands, messages, standard)
    except BaseException:
        sys.__excepthook__(*sys.exc_info())
    finally:
        posix._exit(70)


def shield() -> None:
    """As process 1, ends the sandbox when the server goes. Through /proc, code could prevent that
    by rewriting this process's memory or by holding its input open."""
    import ctypes

    if ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0) != 0:
        sys.exit("the supervisor cannot shield itself")


def get_ready(order: bytearray) -> bool:
    """Does what the server asked for with the modules. Returns whether this process is forked."""
    from . import steps  # noqa: F401 (Before the forks, so that fewer pages are copied after them.)
    from .channel import scan

    asked = scan(order.decode(), 0)[0]
    if asked["template"]:
        from . import template

        template.run(asked.get("preload", []))
    elif "preload" in asked:
        from .preloading import rehearsal

        rehearsal.preload(asked["preload"])
    return bool(asked["template"])


def main(order: bytearray) -> None:
    is_forked = get_ready(order)
    # The supervisor keeps both ends of each pipe, so it sees neither an end of file nor EPIPE.
    commands, messages, out, err = (posix.pipe() for _ in range(4))
    ours = (commands[1], messages[0], out[0], err[0])
    gc.freeze()  # Keeps the collector from copying the pages that the two processes share.
    child = posix.fork()
    if child == 0:
        for fd in ours:
            posix.close(fd)
        become_step_process(commands[0], messages[1], out[1], err[1], is_forked)
    for name in ("INT", "TERM", "HUP", "QUIT", "USR1", "USR2", "ALRM"):
        signal.signal(getattr(signal, "SIG" + name), signal.SIG_IGN)
    if posix.getpid() == 1 and not is_forked:  # That one ends with its template's jail.
        shield()
    supervisor = Supervisor(child, *ours)
    try:
        supervisor.run()
    except ConnectionError:
        if not supervisor.reaped:
            posix.kill(child, signal.SIGKILL)
    except Exception as error:
        kind = type(error).__name__.encode()
        send(b'{"type":"died","message":"the supervisor failed with %s"}' % kind)
    posix._exit(0)
