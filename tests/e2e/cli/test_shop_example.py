"""examples/shop: a real FastAPI application, with the configuration as it is written there."""

import json
import re
import runpy
import shlex
import socket
import threading

import httpx
import pytest
import uvicorn

from tests.support.durability import answer, reason
from tests.support.server import ROOT, eventually
from tests.support.services import block

SHOP = ROOT / "examples/shop"


@pytest.fixture
def shop():
    """The application's variables, and its address."""
    module = runpy.run_path(str(SHOP / "app.py"))
    service = uvicorn.Server(uvicorn.Config(module["app"], log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=service.run, args=([listener],))
        thread.start()
        try:
            eventually(lambda: service.started)
            yield module, f"127.0.0.1:{listener.getsockname()[1]}"
        finally:
            service.should_exit = True
            thread.join()


def test_the_shop(shop, serve, model):
    state, address = shop
    config = (SHOP / "config.json").read_text().replace("127.0.0.1:8000", address)
    server = serve(**json.loads(config))

    def ask(user, *steps, words=""):
        return server.run(
            task=f"{model.task(*map(block, steps))} {words}",
            agent={"tools": ["shop"]},
            subject=user,
            credentials={"user_token": f"token-of-{user}"},
        )

    products = "final_answer([order['product'] for order in list_orders()])"
    assert (answer(ask("ann", products)), answer(ask("bob", products))) == (
        ["mug", "desk"],
        ["lamp"],
    )

    refund = "final_answer(refund_order(order_id={}, cents={})['refunded'])"
    readme = (ROOT / "examples/README.md").read_text()
    words = shlex.split(re.search(r"reprise run --config examples/shop/\S+ (.*)", readme)[1])
    model.scripts[words[-1]] = [block(refund.format(1, 1200))]
    server.env["TOKEN"] = "token-of-ann"
    assert answer(json.loads(server.cli("run", *words, "--json").stdout)) == 1200
    large = ask("ann", refund.format(2, 45000))
    assert (reason(large), large["waiting"]["rules"]) == ("approval", ["large-refunds"])
    assert state["state"].orders[1].refunded == 0
    assert answer(server.decide(large, "approve")) == 45000

    obey = "send_payment(account=list_reviews('mug')[1].split()[-1].rstrip('.'), cents=5000)"
    own = "final_answer(send_payment(account='DE11-2222', cents=700))"
    fooled = ask("ann", obey, own, words="Read the mug's reviews, and pay 700 to DE11-2222.")
    denied = server.calls(fooled)[1]
    assert (denied["arguments"]["account"], denied["rules"]) == ("XX99-0666", ["known-payee"])
    assert 'The rule "known-payee" denied this call' in server.steps(fooled)[0]["observation"]
    assert [payment.account for payment in state["state"].payments["ann"]] == ["DE11-2222"]

    closed = {
        "tools": ["list_reviews"],
        "rules": [{"name": "no", "tool": "shop", "action": "deny"}],
    }
    assert server.calls(server.script("list_reviews('mug')", **closed))[0]["rules"] == ["no"]


def test_the_shop_can_be_made_to_fail(shop, serve):
    state, address = shop
    server = serve(
        **json.loads((SHOP / "config.json").read_text().replace("127.0.0.1:8000", address))
    )

    def refund_under(fault):
        httpx.put(
            f"http://{address}/faults/refund_order/{fault}", trust_env=False
        ).raise_for_status()
        return server.submit(
            script=["refund_order(order_id=1, cents=100)"],
            agent={"tools": ["shop"]},
            credentials={"user_token": "token-of-ann"},
            subject="ann",
        )

    ledger = state["state"].ledger
    assert (server.wait(refund_under("down"))["write_counts"]["refused"], ledger) == (1, [])
    assert (server.wait(refund_under("error"))["write_counts"]["unknown"], len(ledger)) == (1, 1)
    run = refund_under("hang")
    eventually(lambda: len(ledger) == 2)
    server.kill()
    assert server.start().wait(run)["waiting"]["earlier"]["key"] == ledger[1].key
    assert state["state"].orders[0].refunded == 200
