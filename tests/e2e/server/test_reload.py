"""Reading the configuration again while runs go on."""

import copy
import json
import signal
import sys

from tests.e2e.server.egress.test_credentials import Shop
from tests.support.access import make_key, refusal
from tests.support.durability import Gate, answer, reason
from tests.support.server import ROOT, eventually
from tests.support.services import block


def save(server, config):
    text = config if isinstance(config, str) else json.dumps(config, indent=1)
    (server.directory / "config.json").write_text(text)
    return text.splitlines()


def test_a_reload_disturbs_no_run_and_a_bad_file_changes_nothing(serve, model, tools, tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("the-first-secret")
    stand_in = {"command": sys.executable, "args": ["-S", f"{ROOT}/tests/support/mcp_stand_in.py"]}
    keyed = tools.config("keyed", headers={"X-Key": {"file": str(secret)}})
    server = serve(
        tools={
            "slow": tools.config("slow"),
            "gone": tools.config("gone", approval=True),
            "moved": tools.config("moved", approval=True),
            "keyed": keyed,
        },
        mcp_servers={"kept": stand_in},
    )
    tools.handlers["keyed"] = lambda exchange: exchange.respond(
        [request.headers["X-Key"] for request in tools.received("keyed")]
    )
    sending = tools.handlers["slow"] = Gate()
    thinking = Gate.saying(block("final_answer('thought')"))
    before = answer(server.script("keyed(); final_answer(about()['pid'])", tools=["keyed", "kept"]))
    writer = server.submit(
        script=["final_answer([slow(), keyed()])"], agent={"tools": ["slow", "keyed"]}
    )
    thinker = server.submit(task=model.task(thinking))
    waiter = server.script("gone()", tools=["gone"])
    mover = server.script("moved()", tools=["moved"])
    assert reason(waiter) == reason(mover) == "approval"
    sending.wait()
    thinking.wait()

    config = copy.deepcopy(server.config)
    document = {"openapi": "3.1.0", "paths": {"/moved": {"post": {"operationId": "moved"}}}}
    (tmp_path / "api.json").write_text(json.dumps(document))
    api = {"type": "openapi", "spec": str(tmp_path / "api.json"), "base_url": tools.url}
    config["tools"] = {"keyed": keyed, "new": tools.config("new"), "api": api}
    config["rules"] = [{"name": "closed", "tool": "api", "action": "deny"}]
    config["models"]["second"] = model.config(model="second")
    config["projects"] = {"blue": {"tools": ["new"]}}
    config["retention_days"] = 7
    secret.write_text("the-second-secret")
    save(server, config)
    server.process.send_signal(signal.SIGHUP)
    eventually(lambda: "reloaded the configuration" in server.log)
    assert server.post("/v1/reload") == {"needs_restart": ["retention_days"]}
    blue = make_key(server, "owner", "admin", project="blue")
    assert refusal(server.request("POST", "/v1/reload", key=blue)) == (403, "forbidden")

    # What was under way ends where it began. The secret that was replaced is still hidden.
    sending.open()
    thinking.open()
    assert answer(server.wait(writer)) == ["done", ["[secret]", "[secret]"]]
    assert tools.received("keyed")[-1].headers["X-Key"] == "the-second-secret"
    assert answer(server.wait(thinker)) == "thought" and len(model.requests) == 1
    told = server.decide(waiter, "approve")["error"]["message"]
    assert "The tool gone is no longer configured" in told and not tools.received("gone")
    assert 'The rule "closed" denied' in server.decide(mover, "approve")["error"]["message"]

    for fault, mark in [
        ({"tools": {"new": tools.config("new", effect="maybe")}}, "maybe"),
        ({"models": {"a.b": model.config(max_retries="often")}}, "often"),
        ({"projects": {"blue": {"models": ["third"]}}}, '"models": ['),
        ({"secrets": {"KEY": {"hosts": ["example.com"]}}}, '"KEY"'),
    ]:
        lines = save(server, config | {"rules": []} | fault)
        line = next(number for number, text in enumerate(lines, 1) if mark in text)
        refused = server.request("POST", "/v1/reload")
        assert refusal(refused) == (422, "invalid_configuration")
        assert refused.json["detail"].endswith(f"(line {line})")
    save(server, '{\n"tools": {\n,}}')
    assert "line 3" in server.request("POST", "/v1/reload").json["detail"]
    assert "keeping the old configuration" in server.log

    task = model.task(block("final_answer([new()['receipt'], about()['pid']])"))
    run = server.run(task=task, agent={"tools": ["new", "kept"], "model": "second"})
    assert answer(run) == [1, before] and model.requests[-1].json["model"] == "second"


def test_a_pasted_entry_is_reloaded_and_its_former_variable_stays_secret(serve, tools):
    def entries(variable):
        listing = {"Authorization": f"Bearer ${{{variable}}}"}
        return {"desk": shop.tool("mcp", list_headers=listing)}

    tokens = {"OLD": "the-first-secret", "NEW": "the-second-secret"}
    with Shop() as shop:
        shop.users = dict.fromkeys(tokens.values(), "operator")
        server = serve(env=tokens, mcpServers=entries("OLD"))
        save(server, server.config | {"mcpServers": entries("NEW")})
        assert server.post("/v1/reload") == {"needs_restart": []}
        assert list(shop.seen) == list(tokens.values())
        tools.handlers["lookup"] = lambda exchange: exchange.respond([tokens["OLD"]])
        assert answer(server.script("lookup(key='a')", tools=["lookup", "desk"])) == ["[secret]"]
