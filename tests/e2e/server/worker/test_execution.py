"""What a step's code can rely on, as docs/reference/agents/python.md states it."""

import threading

import pytest

from tests.support.services import block

pytestmark = pytest.mark.shared_server


def answer(server, *steps, **agent):
    run = server.script(*steps, **agent)
    assert run["status"] == "succeeded", (run["error"], server.steps(run)[-1])
    return run["answer"]


def converse(server, model, *codes, **agent):
    """Runs the codes as a model's replies, so that an error does not end the run."""
    task = model.task(*map(block, codes), block("final_answer('end')"))
    run = server.run(task=task, agent={"max_steps": 50} | agent)
    assert run["status"] == "succeeded", run["error"]
    return server.steps(run)


def test_steps_share_a_real_main_module(server):
    define = "from dataclasses import dataclass\n@dataclass\nclass P:\n    x: int\n"
    use = """
import inspect, multiprocessing, pickle
with multiprocessing.get_context("fork").Pool(2) as pool:
    doubled = pool.map(double, [P(1), P(2)])
[__name__, pickle.loads(pickle.dumps(P(3))).x, doubled, *map(inspect.getsource, (double, P))]
"""
    double = "def double(p):\n    return p.x * 2\n"
    assert answer(server, define, double, use) == [
        *("__main__", 3, [2, 4]),
        *(double, "@dataclass\nclass P:\n    x: int\n"),
    ]


def test_errors_are_classified_and_leave_the_state(server, model):
    cases = [
        ("1 / 0", "exception", "ZeroDivisionError: division by zero"),
        ("kept = 0\nreturn 1", "syntax_error", "'return' outside function"),
        ("eval('1 +')", "exception", "SyntaxError"),
        ("exit(3)", "exit", "SystemExit: 3"),
        ("import not_installed.part", "missing_dependency", "'not_installed'"),
        ("input()", "exception", "EOFError"),
        ("raise KeyboardInterrupt", "exception", "KeyboardInterrupt"),
        ("raise MemoryError", "memory_limit", "MemoryError"),
        ("def f(): f()\nf()", "exception", "RecursionError"),
        ("class E(Exception):\n    __str__ = None\nraise E", "exception", "E: "),
        ("raise ValueError('a\\ud800\\0b')", "exception", "a\\ud800\0b"),
        ("raise ValueError('x' * 10**7 + 'end')", "exception", "xend"),
        ("import os, time\nos.killpg(0, 2)\ntime.sleep(20)", "exception", "KeyboardInterrupt"),
    ]
    steps = converse(server, model, "kept = 7", *(case[0] for case in cases), "quit()", "kept")
    for step, (code, expected, words) in zip(steps[1:], cases, strict=False):
        assert step["error"]["code"] == expected, code
        assert words in step["error"]["message"], code
        assert len(step["error"]["traceback"]) < 17000
    assert steps[-3]["error"] is None
    assert steps[-2]["result"] == 7


def test_limits_have_their_own_codes(server, model):
    fill = "with open('big', 'wb') as f:\n    for _ in range(64): f.write(bytes(1 << 20))"
    spawn = "import subprocess\nfor _ in range(64): subprocess.Popen(['sleep', '60'])"
    steps = converse(server, model, fill, spawn, policy={"workspace_mb": 4, "max_processes": 16})
    assert [step["error"]["code"] for step in steps[:2]] == ["workspace_limit", "process_limit"]


def test_a_traceback_shows_the_steps_and_not_the_worker(server):
    run = server.script("def pay():\n    return charge(object())", "x = 1\npay()", tools=["charge"])
    lines = server.steps(run)[1]["error"]["traceback"].splitlines()
    assert [line.strip() for line in lines if line.strip(" ^~")][1:-1] == [
        *('File "<step 2>", line 2, in <module>', "pay()"),
        *('File "<step 1>", line 2, in pay', "return charge(object())"),
    ]


def test_workspace_modules_are_importable_and_hide_nothing(server):
    write = """
for name in ("json", "traceback", "linecache", "random", "errno", "__future__"):
    open(name + ".py", "w").write("raise SystemError")
open("helper.py", "w").write("def finish(x): final_answer(x)")
"""
    assert answer(server, write, "import helper, json\nhelper.finish(json.dumps([1]))") == "[1]"
    run = server.script(write, "import sys\nsys.path.insert(0, '.')\n1 / 0")
    assert "    1 / 0\n" in server.steps(run)[1]["error"]["traceback"]


def test_await_at_the_top_level_keeps_its_loop(server):
    start = "import asyncio\ntask = asyncio.create_task(asyncio.sleep(0.01, 5))\n"
    steps = (start + "await asyncio.sleep(0)", "x = await task", "asyncio.run(asyncio.sleep(0, x))")
    assert answer(server, *steps) == 5


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ("os._exit(3)", "status 3"),
        ("os.kill(os.getpid(), 11)", "SIGSEGV"),
        ("os.read(os.pipe()[0], 1)", ""),
    ],
)
def test_output_survives_a_crash_or_a_hang(server, ending, words):
    code = f"import os\nprint('half a line', end='')\n{ending}"
    run = server.script(code, policy={"step_wall_seconds": 30 if words else 2})
    (step,) = server.steps(run)
    assert (run["status"], step["killed"], step["stdout"]) == ("failed", True, "half a line")
    assert words in step["error"]["message"]


def test_long_output_keeps_its_head_and_tail(server):
    run = server.script("for i in range(30000): print('line', i)\n1", policy={"output_kb": 2})
    out = server.steps(run)[0]["stdout"]
    assert run["answer"] == 1
    assert out.startswith("line 0\nline 1\n")
    assert out.endswith("line 29998\nline 29999\n")
    assert len(out) < 2300


def test_streams_are_restored_at_each_step(server):
    run = server.script(
        "import io, os, sys\nsys.stdout = io.TextIOWrapper(sys.stdout.buffer)\nprint('wrapped')",
        "print('closing')\nsys.stdout.close()\nos.close(1)\nsys.stderr = None",
        "print('back \\ud800')\nprint('error', file=sys.stderr)",
    )
    steps = server.steps(run)
    assert [step["stdout"] for step in steps] == ["wrapped\n", "closing\n", "back \\ud800\n"]
    assert steps[2]["stderr"] == "error\n"


def test_a_background_child_does_not_hold_up_the_step(server):
    start = "import subprocess\nchild = subprocess.Popen(['sleep', '600'])"
    assert answer(server, start, "child.poll() is None") is True


def test_a_forked_child_ends_with_the_step_and_cannot_answer(server):
    code = """
import os
if os.fork():
    status = os.waitstatus_to_exitcode(os.wait()[1])
else:
    {}
"""
    assert answer(server, code.format("pass"), "status") == 0
    run = server.script(code.format("final_answer('child')"), "status")
    assert run["answer"] == 1
    assert "cannot be called in a child process" in server.steps(run)[0]["stderr"]


def test_final_answer_in_every_form(server):
    thread = "import threading\nt = threading.Thread(target=final_answer, args=[1])\nt.start()\n"
    cases = [
        ("done = final_answer\ndone(answer=1)", 1),
        (thread + "t.join()\nfinal_answer(2)", 1),
        ("async def f(): final_answer(1)\nawait f()", 1),
        ("list(final_answer(n) for n in (1, 2))", 1),
        ("while True:\n    try: final_answer(1)\n    except BaseException: pass", 1),
        ("final_answer(1, 2)", [1, 2]),
        ("final_answer(result=1)", 1),
        ("final_answer(low=1, high=2)", {"low": 1, "high": 2}),
        ("final_answer()", None),
    ]
    for code, expected in cases:
        assert answer(server, code, "'not reached'") == expected, code


def test_nothing_happens_after_final_answer(server, tools):
    code = "print('before')\ntry:\n    final_answer(1)\nexcept:\n    print('after')\n    charge(5)"
    run = server.script(code, tools=["charge"])
    assert (run["answer"], server.steps(run)[0]["stdout"]) == (1, "before\n")
    assert tools.requests == []


def test_shadowed_names_come_back(server):
    steps = ("final_answer = lookup = 3", "final_answer(lookup(1)['echo'])")
    assert answer(server, *steps, tools=["lookup"]) == {"key": 1}


def test_tools_bind_arguments_as_functions_do(serve, tools):
    schema = {
        "type": "object",
        "properties": {"a": {"type": "string"}, "b": {}, "c": {"type": ["integer", "null"]}},
        "required": ["b"],
    }
    shaped = tools.config("shaped", parameters=schema)
    server = serve(tools={"shaped": shaped, "free": tools.config("free")})
    code = """
replies = [shaped(1, "x", 2), shaped(c=None, a=None, b=None), free({"k": 1}), free(k=2)]
[reply["echo"] for reply in replies]
"""
    assert answer(server, code, tools=["shaped", "free"]) == [
        *({"b": 1, "a": "x", "c": 2}, {"b": None, "c": None}, {"k": 1}, {"k": 2})
    ]
    for call in ("shaped(1, b=1)", "shaped(1, 'x', 2, 3)", "free(1)"):
        run = server.script(call, tools=["shaped", "free"])
        assert server.steps(run)[0]["error"]["type"] == "TypeError"


def test_a_refused_call_raises_tool_error(server, tools):
    tools.handlers["charge"] = lambda exchange: exchange.respond({"why": "no funds"}, 402)
    code = (
        "try:\n    charge(1)\nexcept ToolError as error:\n    final_answer(error.code, str(error))"
    )
    run = server.script(code, tools=["charge"])
    error = server.calls(run)[0]["error"]
    assert run["answer"] == [error["code"], error["message"]]


def test_threads_call_tools_at_once_with_large_values(server, tools):
    together = threading.Barrier(4, timeout=60)

    def lookup(exchange):
        together.wait()
        exchange.respond(exchange.received.json["key"])

    tools.handlers["lookup"] = lookup
    code = """
from concurrent.futures import ThreadPoolExecutor
keys = [letter * 400_000 for letter in "abcd"]
list(ThreadPoolExecutor(4).map(lookup, keys)) == keys
"""
    assert answer(server, code, tools=["lookup"]) is True
