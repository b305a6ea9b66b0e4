"""What code in a sandbox cannot do. Tests that take `box` hold for every kind of sandbox."""

import errno
import functools
import os
import platform
import re
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path
from textwrap import dedent

import pytest

from tests.support import server as support
from tests.support.server import KEY, Server, eventually

SANDBOXES = {
    "bubblewrap": {"backend": "bubblewrap"},
    "bubblewrap-rlimits": {"backend": "bubblewrap", "cgroup": False},
}
SECRET = "a-secret-of-the-server"
NOBODY = 65534
STUBBORN = """
import signal
for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
    signal.signal(number, signal.SIG_IGN)
while True:
    pass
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


@pytest.fixture(scope="module", params=SANDBOXES)
def box(request, tmp_path_factory):
    config = {"sandbox": SANDBOXES[request.param]}
    server = Server(tmp_path_factory.mktemp("box"), config, {"SERVER_SECRET": SECRET}).start()
    yield server
    server.stop()


def answer(server, code, variables=None, **policy):
    run = server.run(script=[dedent(code)], variables=variables or {}, agent={"policy": policy})
    assert run["status"] == "succeeded", run["error"]
    return run["answer"]


def failure(server, code, **policy):
    run = server.script(dedent(code), policy=policy)
    assert run["status"] == "failed", run["answer"]
    return run["error"]["code"]


def limits(server):
    return server.script("1")["sandbox"]["limits"]


def need_cgroup(server):
    if limits(server)["memory_mb"] != "cgroup":
        pytest.skip("only a cgroup limits the sum over processes")


def processes():
    """The fields of each process's stat file that follow its name, by pid."""
    found = {}
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            found[int(entry.name)] = (entry / "stat").read_text().rpartition(")")[2].split()
        except OSError:
            continue
    return found


def descendants(pid):
    table, found = processes(), {pid}
    while more := {child for child, stat in table.items() if int(stat[1]) in found} - found:
        found |= more
    return found - {pid}


def living():
    return {pid: stat for pid, stat in processes().items() if stat[0] != "Z"}


def cgroups_of(pid):
    name = re.compile(rf"reprise-[0-9a-f]{{16}}-{pid}-\d+")
    return [path for path, _, _ in os.walk("/sys/fs/cgroup") if name.fullmatch(Path(path).name)]


def await_sleepers(server, seconds, count):
    """Waits until the server's sandboxes hold `count` processes of `sleep SECONDS`."""

    def sleeps(pid):
        try:
            return Path(f"/proc/{pid}/cmdline").read_text() == f"sleep\0{seconds}\0"
        except OSError:
            return False

    eventually(lambda: sum(map(sleeps, descendants(server.process.pid))) == count)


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
    hidden = [str(box.data), __file__, "/etc/shadow", "/root", "/usr/local/etc", "/usr/src"]
    code = """
        import os
        def write(path):
            try:
                open(path, "w").close()
            except OSError as error:
                return error.errno
        [[path for path in hidden if os.path.lexists(path)],
         [write(path) for path in ("/x", "/etc/passwd", "/usr/lib/x", "/dev/x")],
         write("/proc/1/mem") is not None,
         [write(path) for path in ("x", "/tmp/x", "/dev/shm/x", "/dev/null")]]
    """
    assert answer(box, code, {"hidden": hidden}) == [[], [errno.EROFS] * 4, True, [None] * 4]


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
    assert results == dict.fromkeys(results, errno.ENOSYS)
    assert len(results) == 18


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


def test_a_loop_that_ignores_signals_meets_the_cpu_limit(box):
    assert failure(box, STUBBORN, step_cpu_seconds=0.3) == "step_cpu_limit"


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
    assert failure(box, "bytearray(256 << 20)", memory_mb=128) == "memory_limit"


def test_creeping_growth_meets_the_memory_limit(box):
    code = "held = [b'x' * (1 << 20) for _ in range(200)]\nlen(held)"
    assert failure(box, code, memory_mb=64) == "memory_limit"


def test_memory_is_summed_over_processes(box):
    need_cgroup(box)
    code = """
        import os, time
        for _ in range(4):
            if os.fork() == 0:
                held = b"x" * (30 << 20)
                break
        time.sleep(60)
    """
    assert failure(box, code, memory_mb=64) == "memory_limit"


def test_memory_outside_any_process_is_limited_or_refused(box):
    code = """
        import os
        file = os.memfd_create("hoard")
        for _ in range(128):
            os.write(file, bytes(1 << 20))
    """
    wanted = "memory_limit" if limits(box)["memory_mb"] == "cgroup" else "exception"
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
    assert failure(box, code, max_processes=8) == "process_limit"


def test_one_sandboxs_processes_do_not_count_against_another(box):
    crowd = """
        import subprocess, time
        children = [subprocess.Popen(["sleep", "61"]) for _ in range(20)]
        time.sleep(60)
    """
    run = box.submit(script=[dedent(crowd)])
    await_sleepers(box, 61, 20)
    assert answer(box, "import os\nos.system('true')", max_processes=3) == 0
    assert box.cancel(run)["status"] == "cancelled"


@pytest.mark.parametrize("directory", ["/workspace", "/tmp", "/dev/shm"])
def test_each_writable_directory_is_sized(box, directory):
    code = f"open('{directory}/big', 'wb').write(bytes(8 << 20))"
    assert failure(box, code, workspace_mb=4) == "workspace_limit"


def test_a_run_leaves_nothing_for_the_next(box):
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
    for _ in range(3):
        assert answer(box, look) == [[], False, False, False]


@pytest.mark.parametrize(
    ("code", "wanted"),
    [
        ("import os; os._exit(3)", "worker_died"),
        ("import ctypes; ctypes.string_at(0)", "worker_died"),
        ("import os, time; os.kill(os.getppid(), 9); time.sleep(60)", "worker_died"),
        (FORGE + r"forge(b'\xff garbage')", "worker_protocol"),
        (FORGE + "forge(b'[1]')", "worker_protocol"),
        (FORGE + "forge(b'[' * 100000)", "worker_protocol"),
        (FORGE + """forge(b'{"type": "hello"}')""", "worker_protocol"),
        (FORGE + "forge(b'{}' + b' ' * (17 << 20))", "worker_protocol"),
    ],
    ids=["exit", "crash", "supervisor", "garbage", "array", "deep", "out-of-turn", "oversized"],
)
def test_a_broken_worker_harms_only_its_own_run(box, code, wanted):
    script = ["import os; pid = os.getpid(); open('mine', 'w').close()", "os.listdir()"]
    neighbour = box.submit(script=script, agent={"policy": {"approval": "every_step"}})
    neighbour = box.decide(box.wait(neighbour), "approve")
    assert failure(box, code) == wanted
    assert box.decide(neighbour, "approve")["answer"] == ["mine"]


def test_the_run_says_how_limits_were_enforced(serve):
    assert limits(serve(sandbox={"cgroup": False})) == {
        "memory_mb": "rlimit",
        "max_processes": "rlimit",
        "workspace_mb": "tmpfs",
        "step_cpu_seconds": "proc",
    }


def test_finished_runs_leave_no_process_or_cgroup(serve):
    server = serve(sandbox={"warm_workers": 0})
    pid = server.process.pid
    answer(
        server, "import subprocess\nsubprocess.Popen(['sleep', '60'], start_new_session=True).pid"
    )
    assert failure(server, STUBBORN, step_wall_seconds=0.1) == "step_wall_limit"
    eventually(lambda: len(descendants(pid)) == 1 and not cgroups_of(pid))  # The guard stays.


def test_dead_warm_workers_are_replaced(serve):
    server = serve(sandbox={"warm_workers": 1})
    pid = server.process.pid
    whole = 5  # The guard, two of bwrap and two of Python.
    before = descendants(pid)
    assert len(before) == whole
    table = processes()
    (monitor,) = (p for p in before if int(table[p][1]) == pid and descendants(p))
    os.kill(monitor, signal.SIGKILL)
    eventually(lambda: len(now := descendants(pid)) == whole and len(now & before) == 1)
    assert answer(server, "1 + 1") == 2


def test_no_process_outlives_a_killed_server(serve):
    server = serve(sandbox={"warm_workers": 8})
    pid = server.process.pid
    server.submit(script=["import os; os.system('setsid sleep 600 &')\n" + STUBBORN])
    await_sleepers(server, 600, 1)
    for _ in range(4):
        server.submit(script=["1"])  # So that some sandboxes are half started.
    family = descendants(pid)
    (group,) = {stat[2] for stat in processes().values() if int(stat[1]) == pid}
    server.kill()
    eventually(lambda: not any(p in family or stat[2] == group for p, stat in living().items()))
    server.config["sandbox"] = {"warm_workers": 0}
    server.start()
    assert cgroups_of(pid) == []


def test_sandboxes_never_run_as_the_hosts_root(serve):
    server = serve(sandbox={"warm_workers": 1})
    table = processes()
    inside = [p for p in descendants(server.process.pid) if int(table[p][2]) != p or descendants(p)]
    assert len(inside) >= 3
    for pid in inside:
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        status = dict(line.split(":", 1) for line in lines)
        assert "0" not in (status["Uid"] + status["Gid"] + status["Groups"]).split()


@pytest.mark.skipif(os.geteuid() != 0, reason="every other test already runs without root")
def test_a_server_that_is_not_root(monkeypatch):
    with tempfile.TemporaryDirectory() as directory:
        os.chown(directory, NOBODY, NOBODY)
        monkeypatch.setattr(support, "BINARY", shutil.copy(support.BINARY, directory))
        popen = functools.partial(subprocess.Popen, user=NOBODY, group=NOBODY, extra_groups=[])
        monkeypatch.setattr(subprocess, "Popen", popen)
        server = Server(directory).start()
        try:
            assert "none" not in limits(server).values()
            assert answer(server, f"import os\nos.path.exists({directory!r})") is False
            assert failure(server, STUBBORN, step_cpu_seconds=0.2) == "step_cpu_limit"
            assert failure(server, "bytearray(256 << 20)", memory_mb=64) == "memory_limit"
        finally:
            server.stop()
