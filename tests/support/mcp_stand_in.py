"""An MCP server on stdio that misbehaves on request. It speaks the earlier revision."""

import json
import os
import sys
import time

PLAIN = {"type": "object"}
CONDITIONAL = {
    "type": "object",
    "properties": {"n": {"type": "integer", "if": {"minimum": 1}}},
    "required": ["n"],
}
PAGES = {
    None: {"tools": [{"name": "odd", "inputSchema": CONDITIONAL}], "nextCursor": ""},
    "": {
        "tools": [
            {"name": name, "inputSchema": PLAIN}
            for name in ("about", "die", "freeze", "flood", "class", "2-step", "lookup")
        ]
    },
}
if "--large" in sys.argv:
    PAGES[""]["tools"] = [
        {"name": f"task{n}", "description": f"Does chore{n}. " * 30, "inputSchema": PLAIN}
        for n in range(100)
    ]


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def call(name):
    if name == "die":
        sys.exit(f"lost the key {os.environ['SHOP_TOKEN']}")
    while name == "freeze":
        time.sleep(60)
    while name == "flood":
        sys.stdout.write("x" * 65536)
    send(id="ours", method="ping")
    assert json.loads(input()) == {"jsonrpc": "2.0", "id": "ours", "result": {}}
    return {"structuredContent": {"name": name, "pid": os.getpid(), "env": dict(os.environ)}}


print("A banner that is not JSON", flush=True)
for line in sys.stdin:
    request = json.loads(line)
    method, params = request["method"], request["params"]
    if method == "initialize":
        send(id=request["id"], result={"protocolVersion": "2025-06-18"})
    elif method == "tools/list":
        send(id=request["id"], result=PAGES[params.get("cursor")])
    elif method == "tools/call":
        send(id=request["id"], result=call(params["name"]))
    elif "id" in request and "--silent" not in sys.argv:
        send(id=request["id"], error={"code": -32601, "message": "Method not found"})
time.sleep(600)  # It does not take the end of its input as a hint.
