"""The demonstration of scripts/start: three runs against the shop, with scripts for a model.

    demo.py config SHOP_URL    prints a configuration for the server
    demo.py play SHOP_URL      needs REPRISE_URL and REPRISE_API_KEY; prints a link to each run

A run that an earlier demonstration left is shown again, for as long as it is as described.
"""

import json
import os
import sys
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

Run = dict[str, Any]

BUY = """\
# Demonstration, scripted: buy a {product}
order = place_order(product="{product}")
charge_order(order_id=order["id"])
send_email(text=f"Thank you for order {{order['id']}}.")
final_answer(f"Order {{order['id']}} is paid and confirmed.")
"""
RETURN = """\
# Demonstration, scripted: buy a desk, and return it
order = place_order(product="desk")
charge_order(order_id=order["id"])
refund_order(order_id=order["id"], cents=order["cents"])
final_answer(f"Order {order['id']} is refunded.")
"""
TOKEN = {"Authorization": "Bearer token-of-ann"}

opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # All is on this machine.


def fetch(method: str, url: str, headers: dict[str, str], body: object = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    headers = headers | {"Content-Type": "application/json"}
    try:
        with opener.open(urllib.request.Request(url, data, headers, method=method)) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        sys.exit(f"{method} {url} got {error.code}: {error.read().decode()}")


def config(shop: str) -> str:
    """The example's own, but always as Ann, so that no retry has to bring her token."""
    settings = json.loads(Path(__file__).with_name("config.json").read_text())
    settings["tools"]["shop"] |= {
        "spec": f"{shop}/openapi.json",
        "base_url": shop,
        "headers": TOKEN,
    }
    return json.dumps(settings, indent=2)


class Demonstration:
    def __init__(self, server: str, key: str, shop: str) -> None:
        self.server = server
        self.key = key
        self.shop = shop

    def api(self, method: str, path: str, body: object = None) -> Any:
        return fetch(method, self.server + path, {"Authorization": f"Bearer {self.key}"}, body)

    def settle(self, run: Run, status: str) -> Run:
        while run["status"] in ("queued", "running"):
            run = self.api("GET", f"/v1/runs/{run['id']}?wait=30")
        if run["status"] != status:
            sys.exit(f"{run['id']} is {run['status']}, and not {status}: {run['error']}")
        return run

    def start(self, scene: str, code: str, status: str) -> Run:
        request = {
            "script": [code],
            "agent": {"tools": ["shop"]},
            "subject": "ann",
            "metadata": {"demonstration": scene},
        }
        return self.settle(self.api("POST", "/v1/runs", request), status)

    def buy_while_mail_is_down(self, scene: str, product: str) -> Run:
        fetch("PUT", f"{self.shop}/faults/send_email/down", {})
        try:
            run = self.start(scene, BUY.format(product=product), "failed")
        finally:
            fetch("DELETE", f"{self.shop}/faults", {})
        if not run["cause"].startswith("send_email"):
            sys.exit(f"{run['id']} failed before its email: {run['error']}")
        return run

    def retried(self) -> Run:
        failed = self.buy_while_mail_is_down("retry", "lamp")
        return self.settle(self.api("POST", f"/v1/runs/{failed['id']}/retry"), "succeeded")

    def scene(self, name: str, kind: str, status: str, play: Callable[[], Run]) -> Run:
        query = {"metadata.demonstration": name, "kind": kind, "status": status}
        left: list[Run] = self.api("GET", f"/v1/runs?{urllib.parse.urlencode(query)}")["data"]
        for run in left:
            if status != "failed" or (run["cause"].startswith("send_email") and is_open(run)):
                return run
        return play()

    def charges(self, run: Run) -> int:
        """How often the shop itself says that it charged the run's order."""
        order = self.api("GET", f"/v1/runs/{run['id']}/calls")["data"][0]["result"]
        ledger = fetch("GET", f"{self.shop}/ledger", {})
        return sum(entry["path"] == f"/orders/{order['id']}/charges" for entry in ledger)

    def link(self, run: Run) -> str:
        path = self.api("POST", "/v1/sign-in-links")["path"]
        return f"{self.server}{path}&next=/runs/{run['id']}"

    def play(self) -> str:
        failed = self.scene(
            "failure", "run", "failed", lambda: self.buy_while_mail_is_down("failure", "mug")
        )
        retry = self.scene("retry", "fork", "succeeded", self.retried)
        waiting = self.scene(
            "approval", "run", "waiting", lambda: self.start("approval", RETURN, "waiting")
        )
        charges = self.charges(retry)
        return f"""
A demonstration. The shop is made up, and scripts stand in for a model.

1. A failed run. It charged a card, and then the shop's email was down. Retry it:
   {self.link(failed)}
2. The retry of another such run. It reused its charge (charges at the shop: {charges}):
   {self.link(retry)}
3. A waiting approval. A rule holds back a refund of $450. Approve it:
   {self.link(waiting)}

Each link signs a browser in once, within 15 minutes. Start again for new ones.
What the shop really did is at {self.shop}/ledger"""


def is_open(run: Run) -> bool:
    return not run["resolved_by"] and not run["dismissed"]


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["config", shop]:
            print(config(shop))
        case ["play", shop]:
            server, key = os.environ["REPRISE_URL"], os.environ["REPRISE_API_KEY"].strip()
            print(Demonstration(server, key, shop).play())
        case _:
            sys.exit(__doc__)
