"""Sandboxes that are forked from a template. test_sandbox.py makes its attempts in them too."""

import os
import re
import signal
import subprocess
from pathlib import Path
from textwrap import dedent

import pytest

from tests.support.durability import Gate, answer
from tests.support.processes import descendants, processes
from tests.support.sandbox import until_forked
from tests.support.server import BINARY, PATIENCE, clean_environment, eventually
from tests.support.services import block

FACTS = """
import os, socket, sys
def text(path):
    return open(path).read()
def status(pid):
    names = "Umask Uid Gid Groups Cap NoNewPrivs SigBlk SigIgn Threads".split()
    return [line for line in open(f"/proc/{pid}/status") if line.startswith((*names, "Seccomp:"))]
def mounts():
    seen = {}
    for fields in map(str.split, open("/proc/self/mountinfo")):
        seen[fields[4]] = fields[5], fields[fields.index("-") + 1], os.statvfs(fields[4]).f_blocks
    return seen
def descriptors(pid):
    paths = [f"/proc/{pid}/fd/{fd}" for fd in os.listdir(f"/proc/{pid}/fd")]
    return sorted(os.readlink(path).split(":")[0] for path in paths if os.path.lexists(path))
final_answer({
    "others": [*{int(n) for n in os.listdir("/proc") if n.isdigit()} - {1, os.getppid()}],
    "status": [status(os.getppid()), status("self")],
    "limits": [line for line in open("/proc/self/limits") if "processes" not in line],
    "mounts": mounts(),
    "modes": {path: os.stat(path).st_mode for path in mounts()},
    "descriptors": [descriptors(os.getppid()), descriptors("self")],
    "environment": dict(os.environ),
    "cgroups": sorted({line.split(":")[2] for line in open("/proc/self/cgroup")}),
    "network": [socket.gethostname(), socket.if_nameindex(), text("/proc/net/route")],
    "python": [os.getcwd(), sys.path, hash("text"), list({"a", "b", "c"}), sys.getrecursionlimit()],
})
"""
NAMESPACES = """
import os
names = ("user", "pid", "mnt", "net", "ipc", "uts", "cgroup")
own = [os.readlink(f"/proc/self/ns/{name}") for name in names]
own += [os.stat(path).st_dev for path in ("/proc", "/dev/pts", "/dev/shm", "/tmp", "/workspace",
                                          "/inputs", "/outputs")]
"""
# It is given the halves of each marker, so that only another run can have put one together.
SEARCH = """
import ctypes, os, random, re, ssl
def is_in_memory(first, second):
    pattern = re.compile(re.escape(first.encode()) + b"(?=" + re.escape(second.encode()) + b")")
    return any(map(pattern.search, areas))
def copy(span):
    start, end = (int(part, 16) for part in span.split("-"))
    try:
        return os.pread(memory, end - start, start)
    except OSError:
        return b""  # It has been freed since it was listed.
own = "".join(halves[0]).encode()
memory = os.open("/proc/self/mem", os.O_RDONLY)
maps = map(str.split, open("/proc/self/maps").readlines())
areas = [copy(fields[0]) for fields in maps if fields[1] == "rw-p"]
final_answer({
    "found": [is_in_memory(*pair) for pair in halves],
    "files": [n for d in ("/workspace", "/tmp", "/dev/shm", "/outputs") for n in os.listdir(d)],
    "random": [random.random(), os.urandom(8).hex(), ssl.RAND_bytes(8).hex()],
    "layout": ctypes.cast(ctypes.pythonapi.getpid, ctypes.c_void_p).value,
})
"""
LAYOUT = "import ctypes\nctypes.cast(ctypes.pythonapi.getpid, ctypes.c_void_p).value"
UNUSUAL = {"memory_mb": 200, "step_wall_seconds": 600}


def forked(run):
    assert run["sandbox"]["forked"]
    return answer(run)


def jails(server):
    """The keeper of each template's jail, which is its process 1."""

    def is_monitor(pid):
        try:
            return "--as-pid-1" in Path(f"/proc/{pid}/cmdline").read_text().split("\0")
        except OSError:
            return False

    table = processes()
    ours = {p for p, stat in table.items() if int(stat[1]) == server.process.pid and is_monitor(p)}
    return [pid for pid, stat in table.items() if int(stat[1]) in ours]


def only_child(parent):
    (child,) = (pid for pid, stat in processes().items() if int(stat[1]) == parent)
    return child


def template_of(server):
    (keeper,) = jails(server)
    return only_child(keeper)


def is_gone(pid):
    return processes().get(pid, "Z")[0] == "Z"


def hold(server, model, first, last):
    """A run that has done one step in a forked sandbox, and the gate before its last."""
    gate = Gate.saying(block(last))
    run = server.submit(task=model.task(block(first), gate))
    gate.wait()
    assert eventually(lambda: server.get(f"/v1/runs/{run['id']}").get("sandbox"))["forked"]
    return run, gate


def without_spares(serve):
    """A server that has a template, and forks it only for a run that is waiting."""
    server = serve(sandbox={"warm_workers": 1, "extra_warm_workers": 0})
    eventually(lambda: server.script("1", policy=UNUSUAL)["sandbox"]["forked"])
    return server


@pytest.mark.parametrize("cgroup", [True, False], ids=["cgroup", "rlimits"])
def test_a_forked_sandbox_is_like_a_fresh_one(serve, cgroup):
    server = until_forked(serve(sandbox={"cgroup": cgroup}))
    limits = {"memory_mb": 200, "max_processes": 9, "workspace_mb": 7}
    fresh = server.script(FACTS, policy=limits | {"fresh_interpreter": True})
    child = server.script(FACTS, policy=limits)
    assert fresh["sandbox"] == child["sandbox"] | {"forked": False}
    facts = [answer(fresh), forked(child)]
    for found in facts:  # Only the sizes of the writable mounts are the sandbox's own.
        found["mounts"] = {k: v[: 3 if "rw" in v[0] else 2] for k, v in found["mounts"].items()}
        found["descriptors"][0].remove("/dev/null" if found is facts[1] else "pipe")  # Its errors.
    assert facts[1] == facts[0]
    code = "open('/proc/sys/user/max_user_namespaces').read()"
    assert forked(server.script(code)) == "0\n"


def test_a_child_finds_nothing_of_an_earlier_one_or_of_another_project(serve):
    server = serve(projects={"other": {}})

    def run(project, code, **variables):
        body = {"script": [code], "variables": variables}
        path = f"/v1/runs?wait={PATIENCE}"
        return server.request("POST", path, body, {"Reprise-Project": project}).json

    leave = """
        kept = [open(f"{folder}/left", "w") for folder in ("/workspace", "/tmp", "/dev/shm")]
        sum(file.write(marker) for file in kept)
    """
    markers = [os.urandom(12).hex() for _ in range(3)]
    for project, marker in zip(("default", "other"), markers[1:], strict=True):
        eventually(lambda p=project, m=marker: run(p, dedent(leave), marker=m)["sandbox"]["forked"])
    halves = [[marker[:12], marker[12:]] for marker in markers]
    # More than the pools hold, so that some are forked after those runs.
    found = {
        project: [forked(run(project, SEARCH, halves=halves)) for _ in range(4)]
        for project in ("default", "other")
    }
    every = found["default"] + found["other"]
    assert all((it["found"], it["files"]) == ([True, False, False], []) for it in every), every
    assert len({number for it in every for number in it["random"]}) == 3 * len(every)
    (ours,), (theirs,) = ({it["layout"] for it in runs} for runs in found.values())
    assert ours != theirs


def test_a_child_reaches_neither_its_template_nor_a_sibling(serve, model):
    server = until_forked(serve())
    template = template_of(server)
    sibling, gate = hold(server, model, NAMESPACES, "final_answer(own)")
    own = forked(server.script(NAMESPACES + "own"))
    names = ("user", "pid", "mnt", "net", "ipc", "uts", "cgroup")
    assert not {os.readlink(f"/proc/{template}/ns/{name}") for name in names} & set(own)
    server.script("import os, signal\nos.kill(-1, signal.SIGKILL)")
    gate.open()
    assert not set(answer(server.wait(sibling))) & set(own)
    assert template_of(server) == template

    def lines(name):
        return Path(f"/proc/{template}/{name}").read_text().splitlines()

    status = dict(line.split(":\t") for line in lines("status"))
    assert [int(status[name], 16) for name in ("CapEff", "CapPrm", "CapBnd")] == [0, 0, 0]
    assert (status["NoNewPrivs"], status["Seccomp"]) == ("1", "2")
    assert "0" not in (status["Uid"] + status["Gid"]).split()
    mounts = [line.split() for line in lines("mountinfo")]
    writable = {fields[4] for fields in mounts if "rw" in fields[5].split(",")}
    assert {path for path in writable if not path.startswith("/dev/")} == {"/proc"}
    eventually(lambda: sorted(os.listdir(f"/proc/{template}/fd")) == ["0", "1", "2"])


def test_a_child_outlives_its_template_but_not_the_server(serve, model):
    server = until_forked(serve())
    first, gate = hold(server, model, "x = 42", "final_answer(x)")
    hold(server, model, "import os\nos.system('setsid sleep 600 &')", "1")
    template = template_of(server)
    os.kill(template, signal.SIGKILL)
    eventually(lambda: "a template was lost" in server.log)
    gate.open()
    run = server.wait(first)
    assert forked(run) == 42 and "resumed" not in run
    eventually(lambda: len(jails(server)) == 2 or not server.script("1"))

    family = descendants(server.process.pid)
    server.kill()
    eventually(lambda: all(map(is_gone, family)))


def test_a_run_is_resumed_if_its_templates_whole_jail_is_killed(serve):
    server = until_forked(serve())
    code = "import signal\nlookup(key=1)\nsignal.pause()"
    agent = {"tools": ["lookup"], "policy": {"step_wall_seconds": 600}}
    run = server.submit(script=["x = 1", code], agent=agent)
    eventually(lambda: server.calls(run))
    (keeper,) = jails(server)
    os.kill(keeper, signal.SIGKILL)
    eventually(lambda: any(event["type"] == "sandbox.lost" for event in server.events(run)))
    assert server.get(f"/v1/runs/{run['id']}")["status"] in ("queued", "running")


def test_the_death_of_a_templates_last_child_is_not_taken_for_the_loss_of_its_jail(serve):
    server = without_spares(serve)
    (keeper,) = jails(server)
    template = only_child(keeper)
    eventually(lambda: not descendants(template))
    code = "import signal\nlookup(key=1)\nsignal.pause()"
    run = server.submit(script=[code], agent={"tools": ["lookup"], "policy": UNUSUAL})
    eventually(lambda: server.calls(run))
    child = only_child(template)
    os.kill(template, signal.SIGKILL)
    eventually(lambda: "a template was lost" in server.log)
    server.process.send_signal(signal.SIGSTOP)  # It looks only when the jail has emptied.
    try:
        os.kill(child, signal.SIGKILL)
        eventually(lambda: child not in processes())
    finally:
        server.process.send_signal(signal.SIGCONT)
    eventually(lambda: keeper not in processes())
    assert server.wait(run)["error"]["code"] == "worker_died"
    assert not any(event["type"] == "sandbox.lost" for event in server.events(run))


def test_no_sandbox_is_forked_without_the_ways_into_its_cgroup(serve):
    server = without_spares(serve)
    if server.script("1", policy=UNUSUAL)["sandbox"]["limits"]["memory_mb"] != "cgroup":
        pytest.skip("there is no cgroup")
    template = template_of(server)
    owner = os.stat(f"/proc/{template}")
    # The kernel then delivers the new stream, and drops the other descriptors.
    command = ["prlimit", f"--pid={template}", "--nofile=4"]
    subprocess.run(command, user=owner.st_uid, group=owner.st_gid, check=True)
    run = server.script("1", policy=UNUSUAL)
    assert (answer(run), run["sandbox"]["forked"]) == (1, False)
    assert "descriptors did not arrive" in server.log


def test_templates_are_replaced_and_go_when_idle(serve):
    server = serve(sandbox={"warm_seconds": 1, "warm_workers": 1})
    layouts = set()

    def has_seen_two():
        runs = [server.submit(script=[LAYOUT]) for _ in range(3)]
        layouts.update(run["answer"] for run in map(server.wait, runs) if run["sandbox"]["forked"])
        return len(layouts) > 1

    eventually(has_seen_two)
    eventually(lambda: not jails(server))


def test_a_ceiling_can_require_fresh_interpreters(serve):
    server = serve(policy_ceiling={"fresh_interpreter": True})
    assert not any(server.script("1")["sandbox"]["forked"] for _ in range(4))
    assert not jails(server)
    request = {"script": ["1"], "agent": {"policy": {"fresh_interpreter": False}}}
    assert server.post("/v1/runs", request, 400)["code"] == "policy_exceeds_ceiling"


@pytest.mark.skipif(os.geteuid() != 0, reason="nesting process namespaces needs root")
def test_a_host_that_cannot_fork_starts_fresh_sandboxes_and_says_so(tmp_path):
    # Process namespaces nest only so deep. This leaves room for a jail, but for none inside it.
    descend = tmp_path / "descend"
    descend.write_text(
        "unshare -pf unshare -pf true 2>/dev/null &&"
        ' exec unshare -pf --mount-proc sh "$0" "$@"\nexec "$@"'
    )
    done = subprocess.run(
        ["sh", descend, BINARY, "doctor", "--data", tmp_path / "data"],
        env=clean_environment(HOME=str(tmp_path)),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"^warn +forking .* fresh interpreter: .*No space left", done.stdout, re.M)
    assert re.search(r"^ok +private files", done.stdout, re.M)
