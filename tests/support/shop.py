"""A shop whose mail service can be down, for the tests of retries."""

from tests.support.server import PATIENCE, eventually
from tests.support.services import block

ORDER = {
    "type": "object",
    "properties": {"order": {"type": "string"}, "how": {}},
    "required": ["order"],
}
GRANTS = {"tools": ["refund", "mail", "pay"]}
OUTAGE = "mail: HTTP 429"
HOSTILE = "<img src=x onerror=alert(1)>"


class Shop:
    """`mail` acts once for each key, and is refused while `down`. `pay` declines some cards."""

    def __init__(self, model, tools):
        self.model, self.tools = model, tools
        self.down = True
        self.declined = {"first card"}
        self.delivered, self.paid = {}, []
        tools.handlers |= {"mail": self.mail, "pay": self.pay}

    def settings(self):
        return {
            "tools": {
                "refund": self.tools.config("refund", parameters=ORDER),
                "mail": self.tools.config("mail", parameters=ORDER, idempotent=True),
                "pay": self.tools.config("pay", parameters=ORDER),
            }
        }

    def mail(self, exchange):
        if self.down:
            exchange.respond(HOSTILE, 429)
            return
        self.delivered[exchange.headers["Idempotency-Key"]] = exchange.received.json["order"]
        exchange.respond("sent")

    def pay(self, exchange):
        asked = exchange.received.json
        if asked["how"] in self.declined:
            exchange.respond("declined", 402)
            return
        self.paid.append((asked["order"], asked["how"]))
        exchange.respond("paid")

    @property
    def mails(self):
        return sorted(self.delivered.values())

    @property
    def refunds(self):
        return sorted(request.json["order"] for request in self.tools.received("refund"))

    def task(self, *steps):
        """The model writes these steps, and then ends politely if the last one raised."""

        def conclude(exchange):
            raised = "ToolError" in exchange.received.json["messages"][-1]["content"]
            exchange.say(block(f"final_answer({'Sorry' if raised else 'Done'!r})"))

        return self.model.task(*map(block, steps), conclude)

    def refund_and_mail(self, number):
        """The body of a run: a script or a task, in one step or in two."""
        steps = [f"refund('order {number}')", f"mail('order {number}')"]
        steps = steps if number % 4 < 2 else ["\n".join(steps)]
        return {"agent": GRANTS} | (
            {"task": self.task(*steps)} if number % 2 else {"script": steps}
        )


def retry(server, run, **body):
    return server.post(f"/v1/runs/{run['id']}/retry?wait={PATIENCE}", body, 201)


def settled(server, batch):
    def look():
        found = server.get(f"/v1/retries/{batch['id']}")
        return found["status"] != "running" and not found["counts"]["running"] and found

    return eventually(look)


def counts(batch):
    return {state: count for state, count in batch["counts"].items() if count}


def fates(forecast):
    return forecast["reused"], forecast["sent"], forecast["asked"]
