"""Clients of POST /mcp: the official one, and bare requests for tests that break connections."""

import http.client
import json
from contextlib import asynccontextmanager

import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from tests.support.server import BINARY, KEY, PATIENCE, clean_environment

STATELESS = "2026-07-28"
META = "io.modelcontextprotocol/"


@asynccontextmanager
async def connect(server, transport="http", mode="auto", key=KEY):
    if transport == "stdio":
        env = clean_environment(REPRISE_URL=server.url, REPRISE_API_KEY=key)
        command = StdioServerParameters(command=str(BINARY), args=["mcp"], env=env)
        async with Client(command, mode=mode) as client:
            yield client
        return
    headers = {"Authorization": f"Bearer {key}"}
    async with (
        httpx2.AsyncClient(headers=headers, timeout=PATIENCE, trust_env=False, verify=False) as web,
        Client(streamable_http_client(f"{server.url}/mcp", http_client=web), mode=mode) as client,
    ):
        yield client


def message(method, params=None, version=None):
    """A request's body and headers. With a `version`, they are those that need no handshake."""
    params, headers = dict(params or {}), {}
    if version:
        params["_meta"] = {f"{META}protocolVersion": version, f"{META}clientCapabilities": {}}
        headers = {"MCP-Protocol-Version": version, "Mcp-Method": method}
        if "name" in params:
            headers["Mcp-Name"] = params["name"]
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}, headers


def ask(server, method, params=None, path="/mcp"):
    response = server.request("POST", path, message(method, params)[0])
    assert response.status == 200, response.body
    return response.json


def call(server, tool, path="/mcp", **arguments):
    """The result's structured content, or for a refusal only its `text`."""
    params = {"name": tool, "arguments": {"wait_seconds": PATIENCE} | arguments}
    result = ask(server, "tools/call", params, path)["result"]
    text = result["content"][0]["text"]
    return result.get("structuredContent", {"status": "refused", "text": text})


def begin(server, tool, version=None, **arguments):
    """Sends a call, and gives the connection without reading from it."""
    params = {"name": tool, "arguments": {"wait_seconds": PATIENCE} | arguments}
    body, headers = message("tools/call", params, version)
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE)
    connection.request(
        "POST", "/mcp", json.dumps(body), headers | {"Authorization": f"Bearer {KEY}"}
    )
    return connection


def finish(connection):
    try:
        return json.load(connection.getresponse())["result"]["structuredContent"]
    finally:
        connection.close()
