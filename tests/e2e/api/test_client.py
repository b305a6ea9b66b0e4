"""The Python client, and the real smolagents on its executor."""

import datetime
import hashlib
import random
import shutil
import subprocess
import sys
import threading
from decimal import Decimal

import pytest
from reprise_client import APIError, Client, ConnectionFailed, RepriseError
from reprise_client.smolagents import RepriseExecutor
from smolagents import ChatMessage, CodeAgent, FinalAnswerTool, Model, tool

from tests.support.access import make_key
from tests.support.relay import Awaited, Relay
from tests.support.server import KEY, ROOT, eventually
from tests.support.services import block


@pytest.fixture
def client(server):
    return Client(server.url, KEY)


def test_a_run_is_decided_replayed_forked_followed_and_listed(client, model, tools):
    task = model.task(block("final_answer(charge(5)['receipt'])"), block("final_answer('more')"))
    run = client.run(task, agent={"tools": ["charge"], "policy": {"approval": "writes"}})
    done = client.decide(run, "approve", comment="Fine")
    assert (done["answer"], client.steps(done)[0]["final"]) == (1, True)
    assert client.replay(done)["replay"]["verdict"] == "identical"
    assert client.fork(done["id"], code="final_answer(7)")["answer"] == 7
    assert client.follow_up(done, "And then?")["answer"] == "more"
    assert [r["kind"] for r in client.list(limit=3)] == ["follow_up", "fork", "replay", "run"]
    assert len(tools.received("charge")) == 1

    slow = client.run(script=["import time; time.sleep(25)"], wait=False)
    with pytest.raises(TimeoutError):
        client.wait(slow, timeout=0.05)
    assert client.cancel(slow)["status"] == "cancelled"
    with pytest.raises(APIError) as caught:
        client.run("Hello", agent={"max_steps": 0})
    error = caught.value
    assert (error.status, error.code, error.field) == (400, "invalid_field", "agent.max_steps")


def test_numbers_keep_every_digit(client):
    variables = {"n": 7**9000, "d": Decimal("0.5")}
    run = client.run(script=["final_answer([n + 1, d])"], variables=variables)
    assert run["answer"] == [7**9000 + 1, 0.5]


def test_a_retry_makes_no_second_run(server, tools):
    with Relay(server, "busy", "lose") as relay:
        run = Client(relay.url, KEY).run(script=["charge(1)"], agent={"tools": ["charge"]})
        assert run["status"] == "succeeded" and len(relay.requests) == 3
        assert len(tools.received("charge")) == len(server.items("/v1/runs")) == 1
        relay.faults = ["busy", "lose"]
        with pytest.raises(APIError) as caught:
            Client(relay.url, KEY, retries=0).get(run)
        assert caught.value.retry_after == 1
        with pytest.raises(ConnectionFailed):
            Client(relay.url, KEY, retries=0).get(run)


def test_a_large_file_goes_in_parts_though_replies_are_lost(server, client, tmp_path):
    data = random.Random(1).randbytes(17 << 20)
    (tmp_path / "large").write_bytes(data)
    with Relay(server, "pass", "lose", "pass", "pass", "pass", "lose") as relay:
        large = Client(relay.url, KEY).upload(tmp_path / "large")
    assert large == {"digest": hashlib.sha256(data).hexdigest(), "size": len(data)}

    inputs = [{"path": "a", "file": client.upload(b"\xff\x00")["digest"]}]
    run = client.run(script=["import shutil; shutil.copy('/inputs/a', '/outputs')"], inputs=inputs)
    assert client.download(client.steps(run)[0]["artifacts"][0]) == b"\xff\x00"


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.long
def test_pip_installs_it(tmp_path, server, source):
    def call(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE).stdout

    pip = (sys.executable, "-m", "pip", "-q", "--disable-pip-version-check")
    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir")
    shutil.copytree(ROOT / "api/python", tmp_path / "repo/api/python")
    if source == "git":
        git = ("git", "-C", "repo", "-c", "user.name=Test", "-c", "user.email=test@example.com")
        for command in (("init", "-q"), ("add", "."), ("commit", "-qm", "Client")):
            call(*git, *command)
        target = f"git+file://{tmp_path}/repo#subdirectory=api/python"
    else:
        call(*pip, "wheel", *offline, "repo/api/python")
        (target,) = tmp_path.glob("reprise_client-*.whl")
    call(*pip, "install", *offline, "--target", "site", target)

    program = f"""import sys; sys.path.insert(0, "site"); from reprise_client import Client
print(Client({server.url!r}, {KEY!r}).run(script=["6 * 7"])["answer"])"""
    assert call(sys.executable, "-I", "-c", program) == b"42\n"
    assert (tmp_path / "site/reprise_client/py.typed").exists()


class Scripted(Model):
    def __init__(self, *codes):
        super().__init__()
        self.codes = list(codes)

    def generate(self, messages, **options):
        return ChatMessage(role="assistant", content=f"<code>\n{self.codes.pop(0)}\n</code>")


def agent_on(executor, *codes, tools=(), **options):
    return CodeAgent(
        list(tools), Scripted(*codes), executor=executor, verbosity_level=-1, **options
    )


def ledger_tool(entries):
    @tool
    def book(cents: int, note: str = "none") -> object:
        """Books an amount.

        Args:
            cents: The amount.
            note: What it is for.
        """
        if cents < 0:
            raise ValueError("no refunds")
        entries.append((cents, note))
        return datetime.date(2026, 1, len(entries))

    return book


def test_smolagents_runs_its_code_here_and_its_tools_at_home(client):
    entries = []
    helper = agent_on(
        RepriseExecutor(client), "final_answer(n * 2)", name="helper", description="Doubles."
    )
    executor = RepriseExecutor(client, metadata={"program": "books"})
    with agent_on(
        executor,
        "day = book(prices[0], 'tea').day\nprint('booked', day)\nbook({'cents': 2}).day",
        "print('before')\nbook(-1)",
        "report = helper(task='Double it', additional_args={'n': 21})\nprint(report)\nbook = 0",
        "try:\n    final_answer({'answer': day, 'big': 2**80})\nexcept Exception:\n    pass",
        "final_answer([day, extra, added(3, note='late').day, book(4).day])",
        tools=[ledger_tool(entries)],
        managed_agents=[helper],
    ) as agent:
        assert agent.run("Book", additional_args={"prices": (150,)}) == {"answer": 1, "big": 2**80}
        first, failed, delegated, _ = agent.memory.steps[1:]
        assert "booked 1\n" in first.observations and first.action_output == 2
        assert "before" in failed.observations and "ValueError: no refunds" in str(failed.error)
        assert "42" in delegated.observations

        agent.tools["added"] = ledger_tool(entries)
        assert agent.run("Again", additional_args={"extra": "it's\n"}) == [1, "it's\n", 3, 4]
    helper.cleanup()

    run = client.get(executor.run)
    assert (run["status"], run["answer"]) == ("succeeded", [1, "it's\n", 3, 4])
    assert client.replay(run)["replay"]["verdict"] == "identical"
    assert entries == [(150, "tea"), (2, "none"), (3, "late"), (4, "none")]


def test_smolagents_goes_on_after_a_limit_and_uses_its_own_final_answer(client):
    class Shout(FinalAnswerTool):
        def forward(self, answer):
            return answer.upper()

    executor = RepriseExecutor(client, agent={"policy": {"step_cpu_seconds": 1}})
    codes = ("word = 'kept'", "while True: pass", "def (", "final_answer(word)")
    with agent_on(executor, *codes, tools=[Shout()]) as agent:
        assert agent.run("Loop") == "KEPT"
    errors = [str(step.error) for step in agent.memory.steps[1:]]
    assert "are lost" in errors[1] and "SyntaxError" in errors[2]
    with pytest.raises(RepriseError, match="'lock' cannot go"):
        executor.send_variables({"lock": threading.Lock()})


def test_a_tool_runs_once_though_replies_are_lost(server):
    entries = []
    with Relay(server, *["lose", "pass"] * 8) as relay:
        executor = RepriseExecutor(Client(relay.url, make_key(server, "executor", "run")))
        with agent_on(executor, "final_answer(book(1).day)", tools=[ledger_tool(entries)]) as agent:
            assert agent.run("Book") == 1
    assert entries == [(1, "none")]


def test_a_reviewer_can_reject_a_call_and_cancel_the_run(client, tools):
    executor = RepriseExecutor(
        client, agent={"tools": ["charge"], "policy": {"approval": "writes"}}
    )
    codes = ("charge(1)", "charge(2)", "charge(3)", "Out of steps", "final_answer('anew')")

    def review():
        def pending():
            runs = client.list(status="waiting")
            return next((r for r in runs if r["waiting"]["reason"] == "approval"), None)

        client.decide(eventually(pending), "reject", comment="Too dear")
        client.cancel(eventually(pending))

    reviewer = threading.Thread(target=review)
    reviewer.start()
    with agent_on(executor, *codes) as agent:
        agent.run("Book", max_steps=3)
        reviewer.join()
        errors = [str(step.error) for step in agent.memory.steps[1:4]]
        assert "Too dear" in errors[0] and all("has ended" in error for error in errors[1:])
        assert agent.run("Again") == "anew" and tools.requests == []


@pytest.mark.parametrize("form", [Client, pytest.param(Awaited, marks=pytest.mark.long)])
def test_a_stream_resumes_with_no_gap_and_no_repeat(server, form):
    run = server.script(
        "print('\u2028\x85')", "final_answer(ask_user('How many?'))", tools=["ask_user"]
    )
    server.decide(run, "answer", answer=2**70)

    class Cutting(Relay):
        def answer(self, exchange):
            sent = exchange.received
            whole = server.request("GET", sent.path, None, dict(sent.headers)).body
            events = whole.split(b"\n\n")
            exchange.respond(whole if len(events) < 5 else b"\n\n".join(events[:4])[:-5])

    with Cutting(server) as relay:
        *events, end = form(relay.url, KEY).stream(run)
    assert [event.data for event in events] == server.events(run) and len(relay.requests) > 2
    assert (end.type, end.data["answer"]) == ("end", 2**70)
