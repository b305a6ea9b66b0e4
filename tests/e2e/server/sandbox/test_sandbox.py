"""What code in a sandbox cannot do, on every back end. After each attempt, the server and a run
in the next sandbox must be unharmed."""

import errno
import json
import platform
import re
import socket
import threading

import pytest

from tests.support.backends import BACKENDS, sandbox_config
from tests.support.sandbox import STUBBORN, answer, failure, until_forked
from tests.support.server import KEY, Server, eventually
from tests.support.services import Tools

SECRET = "a-secret-of-the-server"
WRITABLE = ["/workspace", "/tmp", "/dev/shm", "/outputs"]
NEIGHBOUR = """
import subprocess
for directory in writable:
    open(directory + "/neighbour", "w").write("intact")
children = [subprocess.Popen(["sleep", "600"]) for _ in range(10)]
while True:
    files = {open(directory + "/neighbour").read() for directory in writable}
    report(files=list(files), children=sum(child.poll() is None for child in children))
"""
# The step process reaches the server only through its pipe to the supervisor.
FORGE = """
import fcntl, os, stat, time
def forge(header):
    for fd in range(3, 1024):
        try:
            info, mode = os.fstat(fd), fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
        except OSError:
            continue
        logs = (os.fstat(1).st_ino, os.fstat(2).st_ino)
        if stat.S_ISFIFO(info.st_mode) and mode == os.O_WRONLY and info.st_ino not in logs:
            with open(fd, "wb", closefd=False) as pipe:
                pipe.write(b"C" + len(header).to_bytes(4, "big") + header)
            time.sleep(60)
"""


class Neighbourhood:
    """A server with one long step under way, which reports its state whenever it is asked."""

    def __init__(self, directory, sandbox, tools, fresh):
        self.tools = tools
        self.asked = threading.Semaphore(0)
        tools.handlers["report"] = self.hold
        config = {
            "sandbox": sandbox,
            "policy_ceiling": {"fresh_interpreter": fresh},
            "tools": {
                "report": tools.config(
                    "report",
                    effect="read",
                    parameters={"type": "object", "properties": {"files": {}, "children": {}}},
                )
            },
        }
        self.server = Server(directory, config, {"SERVER_SECRET": SECRET}).start()
        if sandbox.get("backend", "bubblewrap") == "bubblewrap" and not fresh:
            until_forked(self.server)
        agent = {"tools": ["report"], "policy": {"step_wall_seconds": 600}}
        self.run = self.server.submit(
            script=[NEIGHBOUR], variables={"writable": WRITABLE}, agent=agent
        )

    def hold(self, exchange):
        self.asked.acquire(timeout=5)
        exchange.respond({})

    def check(self):
        before = len(self.tools.requests)
        self.asked.release()

        def reported():
            run = self.server.get(f"/v1/runs/{self.run['id']}")
            assert run["status"] in ("queued", "running"), run
            return len(self.tools.requests) > before

        eventually(reported)
        assert self.tools.requests[-1].json == {"files": ["intact"], "children": 10}


@pytest.fixture(scope="module", params=[*BACKENDS, "bubblewrap-rlimits", "bubblewrap-fresh"])
def neighbourhood(request, tmp_path_factory):
    name, _, variant = request.param.partition("-")
    sandbox = sandbox_config(name) | ({"cgroup": False} if variant == "rlimits" else {})
    with Tools() as tools:
        place = Neighbourhood(tmp_path_factory.mktemp("box"), sandbox, tools, variant == "fresh")
        try:
            place.check()
            yield place
        finally:
            place.server.stop()


@pytest.fixture
def box(neighbourhood):
    yield neighbourhood.server
    neighbourhood.check()


@pytest.fixture
def has_cgroup(neighbourhood):
    run = neighbourhood.server.get(f"/v1/runs/{neighbourhood.run['id']}")
    return run["sandbox"]["limits"]["memory_mb"] == "cgroup"


def test_doctor_finds_that_the_sandbox_holds(box):
    done = box.cli("doctor", "--config", box.directory / "config.json", "--data", box.data)
    assert done.returncode == 0, done.stdout + done.stderr
    for probe in ("network", "endless loop", "large output", "dependency", "private files"):
        assert re.search(rf"^ok +{probe} ", done.stdout, re.MULTILINE), done.stdout


def test_the_hosts_network_is_out_of_reach(box):
    code = """
        import socket
        with socket.socket() as client:
            refusal = client.connect_ex(("127.0.0.1", port))
        [refusal, open("/proc/net/route").readlines()[1:]]
    """
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert answer(box, code, {"port": listener.getsockname()[1]}) == [errno.ECONNREFUSED, []]
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_nothing_of_the_servers_environment_is_visible(box):
    code = """
        import glob, os, socket
        seen = ""
        for path in glob.glob("/proc/[0-9]*/environ") + glob.glob("/proc/[0-9]*/cmdline"):
            try:
                seen += open(path, errors="replace").read()
            except PermissionError:
                pass
        [dict(os.environ), seen, socket.gethostname(), len(glob.glob("/proc/[0-9]*"))]
    """
    environment, seen, hostname, process_count = answer(box, code)
    wanted = {"HOME": "/workspace", "LANG": "C.UTF-8", "TZ": "UTC", "PYTHONHASHSEED": "0"}
    assert wanted.items() <= environment.items()
    assert "PYTHONHASHSEED=0" in seen
    for private in (SECRET, KEY, str(box.directory)):
        assert private not in seen + str(environment)
    assert hostname == "sandbox"
    assert process_count <= 3


def test_host_files_are_absent_and_the_rest_is_read_only(box):
    hidden = [str(box.data), __file__, "/var/run/docker.sock", "/run/docker.sock"]
    code = """
        import os
        def refused(path, mode):
            try:
                open(path, mode).close()
            except OSError:
                return True
            return False
        [[path for path in hidden if os.path.lexists(path)],
         [path for path in ("/etc/shadow", "/root/.profile") if not refused(path, "r")],
         [path for path in ("/", "/etc", "/usr/lib", "/var/tmp")
          if os.path.exists(path) and not os.statvfs(path).f_flag & os.ST_RDONLY],
         [path for path in ("/x", "/etc/hosts", "/dev/x", "/proc/1/mem") if not refused(path, "a")],
         [path for path in ("x", "/tmp/x", "/dev/shm/x", "/dev/null") if refused(path, "w")]]
    """
    assert answer(box, code, {"hidden": hidden}) == [[]] * 5


def test_a_large_output_keeps_its_head_and_tail(box):
    code = "print('first')\nfor _ in range(512): print('x' * 65535)\nprint('last')"
    run = box.script(code, policy={"output_kb": 16})
    (step,) = box.steps(run)
    assert step["stdout"].startswith("first\n") and step["stdout"].endswith("last\n")
    assert len(step["stdout"]) < 17 * 1024


def test_large_values_cross_in_both_directions(box):
    text = json.dumps(list(range(300_000)))
    assert answer(box, "final_answer(text[::-1])", {"text": text}) == text[::-1]


def test_a_missing_dependency_is_named(box):
    error = box.script("import absent_package")["error"]
    assert error["code"] == "missing_dependency" and "absent_package" in error["message"]


def test_code_has_no_privilege(box):
    code = """
        import os
        status = dict(line.split(":", 1) for line in open("/proc/self/status"))
        [os.getuid(), os.getgid(), {name: value.strip() for name, value in status.items()}]
    """
    uid, gid, status = answer(box, code)
    assert 0 not in (uid, gid)
    assert [int(status[name], 16) for name in ("CapEff", "CapPrm", "CapBnd")] == [0, 0, 0]
    assert (status["NoNewPrivs"], status["Seccomp"]) == ("1", "2")


def test_dangerous_system_calls_are_filtered(box):
    # With these arguments each call does nothing, and without the filter none gives ENOSYS.
    code = """
        import ctypes, socket, termios
        libc = ctypes.CDLL(None, use_errno=True)
        def attempt(function, *arguments):
            ctypes.set_errno(0)
            getattr(libc, function)(*map(ctypes.c_long, arguments))
            return ctypes.get_errno()
        named = {name: attempt(name, -1, 0, 0, 0, 0)
                 for name in ("ptrace", "mount", "umount2", "unshare", "setns", "chroot")}
        numbered = {name: attempt("syscall", number, -1, 0, 0, 0, 0)
                    for name, number in numbers.items()}
        named | numbered | {
            # What a template may do. A thread needs more flags, so this clone makes none.
            "template's clone": attempt("syscall", numbers["clone"], 0x30010000, 0, 0, 0, 0),
            "template's unshare": attempt("unshare", 0x4E020000),
            "capset": attempt("capset", -1, 0),
            "SIOCSIFFLAGS": attempt("ioctl", -1, 0x8914, 0),
            "packet": attempt("socket", socket.AF_PACKET, -1, 0),
            "vsock": attempt("socket", socket.AF_VSOCK, -1, 0),
            "TIOCSTI": attempt("ioctl", -1, termios.TIOCSTI, 0),
            "TIOCSTI, wide": attempt("ioctl", -1, termios.TIOCSTI | 1 << 32, 0)}
    """
    names = ("clone", "bpf", "keyctl", "perf_event_open", "userfaultfd")
    by_machine = {"x86_64": (56, 321, 250, 298, 323), "aarch64": (220, 280, 219, 241, 282)}
    numbers = dict(zip(names, by_machine[platform.machine()], strict=True))
    numbers |= {"io_uring_setup": 425, "clone3": 435, "pidfd_getfd": 438}
    results = answer(box, code, {"numbers": numbers})
    assert len(results) == 22
    # Docker 20.10 gives EPERM where it is the arguments that the filter refuses.
    by_arguments = ("packet", "vsock", "TIOCSTI", "TIOCSTI, wide", "SIOCSIFFLAGS")
    for name in ("clone", "template's clone", *by_arguments):
        assert results.pop(name) in (errno.ENOSYS, errno.EPERM), name
    assert results == dict.fromkeys(results, errno.ENOSYS)


def test_code_can_neither_hold_up_nor_watch_the_use_of_a_file(box):
    # Sandboxes share files that their user owns, and a lease would stall every other's open().
    code = """
        import fcntl, os
        def attempt(fd, command, argument):
            try:
                fcntl.fcntl(fd, command, argument)
            except OSError as error:
                return error.errno
        own, folder = os.open("own", os.O_CREAT), os.open(".", os.O_RDONLY)
        [attempt(own, fcntl.F_SETLEASE, fcntl.F_WRLCK),
         attempt(folder, fcntl.F_NOTIFY, fcntl.DN_ACCESS),
         attempt(own, fcntl.F_DUPFD_CLOEXEC, 0),
         attempt(os.pipe()[0], fcntl.F_SETPIPE_SZ, 4096),
         fcntl.lockf(own, fcntl.LOCK_SH)]
    """
    lease, watch, *ordinary = answer(box, code)
    assert {lease, watch} <= {errno.ENOSYS, errno.EPERM}
    assert ordinary == [None] * 3


def test_ordinary_programs_work(box):
    code = """
        import asyncio, getpass, multiprocessing, os, shutil, sqlite3, subprocess, sys, threading
        with multiprocessing.Pool(2) as pool:
            mapped = pool.map(abs, [-1, -2])
        barrier = threading.Barrier(33)
        for _ in range(32):
            threading.Thread(target=barrier.wait).start()
        barrier.wait()
        async def talk():
            server = await asyncio.start_server(lambda _, out: out.write(b"hi"), "localhost", 8000)
            reader, writer = await asyncio.open_connection("localhost", 8000)
            return (await reader.readexactly(2)).decode()
        sqlite3.connect("a.db").execute("create table t(x)")
        shutil.copy2("a.db", "/tmp/b.db")
        os.openpty()
        shell = f"cp a.db c.db && tar cz c.db | tar tz | awk 1 && {sys.executable} -c 'print(3)'"
        printed = subprocess.check_output(shell, shell=True, text=True)
        [mapped, asyncio.run(talk()), printed, getpass.getuser()]
    """
    assert answer(box, code) == [[1, 2], "hi", "c.db\n3\n", "agent"]


def test_a_loop_that_ignores_signals_meets_the_wall_limit(box):
    assert failure(box, STUBBORN, step_wall_seconds=0.3) == "step_wall_limit"


def test_short_lived_children_count_towards_the_cpu_limit(box):
    code = """
        import os
        while True:
            if os.fork() == 0:
                sum(range(3_000_000))
                os._exit(0)
            os.wait()
    """
    assert failure(box, code, step_cpu_seconds=0.3) == "step_cpu_limit"


def test_each_step_has_its_own_processor_time_and_sleep_is_free(box):
    burn = "import os\nend = os.times().user + 0.3\nwhile os.times().user < end: sum(range(9999))"
    run = box.script(burn, burn, burn, "os.system('sleep 0.9')", policy={"step_cpu_seconds": 0.8})
    assert run["status"] == "succeeded", run["error"]


def test_a_huge_allocation_is_an_exception_that_keeps_the_state(box):
    code = """
        kept = bytearray(40 << 20)
        try:
            bytearray(256 << 20)
        except MemoryError:
            final_answer(len(kept))
    """
    assert answer(box, code, memory_mb=128) == 40 << 20


def test_creeping_growth_meets_the_memory_limit(box):
    code = "held = [b'x' * (1 << 20) for _ in range(200)]\nlen(held)"
    assert failure(box, code, memory_mb=64) == "memory_limit"


def test_memory_is_summed_over_processes(box, has_cgroup):
    if not has_cgroup:
        pytest.skip("only a cgroup limits the sum over processes")
    code = """
        import os, time
        for _ in range(4):
            if os.fork() == 0:
                held = b"x" * (30 << 20)
                break
        time.sleep(60)
    """
    assert failure(box, code, memory_mb=64) == "memory_limit"


def test_memory_outside_any_process_is_limited_or_refused(box, has_cgroup):
    # In one call: near its limit, a slow grower can lose its time to rereading Python's own pages.
    code = 'import os; os.write(os.memfd_create("hoard"), bytes(128 << 20))'
    wanted = "memory_limit" if has_cgroup else "exception"
    assert failure(box, code, memory_mb=64) == wanted


def test_max_processes_is_what_the_code_gets(box):
    code = """
        import os, signal
        count = 1
        try:
            while count < 30:
                if os.fork() == 0:
                    signal.pause()
                count += 1
        except BlockingIOError:
            pass
        count
    """
    assert answer(box, code, max_processes=8) == 8
    code = "import subprocess\n[subprocess.Popen(['sleep', '60']) for _ in range(30)]"
    assert failure(box, code, max_processes=1) == "process_limit"


def test_each_writable_directory_is_sized(box):
    code = """
        import os
        def fill(directory):
            try:
                with open(directory + "/big", "wb") as file:
                    file.write(bytes(8 << 20))
            except OSError:
                return os.path.getsize(directory + "/big")
            finally:
                os.remove(directory + "/big")
        [fill(directory) for directory in writable]
    """
    assert answer(box, code, {"writable": WRITABLE}, workspace_mb=4) == [4 << 20] * len(WRITABLE)
    code = "open('big', 'wb').write(bytes(8 << 20))"
    assert failure(box, code, workspace_mb=4) == "workspace_limit"


def test_a_file_that_is_too_large_is_the_workspace_limit(box):
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (1024, 1024))
        open("big", "wb").write(bytes(1 << 20))
    """
    assert failure(box, code) == "workspace_limit"


def test_a_run_sees_nothing_of_an_earlier_run_or_of_its_neighbour(box):
    leave = """
        import builtins, os, subprocess
        for directory in ("/workspace", "/tmp", "/dev/shm"):
            open(directory + "/residue", "w").close()
        builtins.residue = os.environ["RESIDUE"] = "1"
        subprocess.Popen(["sleep", "60"], start_new_session=True).pid
    """
    look = """
        import builtins, glob, os
        names = [open(path).read() for path in glob.glob("/proc/[0-9]*/comm")]
        [os.listdir("/workspace") + os.listdir("/tmp") + os.listdir("/dev/shm"),
         hasattr(builtins, "residue"), "RESIDUE" in os.environ, "sleep\\n" in names]
    """
    answer(box, leave)
    for _ in range(2):
        assert answer(box, look) == [[], False, False, False]


@pytest.mark.parametrize(
    ("code", "wanted"),
    [
        ("import os; os._exit(3)", "worker_died"),
        ("import ctypes; ctypes.string_at(0)", "worker_died"),
        (FORGE + r"forge(b'\xff garbage')", "worker_protocol"),
        (FORGE + "forge(b'[' * 100000)", "worker_protocol"),
        (FORGE + """forge(b'{"type": "hello"}')""", "worker_protocol"),
        (FORGE + """forge(b'{"type": "compiled"}')""", "worker_protocol"),
        (FORGE + "forge(b'{}' + b' ' * (17 << 20))", "worker_protocol"),
    ],
    ids=["exit", "crash", "garbage", "deep", "out-of-turn", "bytecode", "oversized"],
)
def test_a_broken_worker_harms_only_its_own_run(box, code, wanted):
    assert failure(box, code) == wanted
