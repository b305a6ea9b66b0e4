"""Tools that are Python source, and importing one from a stand-in for the Hugging Face Hub."""

import hashlib
import json
import subprocess
import sys

import pytest

from tests.support.durability import answer, crash, events
from tests.support.server import BINARY, Server, clean_environment
from tests.support.services import block

DECORATED = '''
from typing import Literal, Optional
from smolagents import tool

@tool
def convert(amount: float, to: Literal["EUR", "GBP"], fee: Optional[int] = None) -> str:
    """Converts dollars.

    Args:
        amount: How many dollars,
            at most a million.
        to: The currency.
        fee: In cents.
    """
    return f"{amount * 2} {to}"  # private-remark
'''
SUBCLASS = """
from smolagents.tools import Tool

class Counter(Tool):
    name = "count_up"
    description = "Counts " + "up."
    inputs = {"by": {"type": "integer", "description": "The stride.", "nullable": True}}
    output_type = "integer"
    first = 10

    def setup(self):
        self.total = self.first
        super().setup()

    def forward(self, by: int = 1):
        self.total += by
        return self.total
"""
PLAIN = '''
import json, urllib.request

def _post(url, body):
    return json.load(urllib.request.urlopen(url, json.dumps(body).encode()))

def bill(url: str, cents: list[int]):
    """Sends a bill."""
    return _post(url, {"cents": sum(cents)})["receipt"]
'''
USES = "[convert(2.0, to='EUR'), count_up(), count_up(5), count_up({'by': 2})]"
COMMIT = "0123456789abcdef0123456789abcdef01234567"


def python(source):
    return {"type": "python", "source": source}


def test_smolagents_tools_work_as_they_do_there(serve, model, tmp_path):
    saved = tmp_path / "counter.py"
    saved.write_bytes(b"\xef\xbb\xbf" + SUBCLASS.replace("\n", "\r\n").encode())
    configured = {"convert": python(DECORATED), "count_up": {"type": "python", "file": str(saved)}}
    server = serve(tools=configured)
    task = model.task(block(f"final_answer({USES})"))
    run = server.run(task=task, agent={"tools": list(configured)})

    original = tmp_path / "original.py"
    original.write_text(f"{DECORATED}{SUBCLASS}\ncount_up = Counter()\nprint({USES})")
    printed = subprocess.check_output([sys.executable, original], text=True)
    assert str(answer(run)) == printed.strip() == "['4.0 EUR', 11, 16, 18]"
    prompt = model.conversations(task)[0][0]["content"]
    assert 'def convert(amount: float, to: Literal["EUR", "GBP"], fee: int | None = None)' in prompt
    assert "How many dollars, at most a million." in prompt
    assert "def count_up(by: int = 1)" in prompt
    assert "Counts up." in prompt
    assert "private-remark" not in json.dumps(model.conversations(task))


def test_a_run_pins_the_source_and_its_requests_are_calls(serve, tools):
    hosts = {"allow_hosts": [tools.url.removeprefix("http://")]}
    server = serve(tools={"bill": python(PLAIN)}, policy_ceiling=hosts)
    bill = f"bill('{tools.url}/charge', [1, 2])"
    steps = [f"first = {bill}", "ask_user('Again?')", f"final_answer([first, {bill}])"]
    run = server.script(*steps, tools=["bill", "ask_user"], policy=hosts)
    assert "403" in server.script(bill, tools=["bill"])["error"]["message"]
    server.config["tools"] = {}
    crash(server)
    assert answer(server.decide(server.wait(run), "answer", answer="yes")) == [1, 2]
    assert server.replay(run)["replay"]["verdict"] == "identical"
    server.config["tools"] = {"bill": python(PLAIN)}
    crash(server)
    assert answer(server.fork(run, from_step=1, code=f"final_answer({bill})")) == 1
    assert len(tools.received("charge")) == 2


def test_the_source_runs_in_sandboxes_alone_and_may_need_a_package(serve, tmp_path):
    trace = tmp_path / "trace"
    source = (
        f"import absent_package\nprint('loading')\nopen({str(trace)!r}, 'w')\n"
        "def mean(table: absent_package.Table, column: str): 'Averages.'"
    )
    server = serve(tools={"average": python(source)})
    run = server.script("average(None, 'a')", tools=["average"])
    assert server.steps(run)[0]["error"]["code"] == "missing_dependency"
    (pinned,) = events(server, run, "run.created")[0]["tools"]
    assert pinned["parameters"]["properties"] == {"table": {}, "column": {"type": "string"}}
    assert not trace.exists()


NEEDS_PACKAGES = """
import functools, os
from smolagents import Tool, tool
from absent_package import BaseModel, Index, retry

class Order(BaseModel):
    cents: int

@tool
@retry(times=3)
def fetch(page: int, *, key: str = os.environ["KEY"], size: int = 5): ...

class Retriever(Tool):
    name = "retrieve"
    description = "Finds."
    inputs = {"query": {"type": "string"}}
    shared = Index()

    def __init__(self, documents):
        self.index = Index(documents)

    def forward(self, query): ...

retriever = Retriever(["a"])

@functools.cache
def double(n: int):
    return 2 * n
"""


def test_tools_are_described_without_the_packages_that_they_need(serve):
    names = ["fetch", "retrieve", "double"]
    server = serve(tools=dict.fromkeys(names, python(NEEDS_PACKAGES)))
    pinned = events(server, server.script("1", tools=names), "run.created")[0]["tools"]
    fetch, retrieve, double = (tool["parameters"] for tool in pinned)
    assert fetch["properties"]["key"] == {"type": "string"}
    assert fetch["properties"]["size"] == {"type": "integer", "default": 5}
    assert [p["required"] for p in (fetch, retrieve, double)] == [["page"], ["query"], ["n"]]


def test_a_forged_call_to_a_python_tool_is_denied(serve):
    server = serve(tools={"bill": python(PLAIN)})
    call = """session.call('bill', '"bill"', '{"url": "", "cents": []}')"""
    run = server.script(f"from _reprise import session\nfinal_answer({call})", tools=["bill"])
    assert answer(run)["error"]["code"] == "tool_unavailable"


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (python("def f(:"), "tools.f: SyntaxError"),
        (python("def a(): pass\ndef b(): pass"), "could mean any of a, b"),
        (python("from absent import Base\nclass F(Base): pass"), "No module named 'absent'"),
        (python("class F(Absent): inputs = {}\ndef helper(): pass"), "'Absent' is not defined"),
        (python(SUBCLASS + "    def __init__(self, n): pass"), "end the source with an instance"),
        (python("def f(): pass") | {"sha256": "0" * 64}, "tools.f.sha256: the source has changed"),
        ({"type": "python"}, "either source or file"),
    ],
)
def test_a_bad_tool_stops_the_start(tmp_path, config, words):
    with pytest.raises(AssertionError, match=words):
        Server(tmp_path, {"tools": {"f": config}}).start()


def test_import_from_the_hub(serve, tools, model, tmp_path):
    model.answer = lambda exchange: exchange.respond(SUBCLASS.encode())
    tools.handlers = {
        "api/spaces/acme/count-up/revision/main": lambda e: e.respond({"sha": COMMIT}),
        f"spaces/acme/count-up/resolve/{COMMIT}/tool.py": lambda e: e.respond(
            b"", 307, {"Location": f"{model.url}/cache"}
        ),
        "api/spaces/acme/count-up/revision/gone": lambda e: e.respond({}, 404),
    }

    def run_import(*args):
        env = clean_environment(HF_ENDPOINT=tools.url, HF_TOKEN="hf_token")
        command = [BINARY, "tool", "import", *args]
        return subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)

    imported = run_import("acme/count-up")
    entry = json.loads(imported.stdout)
    assert COMMIT in imported.stderr
    assert entry["count_up"]["sha256"] == hashlib.sha256(SUBCLASS.encode()).hexdigest()
    assert {request.headers["Authorization"] for request in tools.requests} == {"Bearer hf_token"}
    assert "Authorization" not in model.requests[0].headers
    assert run_import("acme/count-up", "--revision", COMMIT).stdout == imported.stdout
    assert answer(serve(tools=entry).script("final_answer(count_up())", tools=["count_up"])) == 11
    assert "HTTP 404" in run_import("acme/count-up", "--revision", "gone").stderr
    assert "OWNER/NAME" in run_import("../x").stderr
    (tmp_path / "count_up.py").write_text("mine")
    assert "exists and differs" in run_import("acme/count-up").stderr
