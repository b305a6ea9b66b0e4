"""Requests that come to a server that does not hold their project."""

import asyncio
import hashlib
import http.client
import json
import random
import signal
import socket
import threading
from pathlib import Path

import openai
import pytest
from e2b_code_interpreter import Sandbox
from reprise_client import Client

from tests.e2e.api.e2b.conftest import point  # noqa: F401
from tests.e2e.api.test_streams import Stream
from tests.e2e.server.http import test_tls as tls
from tests.postgres.holders import holder_first, logged
from tests.support import mcp_client, readers, stores
from tests.support.access import member, refusal
from tests.support.database_proxy import DatabaseProxy
from tests.support.pages import Visitor
from tests.support.postgres import free_port, query
from tests.support.relay import Relay
from tests.support.server import KEY, PATIENCE, clean_environment, eventually
from tests.support.services import Recorder, block

MAX_HEAD = 64 << 10


@pytest.fixture
def pair(servers):
    """The holder of the default project, and another server."""
    return holder_first(servers(2, public_url="https://example.com"))


def headers_of(response):
    return sorted(item for item in response.headers.items() if item[0] != "Date")


def resident_mb(server):
    return int(Path(f"/proc/{server.process.pid}/statm").read_text().split()[1]) >> 8


def misstate(server, column, value):
    """Changes what the first server tells the others of itself, which it does at each renewal."""
    query(
        server.database,
        "CREATE FUNCTION misstate() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN "
        f"NEW.{column} = '{value}'; RETURN NEW; END $$; CREATE TRIGGER misstate BEFORE UPDATE "
        "ON servers FOR EACH ROW WHEN (NEW.epoch = 1) EXECUTE FUNCTION misstate()",
    )
    eventually(lambda: query(server.database, f"SELECT {column} FROM servers") == [(value,)])


def chat(server, task, **options):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as sdk:
        messages = [{"role": "user", "content": task}]
        reply = sdk.chat.completions.create(model="clerk", messages=messages, **options)
        return list(reply) if options else reply


def test_a_reply_is_as_if_the_holder_had_been_asked(pair, tools):
    holder, other = pair
    made = other.request("POST", f"/v1/runs?wait={PATIENCE}", {"script": ["final_answer(6 * 7)"]})
    run = made.json
    assert (made.status, run["answer"]) == (201, 42)
    assert made.headers["Location"] == f"/v1/runs/{run['id']}"
    path = made.headers["Location"]
    requests = [
        ("GET", path, None),
        ("HEAD", path, None),
        ("GET", f"{path}/export", None),
        ("HEAD", f"{path}/export", None),
        ("GET", f"{path}/verification?all_projects=true", None),
        ("GET", "/v1/runs?search=%C3%A9+%2F", None),
        ("GET", "/v1/agents/..", None),
        ("GET", "/v1/restored", None),
        ("POST", "/v1/runs", b"{"),
        ("POST", f"{path}/findings", b" " * 300_000),
        ("DELETE", "/v1/agents/nobody", None),
        ("GET", f"/runs/{run['id']}/steps/1", None),
    ]
    for number, (method, target, body) in enumerate(requests):
        sent = {"X-Request-Id": f"same-{number}", "Host": "reprise.example"}
        direct, forwarded = (each.request(method, target, body, sent) for each in pair)
        assert (forwarded.status, forwarded.body) == (direct.status, direct.body), target
        assert headers_of(forwarded) == headers_of(direct), target
    assert [line["forwarded"] for line in eventually(lambda: logged(other, "same-0"))] == ["out"]
    eventually(lambda: [line.get("forwarded") for line in logged(holder, "same-0")] == [None, "in"])

    # Its headers fit the forwarder's limit, but with the claim they are over the holder's.
    sizes = range(MAX_HEAD - 500, MAX_HEAD, 100)
    statuses = [other.request("GET", path, headers={"X-Fill": "x" * n}).status for n in sizes]
    assert statuses[0] == 200 and set(statuses[-3:]) <= {400, 413}

    for own in ("/metrics", "/openapi.json", "/assets/style.css"):
        assert other.request("GET", own, headers={"X-Request-Id": "own"}).status == 200
    assert other.request("POST", "/v1/reload", headers={"X-Request-Id": "own"}).status == 200
    assert not logged(holder, "own")

    for claim in ("x", "eyJvdmVyX3RscyI6dHJ1ZX0=" * 3):
        forged = holder.request("GET", path, headers={"Reprise-Forwarded": claim})
        assert refusal(forged) == (403, "forbidden")
    assert other.request("POST", "/cluster/notices").status == 404


def test_streams_callbacks_and_the_sdks(pair, model, tools, lookup_gate, point):  # noqa: F811
    holder, other = pair
    agent = {"tools": ["charge", "lookup", "callback_url", "wait_for_signal"]}
    code = "lookup()\ncharge(1, note=callback_url('bank'))\nfinal_answer(wait_for_signal('bank'))"
    run = other.submit(script=[code], agent=agent)
    stream = Stream(other, run)
    events = stream.until("run.created")  # While the run is held up, so nothing buffers it.
    lookup_gate.set()
    token = eventually(lambda: tools.received("charge"))[0].json["note"].rpartition("/")[2]
    assert other.request("POST", f"/v1/callbacks/{token}", {"paid": 1}, key=None).status == 200
    assert other.request("POST", f"/v1/callbacks/{token}0", key=None).status == 404
    events += stream.until()
    assert (events[-1].type, events[-1].data["answer"]) == ("end", {"paid": 1})
    assert [event.id for event in events if event.id] == [e["seq"] for e in holder.events(run)]

    other.request("PUT", "/v1/agents/clerk", {})
    task = model.task(block("final_answer('done')"))
    assert chat(other, task).choices[0].message.content == "done"
    chunks = chat(other, task, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "done"

    point(other)
    with Sandbox.create() as sandbox:
        sandbox.files.write("/tmp/a", b"\xff" * 300_000)
        assert sandbox.run_code("len(open('/tmp/a', 'rb').read())").text == "300000"
        assert sandbox.commands.run("echo hello").stdout == "hello\n"


def test_an_mcp_reply_is_delivered_only_when_the_client_has_it(pair, tools):
    _, other = pair

    async def use():
        async with mcp_client.connect(other, mode="legacy") as client:
            first = await client.call_tool(
                "run_python", {"code": "n = 0", "wait_seconds": PATIENCE}
            )
            step = {"code": "n += 1\nn", "session": first.structured_content["session"]}
            step["wait_seconds"] = PATIENCE
            return [(await client.call_tool("run_python", step)).structured_content for _ in "abc"]

    assert [each["answer"] for each in asyncio.run(use())] == [1, 2, 3]

    # The forwarder takes all of this reply, but it is larger than the client's window.
    code = "charge(1)\nshow_image(b'\\x89PNG\\r\\n\\x1a\\n' + bytes(500_000))"
    cut = mcp_client.begin(other, "run_python", code=code)
    cut.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    cut.sock.recv(1)
    cut.close()
    assert mcp_client.call(other, "run_python", code=code)["repeated"]
    assert len(tools.received("charge")) == 1


@pytest.mark.long
def test_a_slow_reader_holds_back_the_holder(pair, tmp_path):
    holder, other = pair
    data = random.Random(1).randbytes(40 << 20)
    (tmp_path / "large").write_bytes(data)
    inputs = [{"path": "a", "file": Client(other.url, KEY).upload(tmp_path / "large")["digest"]}]
    run = other.run(script=["import shutil; shutil.copy('/inputs/a', '/outputs')"], inputs=inputs)
    (artifact,) = other.steps(run)[0]["artifacts"]
    before = resident_mb(other)
    path = f"/v1/artifacts/{artifact['id']}/content"
    download = readers.ask(other, path, {"X-Request-Id": "slow"})
    assert holder.request("GET", path).body == data  # Time enough to have sent the other too.
    assert not logged(holder, "slow") and resident_mb(other) < before + 16
    assert download.read() == data


@pytest.mark.long
def test_a_client_that_leaves_ends_the_request(pair, model, tools, lookup_gate):
    holder, other = pair
    other.request("PUT", "/v1/agents/clerk", {"tools": ["lookup"]})
    messages = [{"role": "user", "content": model.task(block("lookup()"))}]
    connection = http.client.HTTPConnection("127.0.0.1", other.port)
    body = json.dumps({"model": "clerk", "messages": messages})
    connection.request("POST", "/v1/chat/completions", body, tls.AUTHORIZED)
    eventually(lambda: tools.received("lookup"))
    connection.close()
    assert holder.wait(holder.get("/v1/runs")["data"][0])["status"] == "cancelled"


@pytest.mark.long
@pytest.mark.parametrize("stopped", [0, 1], ids=["holder", "forwarder"])
def test_a_server_that_stops_lets_requests_go_and_their_runs_go_on(
    pair, model, tools, lookup_gate, background, stopped
):
    _, other = pair
    other.request("PUT", "/v1/agents/clerk", {"tools": ["lookup"]})
    chatting = background(chat, other, model.task(block("final_answer(lookup())")))
    eventually(lambda: tools.received("lookup"))
    waiting = background(other.run, script=["lookup()"], agent={"tools": ["lookup"]})
    eventually(lambda: len(tools.received("lookup")) == 2)
    stopping = background(pair[stopped].stop)
    assert waiting.result()["finished_at"] is None
    if stopped:
        assert "goes on" in str(chatting.exception())
    lookup_gate.set()
    if not stopped:
        assert chatting.result().choices[0].message.content == "1"
    stopping.result()
    left = pair[1 - stopped]
    assert [left.wait(run)["status"] for run in left.items("/v1/runs")] == ["succeeded"] * 2


@pytest.mark.long
def test_requests_to_a_frozen_holder_end_with_its_lease(pair, background):
    holder, other = pair
    run = other.script("1")
    holder.process.send_signal(signal.SIGSTOP)
    try:
        read = background(other.request, "GET", f"/v1/runs/{run['id']}")
        write = other.request("POST", "/v1/runs", {"script": ["2"]})
        assert refusal(write) == (503, "holder_lost")
        assert (write.headers["Retry-After"], write.headers["X-Should-Retry"]) == ("1", "false")
        assert read.result().json == run
    finally:
        holder.process.send_signal(signal.SIGCONT)
    assert [each["id"] for each in other.items("/v1/runs")] == [run["id"]]


@pytest.mark.long
def test_a_request_waits_for_the_heir_of_a_dead_holder(pair):
    holder, other = pair
    holder.kill()
    assert Client(other.url, KEY).run(script=["final_answer(1)"])["answer"] == 1
    assert len(other.items("/v1/runs")) == 1


@pytest.mark.long
def test_a_rolling_restart_fails_no_request_of_our_clients(servers, background, tmp_path):
    """The clients reach one server, as they would a load balancer, while the others take turns."""
    projects = {name: {} for name in "abcde"}
    front, *others = servers(3, projects=projects)
    done = threading.Event()

    def work(project):
        client, count = Client(front.url, KEY, project=project), 0
        while not done.is_set():
            run = client.run(script=["final_answer(1)"])
            assert run["answer"] == 1
            client.create_key(f"key{count}", ["read"])
            count += 1
        assert query(front.database, "SELECT count(*) FROM runs WHERE project = %s", project) == [
            (count,)
        ]
        return count

    def command():
        while not done.is_set():
            listed = front.cli("list")
            assert listed.returncode == 0, listed.stderr
        return 1

    working = [*(background(work, name) for name in "abc"), background(command)]
    try:
        for server in others:
            server.stop()
            server.start()
            sql = "SELECT 1 FROM leases JOIN servers USING (epoch) WHERE url = %s"
            eventually(lambda url=server.url, sql=sql: query(front.database, sql, url))
    finally:
        done.set()
    assert all(each.result() for each in working)


@pytest.mark.long
@pytest.mark.parametrize("by", ["client", "command"])
def test_an_upload_starts_again_when_its_project_moves(pair, tmp_path, by):
    holder, other = pair
    data = random.Random(1).randbytes(9 << 20)
    (tmp_path / "large").write_bytes(data)
    (tmp_path / "script.py").write_text("final_answer(len(open('/inputs/large', 'rb').read()))")

    class Moving(Relay):
        def answer(self, exchange):
            if exchange.command == "PUT" and not exchange.path.endswith("offset=0"):
                holder.stop()
            super().answer(exchange)

    with Moving(other) as relay:
        if by == "client":
            file = Client(relay.url, KEY).upload(tmp_path / "large")
            assert file["digest"] == hashlib.sha256(data).hexdigest()
        else:
            env = clean_environment(REPRISE_URL=relay.url, REPRISE_API_KEY=KEY)
            ran = other.cli(
                "run", "--script", "script.py", "--input", "large", env=env, cwd=tmp_path
            )
            assert (ran.returncode, ran.stdout.strip()) == (0, str(len(data))), ran.stderr
        assert [request.path for request in relay.requests].count("/v1/uploads") == 2


@pytest.mark.long
def test_a_run_that_changed_while_its_project_was_away_is_read_again(servers):
    projects = {name: {} for name in "abc"}
    (home,) = servers(1, projects=projects)
    clients = {name: member(home, name) for name in projects}
    paths = {name: f"/v1/runs/{each.script('1')['id']}" for name, each in clients.items()}
    assert all(clients[name].get(path) for name, path in paths.items())
    (away,) = servers(1, projects=projects)
    moved = eventually(
        lambda: next(
            (name for name in projects if holder_first([home, away], name)[0] is away), None
        )
    )
    assert clients[moved].request("DELETE", paths[moved]).status == 200
    away.stop()
    assert clients[moved].request("GET", paths[moved]).status == 404


@pytest.mark.long
def test_the_rate_is_charged_once(servers):
    pair = servers(2, projects={"shop": {"requests_per_minute": 2}})
    key = member(pair[0], "shop").key
    holder, other = holder_first(pair, "shop")
    replies = [each.request("GET", "/v1/runs", key=key) for each in (other, other, holder, other)]
    assert [reply.status for reply in replies] == [200, 200, 429, 429]
    assert len(replies[-1].headers.get_all("Retry-After")) == 1


def test_peers_are_known_by_their_keys_and_use_no_proxy(servers, tmp_path):
    with Recorder() as proxy:
        env = {name: proxy.url for name in ("https_proxy", "http_proxy", "ALL_PROXY")}
        (secure,) = servers(1, env, tls=tls.make_certificate(tmp_path / "tls"))
        holder_first([secure])
        # This machine, by an address that is not exempt from proxies, nor in the certificate.
        misstate(secure, "url", f"https://0.0.0.0:{secure.port}")
        (plain,) = servers(1, env)
        assert holder_first([secure, plain])[0] is secure
        assert plain.script("final_answer(1)")["answer"] == 1
        # The client came in plain text, whatever the servers speak between them.
        visitor = Visitor(plain).sign_in()
        signed_out = visitor.send(visitor.open("/runs").form("/sign-out"))
        assert "Secure" not in signed_out.headers["Set-Cookie"]
        assert "https://0.0.0.0" in plain.log and not proxy.requests


@pytest.mark.long
def test_a_peer_with_another_key_is_sent_nothing(servers, tmp_path):
    (secure,) = servers(1, tls=tls.make_certificate(tmp_path / "tls"))
    holder_first([secure])
    wrong = "sha256//" + "A" * 43 + "="
    misstate(secure, "tls_key", wrong)
    (plain,) = servers(1)
    refused = plain.request("GET", "/v1/runs", headers={"X-Request-Id": "pinned"})
    assert refusal(refused) == (503, "project_moving") and "pinned" in refused.json["detail"]
    assert (refused.headers["Retry-After"], refused.headers["X-Should-Retry"]) == ("1", "true")
    assert not logged(secure, "pinned")


@pytest.mark.long
def test_an_advertised_url_that_leads_to_no_peer_is_named(servers, serve):
    alone = serve(env={stores.VARIABLE: None})
    (other,) = servers(1)
    with Recorder() as stranger:
        for url in (stranger.url, alone.url):
            (holder,) = servers(1, args=["--advertise", url])
            other.stop()
            other.start()
            for method in ("GET", "POST"):
                refused = other.request(method, "/v1/runs")
                assert refusal(refused) == (503, "holder_lost")
                assert all(word in refused.json["detail"] for word in (url, "--advertise"))
            holder.stop()


@pytest.mark.long
def test_servers_that_advertise_one_url_are_told_so(servers):
    port = free_port()
    (holder,) = servers(1, args=["--advertise", f"http://127.0.0.1:{port}"])
    (other,) = servers(1, args=["--listen", f"127.0.0.1:{port}"])
    refused = other.request("GET", "/v1/runs")
    assert refusal(refused) == (503, "project_moving") and "--advertise" in refused.json["detail"]
    assert f"2 servers advertise {other.url}" in holder.cli("doctor").stdout


def test_while_the_database_is_away(servers, database, background):
    with DatabaseProxy(int(database.rpartition(":")[2].partition("/")[0])) as proxy:
        (server,) = servers(1, {stores.VARIABLE: proxy.url(database)})
        visitor = Visitor(server).sign_in()
        proxy.cut()
        eventually(lambda: server.request("GET", "/readyz").status == 503)
        assert server.request("GET", "/healthz").status == 200
        refused = server.request("POST", "/v1/runs", {"script": ["1"]})
        assert refusal(refused) == (503, "database_unavailable")
        assert (refused.headers["Retry-After"], refused.headers["X-Should-Retry"]) == ("1", "true")
        assert "database_unavailable" in visitor.open("/runs", 503).text
        visitor.open("/sign-in", 503)

        # Neither is safe to repeat, but the server says that it did nothing.
        before = server.log.count('"route":"/v1/keys"')
        by_client = background(Client(server.url, KEY, retries=99).create_key, "one", ["read"])
        by_command = background(server.cli, "key", "create", "two", "--scopes", "read")
        eventually(lambda: server.log.count('"route":"/v1/keys"') >= before + 4)
        proxy.restore()
        assert by_client.result()["name"] == "one"
        assert by_command.result().returncode == 0, by_command.result().stderr
        assert server.items("/v1/runs") == []
        server.stop()
