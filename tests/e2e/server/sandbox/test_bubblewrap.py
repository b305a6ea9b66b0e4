"""What is particular to the bubblewrap back end. See also test_sandbox.py."""

import functools
import os
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support import server as support
from tests.support.processes import descendants, processes
from tests.support.sandbox import STUBBORN, answer, failure, limits, until_forked
from tests.support.server import Server, eventually

pytestmark = pytest.mark.normal_build
NOBODY = 65534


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


def test_killing_the_supervisor_ends_the_run(server):
    assert (
        failure(server, "import os, time; os.kill(os.getppid(), 9); time.sleep(60)")
        == "worker_died"
    )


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
    # The guard stays, and the four processes of the sandbox that previews code.
    eventually(
        lambda: len(descendants(pid)) == 5 and len({*map(os.path.basename, cgroups_of(pid))}) <= 1
    )


def test_a_run_is_not_blamed_for_the_servers_lack_of_memory(serve):
    own = re.search(r":memory:(.*)", Path("/proc/self/cgroup").read_text())
    home = Path(f"/sys/fs/cgroup/memory{own[1]}") if own else None
    if not home or not os.access(home, os.W_OK):
        pytest.skip("needs a writable memory cgroup of version 1")
    small = Path(tempfile.mkdtemp(dir=home))
    try:
        (small / "cgroup.procs").write_text("0")
        server = serve(sandbox={"warm_workers": 0})
    finally:
        (home / "cgroup.procs").write_text("0")
    try:
        # Only its sandboxes stay under the limit, so the kernel cannot pick the server.
        (home / "cgroup.procs").write_text(str(server.process.pid))
        limit = int((small / "memory.usage_in_bytes").read_text()) + (160 << 20)
        (small / "memory.swappiness").write_text("0")
        (small / "memory.limit_in_bytes").write_text(str(limit))
        code = "import time\nx = b'x' * (80 << 20)\ntime.sleep(0.2)"
        runs = [server.submit(script=[code]) for _ in range(4)]
        assert [server.wait(run)["status"] for run in runs] == ["succeeded"] * 4
        run = server.submit(script=["final_answer(len(b'x' * (400 << 20)))"])
        error = server.wait(run)["error"]
        assert error["code"] == "sandbox_lost" and "server ran out of memory" in error["message"]
    finally:
        server.stop()
        eventually(lambda: not (small / "cgroup.procs").read_text())
        small.rmdir()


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
            until_forked(server)
            assert "none" not in limits(server).values()
            assert answer(server, f"import os\nos.path.exists({directory!r})") is False
            assert failure(server, STUBBORN, step_cpu_seconds=0.2) == "step_cpu_limit"
            assert failure(server, "bytearray(256 << 20)", memory_mb=64) == "memory_limit"
        finally:
            server.stop()
