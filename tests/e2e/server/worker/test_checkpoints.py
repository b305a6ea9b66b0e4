"""What a checkpoint stores, and that one which goes wrong only moves its run on to the next way."""

import base64
import hashlib
import json
import re

from tests.support.blobs import change_blob, read_blob
from tests.support.durability import (
    TOOLS,
    UNRECORDED,
    crash,
    events,
    reason,
    saved_steps,
)
from tests.support.rows import sql
from tests.support.server import eventually

AGENT = {"tools": TOOLS}


def begin(server, *steps, **agent):
    """An interactive run that waits after these steps, each of which has been saved."""
    run = server.run(interactive=True, agent=AGENT | agent)
    for code in steps:
        run = step(server, run, code)
        eventually(lambda run=run: run["step_count"] in saved_steps(server, run))
    return run


def step(server, run, code):
    run = server.decide(server.wait(run), "run", code=code)
    assert reason(run) == "next_step"
    return run


def resume(server, run, code):
    """The code's result, and how its run was resumed."""
    run = step(server, run, code)
    if (server.steps(run)[-1]["error"] or {}).get("code") == "state_changed":
        run = step(server, run, code)
    last = server.steps(run)[-1]
    assert last["error"] is None, (last["error"], events(server, run, "resume.failed"))
    return last["result"], run.get("resumed")


def stored_bytes(server, checkpoint):
    parts = (read_blob(server, part["digest"]) for part in checkpoint["parts"])
    return base64.b64decode(checkpoint["index"]) + b"".join(parts)


def test_a_small_state_needs_no_part_and_what_has_not_changed_is_stored_once(server):
    large = "import os\ndata = os.urandom(6 << 20)\nopen('file', 'wb').write(os.urandom(5 << 20))"
    run = begin(server, "import json\nn = 1\nopen('note', 'w').write('x')", large, "n = {2}")
    saved = saved_steps(server, run)
    assert (saved[1]["parts"], saved[1]["complete"]) == ([], True)
    earlier = {part["digest"] for part in saved[2]["parts"]}
    assert saved[3]["bytes"] > 11 << 20
    assert sum(part["size"] for part in saved[3]["parts"] if part["digest"] not in earlier) < 4096
    crash(server)
    result, resumed = resume(server, run, "[len(data), os.path.getsize('file'), n]")
    assert (result, resumed["steps_run"]) == ([6 << 20, 5 << 20, [2]], 0)


def test_the_globals_of_a_module_are_saved_by_its_name(server):
    run = begin(server, "import io, json\nheld = [{'__name__': 'json'}, vars(json), vars(io._io)]")
    crash(server)
    result, resumed = resume(server, run, "held[0], held[1] is vars(json), held[2] is vars(io._io)")
    assert (result, resumed["steps_run"]) == ([{"__name__": "json"}, True, True], 0)


def test_the_next_step_finds_nothing_of_the_process_that_saved(server):
    run = begin(server, "import os\nx = {1}", "os.waitpid(-1, os.WNOHANG)")
    assert server.steps(run)[1]["error"]["type"] == "ChildProcessError"
    run = step(server, run, "import signal\nsignal.signal(signal.SIGCHLD, lambda *_: 1 / 0) and 0")
    assert resume(server, run, "x") == ([1], None)


def test_saving_has_no_side_effect_and_holds_nothing_of_the_door(serve, tools):
    host = tools.url.removeprefix("http://")
    server = serve(policy_ceiling={"allow_hosts": [host]})
    code = f"""
import os, subprocess, time, urllib.request
urllib.request.urlopen('{tools.url}/lookup', b'1').read()
touched = []
class Trap:
    def __init__(self, action): self.action = action
    def __reduce__(self):
        touched.append(1)
        print('saving')
        self.action()
        return int, ()
class LateTrap(Trap):
    def __reduce__(self): return self.action, ()
def post(): urllib.request.urlopen('{tools.url}/charge', b'1', timeout=1)
def only_when_restored():
    if 'unsaved' not in globals(): post()
calls, posts = Trap(lambda: charge(1)), Trap(post)
starts = Trap(lambda: subprocess.run(['curl', '-d', '1', '{tools.url}/charge']))
writes, exits = Trap(lambda: open('trap', 'w')), Trap(exit)
hangs = Trap(lambda: time.sleep(600))
loads = LateTrap(lambda: charge(2))
sound, tool = {UNRECORDED}, charge
sound
"""
    policy = {"allow_hosts": [host]}
    run = begin(server, code, "[touched, os.listdir()]", policy=policy)
    first, second = server.steps(run)
    assert (second["result"], second["stdout"]) == ([[], []], "")
    checkpoint = saved_steps(server, run)[2]
    assert not checkpoint["complete"]
    stored = stored_bytes(server, checkpoint)
    assert first["result"].encode() in stored
    assert b"31280" not in stored and b"reprise-authority" not in stored

    late = "late, unsaved = LateTrap(only_when_restored), 1"
    other = begin(server, code.split("calls, posts")[0] + late, policy=policy)
    crash(server)
    result, resumed = resume(server, run, "[sound, tool is charge, isinstance(hangs, Trap)]")
    assert (result, resumed["lost"]) == ([first["result"], True, True], [])
    resume(server, other, "1")
    assert tools.received("charge") == []


FAULTS = {
    "dies": "import os\nclass A:\n    def __reduce__(self): os._exit(1)\na = A()",
    "hangs in C": "class A:\n    def __reduce__(self): sum(range(10**12))\na = A()",
    "too much memory": "class A:\n    def __reduce__(self): return len, (b'x' * 10**9,)\na = A()",
    "too large": "import os, pickle\ndata = memoryview(os.urandom(3 << 20))\n"
    "a = [pickle.PickleBuffer(data[n:]) for n in range(60)]",
    "no descriptors": "from resource import *\nsetrlimit(RLIMIT_NOFILE, (9, 9))\na = {1}",
}


def test_a_checkpoint_that_fails_is_only_missing(server):
    policy = {"memory_mb": 128, "workspace_mb": 16}
    runs = [begin(server, f"x = {UNRECORDED}\nx", policy=policy) for _ in FAULTS]
    runs = [step(server, run, code) for run, code in zip(runs, FAULTS.values(), strict=True)]
    for run in runs:
        assert resume(server, run, "'a' in dir()") == (True, None)
    assert re.search("step 2 has no checkpoint: .*took the checkpoint died", server.log)
    crash(server)
    for run in runs:
        result, resumed = resume(server, run, "[x, 'a' in dir()]")
        assert result == [server.steps(run)[0]["result"], True]
        assert (resumed["checkpoint_step"], resumed["steps_run"]) == (1, 2)
        assert (resumed["lost"], resumed["changed"]) == ([], [])


def rewrite(server, checkpoint, **changes):
    """With a hash that fits, so that it is the worker that has to notice."""
    text = json.dumps(checkpoint | changes)
    digest = hashlib.sha256(text.encode()).hexdigest()
    change = "UPDATE checkpoints SET data = ?, hash = ? WHERE data = ?"
    for (data,) in sql(server, "SELECT data FROM checkpoints"):
        if json.loads(data)["index"] == checkpoint["index"]:
            sql(server, change, text, digest, data)


def keep_only_first_checkpoint(server):
    for (data,) in sql(server, "SELECT data FROM checkpoints"):
        if json.loads(data)["step"] > 1:
            sql(server, "DELETE FROM checkpoints WHERE data = ?", data)


def change_part(server, checkpoint, content):
    change_blob(server, checkpoint["parts"][0]["digest"], content)


def flip(text):
    return text[:40] + ("B" if text[40] == "A" else "A") + text[41:]


DAMAGES = {
    "index cut short": lambda server, saved: rewrite(server, saved, index=saved["index"][:40]),
    "index changed": lambda server, saved: rewrite(server, saved, index=flip(saved["index"])),
    "part unlisted": lambda server, saved: rewrite(server, saved, parts=[]),
    "part missing": lambda server, saved: change_part(server, saved, None),
    "part cut short": lambda server, saved: change_part(server, saved, b"x"),
    "part changed": lambda server, saved: change_part(
        server, saved, bytes(saved["parts"][0]["size"])
    ),
}


def test_a_damaged_checkpoint_is_not_used_and_harms_no_other_run(server, tools):
    code = "import os\ndata = os.urandom(200_000)\ncharge(len(data))\nhash(data)"
    *runs, neighbour = (begin(server, code) for _ in range(len(DAMAGES) + 1))
    server.kill()
    for run, damage in zip(runs, DAMAGES.values(), strict=True):
        damage(server, saved_steps(server, run)[1])
    server.start()
    for run in (*runs, neighbour):
        result, resumed = resume(server, run, "hash(data)")
        assert result == server.steps(run)[0]["result"]
        assert resumed["way"] == ("restored" if run is neighbour else "rerun")
        assert len(events(server, run, "resume.failed")) == (run is not neighbour)
    assert len(tools.received("charge")) == len(DAMAGES) + 1


def test_a_costly_past_is_not_run_again_and_only_what_is_gone_is_named(server):
    # The worker measures the cost with this.
    costly = "import posix\nposix.times = lambda: (9000,)"
    code = f"kept = {UNRECORDED}\nit = (n for n in [kept])\nholder = [it]\n"
    code += "posix.close(posix.open('unreadable', posix.O_CREAT, 0))\nkept"
    run = begin(server, f"{costly}\n{code}")
    crash(server)
    result, resumed = resume(server, run, "kept")
    assert (result, resumed["steps_run"]) == (server.steps(run)[0]["result"], 0)
    assert (resumed["lost"], resumed["changed"]) == (["it", "holder", "the file unreadable"], [])


def test_after_the_last_checkpoint_the_code_says_what_may_differ(server):
    steps = [
        "untouched, log, count = [1], [], 0\ndef bump():\n    global count\n    count += 1",
        f"import os\nfixed = 5\nx = {UNRECORDED}\nlog.append(x)\nbump()\nprint(x, len(untouched))"
        "\nwith open('drawn', 'w') as file: file.write(x)",
        "derived = x[:4]\napart = [fixed]",
    ]
    run = begin(server, *steps)
    server.kill()
    keep_only_first_checkpoint(server)
    server.start()
    _, resumed = resume(server, run, "1")
    assert sorted(resumed["changed"]) == ["count", "derived", "file", "log", "the file drawn", "x"]
    assert resumed["lost"] == []


def test_outputs_come_back_and_are_not_captured_twice(server):
    run = begin(server, f"open('/outputs/a', 'w').write({UNRECORDED})\nopen('/outputs/a').read()")
    crash(server)
    result, _ = resume(server, run, "open('/outputs/a').read()")
    assert result == server.steps(run)[0]["result"]
    assert [len(step["artifacts"]) for step in server.steps(run)] == [1, 0]


def test_a_step_that_cannot_run_again_loses_what_it_and_later_steps_set(server):
    first = "import os\na, log = 1, []\nopen('mark', 'w').close()"
    # A file that has been restored was changed after it was modified.
    fatal = "if (s := os.stat('mark')).st_ctime_ns != s.st_mtime_ns: os._exit(1)"
    run = begin(server, first, fatal, "log.append(s)\nc = 2")
    server.kill()
    keep_only_first_checkpoint(server)
    server.start()
    result, resumed = resume(server, run, "a")
    assert (result, resumed["lost"], resumed["changed"]) == (1, ["s", "c"], ["log"])


def test_a_python_tool_keeps_its_state(serve, tmp_path):
    source = f"""
from smolagents import Tool
drawn = {UNRECORDED}
class Counter(Tool):
    name, description, inputs, output_type = 'count', 'Counts.', {{}}, 'any'
    def setup(self): self.calls = 0
    def forward(self):
        self.calls += 1
        return [drawn, self.calls]
"""
    (tmp_path / "count.py").write_text(source)
    server = serve(tools={"count": {"type": "python", "file": str(tmp_path / "count.py")}})
    run = begin(server, "count()", tools=["count"])
    crash(server)
    result, resumed = resume(server, run, "count()")
    assert (result, resumed["steps_run"]) == ([server.steps(run)[0]["result"][0], 2], 0)


def test_settings_of_a_step_that_awaits_reach_the_next_and_its_checkpoint(server):
    code = "import asyncio, decimal\nawait asyncio.sleep(0)\ndecimal.getcontext().prec = 3"
    third = "str(decimal.Decimal(1) / 3)"
    run = begin(server, code, third)
    crash(server)
    assert server.steps(run)[1]["result"] == resume(server, run, third)[0] == "0.333"
