"""Chats, MCP calls and E2B's cells, which have no idempotency key, while servers come and go."""

import contextlib
import itertools
import random
import signal
import threading
import time
from pathlib import Path

import httpx2
import openai
import pytest
from e2b_code_interpreter import Sandbox

from tests.e2e.api.e2b.conftest import point  # noqa: F401
from tests.e2e.api.test_chat_repeats import read, send
from tests.postgres.holders import holder_first
from tests.postgres.test_forwarding import chat
from tests.support import mcp_client, waiting
from tests.support.access import member
from tests.support.postgres import query
from tests.support.server import KEY, eventually
from tests.support.services import block

# ruff: noqa: F811
pytestmark = pytest.mark.long
EITHER = pytest.mark.parametrize("stopped", [0, 1], ids=["holder", "forwarder"])


def projects_of(server):
    sql = "SELECT project FROM leases JOIN servers USING (epoch) WHERE url = %s"
    return [project for (project,) in query(server.database, sql, server.url)]


@EITHER
def test_a_server_that_drains_lets_a_chat_finish(
    servers, model, tools, lookup_gate, background, stopped
):
    pair = holder_first(servers(2, drain_seconds=600))
    pair[1].request("PUT", "/v1/agents/clerk", {"tools": ["lookup"]})
    chatting = background(chat, pair[1], model.task(block("final_answer(lookup())")))
    eventually(lambda: tools.received("lookup"))
    pair[stopped].process.send_signal(signal.SIGTERM)
    eventually(lambda: pair[stopped].request("GET", "/readyz").status == 503)
    time.sleep(0.5)  # In which it would have stopped.
    lookup_gate.set()
    assert chatting.result().choices[0].message.content == "1"
    process, pair[stopped].process = pair[stopped].process, None
    assert process.wait(60) == 0


def test_a_chat_outlives_the_server_that_forwarded_it(
    servers, model, tools, lookup_gate, background
):
    holder, other = holder_first(servers(2))
    holder.request("PUT", "/v1/agents/clerk", {"tools": ["charge", "lookup"]})
    task = model.task(block("charge(1)\nfinal_answer(lookup())"))
    chatting = background(chat, other, task)
    eventually(lambda: tools.received("lookup"))
    other.kill()
    assert isinstance(chatting.exception(), openai.APIConnectionError)
    eventually(lambda: query(holder.database, "SELECT server FROM chats") == [("",)])
    lookup_gate.set()
    assert chat(holder, task).choices[0].message.content == "1"
    assert len(tools.received("charge")) == len(holder.items("/v1/runs")) == 1


def test_a_chat_whose_answer_died_with_its_forwarder_is_given_it(
    servers, model, tools, lookup_gate
):
    holder, other = holder_first(servers(2))
    holder.request("PUT", "/v1/agents/clerk", {"tools": ["charge", "lookup"]})
    task = model.task(block("charge(1)\nfinal_answer(lookup())"))
    with contextlib.closing(send(other, task)):
        eventually(lambda: tools.received("lookup"))
        other.process.send_signal(signal.SIGSTOP)
        try:
            lookup_gate.set()
            eventually(lambda: "/v1/chat/completions" in holder.log)
        finally:
            other.kill()
    assert [read(send(holder, task))] == [run["id"] for run in holder.items("/v1/runs")]
    assert len(tools.received("charge")) == 1


def unread(server):
    """On how many connections bytes wait for the server."""
    rows = (line.split() for line in Path("/proc/net/tcp").read_text().splitlines())
    own = (row for row in rows if row[1].endswith(f":{server.port:04X}") and row[3] != "0A")
    return len({row[2] for row in own if int(row[4].partition(":")[2], 16)})


def test_word_of_a_hang_up_may_overtake_its_chat(servers, model, lookup_gate):
    holder, other = holder_first(servers(2))
    other.request("PUT", "/v1/agents/clerk", {"tools": ["lookup"]})
    # The holder needs several reads for the chat, and one for the notice.
    task = model.task(block("lookup()")) + " and more" * 4000
    holder.process.send_signal(signal.SIGSTOP)
    try:
        with contextlib.closing(send(other, task)):
            eventually(lambda: unread(holder) == 1)
        eventually(lambda: unread(holder) == 2)
    finally:
        holder.process.send_signal(signal.SIGCONT)
    (run,) = eventually(lambda: holder.items("/v1/runs"))
    assert holder.wait(run)["status"] == "cancelled"


class Balancer(httpx2.HTTPTransport):
    """Passes each request to any server that listens."""

    def __init__(self, servers):
        super().__init__(limits=httpx2.Limits(max_keepalive_connections=0))
        self.servers = servers

    def handle_request(self, request):
        for server in random.sample(self.servers, len(self.servers)):
            request.url = request.url.copy_with(port=server.port)
            try:
                return super().handle_request(request)
            except httpx2.ConnectError as error:
                refusal = error
        raise refusal


@pytest.mark.parametrize("end", ["stop", "kill"])
def test_chats_go_on_while_each_server_ends_in_turn(servers, model, tools, background, end):
    three = servers(3)
    three[0].request("PUT", "/v1/agents/clerk", {"tools": ["upsert"]})
    answered, done, numbers, lock = [], threading.Event(), itertools.count(), threading.Lock()

    def client():
        http = httpx2.Client(transport=Balancer(three))
        with openai.OpenAI(base_url=f"{three[0].url}/v1", api_key=KEY, http_client=http) as sdk:
            while not done.is_set():
                with lock:
                    n = next(numbers)
                    steps = f"upsert(n={n})", f"import time; time.sleep(0.3); final_answer({n})"
                    messages = [{"role": "user", "content": model.task(*map(block, steps))}]
                reply = sdk.chat.completions.create(model="clerk", messages=messages)
                assert reply.choices[0].message.content == str(n)
                answered.append(reply.id)

    def await_answers():
        wanted = len(answered) + 8
        eventually(lambda: len(answered) >= wanted or any(each.done() for each in clients))

    clients = [background(client) for _ in range(4)]
    try:
        for _ in three:
            await_answers()
            holder = holder_first(three)[0]
            holder.keep_port()
            getattr(holder, end)()
            holder.hold_port()
            await_answers()
            holder.start()
    finally:
        done.set()
    assert [each.exception() for each in clients] == [None] * 4
    assert sorted(answered) == sorted(run["id"] for run in three[0].items("/v1/runs"))
    assert len({each.headers["Idempotency-Key"] for each in tools.received("upsert")}) == len(
        answered
    )


def test_a_new_server_is_given_a_project_with_no_chat(
    servers, model, tools, lookup_gate, background
):
    projects = {"shop": {}}
    (home,) = servers(1, projects=projects)
    home.request("PUT", "/v1/agents/clerk", {"tools": ["lookup"]})
    chatting = background(chat, home, model.task(block("final_answer(lookup())")))
    member(home, "shop").submit(script=["import time; time.sleep(600)"])
    eventually(lambda: tools.received("lookup"))
    (away,) = servers(1, projects=projects)
    assert eventually(lambda: projects_of(away)) == ["shop"]
    lookup_gate.set()
    assert chatting.result().choices[0].message.content == "1"


@EITHER
def test_an_mcp_call_that_is_let_go_is_taken_up_again(servers, tools, lookup_gate, stopped):
    pair = holder_first(servers(2))
    code = "charge(1)\nlookup()"
    cut = mcp_client.begin(pair[1], "run_python", mcp_client.STATELESS, code=code)
    eventually(lambda: tools.received("lookup"))
    pair[stopped].stop()
    assert cut.getresponse().status == 503
    cut.close()
    lookup_gate.set()
    left = pair[1 - stopped]
    again = mcp_client.finish(mcp_client.begin(left, "run_python", mcp_client.STATELESS, code=code))
    assert (again["repeated"], again["answer"]) == (True, 1)
    assert len(tools.received("charge")) == len(left.items("/v1/runs")) == 1


def test_a_sandbox_keeps_its_variables_its_cell_and_its_timeout(
    servers, point, tools, lookup_gate, background
):
    holder, other = holder_first(servers(2))
    point(other).request("PUT", "/v1/agents/clerk", {"tools": ["lookup"]})
    sandbox = Sandbox.create("clerk", timeout=3600)
    sandbox.run_code("x = 41")
    cell = background(sandbox.run_code, "x += lookup()\nx")
    eventually(lambda: tools.received("lookup"))
    holder.stop()
    # It must not pass for a cell that has ended with no result.
    assert cell.exception() or cell.result().error, cell.result()
    lookup_gate.set()
    assert sandbox.run_code("x").text == "42"

    holder.start()
    sandbox.set_timeout(2)
    other.stop()
    (run,) = holder.items("/v1/runs")
    assert waiting.ended(holder, run)["status"] == "succeeded"


def test_clearing_the_mark_of_a_restore_ends_waits_on_every_server(servers, tools):
    projects = {"shop": {"tools": ["charge"]}}
    (first,) = servers(1, projects=projects)
    script = "wait_for_signal('go')", "final_answer(charge(cents=5))"
    clients = [member(first, name) for name in ("default", "shop")]
    runs = [each.script(*script, tools=["wait_for_signal", "charge"]) for each in clients]
    # The first server has started before any run was marked.
    (second,) = servers(1, args=["--restored"], projects=projects)
    moved = eventually(lambda: projects_of(second))
    assert len(moved) == 1
    for client, run in zip(clients, runs, strict=True):
        waiting.signal(client, run, "go")
        waiting.parked(client, run, "effect_in_doubt")
    assert (
        first.request("DELETE", "/v1/restored", headers={"Reprise-Project": moved[0]}).status == 200
    )
    for client, run in zip(clients, runs, strict=True):
        assert waiting.ended(client, run)["status"] == "succeeded"
    assert len(tools.received("charge")) == 2
