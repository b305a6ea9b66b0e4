"""MCP servers: those of the official SDK, and a stand-in for the ways that one can fail."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.durability import answer, crash, events, reason
from tests.support.server import PATIENCE, ROOT, Server, eventually

SDK = str(ROOT / "tests/support/mcp_sdk_server.py")
CURRENT, EARLIER = "2026-07-28", "2025-11-25"
CAUGHT = "try:\n    {}\nexcept ToolError as error:\n    final_answer([error.code, str(error)])"


def stand_in(*args, **extra):
    return {
        "command": sys.executable,
        "args": ["-S", str(ROOT / "tests/support/mcp_stand_in.py"), *args],
        "env": {"SHOP_TOKEN": "hunter2hunter2", "COLOUR": "blue"},
        "start_timeout_seconds": PATIENCE,
    } | extra


class Shop:
    def __init__(self, ledger):
        self.ledger = ledger
        self.ledger.touch()
        self.socket = socket.create_server(("127.0.0.1", 0))
        self.process = None

    def start(self, transport, revision):
        """Returns its configuration. Over HTTP it keeps its port when it starts again."""
        args = [SDK, transport, revision, str(self.ledger)]
        config = {"start_timeout_seconds": PATIENCE, "timeout_seconds": PATIENCE}
        if transport == "stdio":
            return config | {"command": sys.executable, "args": args}
        self.stop()
        fd = self.socket.fileno()
        self.process = subprocess.Popen([sys.executable, *args, str(fd)], pass_fds=[fd])
        return config | {"url": f"http://127.0.0.1:{self.socket.getsockname()[1]}/mcp"}

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    @property
    def charged(self):
        return [int(line) for line in self.ledger.read_text().split()]


@pytest.fixture
def shop(tmp_path):
    shop = Shop(tmp_path / "ledger")
    with shop.socket:
        yield shop
    shop.stop()


def is_running(pid):
    try:
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


@pytest.mark.parametrize("revision", [CURRENT, EARLIER])
@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_a_server_of_the_official_sdk(serve, shop, transport, revision):
    config = shop.start(transport, revision) | {"trust_read_only_hint": True}
    server = serve(mcp_servers={"shop": config})
    run = server.script(
        "results = [card_charge(250), greet('Zürich'), picture()]",
        "try:\n    refuse()\nexcept ToolError as error:\n    final_answer([*results, str(error)])",
        tools=["shop"],
    )
    receipt, greeting, picture, refusal = answer(run)
    assert receipt["cents"] == 250
    # A slow start on stdio looks like the silence of an earlier server, so either may be agreed.
    assert receipt["revision"] == revision or transport == "stdio"
    assert (greeting, picture) == ("Hello, Zürich", "data:image/png;base64,cGl4ZWxz")
    assert "out of stock" in refusal
    assert [(call["effect"], call["status"]) for call in server.calls(run)] == [
        ("write", "succeeded"),
        ("read", "succeeded"),
        ("write", "succeeded"),
        ("write", "failed"),
    ]
    assert server.replay(run)["replay"]["verdict"] == "identical"
    fork = server.fork(run, from_step=1, code="final_answer(card_charge(250))")
    assert answer(fork) == receipt
    assert shop.charged == [250]


def test_a_write_is_not_repeated_after_a_crash_and_a_lost_session_is_renewed(serve, shop):
    server = serve(mcp_servers={"shop": shop.start("http", EARLIER)})
    steps = ["card_charge(1)", "card_charge(2, hang=True)", "final_answer(card_charge(3)['cents'])"]
    run = server.submit(script=steps, agent={"tools": ["card_charge"]})
    eventually(lambda: shop.charged == [1, 2])
    crash(server)
    run = server.wait(run)
    assert reason(run) == "effect_in_doubt"
    shop.start("http", EARLIER)
    assert answer(server.decide(run, "happened", result={})) == 3
    assert shop.charged == [1, 2, 3]


def over_http(service, on_call, path="mcp"):
    """Makes `service` a server of the current revision, with the one tool `act`."""

    def handle(exchange):
        request = exchange.received.json
        if request["method"] == "tools/call":
            status, body = on_call(request["params"]["arguments"])
        else:
            listed = [{"name": "act", "inputSchema": {"type": "object"}}]
            status, body = 200, {"result": {"supportedVersions": [CURRENT], "tools": listed}}
        exchange.respond({"id": request["id"]} | body, status)

    service.handlers[path] = handle


def test_only_a_definite_refusal_fails_a_write(serve, tools):
    over_http(tools, lambda given: (given["status"], {"result": None, "error": given}))
    server = serve(mcp_servers={"shop": {"url": f"{tools.url}/mcp"}})
    doubtful = [(303, 0), (500, 0), (524, 0), *((200, c) for c in (-32603, -32000, -32001, -32800))]
    definite = [(307, 0), (403, 0), (501, 0), (200, -32602)]
    code = f"""for status, code in {definite + doubtful}:
    try: act(status=status, code=code)
    except ToolError as error: print(error)"""
    run = server.script(code, tools=["shop"])
    for _ in doubtful:
        assert run["waiting"]["cause"] == "unknown_outcome"
        run = server.decide(run, "happened", result=None)
    statuses = [call["status"] for call in server.calls(run)]
    assert statuses == ["failed"] * len(definite) + ["succeeded"] * len(doubtful)
    assert "307, a redirect that is not followed" in server.steps(run)[0]["stdout"]


def test_secrets_in_a_path_are_scrubbed_and_our_own_words_are_not(serve, tools):
    path = "s/0123456789abcdef/mcp"
    over_http(tools, lambda given: (404, {"error": f"Cannot POST /{path}"}), path)
    config = {"url": {"env": "URL"}, "headers": {"X-Password": "shop", "X-Key": "write"}}
    server = serve(mcp_servers={"shop": config}, env={"URL": f"{tools.url}/{path}"})
    run = server.script(CAUGHT.format("act()"), tools=["shop"])
    assert "Cannot POST /s/[secret]/mcp" in answer(run)[1]
    assert events(server, run, "run.created")[0]["tools"][0]["server"] == "shop"


def test_names_schemas_and_the_environment(serve):
    server = serve(mcp_servers={"shop": stand_in("--silent")}, env={"PRIVATE": "not for tools"})
    names = "[class_()['name'], _2_step()['name'], odd(1)['name']]"
    assert answer(server.script(f"final_answer({names})", tools=["shop"])) == [
        "class",
        "2-step",
        "odd",
    ]
    code, _ = answer(server.script(CAUGHT.format("odd('one')"), tools=["odd"]))
    assert code == "invalid_arguments"
    assert "lookup is left out" in server.log
    about = answer(server.script("final_answer(about())", tools=["about"]))
    assert about["env"].keys() - {"LC_CTYPE"} == {"PATH", "HOME", "SHOP_TOKEN", "COLOUR"}
    assert (about["env"]["SHOP_TOKEN"], about["env"]["COLOUR"]) == ("[secret]", "blue")
    server.kill()
    eventually(lambda: not is_running(about["pid"]))


def test_choices_prefix_and_overrides(serve):
    overrides = {"about": {"effect": "read", "approval": True}}
    config = stand_in(tools=["about"], prefix="shop_", overrides=overrides)
    server = serve(mcp_servers={"shop": config})
    run = server.script("final_answer(shop_about()['name'])", tools=["shop"])
    assert reason(run) == "approval"
    assert answer(server.decide(run, "approve")) == "about"
    assert server.calls(run)[0]["effect"] == "read"
    server.post("/v1/runs", {"script": ["1"], "agent": {"tools": ["shop_die"]}}, 400)


def test_a_server_that_dies_or_floods_is_started_again(serve):
    server = serve(mcp_servers={"shop": stand_in(overrides={"flood": {"effect": "read"}})})
    steps = ["first = about()['pid']", "die()", "final_answer(about()['pid'] != first)"]
    run = server.script(*steps, tools=["shop"])
    assert reason(run) == "effect_in_doubt"
    assert "its process ended; its log ends: lost the key [secret]" in str(run["waiting"])
    assert answer(server.decide(run, "happened", result=None)) is True
    assert server.replay(run)["replay"]["verdict"] == "identical"
    code, _ = answer(server.script(CAUGHT.format("flood()"), tools=["shop"]))
    assert code == "tool_result_too_large"
    assert answer(server.script("final_answer(about()['name'])", tools=["shop"])) == "about"


def test_a_server_that_hangs_is_replaced(serve):
    overrides = {"freeze": {"timeout_seconds": 0.2}}
    server = serve(mcp_servers={"shop": stand_in(start_timeout_seconds=3, overrides=overrides)})
    steps = ["first = about()['pid']", "freeze()", "final_answer([first, about()['pid']])"]
    run = server.script(*steps, tools=["shop"])
    assert reason(run) == "effect_in_doubt"
    assert "did not answer within 0.2 seconds" in str(run["waiting"])
    first, second = answer(server.decide(run, "happened", result=None))
    assert first != second
    assert server.cli("verify", run["id"]).returncode == 0


def test_servers_that_fail_at_the_start(serve, shop):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        hanging = f"http://127.0.0.1:{shop.socket.getsockname()[1]}"
        servers = {
            "missing": {"command": "/nonexistent/server"},
            "exits": {"command": "sh", "args": ["-c", "echo no licence >&2"]},
            "sleeps": {"command": "sleep", "args": ["600"], "start_timeout_seconds": 0.2},
            "refuses": {"url": f"http://127.0.0.1:{unheard.getsockname()[1]}"},
            "stalls": {"url": hanging, "start_timeout_seconds": 0.2},
            "shop": stand_in(),
        }
        server = serve(mcp_servers=servers)
    causes = {"missing": "No such file", "exits": "no licence", "refuses": "onnect"}
    for name in [*causes, "sleeps", "stalls"]:
        problem = server.post("/v1/runs", {"script": ["1"], "agent": {"tools": [name]}}, 400)
        assert problem["code"] == "tool_unavailable"
        assert f'"{name}" failed when Reprise started' in problem["detail"]
        assert causes.get(name, "it ") in problem["detail"]

    steps = ["name = about()['name']", "ask_user('Go on?')", CAUGHT.format("about()")]
    run = server.script(*steps, tools=["shop", "ask_user"])
    server.config["mcp_servers"] = {"shop": servers["exits"]}
    crash(server)
    code, message = answer(server.decide(server.wait(run), "answer", answer="yes"))
    assert code == "tool_unavailable"
    assert "no licence" in message
    assert server.replay(run)["replay"]["verdict"] == "identical"


def test_servers_that_come_late_are_taken_up(serve, tools, tmp_path):
    gate, local = tmp_path / "gate", stand_in()
    script = 'test -e "$0" && exec "$@"'
    local |= {"command": "sh", "args": ["-c", script, str(gate), local["command"], *local["args"]]}
    tools.handlers["mcp"] = lambda exchange: exchange.respond(b"", 503)
    server = serve(
        mcp_servers={
            "local": local,
            "remote": {"url": f"{tools.url}/mcp"},
            "die": stand_in(tools=[]),
        },
        projects={"default": {"tools": ["remote", "about", "die", "misspelt"]}},
    )
    request = {"script": ["1"], "agent": {"tools": ["remote"]}}
    assert server.post("/v1/runs", request, 400)["code"] == "tool_unavailable"
    gate.touch()
    over_http(tools, lambda given: (200, {"result": {"structuredContent": given}}))
    eventually(lambda: server.log.count("its tools are now available") == 2)
    run = server.script("final_answer([act(n=1), about()['name']])", tools=["remote", "about"])
    assert answer(run) == [{"n": 1}, "about"]
    assert "misspelt" in server.log
    assert "the name die is taken" in server.log
    request["agent"]["tools"] = ["flood"]
    assert server.post("/v1/runs", request, 400)["code"] == "unknown_tool"


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({}, "mcp_servers.shop.command"),
        ({"command": "x", "url": "http://127.0.0.1"}, "mcp_servers.shop.command"),
        ({"command": "x", "overrides": {"a": {"effect": "none"}}}, "overrides.a.effect"),
    ],
)
def test_bad_configuration(tmp_path, config, words):
    with pytest.raises(AssertionError, match=words):
        Server(tmp_path, {"mcp_servers": {"shop": config}}).start()
