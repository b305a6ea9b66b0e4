"""What an operator sees before a step runs: its preview, its repairs and the run's grants."""

import os
import signal

import pytest

from tests.support.durability import events
from tests.support.processes import descendants
from tests.support.server import eventually
from tests.support.services import block

pytestmark = pytest.mark.shared_server

NOTHING = {k: [] for k in ("tools", "imports", "hosts", "paths", "subprocesses", "dynamic")}
EVERY_STEP = {"approval": "every_step"}


def test_a_step_is_previewed_before_any_of_it_runs(server, model, tools):
    code = """\
import subprocess as sp, urllib.request
from os import system as sh
list(map(charge, [1]))
urllib.request.urlopen(f"https://user:pw@API.example.com:8443/v1/{3}")
open("notes.txt"); data = "/etc/passwd"
sp.run(["ls", data]); sh("id")
eval("1"); getattr(sp, data)
# lookup() and https://comment.example"""
    task = model.task(f"I charge a cent.\n```python\n{code}\n```")
    run = server.run(task=task, agent={"tools": ["charge", "lookup"], "policy": EVERY_STEP})

    assert run["waiting"]["preview"] == {
        "tools": ["charge"],
        "imports": ["os", "subprocess", "urllib.request"],
        "hosts": ["api.example.com:8443"],
        "paths": ["/etc/passwd", "notes.txt"],
        "subprocesses": ["os.system: id", "subprocess.run: ls …"],
        "dynamic": ["eval", "getattr"],
        "syntax_error": None,
    }
    assert run["waiting"]["intent"].strip() == "I charge a cent."
    assert [(t["name"], t["effect"]) for t in run["grants"]["tools"]] == [
        ("charge", "write"),
        ("lookup", "read"),
    ]
    assert run["sandbox"] is None and tools.requests == []


def test_what_was_used_stands_beside_the_preview(server):
    code = "if False: charge(1)\nlookup(1)\ntry: upsert(**{'key': 1})\nexcept NameError: pass"
    code += "\ntry: charge('x')\nexcept ToolError: pass"
    (step,) = server.steps(server.script(code, tools=["charge", "lookup"]))
    assert step["preview"]["tools"] == ["charge", "lookup"]
    assert step["used"] == {"tools": ["lookup"], "hosts": [], "denied": ["charge"]}
    assert (step["diff"], step["added"], step["repairs"]) == (None, None, [])


def test_code_that_cannot_be_read_harms_no_other_preview(server):
    for code in ["(" * 5000, "x = " + "-" * 100000 + "1", "x = '\0'", "x = '\ud800' +"]:
        run = server.script(code)
        (step,) = server.steps(run)
        assert run["status"] == "failed"
        assert step["preview_unavailable"] or step["preview"]["syntax_error"]
    (large,) = server.steps(server.script(f"len('{'x' * 300000}')"))
    assert large["result"] == 300000 and "256 KiB" in large["preview_unavailable"]
    (step,) = server.steps(server.script(f"import json\nx = {'1' * 5000}"))
    assert step["preview"]["imports"] == ["json"]


def hold_previews(serve, count):
    """Runs whose previews wait on a stopped process, each with an import of its own, and its id."""
    server = serve(sandbox={"warm_workers": 0})
    server.run(script=["0"], agent={"policy": EVERY_STEP})
    nested = {pid for child in descendants(server.process.pid) for pid in descendants(child)}
    (previewer,) = (pid for pid in nested if len(descendants(pid)) == 1)  # Its supervisor.
    os.kill(previewer, signal.SIGSTOP)
    agent = {"policy": EVERY_STEP}
    runs = [server.submit(script=[f"import m{n}"], agent=agent) for n in range(count)]
    eventually(lambda: all(events(server, run, "step.proposed") for run in runs))
    return server, runs, previewer


@pytest.mark.parametrize("then", [signal.SIGCONT, signal.SIGKILL], ids=["resumed", "killed"])
def test_previews_under_way_together_each_reach_their_own_run(serve, then):
    server, runs, previewer = hold_previews(serve, 70)
    os.kill(previewer, then)
    imports = [server.wait(run)["waiting"]["preview"]["imports"] for run in runs]
    assert imports == [[f"m{n}"] for n in range(70)]


def test_a_preview_that_was_alone_when_its_worker_died_is_not_tried_again(serve):
    server, (run,), previewer = hold_previews(serve, 1)
    os.kill(previewer, signal.SIGKILL)
    (step,) = server.steps(server.wait(run))
    assert "ended unexpectedly" in step["preview_unavailable"]


def test_a_dry_run_gives_the_grants_and_starts_nothing(serve):
    server = serve(policy_ceiling={"memory_mb": 300, "allow_hosts": ["api.example.com"]})
    agent = {"tools": ["charge"], "policy": {"allow_hosts": ["api.example.com"]}}
    plan = server.post("/v1/runs?dry_run=true", {"task": "Count.", "agent": agent})

    assert plan["grants"]["hosts"] == ["api.example.com"]
    assert plan["grants"]["limits"]["memory_mb"] == 300
    assert "def charge(" in plan["prompt"]["system"]
    refused = server.post("/v1/runs?dry_run=true", {"task": "x", "agent": {"tools": ["y"]}}, 400)
    assert refused["code"] == "unknown_tool"
    assert server.items("/v1/runs") == []


@pytest.mark.parametrize(
    "code",
    [
        "x = 6\n    y = 7\n    final_answer(x * y)",
        "if True:\n    x = 6\n\ty = 7\nfinal_answer(x * y)",
        "é = 'é'; final_answer = 40\nfinal_answer += 2\nfinal_answer(final_answer)",
        "def final_answer(value):\n    print(value)\n    return value\nfinal_answer(42)",
        "x = 42\nfrom __future__ import annotations\ny: Later = x\nfinal_answer(y)",
    ],
)
def test_mechanical_repairs_are_made_and_recorded(server, model, code):
    run = server.run(task=model.task(block(code)), agent={"max_steps": 1})
    (step,) = server.steps(run)

    assert run["answer"] == 42
    assert step["proposed_code"].rstrip() == code != step["executed_code"].rstrip()
    assert [repair["by"] for repair in step["repairs"]] == ["reprise"]
    assert step["diff"].startswith("--- proposed\n+++ executed\n@@") and step["added"] is None
    replay = server.replay(run)
    assert replay["replay"]["verdict"] == "identical"
    assert server.steps(replay)[0]["repairs"] == step["repairs"]


def test_a_step_saved_with_a_byte_order_mark_is_previewed_and_run(server):
    run = server.script("\ufeffimport math\r\nmath.isqrt(49)\r\n")
    assert run["answer"] == 7
    assert server.steps(run)[0]["preview"]["imports"] == ["math"]


def test_the_grants_name_every_folder_that_code_can_write_to(server):
    run = server.script(
        "import contextlib, glob, os\nwritable = []\n"
        "for folder in glob.glob('/*') + glob.glob('/dev/*'):\n"
        "    with contextlib.suppress(OSError):\n"
        "        os.mkdir(folder + '/new')\n"
        "        writable.append(folder)\n"
        "sorted(writable)"
    )
    granted = [mount["path"] for mount in run["grants"]["mounts"] if mount["access"] == "write"]
    assert run["answer"] == sorted(granted)


def test_a_callers_own_code_is_never_repaired(server):
    run = server.script("final_answer = 1\nfinal_answer(final_answer)")
    assert run["error"]["message"].startswith("TypeError")


def repairing(model, broken, *repairs):
    """A task whose first reply is `broken`, and a model that answers repairs in turn."""
    task = model.task(block(broken), block("final_answer('second step')"))
    waiting, scripted = list(repairs), model.answer

    def answer(exchange):
        if len(exchange.received.json["messages"]) == 1:
            exchange.say(waiting.pop(0))
        else:
            scripted(exchange)

    model.answer = answer
    return task


def test_a_model_repair_that_adds_nothing_runs_at_once(server, model, tools):
    broken = "import math\nfinal_answer(charge(math.floor(5.5))['echo']"
    task = repairing(model, broken, "I cannot.", block(broken + ")"))
    run = server.run(task=task, agent={"tools": ["charge"], "max_repairs": 2})
    (step,) = server.steps(run)

    assert run["answer"] == {"cents": 5}
    assert [(r["by"], r["author"]) for r in step["repairs"]] == [("model", "default")] * 2
    assert step["added"] is None and run["usage"]["input_tokens"] == 300


def test_model_repairs_are_bounded(server, model):
    task = repairing(model, "x = (", block("x = (("))
    run = server.run(task=task, agent={"max_repairs": 1})
    assert run["answer"] == "second step"
    assert server.steps(run)[0]["error"]["code"] == "syntax_error"


@pytest.mark.parametrize(
    ("repair", "added"),
    [
        (
            "import os\ncharge(1)\nos.system('id')",
            {"imports": ["os"], "subprocesses": ["os.system: id"]},
        ),
        ("charge(1)\ncharge(2)", {"tools": ["charge"]}),
    ],
)
def test_a_model_repair_that_adds_a_capability_waits(server, model, tools, repair, added):
    task = repairing(model, "charge(1  # no import os, no second charge", block(repair))
    run = server.run(task=task, agent={"tools": ["charge"], "max_repairs": 1})
    server.kill()
    server.start()

    assert server.wait(run)["waiting"] == run["waiting"]
    assert run["waiting"]["added"] == NOTHING | added
    assert run["waiting"]["code"].strip() == repair
    assert server.decide(run, "reject", comment="Not that")["answer"] == "second step"
    assert "Not that" in model.conversations(task)[-1][-1]["content"]
    assert tools.requests == []


def test_a_reviewers_edit_is_recorded_flagged_and_told_to_the_model(server, model):
    task = model.task(block("x = 1"), block("final_answer(x)"))
    run = server.run(task=task, agent={"policy": EVERY_STEP})
    run = server.decide(run, "approve", code="import math\nx = 2", comment="Two is right")
    run = server.decide(run, "approve", code=run["waiting"]["code"])
    first, second = server.steps(run)

    assert run["answer"] == 2
    assert first["repairs"] == [{"by": "reviewer", "author": "admin", "note": "Two is right"}]
    assert first["diff"].endswith("-x = 1\n+import math\n+x = 2\n")
    assert first["added"] == NOTHING | {"imports": ["math"]}
    assert second["repairs"] == []
    told = model.conversations(task)[-1][-1]["content"]
    assert "Two is right" in told and "+x = 2" in told


def test_the_model_sees_a_comment_on_an_approved_write(server, model):
    task = model.task(block("charge(1)"), block("final_answer(0)"))
    run = server.run(task=task, agent={"tools": ["charge"], "policy": {"approval": "writes"}})
    assert server.decide(run, "approve", comment="Only this once")["status"] == "succeeded"
    assert "Only this once" in model.conversations(task)[-1][-1]["content"]


def test_a_reviewers_reason_reaches_the_model_though_the_code_catches_it(server, model):
    task = model.task(block("try: charge(5)\nexcept ToolError: pass"), block("final_answer(0)"))
    run = server.run(task=task, agent={"tools": ["charge"], "policy": {"approval": "writes"}})
    server.decide(run, "reject", comment="Paid by transfer")
    assert model.conversations(task)[-1][-1]["content"].count("Paid by transfer") == 1
