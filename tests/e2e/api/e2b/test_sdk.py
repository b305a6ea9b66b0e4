"""E2B's unmodified SDK against the real server."""

import asyncio
import base64
import contextlib
import io
import random

import e2b
import httpx
import pytest
from e2b_code_interpreter import AsyncSandbox, Sandbox

from tests.support.server import PATIENCE, eventually

pytestmark = pytest.mark.shared_server

AWKWARD = 'a\'b"c\\n $(x) {y} \u2028é😀"); exit() #'
ECHO = """
import socket
listener = socket.create_server(("127.0.0.1", 8000))
while True:
    with listener.accept()[0] as client:
        print(text := client.recv(99).decode())
        client.sendall(text.upper().encode())
"""
ASK = """
import socket, time
while (client := socket.socket()).connect_ex(("127.0.0.1", 8000)):
    time.sleep(0.01)
client.sendall(b"hello")
client.recv(99).decode()
"""


def ended(server, sandbox):
    path = f"/v1/runs/{sandbox.sandbox_id}"
    return eventually(lambda: (run := server.get(path))["finished_at"] and run)


@pytest.fixture
def sandbox(server, point):
    point(server)
    with Sandbox.create(timeout=3600, envs={"SHARED": AWKWARD}) as made:
        yield made
    ended(server, made)


def test_cells_give_output_results_and_errors(sandbox):
    lines = []
    code = f"import sys\nx = 6\nprint({AWKWARD!r})\nprint('oh', file=sys.stderr)\nx * 7"
    first = sandbox.run_code(code, on_stdout=lambda message: lines.append(message.line))
    assert (first.text, first.error, first.execution_count) == ("42", None, 1)
    assert ("".join(lines), "".join(first.logs.stderr)) == (AWKWARD + "\n", "oh\n")

    error = sandbox.run_code("y = 1\nraise KeyError('k' * 20000)").error
    assert (error.name, error.value) == ("KeyError", repr("k" * 20000))
    assert "line 2" in error.traceback
    assert "_reprise" not in error.traceback
    assert "`reprise runtime build data` on" in sandbox.run_code("import PIL").error.traceback
    assert sandbox.run_code("1 +").error.name == "SyntaxError"
    assert sandbox.run_code("x + y;").results == []

    rich = "from IPython.display import HTML\ndisplay(HTML('<b>'))\n{'a': [x]}"
    shown, main = sandbox.run_code(rich).results
    assert (shown.html, shown.is_main_result) == ("<b>", False)
    assert (main.json, main.is_main_result) == ({"a": [6]}, True)

    read = "import os\n[os.getenv('SHARED'), os.getenv('OWN')]"
    assert sandbox.run_code(read, envs={"OWN": "a\n" + AWKWARD}).results[0].json == [
        AWKWARD,
        "a\n" + AWKWARD,
    ]
    assert sandbox.run_code(read).results[0].json == [AWKWARD, None]
    command = sandbox.run_code("!echo {x}")
    assert (command.logs.stdout, command.results) == (["6\n"], [])
    assert sandbox.run_code("echo $((2 + 3))", language="bash").logs.stdout == ["5\n"]
    assert "exit status 3" in sandbox.run_code("exit 3", language="bash").error.value
    assert sandbox.run_code("final_answer([x])").results[0].json == [6]


def test_files(sandbox):
    files, chance = sandbox.files, random.Random(1)
    data = chance.randbytes(200_000) + b"\r\n--\r\n"
    assert files.write("/home/user/in/a.bin", data).path == "/workspace/in/a.bin"
    assert files.read("in/a.bin", format="bytes") == data
    assert sandbox.run_code("len(open('/home/user/in/a.bin', 'rb').read())").text == str(len(data))

    pieces = [b"\r\n", b"--", b"\0", b"\xff", b"a", b"\r\n\r\n"]
    several = {f"{AWKWARD}{n}": b"".join(chance.choices(pieces, k=n)) for n in range(12)}
    files.write_files([{"path": f"many/{name}", "data": data} for name, data in several.items()])
    stored = (
        "import pathlib\n{p.name: p.read_bytes().hex() for p in pathlib.Path('many').iterdir()}"
    )
    assert sandbox.run_code(stored).results[0].json == {n: d.hex() for n, d in several.items()}
    files.remove("many")

    files.write(AWKWARD, io.BytesIO(b"streamed"), gzip=True)
    assert files.rename(AWKWARD, "/tmp/new/b").size == 8
    assert b"".join(files.read("/tmp/new/b", format="stream")) == b"streamed"
    assert (files.make_dir("in/deep"), files.make_dir("in/deep")) == (True, False)
    listed = [(entry.path, entry.type.value) for entry in files.list(".", depth=2)]
    assert listed == [
        ("/workspace/in", "dir"),
        ("/workspace/in/a.bin", "file"),
        ("/workspace/in/deep", "dir"),
    ]
    assert (files.exists("in"), files.exists(AWKWARD)) == (True, False)
    files.write("empty", "")
    assert files.read("empty") == ""
    with pytest.raises(e2b.FileNotFoundException, match="absent"):
        files.read("absent")
    with pytest.raises(e2b.InvalidArgumentException, match="Read-only"):
        files.write("/usr/x", "")
    with pytest.raises(e2b.SandboxException, match="at most 10 MiB"):
        files.write("large", bytes(11 << 20))


def test_commands(sandbox):
    def run(command, **options):
        return sandbox.commands.run(command, **{"timeout": PATIENCE} | options)

    result = run('pwd; echo "$SHARED$OWN" >&2', cwd="/tmp", envs={"OWN": AWKWARD})
    assert (result.stdout, result.stderr, result.exit_code) == ("/tmp\n", AWKWARD * 2 + "\n", 0)
    with pytest.raises(e2b.CommandExitException) as failure:
        run("python -c 'print(1); exit(3)'")
    assert (failure.value.exit_code, failure.value.stdout) == (3, "1\n")
    with pytest.raises(e2b.InvalidArgumentException, match="does not exist"):
        run("true", cwd="absent")
    with pytest.raises(e2b.TimeoutException):
        run("sleep 1000", timeout=0.05)
    assert run("echo after").stdout == "after\n"


def test_output_comes_while_the_step_runs_and_a_kill_ends_it(server, sandbox):
    handle = sandbox.commands.run("echo early; sleep 1000", background=True, timeout=0)
    assert next(iter(handle))[0] == "early\n"
    assert sandbox.kill()
    with pytest.raises(e2b.SandboxException):
        handle.wait()
    assert ended(server, sandbox)["status"] == "cancelled"
    assert (sandbox.is_running(), sandbox.kill()) == (False, False)
    with pytest.raises(e2b.TimeoutException, match="was not found"):
        sandbox.run_code("1")


def use_a_server_in_the_background(sandbox):
    def start(command):
        return sandbox.commands.run(command, background=True, timeout=0)

    sandbox.files.write("echo.py", ECHO)
    sandbox.run_code("import os; os.mkfifo('gate')")
    echo, gated = start("python echo.py"), start("cat gate")
    assert sandbox.run_code(ASK).text == "HELLO"
    running = {each.pid: each.args[-1] for each in sandbox.commands.list()}
    assert running == {echo.pid: "python echo.py", gated.pid: "cat gate"}
    assert sandbox.commands.run("echo open > gate", timeout=0).stdout == ""
    assert gated.wait().stdout == "open\n"
    assert (echo.kill(), gated.kill()) == (True, False)
    with pytest.raises(e2b.CommandExitException) as killed:
        echo.wait()
    assert (killed.value.stdout, killed.value.error) == ("hello\n", "signal: killed")


def test_a_server_in_the_background_serves_other_calls(sandbox):
    use_a_server_in_the_background(sandbox)


def test_previews_say_what_cells_and_calls_do(server, sandbox):
    sandbox.run_code("%matplotlib inline\n!echo a", envs={"A": "b"})
    sandbox.run_code("echo b", language="bash", envs={"A": "b"})
    sandbox.commands.run("echo c", timeout=0)
    sandbox.files.exists("d")
    previews = [step["preview"] for step in server.steps({"id": sandbox.sandbox_id})]
    assert [(p["syntax_error"], *p["subprocesses"], *p["paths"]) for p in previews] == [
        (None, "subprocess.run: echo a"),
        (None, "subprocess.run: bash -c echo b"),
        (None, "subprocess.run: /bin/bash -l -c echo c", "/bin/bash"),
        (None, "d"),
    ]


def test_a_cell_whose_client_leaves_is_stopped(server, sandbox):
    def leave(message):
        raise TimeoutError

    sandbox.run_code("x = 1")
    with pytest.raises(TimeoutError):
        sandbox.run_code("import time\nx = 2\nprint()\ntime.sleep(500)", on_stdout=leave)
    assert sandbox.run_code("x").text == "1"
    sandbox.kill()
    run = ended(server, sandbox)
    assert server.steps(run)[1]["error"]["code"] == "interrupted"
    assert server.replay(run)["replay"]["verdict"] != "diverged"


def test_the_async_sdk_and_calls_at_once_and_a_replay(server, point):
    async def use():
        async with await AsyncSandbox.create(timeout=3600) as sandbox:
            await sandbox.files.write("a", "text")
            cells = (sandbox.run_code(f"print({n}); {n}") for n in range(5))
            for n, cell in enumerate(await asyncio.gather(*cells)):
                assert (cell.text, cell.logs.stdout) == (str(n), [f"{n}\n"])
            assert (await sandbox.commands.run("cat a", timeout=0)).stdout == "text"
            assert [entry.name for entry in await sandbox.files.list(".")] == ["a"]
            return sandbox

    point(server)
    run = ended(server, asyncio.run(use()))
    assert (run["status"], run["step_count"]) == ("succeeded", 8)
    assert server.replay(run)["replay"]["verdict"] == "identical"


def test_what_is_not_served_is_named(sandbox):
    for name, attempt in {
        "/contexts": sandbox.create_code_context,
        "language javascript": lambda: sandbox.run_code("1", language="javascript"),
        "process.Process/Connect": lambda: sandbox.commands.connect(1),
        "stdin": lambda: sandbox.commands.run("cat", stdin=True),
        "pty": lambda: sandbox.pty.create(e2b.PtySize(1, 1)),
        "CreateWatcher": lambda: sandbox.files.watch_dir("."),
        "/metrics": sandbox.get_metrics,
        "/snapshots": sandbox.create_snapshot,
        "option network": lambda: Sandbox.create(network={"deny_out": ["example.com"]}),
    }.items():
        with pytest.raises(e2b.SandboxException, match=f"Reprise does not serve .*{name}"):
            attempt()
    with pytest.raises(e2b.SandboxException, match="neither a stored agent nor a runtime"):
        Sandbox.create("absent")


def test_a_sandbox_outlives_a_kill_of_the_server_until_its_timeout(serve, point, clock):
    def listed(**query):
        pages, found = Sandbox.list(e2b.SandboxQuery(**query), limit=1), []
        while pages.has_next:
            found += [info.sandbox_id for info in pages.next_items()]
        return found

    server = point(serve(env=clock.env))
    first = Sandbox.create(timeout=3600, metadata={"a b": "%2F&=é"}, envs={"A": "b"})
    paused = Sandbox.create(timeout=3600, idempotency_key="once")
    assert Sandbox.create(timeout=3600, idempotency_key="once").sandbox_id == paused.sandbox_id
    pausing = Sandbox.create(timeout=3600, lifecycle={"on_timeout": "pause"})
    first.run_code("import os\n!true\ndef double(n): return 2 * n\nx = os.urandom(4).hex()")
    first.files.write("a", "kept")
    first.commands.run("sleep 1000", background=True, timeout=0).disconnect()
    before = first.run_code("x").text
    assert (paused.pause(), paused.pause(), paused.is_running()) == (True, False, False)

    server.kill()
    point(server.start())  # On another port.
    token = {"X-Access-Token": first._envd_access_token}
    assert server.request("GET", "/health", headers=token, key=None).status == 204
    first = Sandbox.connect(first.sandbox_id)
    after = first.run_code("double(x) + os.environ['A']")
    assert (after.text, after.logs.stderr) == (before * 2 + "b", [])
    assert first.files.read("a") == "kept"
    assert [each.args[-1] for each in first.commands.list()] == ["sleep 1000"]

    with contextlib.suppress(httpx.TransportError):
        first.run_code("print(end='.')\nx += '!'", on_stdout=lambda _: server.kill())
    point(server.start())
    first = Sandbox.connect(first.sandbox_id)
    assert listed() == [pausing.sandbox_id, paused.sandbox_id, first.sandbox_id]
    assert listed(metadata={"a b": "%2F&=é"}) == [first.sandbox_id]

    first.set_timeout(3 * 3600)
    clock.advance(2 * 3600)
    assert Sandbox.connect(first.sandbox_id, timeout=1).run_code("x").text == before + "!"
    clock.advance(2 * 3600)
    assert ended(server, first)["status"] == "succeeded"
    with pytest.raises(e2b.SandboxNotFoundException):
        first.get_info()
    assert listed(state=[e2b.SandboxState.PAUSED]) == [pausing.sandbox_id, paused.sandbox_id]
    assert Sandbox.connect(pausing.sandbox_id, timeout=3600).is_running()
    assert server.request("DELETE", f"/v1/runs/{first.sandbox_id}").status == 200


def test_smolagents(serve_data, point):
    import smolagents

    class Scripted(smolagents.Model):
        replies = iter(["y = x + 1\nprint(y)", "1 / 0", "final_answer({'y': y, 'z': 'z' * 30000})"])

        def generate(self, messages, **options):
            return smolagents.ChatMessage("assistant", f"<code>{next(self.replies)}</code>")

    server = point(serve_data())
    options = {"executor_kwargs": {"timeout": 3600}, "verbosity_level": 0}
    with smolagents.CodeAgent([], Scripted(), executor_type="e2b", **options) as agent:
        sandbox = agent.python_executor.sandbox
        assert agent.run("Go", additional_args={"x": 1}) == {"y": 2, "z": "z" * 30000}
        assert "ZeroDivisionError" in str(agent.memory.steps[2].error)
    assert ended(server, sandbox)["status"] == "succeeded"


@pytest.mark.long
def test_each_back_end(serve, point, backend):
    server = point(serve(sandbox=backend))
    with Sandbox.create(timeout=3600, envs={"KEY": "12345678"}) as sandbox:
        use_a_server_in_the_background(sandbox)
        sandbox.files.write("/home/user/a", "text")
        assert sandbox.commands.run("cat /home/user/a", timeout=0).stdout == "text"
        # With its masks, this passes the half of the limit at which a stream is parted.
        many = sandbox.commands.run("yes $KEY | head -n 100000", timeout=0)
        assert many.stdout == "12345678\n" * 100_000
    assert server.replay(ended(server, sandbox))["replay"]["verdict"] == "identical"


@pytest.mark.long
def test_the_largest_file(sandbox):
    data = random.Random(2).randbytes(10 << 20)
    sandbox.files.write("large", data)
    assert sandbox.files.read("large", format="bytes") == data
    sandbox.commands.run("echo >> large")
    with pytest.raises(e2b.SandboxException, match="at most 10 MiB"):
        sandbox.files.read("large")


@pytest.mark.long
def test_charts_and_tables(serve_data, point):
    point(serve_data())
    with Sandbox.create() as sandbox:

        def results(code):
            execution = sandbox.run_code(code)
            assert (execution.error, execution.logs.stderr) == (None, [])
            return execution.results

        start = "%matplotlib inline\nimport matplotlib.pyplot as plt, pandas as pd\n"
        (bars,) = results(start + "plt.bar(['a', 'b'], [3, 5]); plt.title('T'); plt.show()")
        assert base64.b64decode(bars.png).startswith(b"\x89PNG")
        assert bars.chart.title == "T"
        assert [(bar.label, bar.value) for bar in bars.chart.elements] == [("a", 3), ("b", 5)]
        (line,) = results("plt.plot([1, 2], [3, 4]); plt.xlabel('Time (s)');")
        assert (line.chart.elements[0].points, line.chart.x_unit) == ([(1, 3), (2, 4)], "s")
        (both,) = results("f, (a, b) = plt.subplots(2)\na.pie([1, 3])\nb.scatter([1], [2])\nf")
        assert [chart.type.value for chart in both.chart.elements] == ["pie", "scatter"]
        (table,) = results("pd.DataFrame({'n': [1, 2]})")
        assert (table.data, "<table" in table.html) == ({"n": [1, 2]}, True)
