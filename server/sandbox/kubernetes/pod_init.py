"""Process 1 of a worker's pod. Confines the pod, starts the worker, and relays its stream.

Kubernetes gives every pod a network, has no limit on one pod's processes, and tells a client
nothing timely of processor time. This supplies all three from inside. Agent code can neither signal
this process nor read it, and if it fails, the pod ends.
"""

import ctypes
import fcntl
import hashlib
import json
import os
import resource
import select
import signal
import socket
import struct
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

ATTACH_SECONDS = 300
SAMPLE_SECONDS = 0.1
CHUNK = 1 << 16
HELPERS = 2  # This process and the supervisor do not count against max_processes.
WORKER_ENDED = 3  # Status 0 tells the server that the stream was cut.

NEW_USER_AND_NETWORK = 0x10000000 | 0x40000000
SIOCGIFFLAGS, SIOCSIFFLAGS, IFF_UP = 0x8913, 0x8914, 1
PR_SET_DUMPABLE, PR_SET_SECCOMP, PR_CAPBSET_DROP, PR_SET_NO_NEW_PRIVS = 4, 22, 24, 38
SECCOMP_MODE_FILTER = 2

libc = ctypes.CDLL(None, use_errno=True)


def prctl(*arguments: int) -> bool:
    return bool(libc.prctl(*map(ctypes.c_ulong, (*arguments, 0, 0, 0, 0)[:5])) == 0)


def require(holds: bool, complaint: str) -> None:
    if not holds:
        sys.exit(f"the pod is not safe to run code in: {complaint}")


def receive(size: int) -> bytes:
    data = b""
    while len(data) < size:
        data += os.read(0, size - len(data)) or sys.exit(0)
    return data


def text_of(path: str) -> str:
    with open(path) as file:
        return file.read()


def is_up(probe: socket.socket, interface: str) -> bool:
    reply = fcntl.ioctl(probe, SIOCGIFFLAGS, struct.pack("16s24x", interface.encode()))
    return bool(struct.unpack_from("H", reply, 16)[0] & IFF_UP)


def leave_network() -> None:
    """Moves to a network namespace that has a loopback alone, and checks that it does."""
    uid, gid = os.getuid(), os.getgid()
    require(0 not in (uid, gid), "it runs as root")
    try:
        if libc.unshare(NEW_USER_AND_NETWORK) != 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        maps = {"setgroups": "deny", "uid_map": f"{uid} {uid} 1", "gid_map": f"{gid} {gid} 1"}
        if not os.path.exists("/proc/self/setgroups"):  # As under gVisor.
            del maps["setgroups"]
        for name, text in maps.items():
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
        with socket.socket() as probe:
            fcntl.ioctl(probe, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
            up = [name for _, name in socket.if_nameindex() if is_up(probe, name)]
    except OSError as error:
        sys.exit(
            f"the pod cannot leave its network ({error.strerror}). Its node must allow user "
            "namespaces, and sandbox.seccomp_profile must be that of `reprise seccomp-profile`"
        )
    routes = text_of("/proc/net/route").splitlines()[1:]
    require(up == ["lo"] and not routes, "it still has a network")


def confine(program: bytes) -> None:
    require(os.getpid() == 1, "it shares its processes")
    require(not os.path.exists("/var/run/secrets"), "it was given credentials")
    require(not os.access(sys.argv[1], os.W_OK), "the image's /root is open to all")
    leave_network()
    # This process keeps its capabilities over the new namespaces. Its child loses them.
    for capability in range(64):
        prctl(PR_CAPBSET_DROP, capability)
    instructions = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(instructions))
    described = ctypes.create_string_buffer(header)
    require(
        prctl(PR_SET_DUMPABLE, 0)
        and prctl(PR_SET_NO_NEW_PRIVS, 1)
        and prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, ctypes.addressof(described)),
        "it cannot filter system calls",
    )
    signal.signal(
        signal.SIGINT, signal.SIG_DFL
    )  # Process 1 gets no signal that it does not handle.


class Gauge:
    """A number of the pod's cgroup, from a file of version 2 or else of version 1."""

    def __init__(self, *sources: tuple[str, str, float]) -> None:
        self.fd = -1
        for name, label, unit in sources:
            if os.access(path := f"/sys/fs/cgroup/{name}", os.R_OK):
                self.fd, self.label, self.unit = os.open(path, os.O_RDONLY), label.encode(), unit
                return

    def read(self) -> "float | None":
        words = os.pread(self.fd, 4096, 0).split() if self.fd >= 0 else []
        if not words or (self.label and self.label not in words):
            return None
        word = words[words.index(self.label) + 1 if self.label else 0]
        return int(word) * self.unit if word.isdigit() else None


class Sender:
    """Frames for the server, hidden from the node's logs. See keystream.h."""

    def __init__(self, key: str, block: int) -> None:
        self.key, self.block = key.encode(), block
        self.blocks = 0
        self.keystream = bytearray()

    def send(self, kind: str, body: bytes = b"", **fields: object) -> None:
        header = json.dumps({"type": kind, **fields}).encode()
        data = struct.pack(">II", len(header), len(body)) + header + body
        while len(self.keystream) < len(data):
            seed = self.key + self.blocks.to_bytes(8, "big")
            self.keystream += hashlib.shake_128(seed).digest(self.block)
            self.blocks += 1
        mask = int.from_bytes(self.keystream[: len(data)], "little")
        del self.keystream[: len(data)]
        data = (int.from_bytes(data, "little") ^ mask).to_bytes(len(data), "little")
        while data:
            data = data[os.write(1, data) :]


def start_worker(orders: "dict[str, Any]") -> tuple[int, int, int]:
    """Returns our ends of its standard streams."""
    (its_input, to_worker), (output, its_output), (errors, its_errors) = (os.pipe() for _ in "ioe")
    theirs = (its_input, its_output, its_errors)
    if os.fork() == 0:
        for number, fd in enumerate(theirs):
            os.dup2(fd, number)
        for name, value in orders["rlimits"].items():
            resource.setrlimit(getattr(resource, name), (value, value))
        command = ["/usr/bin/python3", "-s", "-S", "-c", orders["boot"]]
        os.execve(command[0], command, orders["environment"])
    for fd in theirs:
        os.close(fd)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Orphans come here, and must leave no zombie.
    for fd in (to_worker, output, errors):
        os.set_blocking(fd, False)  # Code may fill or empty them between a poll and its use.
    return to_worker, output, errors


def relay(orders: "dict[str, Any]", sender: Sender, cpu: Gauge) -> "NoReturn":
    kills = Gauge(("memory.events", "oom_kill", 1), ("memory/memory.oom_control", "oom_kill", 1))
    to_worker, output, errors = start_worker(orders)
    sources = {errors: "errors", output: "output"}
    unwritten, reported, reported_at = b"", 0.0, 0.0
    # The kernel may kill just one process, and a pool that lost it would wait for ever.
    while output in sources and not kills.read():
        poll = select.poll()
        for fd in sources:
            poll.register(fd, select.POLLIN)
        poll.register(0, 0 if unwritten else select.POLLIN)
        if unwritten:
            poll.register(to_worker, select.POLLOUT)
        for fd, events in poll.poll(SAMPLE_SECONDS * 1000):
            try:
                if fd == 0 and events & select.POLLHUP:
                    sys.exit(0)
                elif fd == 0:
                    unwritten = os.read(0, CHUNK) or sys.exit(0)
                elif fd == to_worker:
                    unwritten = unwritten[os.write(fd, unwritten) :]
                elif data := os.read(fd, CHUNK):
                    sender.send(sources[fd], data)
                else:
                    del sources[fd]
            except BlockingIOError:
                continue
            except BrokenPipeError:
                unwritten = b""
        waited = time.monotonic() - reported_at
        used = (cpu.read() or 0) if waited >= SAMPLE_SECONDS else reported
        if used - reported > SAMPLE_SECONDS / 10 or waited >= orders["report_seconds"]:
            sender.send("usage", cpu_seconds=used)
            reported, reported_at = used, time.monotonic()
    sender.send("ended", out_of_memory=bool(kills.read()))
    sys.exit(WORKER_ENDED)


def size_of(directory: str) -> int:
    info = os.statvfs(directory)
    return info.f_blocks * info.f_frsize


def main() -> None:
    if not select.select([0], [], [], ATTACH_SECONDS)[0]:
        sys.exit(0)
    header, program = map(receive, struct.unpack(">II", receive(8)))
    orders = json.loads(header)
    confine(program)

    cpu = Gauge(("cpu.stat", "usage_usec", 1e-6), ("cpuacct/cpuacct.usage", "", 1e-9))
    memory = Gauge(("memory.max", "", 1), ("memory/memory.limit_in_bytes", "", 1)).read()
    # Before Linux 5.14, the count would take in every pod of this user on the node.
    counted = tuple(map(int, os.uname().release.replace("-", ".").split(".")[:2])) >= (5, 14)
    if counted:
        orders["rlimits"]["RLIMIT_NPROC"] = orders["max_processes"] + HELPERS
    sender = Sender(orders["key"], orders["block"])
    sender.send(
        "confined",
        cpu=cpu.read() is not None,
        memory=memory is not None and memory <= orders["memory_mb"] << 20,
        processes=counted,
        workspace=all(
            0 < size_of(path) <= orders["workspace_mb"] << 20 for path in orders["writable"]
        ),
    )
    relay(orders, sender, cpu)


main()
