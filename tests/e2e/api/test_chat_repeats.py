"""A chat that is sent again with no idempotency key pays once. A new one is not taken for it."""

import contextlib
import http.client
import json
import signal
import socket
import threading
import time

import httpx2
import openai
import pytest

from tests.e2e.server.http import test_tls as tls
from tests.support.access import make_key
from tests.support.clock import MINUTE
from tests.support.rows import sql
from tests.support.server import KEY, PATIENCE, eventually
from tests.support.services import block

RETRY = {"X-Stainless-Retry-Count": "1"}


@pytest.fixture
def server(serve, clock):
    started = serve(env=clock.env)
    started.request("PUT", "/v1/agents/clerk", {"tools": ["charge"]})
    return started


@pytest.fixture
def task(model, gate):
    """Charges, and then waits for the gate."""
    finish = block("final_answer('paid')")
    return model.task(block("charge(1)"), lambda reply: (gate.wait(PATIENCE), reply.say(finish)))


@pytest.fixture
def long_task(model):
    return model.task(block("charge(1)\nfinal_answer('paid' * 10000)"))


def ask(server, task, key=KEY, stream=False, headers=None, user="", **options):
    """Returns the run's id."""
    options = {"max_retries": 0} | options
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, **options) as sdk:
        messages = [{"role": "user", "content": task}]
        reply = sdk.chat.completions.create(
            model="clerk", messages=messages, stream=stream, extra_headers=headers, user=user
        )
        parts = [each.choices[0].delta for each in reply] if stream else [reply.choices[0].message]
    assert "".join(part.content or "" for part in parts) == "paid"
    return reply.response.headers["reprise-run-id"] if stream else reply.id


def send(server, task, headers=None):
    """Gives the connection without reading from it. A long answer stays unacknowledged."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.sock = socket.socket()
    connection.sock.settimeout(PATIENCE)
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.sock.connect(("127.0.0.1", server.port))
    body = json.dumps(
        {"model": "clerk", "messages": [{"role": "user", "content": task}], "user": ""}
    )
    connection.request("POST", "/v1/chat/completions", body, tls.AUTHORIZED | (headers or {}))
    return connection


def read(connection):
    """Returns the run's id."""
    with contextlib.closing(connection):
        return json.load(connection.getresponse())["id"]


def await_reply(connection):
    connection.sock.recv(1, socket.MSG_PEEK)
    return connection


def await_charged(model, count=1):
    eventually(lambda: len(model.requests) == 2 * count)


@pytest.mark.parametrize("end", ["kill", "stop"])
def test_the_sdk_retries_across_a_restart(server, model, tools, task, gate, background, end):
    asking = background(ask, server, task, max_retries=10)
    await_charged(model)
    server.keep_port()
    getattr(server, end)()
    server.hold_port()
    gate.set()
    server.start()
    assert [asking.result()] == [run["id"] for run in server.items("/v1/runs")]
    assert len(tools.received("charge")) == 1


def test_a_stream_that_was_cut_is_asked_for_once_more(server, model, tools, task, gate, background):
    asking = background(ask, server, task, stream=True)
    await_charged(model)
    server.stop()
    assert isinstance(asking.exception(), httpx2.HTTPError | openai.APIError | AssertionError)
    gate.set()
    (first,) = server.start().items("/v1/runs")
    assert ask(server, task, key=make_key(server, "other", "run")) != first["id"]
    assert ask(server, task, user="other") != first["id"]
    assert ask(server, task, stream=True) == first["id"]
    assert len(tools.received("charge")) == 3

    eventually(lambda: not sql(server, "SELECT 1 FROM chats"))
    server.kill()
    assert ask(server.start(), task) != first["id"]
    assert len(tools.received("charge")) == 4


def test_equal_requests_at_once_each_keep_a_run(server, model, tools, task, gate, background):
    asking = [background(ask, server, task) for _ in range(3)]
    await_charged(model, 3)
    server.kill()
    assert all(isinstance(each.exception(), openai.APIConnectionError) for each in asking)
    gate.set()
    runs = {run["id"] for run in server.start().items("/v1/runs")}
    asking = [background(ask, server, task) for _ in range(3)]
    assert {each.result() for each in asking} == runs
    assert len(runs) == len(tools.received("charge")) == 3


@pytest.mark.parametrize(("minutes", "charges"), [(59, 1), (61, 2)])
def test_a_reply_waits_an_hour(
    server, model, tools, task, gate, background, clock, minutes, charges
):
    asking = background(ask, server, task)
    await_charged(model)
    server.stop()
    run = {"id": asking.exception().response.headers["reprise-run-id"]}
    gate.set()
    assert server.start().wait(run)["answer"] == "paid"
    clock.advance(minutes * MINUTE)
    ask(server, task)
    assert len(tools.received("charge")) == charges


def test_after_a_hang_up_a_person_can_ask_again_but_not_the_sdk(server, model, tools, task, gate):
    with contextlib.closing(send(server, task)):
        await_charged(model)
    (first,) = eventually(lambda: server.items("/v1/runs?status=cancelled"))
    gate.set()
    server.stop()
    assert ask(server.start(), task) != first["id"]
    eventually(lambda: sql(server, "SELECT run FROM chats") == [(first["id"],)])
    with pytest.raises(openai.UnprocessableEntityError, match=f"{first['id']} ended with cancel"):
        ask(server, task, headers=RETRY)
    assert len(tools.received("charge")) == 2


def test_the_sdks_own_timeout_makes_no_second_run(server, task):
    with pytest.raises(openai.UnprocessableEntityError, match="cancel"):
        ask(server, task, max_retries=5, timeout=2)
    assert len(server.items("/v1/runs")) == 1


def test_a_retry_keeps_the_run_when_the_first_connection_ends(server, model, tools, task, gate):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY) as sdk:
        create = sdk.chat.completions.create
        request = {"model": "clerk", "messages": [{"role": "user", "content": task}]}
        with create(**request, stream=True) as first:
            await_charged(model)
            retry = create(**request, stream=True, extra_headers=RETRY)
        run = first.response.headers["reprise-run-id"]
        assert server.get(f"/v1/runs/{run}?wait=1")["status"] == "running"
        gate.set()
        assert "".join(each.choices[0].delta.content or "" for each in retry) == "paid"
    assert len(tools.received("charge")) == 1


def test_a_hang_up_that_the_sdk_never_saw_makes_no_second_run(server, model, task, gate, clock):
    """As when a proxy drops the connection, and the SDK retries at its own timeout."""
    with contextlib.closing(send(server, task)):
        await_charged(model)
    (first,) = eventually(lambda: server.items("/v1/runs?status=cancelled"))
    gate.set()
    clock.advance(59 * MINUTE)
    with pytest.raises(openai.UnprocessableEntityError, match=f"{first['id']} ended with cancel"):
        ask(server, task, headers=RETRY)


def test_a_retry_that_leaves_gives_the_run_back(server, model, tools, task, gate):
    first = send(server, task)
    await_charged(model)
    with contextlib.closing(send(server, task, RETRY)):
        eventually(lambda: sql(server, "SELECT epoch FROM chats") == [(1,)])
    (run,) = server.items("/v1/runs")
    assert server.get(f"/v1/runs/{run['id']}?wait=1")["status"] == "running"
    gate.set()
    assert read(first) == run["id"]
    eventually(lambda: not sql(server, "SELECT 1 FROM chats"))


def test_a_stalled_server_gets_a_request_and_its_retry_at_once(server, tools, task, gate):
    gate.set()
    server.process.send_signal(signal.SIGSTOP)
    try:
        first, retry = send(server, task), send(server, task, RETRY)
    finally:
        server.process.send_signal(signal.SIGCONT)
    assert read(first) == read(retry)
    assert len(tools.received("charge")) == 1


def test_a_retry_is_of_the_request_that_came_or_left_last(server, model, task, gate, background):
    with contextlib.closing(send(server, task)):
        await_charged(model)
        twin = background(ask, server, task)
        await_charged(model, 2)
    eventually(lambda: server.items("/v1/runs?status=cancelled"))
    with pytest.raises(openai.UnprocessableEntityError, match="cancel"):
        ask(server, task, headers=RETRY, timeout=PATIENCE)
    gate.set()
    twin.result()


def test_a_retry_is_not_given_the_run_of_a_client_that_had_left_before(server, tools, task, gate):
    """That run ends late, since it waits for its write."""
    bank = threading.Event()
    tools.handlers["charge"] = lambda exchange: bank.wait(PATIENCE) and exchange.respond(1)
    with contextlib.closing(send(server, task)):
        eventually(lambda: tools.received("charge"))
    eventually(lambda: sql(server, "SELECT 1 FROM chats WHERE left_at != 0"))
    time.sleep(0.002)  # Times are in milliseconds.
    second = send(server, task)
    eventually(lambda: len(tools.received("charge")) == 2)
    bank.set()
    eventually(lambda: server.items("/v1/runs?status=cancelled"))
    retry = send(server, task, RETRY)
    server.request("PUT", "/v1/agents/later", {})  # Its commit follows the retry's.
    gate.set()
    assert read(retry) == read(second)


def test_a_client_that_hangs_up_on_its_answer_may_retry_late(server, tools, long_task, clock):
    await_reply(send(server, long_task)).close()
    (first,) = server.items("/v1/runs")
    assert read(send(server, long_task)) != first["id"]
    eventually(lambda: sql(server, "SELECT run FROM chats") == [(first["id"],)])
    clock.advance(59 * MINUTE)
    assert read(send(server, long_task, RETRY)) == first["id"]
    assert len(tools.received("charge")) == 2


def test_an_answer_that_is_never_acknowledged_is_given_again(server, tools, long_task):
    with contextlib.closing(await_reply(send(server, long_task))):
        assert [read(send(server, long_task))] == [run["id"] for run in server.items("/v1/runs")]
    assert len(tools.received("charge")) == 1


@pytest.mark.parametrize("end", [read, http.client.HTTPConnection.close], ids=["read", "closed"])
def test_how_a_connection_ends_is_moot_once_its_request_came_again(server, tools, long_task, end):
    first = await_reply(send(server, long_task))
    with contextlib.closing(await_reply(send(server, long_task))):
        (run,) = server.items("/v1/runs")
        end(first)
        time.sleep(0.3)  # In which the server learns of that.
        server.kill()
    assert read(send(server.start(), long_task)) == run["id"]
    assert len(tools.received("charge")) == 1


def test_an_answer_that_was_read_late_is_not_given_again(server, model, gate):
    """A third request has given up on both answers, and taken the other one."""
    finish = block("final_answer('paid' * 10000)")
    task = model.task(block("charge(1)"), lambda reply: (gate.wait(PATIENCE), reply.say(finish)))
    slow = send(server, task)
    await_charged(model)
    with contextlib.closing(send(server, task)) as stuck:
        await_charged(model, 2)
        gate.set()
        await_reply(slow)
        await_reply(stuck)
        assert len({read(send(server, task)), read(slow), read(send(server, task))}) == 3


@pytest.mark.long
def test_a_server_stops_while_a_request_waits_to_learn_of_a_delivery(server, tools, long_task):
    with (
        contextlib.closing(await_reply(send(server, long_task))),
        contextlib.closing(send(server, long_task)) as waiting,
    ):
        (first,) = server.items("/v1/runs")
        server.stop()
        assert waiting.getresponse().status in (200, 503)
    assert read(send(server.start(), long_task)) == first["id"]
    assert len(tools.received("charge")) == 1


def test_a_server_that_stops_learns_that_its_last_answer_arrived(server, long_task, background):
    slow = await_reply(send(server, long_task))
    stopping = background(server.stop)
    time.sleep(0.3)  # In which it would have stopped.
    first = read(slow)
    stopping.result()
    assert read(send(server.start(), long_task)) != first


@pytest.mark.parametrize("stream", [False, True])
def test_over_tls_each_reply_comes_whole_and_counts_as_delivered(serve, model, tmp_path, stream):
    server = serve(tls=tls.make_certificate(tmp_path))
    headers = tls.AUTHORIZED | {"Connection": "close"}
    messages = [{"role": "user", "content": model.task(block("final_answer('paid')"))}]
    body = {"model": "clerk", "messages": messages, "stream": stream}
    site = f"https://127.0.0.1:{server.port}/v1"
    options = {"verify": tls.trust(server), "headers": headers, "timeout": PATIENCE}
    with httpx2.Client(base_url=site, **options) as web:

        def chat(**headers):
            reply = web.post("chat/completions", json=body, headers=headers)
            assert '"paid"' in reply.text
            return reply.headers["reprise-run-id"]

        web.put("agents/clerk", json={}).raise_for_status()
        assert len({chat() for _ in range(10)}) == 10
        eventually(lambda: not sql(server, "SELECT 1 FROM chats"))
        # The run has ended, so a stream's last piece follows its first at once.
        assert len({chat(**{"Idempotency-Key": "one"}) for _ in range(100)}) == 1
