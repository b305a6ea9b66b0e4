"""MCP servers as people have them: odd names, mixed results, pasted entries and brittle starts."""

import json
import re
import sys

import pytest

from tests.e2e.server.tools.test_mcp import CAUGHT, CURRENT, over_http
from tests.support.calling import calls, final
from tests.support.durability import answer, events, reason
from tests.support.server import PATIENCE, ROOT, Server, eventually

PROGRAM = ["-S", str(ROOT / "tests/support/mcp_scripted.py")]
PIXEL = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
)
IMAGE = {"type": "image", "mimeType": "image/png", "data": PIXEL}
URL = f"data:image/png;base64,{PIXEL}"


def scripted(*args, **extra):
    entry = {"command": sys.executable, "args": [*PROGRAM, *args]}
    return entry | {"start_timeout_seconds": PATIENCE} | extra


def result(*parts, **members):
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return {"content": content, **members}


def test_every_tool_gets_a_name_of_its_own_whatever_the_order(serve):
    names = ["查询库存", "取消订单", "поиск", "créer", "crèer", "🙂", "--", "3文"]
    names += ["a-b", "a_b", "a.b", "x.y", "n" * 127 + "1", "n" * 127 + "2"]
    given = []
    for order in (names, names[::-1]):
        server = serve(mcp_servers={"desk": scripted("named", *order)})
        tools = events(server, server.script("1", tools=["desk"]), "run.created")[0]["tools"]
        code = ", ".join(f"{tool['name']}()['name']: '{tool['name']}'" for tool in tools)
        given.append(answer(server.script(f"{{{code}}}", tools=["desk"])))
    assert given[0] == given[1] and list(given[0]) == names
    assert (given[0]["a_b"], given[0]["x.y"]) == ("a_b", "x_y")
    assert all(re.fullmatch(r"\w{1,64}", name, re.ASCII) for name in given[0].values())
    assert tools[-1]["description"].startswith("查询库存")


def test_no_part_of_a_result_is_lost_or_given_twice(serve, model):
    server = serve(mcp_servers={"desk": scripted("plain")})
    note = {"revision": 4}
    cases = [
        (note, ['{ "revision": 4 }'], note),
        ({"result": "café"}, ["café"], None),
        ({"result": "12"}, ["12"], None),
        ({"result": [1, {"a": 2}, "b"]}, ["1", '{"a": 2}', "b"], None),
        ({"text": "a", "size": 1}, ["a", ""], None),
        (note, ["Serviced."], note | {"_content": "Serviced."}),
        (note, [json.dumps(note), "Stale.", IMAGE], note | {"_content": ["Stale.", URL]}),
        ({}, ["Done."], {"_content": "Done."}),
        ([1], ["One found."], {"result": [1], "_content": "One found."}),
        ({"_content": 1}, ["a"], {"result": {"_content": 1}, "_content": "a"}),
    ]
    results = [result(*parts, structuredContent=value) for value, parts, _ in cases]
    run = server.script(f"[give(result=r) for r in {results!r}]", tools=["desk"])
    assert answer(run) == [wanted or value for value, _, wanted in cases]
    failure = result(isError=True, structuredContent={"why": "closed"})
    code = CAUGHT.format(f"give(result={failure!r})")
    assert answer(server.script(code, tools=["desk"])) == ["tool_error", '{"why":"closed"}']

    sound = {"type": "audio", "mimeType": "audio/wav", "data": "A" * 4000}
    blob = {"type": "resource", "resource": {"mimeType": "image/png", "blob": PIXEL}}
    mixed = [
        result(IMAGE),
        result("Two.", blob, sound, structuredContent=note),
        result(*[IMAGE] * 3),
    ]
    for vision in (True, False):
        task = model.task(calls(*(("give", {"result": r}) for r in mixed)), final(1))
        agent = {"style": "tool_calling", "tools": ["desk"], "vision": vision}
        run = server.run(task=task, agent=agent)
        told = [m for m in model.conversations(task)[1][2:] if m["role"] != "assistant"]
        words = " ".join(m["content"] for m in told if m["role"] == "tool")
        assert re.search(r"\[image 1\].*Two.*\[image 2\].*audio/wav.*\[image 4\].*not shown", words)
        assert PIXEL not in words and ("cannot see images" in words) != vision
        assert json.dumps(told).count(URL) == 4 * vision
        assert server.replay(run)["replay"]["verdict"] == "identical"


def test_entries_of_other_clients(serve, tools, tmp_path):
    over_http(tools, lambda given: (200, {"result": result("Bearer of-the-variable")}))
    headers = {"Authorization": "Bearer ${env:SHOP_TOKEN}"}
    arguments = ["plain", "${COLOUR}", "${OWN}", "${ABSENT}", "${ABSENT:-b}", "${SHOP_TOKEN}", 80]
    pasted = {
        "my desk": scripted(*arguments, type="stdio", cwd=str(tmp_path), autoApprove=["give"])
        | {"env": {"OWN": "${COLOUR}s", "PORT": 80}, "disabled": False, "timeout": 60000},
        "off": {"command": "/nonexistent", "disabled": True},
        "some": scripted("named", "one", "two", disabledTools=["two"], tools=["*"], env=None),
        "list": {
            "type": "local",
            "command": [sys.executable, *PROGRAM, "named", "three"],
            "start_timeout_seconds": PATIENCE,
        },
        "a": {"serverUrl": "${BASE}/mcp", "headers": headers, "prefix": "a_", "alwaysAllow": []},
    }
    server = serve(
        mcpServers=pasted,
        servers={"b": {"type": "streamable-http", "url": f"{tools.url}/mcp", "env": {}}},
        inputs=[],
        env={"COLOUR": "blue", "SHOP_TOKEN": "of-the-variable", "BASE": tools.url},
    )
    code = "[give(), a_act(), one()['name'], three()['name'], 'two' in globals()]"
    about, *others = answer(server.script(code, tools=["my desk", "some", "list", "a", "b"]))
    assert about["argv"] == ["blue", "${OWN}", "${ABSENT}", "b", "[secret]", "80"]
    assert (about["cwd"], about["env"]["OWN"], about["env"]["PORT"]) == (
        str(tmp_path),
        "blues",
        "80",
    )
    assert others == ["[secret]", "one", "three", False]
    assert tools.requests[-1].headers["Authorization"] == "Bearer of-the-variable"


def test_entries_that_cannot_work_are_refused_with_the_cause(tmp_path):
    for entry, words in [
        ({"type": "sse", "url": "http://127.0.0.1:1/sse"}, "old SSE transport"),
        ({"command": "x", "env": {"A": "${ABSENT}"}}, "ABSENT is not set"),
        ({"command": "x", "args": ["${input:key}"]}, "only an editor"),
        ({"command": "x", "args": [None]}, "args"),
        ({"command": "x", "disabledTools": "rm"}, "excluded_tools"),
        ({"command": "x", "envFile": ".env"}, "envFile"),
        ("x", "expected an object"),
    ]:
        with pytest.raises(AssertionError, match=words):
            Server(tmp_path / words, {"mcpServers": {"desk": entry}}).start()


def test_secrets_in_arguments_are_scrubbed_and_settings_are_not(serve, tmp_path):
    secret = [
        *("--token=HIDE1", "--api-key", "HIDE2", "-e", "GITHUB_TOKEN=HIDE3", "--apiKey", "HIDE4"),
        *("postgres://me:HIDE5%40@db/shop", "https://h/mcp?a=b&access_token=HIDE6"),
        *("--header", "Authorization: Bearer HIDE7", "--header=X-Api-Key:HIDE8"),
        *("host=db password=HIDE9", '{"db": {"password": "HIDEa"}}', "ghp_HIDEb0123456789abcdef"),
        *("run --secret HIDEc now", {"env": "GIVEN"}),
    ]
    plain = ["--key-file", "mine.pem", "--auth", "none", "--max-tokens", "1000", "--no-auth"]
    plain += ["documents", "--key", str(tmp_path), "http://me@host/a:b", "sorted(\n key=length)"]
    entry = scripted("plain", *secret, *plain, env={"DATABASE_URL": "redis://:HIDEe@db"})
    server = serve(mcp_servers={"desk": entry}, env={"GIVEN": "HIDEd"})
    bare = result("HIDE5@ HIDE7")
    run = server.script(f"[give(), give(result={bare!r})]", tools=["desk"])
    about, echo = answer(run)
    assert "HIDE" not in json.dumps(about) and echo == "[secret] [secret]"
    assert about["argv"][len(secret) :] == plain
    assert "postgres://me:[secret]@db/shop" in about["argv"]


def test_servers_that_cannot_take_discovery(serve, tmp_path):
    starts = tmp_path / "starts"
    manners = ["exits", "complains", "slow", "hangs"]
    servers = {m: scripted(m, prefix=f"{m}_", env={"STARTS": str(starts)}) for m in manners}
    servers["hangs"]["start_timeout_seconds"] = 2
    servers["exits"]["overrides"] = {"give": {"effect": "read"}}
    server = serve(mcp_servers=servers)
    eventually(lambda: "hangs: its tools are now available" in server.log)
    assert server.log.count("its tools are unavailable") == 1
    code = ", ".join(f"{manner}_give()['name']" for manner in manners)
    assert answer(server.script(code, tools=manners)) == ["give"] * 4
    steps = ["try: exits_give(exit=True)\nexcept ToolError: pass", "exits_give()['name']"]
    assert answer(server.script(*steps, tools=["exits"])) == "give"
    # The restart opens with `initialize` at once.
    assert [starts.read_text().split().count(manner) for manner in manners[:3]] == [3, 2, 2]


def test_doctor_says_which_servers_work(serve, tmp_path):
    server = serve(models={})
    config = tmp_path / "doctor.json"
    dead = {"command": "sh", "args": ["-c", "echo no licence >&2"]}
    lost = scripted("plain", cwd="/nonexistent")
    config.write_text(json.dumps({"mcpServers": {"a": scripted("plain"), "b": dead, "c": lost}}))
    done = server.cli("doctor", "--config", config, "--data", tmp_path / "none")
    assert done.returncode == 1
    assert re.search(r"ok +mcp +a offers 1 tools\nFAIL +mcp +b: .*no licence", done.stdout)
    assert "c: cannot enter /nonexistent" in done.stdout


def test_a_call_goes_on_with_the_state_that_the_server_gives(serve, tools):
    def handle(exchange):
        request, status = exchange.received.json, 200
        params = request["params"]
        listed = [{"name": "act", "inputSchema": {"type": "object"}}]
        reply = {"supportedVersions": [CURRENT], "tools": listed}
        if request["method"] == "tools/call":
            state, end = params.get("requestState", ""), params["arguments"]["end"]
            reply = {"resultType": "input_required", "requestState": state + "é"}
            if end == "question":
                reply["inputRequests"] = {"a": {"method": "elicitation/create"}}
            elif len(state) == 2 and end != "never":
                reply, status = result(state), end
        exchange.respond({"id": request["id"], "result": reply}, status)

    tools.handlers["mcp"] = handle
    brief = {"url": f"{tools.url}/mcp", "prefix": "brief_", "timeout_seconds": 0.3}
    server = serve(mcp_servers={"shop": {"url": f"{tools.url}/mcp"}, "brief": brief})
    run = server.script("act(end=200)", tools=["shop"])
    assert answer(run) == "éé" and len(server.calls(run)) == 1
    rounds = tools.requests[-3:]
    assert len({r.json["id"] for r in rounds}) == 3
    assert len({r.headers["Idempotency-Key"] for r in rounds}) == 1
    code = CAUGHT.format("act(end='question')")
    assert "asked for more input" in answer(server.script(code, tools=["shop"]))[1]
    # The server may have begun to act, so a later refusal settles nothing.
    for code in ("act(end=403)", "brief_act(end='never')"):
        assert reason(server.script(code, tools=["shop", "brief"])) == "effect_in_doubt"
