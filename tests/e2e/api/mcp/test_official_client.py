"""The official MCP client, over HTTP and stdio, with and without a handshake."""

import asyncio
import base64
import contextlib
import json
import re
import socket
import threading

import pytest
from mcp import Client, MCPError, StdioServerParameters

from tests.e2e.server.http.test_tls import make_certificate
from tests.support.mcp_client import STATELESS, connect
from tests.support.server import BINARY, PATIENCE, ROOT, clean_environment, eventually
from tests.support.services import block

pytestmark = pytest.mark.shared_server
each_way = pytest.mark.parametrize(
    ("transport", "mode"),
    [
        ("http", "auto"),
        ("stdio", "legacy"),
        pytest.param("http", "legacy", marks=pytest.mark.long),
        pytest.param("stdio", "auto", marks=pytest.mark.long),
    ],
)
PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(40))
PATIENT = {"wait_seconds": PATIENCE}


@pytest.fixture
def clerk(server):
    server.request("PUT", "/v1/agents/clerk", {"tools": ["charge"], "description": "Bills."})
    yield
    server.request("DELETE", "/v1/agents/clerk")


@each_way
def test_an_agent_and_code_over_three_calls(server, clerk, model, tools, transport, mode):
    task = model.task(block("final_answer([charge(cents)['receipt'], open('/inputs/a').read()])"))
    progress = []

    async def note(count, total, message):
        progress.append((count, message))

    async def use():
        async with connect(server, transport, mode) as client:
            assert client.protocol_version == (STATELESS if mode == "auto" else "2025-11-25")
            listed = {tool.name: tool for tool in (await client.list_tools()).tools}
            assert set(listed) == {"run_python", "get_result", "stop_run", "agent_clerk"}
            assert listed["agent_clerk"].description == "Bills."
            assert "def charge(cents: int" in listed["run_python"].description
            assert (await client.list_resources()).resources == []

            given = {"task": task, "variables": {"cents": 7}, "files": [{"path": "a", "text": "é"}]}
            answer = await client.call_tool("agent_clerk", given | PATIENT)
            assert not answer.is_error and answer.structured_content["answer"] == [1, "é"]

            files = [{"path": "in.png", "base64": base64.b64encode(PNG).decode()}]
            code = "png = open('/inputs/in.png', 'rb').read()\ntotal = 40"
            first = await client.call_tool("run_python", {"code": code, "files": files} | PATIENT)
            session = {"session": first.structured_content["session"]} | PATIENT
            assert session["session"] in first.content[0].text
            code = "total += charge(2)['echo']['cents']\nprint('charged')"
            await client.call_tool("run_python", {"code": code} | session, progress_callback=note)
            code = "open('/outputs/a.png', 'wb').write(png)\nshow_image(png)\ntotal"
            third = await client.call_tool("run_python", {"code": code} | session)
            assert third.structured_content["answer"] == 42
            text, shown, link, saved = third.content
            assert "42" in text.text and link.name == "a.png"
            assert base64.b64decode(shown.data) == base64.b64decode(saved.data) == PNG
            assert base64.b64decode((await client.read_resource(link.uri)).contents[0].blob) == PNG

            failed = await client.call_tool("run_python", {"code": "charge(3)\n1 / 0"} | session)
            assert failed.is_error and "ZeroDivisionError" in failed.content[0].text
            assert 'Do not repeat them:\n- charge {"cents":3}' in failed.content[0].text
            with pytest.raises(MCPError, match="no tool"):
                await client.call_tool("approve", {})
            ended = await client.call_tool("stop_run", {"run": session["session"]} | PATIENT)
            assert ended.structured_content["status"] == "succeeded"
            return {"id": session["session"]}

    run = asyncio.run(use())
    assert [request.json["cents"] for request in tools.received("charge")] == [7, 2, 3]
    assert [count for count, _ in progress] == list(range(1, len(progress) + 1))
    assert run["id"] in progress[0][1] and "charged" in "".join(text for _, text in progress)
    assert len(server.steps(run)) == 4


def test_the_manuals_configuration_works_over_tls(serve, tmp_path):
    server = serve(tls=make_certificate(tmp_path))
    url = f"https://127.0.0.1:{server.port}"
    page = next(ROOT.glob("docs/**/mcp-server.md")).read_text()
    trust = {"REPRISE_URL": url, "SSL_CERT_FILE": server.config["tls"]["certificate"]}
    making = re.search(r"```sh\nreprise (.*)", page)[1].split()
    key = server.cli(*making, env=clean_environment(**server.env, **trust)).stdout.strip()
    _, stdio = (
        json.loads(text.replace('"KEY"', f'"{key}"'))["mcpServers"]["reprise"]
        for text in re.findall(r"```json\n(.*?)```", page, re.DOTALL)
    )
    env = clean_environment(**stdio["env"] | trust)

    async def use():
        async with Client(
            StdioServerParameters(command=str(BINARY), args=stdio["args"], env=env)
        ) as client:
            return [await client.call_tool("run_python", {"code": "1"} | PATIENT) for _ in range(2)]

    first, second = (result.structured_content for result in asyncio.run(use()))
    assert first["url"] == f"{url}/runs/{first['run']}" and first["run"] != second["run"]


class Cable(socket.socket):
    """Carries connections to the server, until they are cut."""

    def __init__(self, server):
        super().__init__()
        self.bind(("127.0.0.1", 0))
        self.listen()
        self.url = f"http://127.0.0.1:{self.getsockname()[1]}"
        self.ends = []
        threading.Thread(target=self.serve, args=[server.port], daemon=True).start()

    def serve(self, port):
        with contextlib.suppress(OSError):
            while True:
                ends = [self.accept()[0], socket.create_connection(("127.0.0.1", port))]
                self.ends += ends
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self.carry, args=pair, daemon=True).start()

    def carry(self, source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def cut(self):
        for end in list(self.ends):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def __exit__(self, *details):
        self.shutdown(socket.SHUT_RDWR)
        self.cut()
        for end in [self, *self.ends]:
            end.close()


@each_way
def test_a_call_that_is_cut_and_sent_again_writes_once(server, tools, transport, mode):
    """Over stdio it is `reprise mcp` that sends the call again."""
    arguments = {"code": "charge(5)"} | PATIENT

    async def once(target):
        async with connect(target, transport, mode) as client:
            return (await client.call_tool("run_python", arguments)).structured_content

    with Cable(server) as cable:

        def cut(exchange):
            del tools.handlers["charge"]
            cable.cut()
            exchange.respond("paid")

        tools.handlers["charge"] = cut
        if transport == "http":
            with pytest.raises(Exception, match="TaskGroup"):
                asyncio.run(once(cable))
        again = asyncio.run(once(cable))
    assert (again["answer"], again["repeated"]) == ("paid", True)
    assert len(tools.received("charge")) == 1

    deliberate = asyncio.run(once(server))
    assert not deliberate["repeated"] and deliberate["run"] != again["run"]
    assert len(tools.received("charge")) == 2
    for result in (again, deliberate):
        server.cancel({"id": result["run"]})


@pytest.mark.parametrize(
    ("transport", "mode"),
    [("http", "legacy"), ("stdio", "auto"), pytest.param("http", "auto", marks=pytest.mark.slow)],
)
def test_cancelling_a_call_cancels_its_run(server, clerk, model, transport, mode):
    """The last case takes the 10 s for which the server expects the call to come again."""
    over = threading.Event()
    task = model.task(lambda exchange: over.wait(PATIENCE))

    async def use():
        async with connect(server, transport, mode) as client:
            arguments = {"task": task, "variables": {"way": transport + mode}} | PATIENT
            call = asyncio.create_task(client.call_tool("agent_clerk", arguments))
            await asyncio.to_thread(eventually, lambda: model.conversations(task))
            call.cancel()
            run = server.get("/v1/runs?limit=1")["data"][0]
            assert (await asyncio.to_thread(server.wait, run))["status"] == "cancelled"
            assert (await client.list_tools()).tools

    try:
        asyncio.run(use())
    finally:
        over.set()
