"""A payment service on loopback that keeps its own record of what took place."""

import http.client
import threading
from collections import Counter
from typing import NamedTuple
from urllib.parse import parse_qsl

from tests.support.server import eventually
from tests.support.services import Exchange, Tools

PAYMENT = {
    "type": "object",
    "properties": {"order": {"type": "string"}, "cents": {"type": "integer"}, "memo": {}},
    "required": ["order", "cents"],
}
# Code for a sandbox, which has the variable `bank`: writes through egress, called as the tools are.
EGRESS = """
def send(method, path, body, headers, timeout):
    from urllib.request import Request, urlopen
    with urlopen(Request(bank + path, body.encode(), headers, method=method), None, timeout) as r:
        return json.load(r)
def post(order, cents, memo=None, timeout=None):
    body = json.dumps({"order": order, "cents": cents, "memo": memo})
    return send("POST", "/post", body, {"Content-Type": "application/json"}, timeout)
def put(order, cents, timeout=None):
    import uuid
    headers = {"Idempotency-Key": str(uuid.uuid4())}
    return send("PUT", "/put", f"order={order}&cents={cents}", headers, timeout)
import json
"""


class Write(NamedTuple):
    function: str
    order: str
    cents: int


class Request(Exchange):
    do_PUT = Exchange.do_POST


class Bank(Tools):
    """Carries out every request, whatever its key, except that `upsert` acts once for each key.
    A subclass brings refusals and faults, by overriding `serve`."""

    def __init__(self):
        self.connections = set()
        self.lock = threading.Lock()
        self.writes = []  # A receipt is an index of this.
        self.receipts = {}  # By key.
        super().__init__()
        self.RequestHandlerClass = Request
        self.host = f"127.0.0.1:{self.server_port}"

    def settings(self, tools):
        """For `serve`. The read `lookup` goes to `tools`, and gives back its arguments."""
        tools.handlers["lookup"] = lambda exchange: exchange.respond(exchange.received.json)
        return {
            "tools": {
                "charge": self.config("charge", parameters=PAYMENT),
                "upsert": self.config("upsert", parameters=PAYMENT, idempotent=True),
                "lookup": tools.config("lookup", effect="read"),
            },
            "policy_ceiling": {"allow_hosts": [self.host]},
        }

    def agent(self, **more):
        grants = {"tools": ["charge", "upsert", "lookup"], "policy": {"allow_hosts": [self.host]}}
        return grants | more

    def process_request(self, request, address):
        self.connections.add(request)
        super().process_request(request, address)

    def shutdown_request(self, request):
        self.connections.discard(request)
        super().shutdown_request(request)

    def answer(self, exchange):
        exchange.close_connection = True
        received = exchange.received
        if exchange.command == "GET":
            exchange.respond({})
            return
        is_form = exchange.command == "PUT"
        fields = dict(parse_qsl(received.body.decode())) if is_form else received.json
        self.serve(exchange, Write(received.path[1:], fields["order"], int(fields["cents"])))

    def serve(self, exchange, write):
        exchange.respond(self.carry_out(exchange, write))

    def carry_out(self, exchange, write):
        key = exchange.received.headers["Idempotency-Key"]
        with self.lock:
            if write.function != "upsert" or key not in self.receipts:
                self.receipts[key] = len(self.writes)
                self.writes.append(write)
            return self.receipts[key]

    def receipt_for(self, key):
        """Or None. First finishes with all that has been sent, also by a server that has died:
        connections are accepted in order."""
        last = http.client.HTTPConnection(self.host)
        last.request("GET", "/")
        last.getresponse().read()
        last.close()
        earlier = self.connections.copy()
        eventually(lambda: earlier.isdisjoint(self.connections.copy()))
        return self.receipts.get(key)

    def differences(self, intended):
        """The writes that took place too often, and those that are missing."""
        done, intended = Counter(self.writes), Counter(intended)
        return {"repeated": dict(done - intended), "lost": dict(intended - done)}
