"""An MCP server on stdio whose tools give what they are told to: `MANNER [NAME...]`.

The manner says how it takes `server/discover`. Each start appends a line to the file $STARTS.
"""

import json
import os
import sys
import time

manner, *names = sys.argv[1:]
names = [name for name in names if manner == "named"] or ["give"]
if "STARTS" in os.environ:
    with open(os.environ["STARTS"], "a") as starts:
        print(manner, file=starts)


def send(request, **message):
    print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **message}), flush=True)


def refuse(request):
    send(request, error={"code": -32601, "message": "Method not found"})


def on_discovery(request):
    if manner == "slow":  # As when npx has to download it.
        sys.stdin.readline()
    if manner == "complains":
        refuse(request)
        sys.stdin.readline()
    if manner in ("exits", "slow", "complains"):
        sys.exit("expected initialize")
    while manner == "hangs":
        time.sleep(60)
    refuse(request)


def call(params):
    if params["arguments"].get("exit"):
        sys.exit()
    about = {"name": params["name"], "argv": sys.argv[2:], "cwd": os.getcwd()}
    about["env"] = dict(os.environ)
    return params["arguments"].get("result") or {"structuredContent": about}


while line := sys.stdin.readline():
    request = json.loads(line)
    if request["method"] == "server/discover":
        on_discovery(request)
    elif request["method"] == "initialize":
        send(request, result={"protocolVersion": "2025-06-18"})
    elif request["method"] == "tools/list":
        listed = [{"name": name, "inputSchema": {"type": "object"}} for name in names]
        send(request, result={"tools": listed})
    elif request["method"] == "tools/call":
        send(request, result=call(request["params"]))
