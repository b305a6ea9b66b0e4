"""An MCP server made with the official SDK: `TRANSPORT REVISION LEDGER [SOCKET]`.

The SDK speaks both revisions. For the earlier one, `server/discover` is refused before the SDK
sees it, as a server of that time would. Each write appends a line to the file LEDGER.
"""

import json
import os
import socket
import sys
from pathlib import Path
from typing import Annotated

import anyio
import uvicorn
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import BaseModel, Field

transport, revision, ledger = sys.argv[1:4]
server = MCPServer("shop", log_level="WARNING")


class Receipt(BaseModel):
    cents: int
    revision: str


@server.tool(name="card.charge")
async def charge(cents: int, ctx: Context, hang: bool = False) -> Receipt:
    """Charges a card."""
    with Path(ledger).open("a") as lines:
        print(cents, file=lines)
    if hang:
        await anyio.sleep_forever()
    return Receipt(cents=cents, revision=ctx.request_context.protocol_version)


@server.tool(annotations=ToolAnnotations(read_only_hint=True), structured_output=False)
def greet(city: Annotated[str, Field(json_schema_extra={"x-mcp-header": "City"})]) -> str:
    return f"Hello, {city}"


@server.tool(structured_output=False)
def picture() -> Image:
    return Image(data=b"pixels", format="png")


@server.tool()
def refuse() -> str:
    raise ToolError("out of stock")


def unknown_method(request_id):
    error = {"code": -32601, "message": "Method not found"}
    return json.dumps({"jsonrpc": "2.0", "id": request_id, "error": error})


def without_discovery(app):
    async def guarded(scope, receive, send):
        if (b"mcp-method", b"server/discover") not in scope.get("headers", []):
            return await app(scope, receive, send)
        await send({"type": "http.response.start", "status": 400})
        await send({"type": "http.response.body", "body": unknown_method(None).encode()})

    return guarded


if transport == "stdio":
    if revision == "2025-11-25":
        with open(os.dup(0), "rb", buffering=0) as unbuffered:
            print(unknown_method(json.loads(unbuffered.readline())["id"]), flush=True)
    server.run()
else:
    app = server.streamable_http_app()
    app = without_discovery(app) if revision == "2025-11-25" else app
    config = uvicorn.Config(app, log_level="warning")
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[4]))])
