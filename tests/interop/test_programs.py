"""Other people's programs, on loopback: mcp-server-git, the official MCP SDK, and Phoenix."""

import json
import subprocess
import sys

import pytest

from tests.support.calling import calls, final
from tests.support.durability import answer
from tests.support.programs import fetch, free_port, running
from tests.support.server import PATIENCE, ROOT, clean_environment, eventually
from tests.support.services import block

PROGRAMS = ROOT / "build/interop/bin"  # Made by `scripts/test interop`.
# Its gRPC server would listen on every interface, and has no setting against that.
PHOENIX = """
import asyncio
from phoenix.server import grpc_server, main
grpc_server.GrpcServer.__aenter__ = lambda self: asyncio.sleep(0)
main.main()
"""
SDK_SERVER = """
import base64
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.types import CallToolResult, InputRequiredResult, TextContent

server = MCPServer("desk", log_level="ERROR")

@server.tool(name="查询库存")
def stock(item: str) -> list[dict]:
    return [{"item": item, "left": 1.0}, {"item": "é", "left": None}]

@server.tool()
def note() -> CallToolResult:
    text = TextContent(type="text", text="Serviced each March.")
    return CallToolResult(content=[text], structured_content={"revision": 417})

@server.tool(structured_output=False)
def screenshot() -> Image:
    return Image(data=base64.b64decode("R0lGODlhAQABAAAAACw="), format="gif")

@server.tool()
def report(ctx: Context) -> str | InputRequiredResult:
    return ctx.request_state or InputRequiredResult(request_state="half done")

server.run()
"""


def test_mcp_server_git(serve, tmp_path):
    def git(*args):
        return subprocess.check_output(["git", "-C", repository, *args], text=True)

    repository = tmp_path / "repository"
    repository.mkdir()
    git("init", "-q")
    git("-c", "user.name=a", "-c", "user.email=a@b", "commit", "-qm", "First", "--allow-empty")
    (repository / "notes.txt").write_text("Grüße\n")
    entry = {
        "type": "stdio",
        "command": str(PROGRAMS / "mcp-server-git"),
        "args": ["--repository", "${REPOSITORY}"],
        "start_timeout_seconds": PATIENCE,
    }
    server = serve(mcpServers={"git": entry}, env={"REPOSITORY": str(repository)})
    run = server.run(
        script=[
            "git_add(path, ['notes.txt']); print(git_diff_staged(path))",
            "git_commit(path, 'Add notes'); git_log(path)",
        ],
        variables={"path": str(repository)},
        agent={"tools": ["git"]},
    )
    assert "Add notes" in str(answer(run)) and "+Grüße" in server.steps(run)[0]["stdout"]
    assert server.replay(run)["replay"]["verdict"] == "identical"
    assert git("log", "--format=%s") == "Add notes\nFirst\n"


def test_a_server_of_the_official_sdk(serve, model):
    entry = {"command": sys.executable, "args": ["-c", SDK_SERVER]}
    server = serve(mcpServers={"desk": entry | {"start_timeout_seconds": PATIENCE}})
    code = "stock = next(f for name, f in globals().items() if name.startswith('tool_'))"
    assert answer(server.script(code, "[stock('a'), note(), report()]", tools=["desk"])) == [
        {"result": [{"item": "a", "left": 1.0}, {"item": "é", "left": None}]},
        {"revision": 417, "_content": "Serviced each March."},
        {"result": "half done"},
    ]
    task = model.task(calls(("screenshot", {})), final(1))
    server.run(task=task, agent={"style": "tool_calling", "tools": ["desk"], "vision": True})
    assert model.conversations(task)[1][-1]["content"][-1]["type"] == "image_url"


@pytest.fixture
def phoenix(tmp_path):
    port = free_port()
    env = clean_environment(
        HOME=str(tmp_path),
        PHOENIX_HOST="127.0.0.1",
        PHOENIX_PORT=str(port),
        PHOENIX_ALLOWED_SANDBOX_PROVIDERS="NONE",
        PHOENIX_TELEMETRY_ENABLED="false",
        PHOENIX_ALLOW_EXTERNAL_RESOURCES="false",
    )
    command, url = [PROGRAMS / "python", "-c", PHOENIX, "serve"], f"http://127.0.0.1:{port}"
    with running(command, env, f"{url}/healthz", tmp_path / "phoenix.log"):
        yield url


def test_phoenix_takes_the_traces(serve, model, phoenix):
    def spans():
        found = json.loads(fetch(f"{phoenix}/v1/projects/agents/spans") or "{}").get("data", [])
        return len(found) == 4 and {span["name"]: span for span in found}

    resource = "openinference.project.name=agents"
    server = serve(
        env={"OTEL_EXPORTER_OTLP_ENDPOINT": phoenix, "OTEL_RESOURCE_ATTRIBUTES": resource}
    )
    server.run(task=model.task(block("final_answer(lookup())")), agent={"tools": ["lookup"]})
    found = eventually(spans)
    assert set(found) == {"invoke_agent", "chat scripted", "execute_step", "execute_tool lookup"}
    assert found["chat scripted"]["parent_id"] == found["invoke_agent"]["context"]["span_id"]
    assert found["chat scripted"]["attributes"]["gen_ai.usage.input_tokens"] == 100
