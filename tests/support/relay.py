"""A proxy that loses replies, and one way to drive either Python client."""

import asyncio
import inspect

from reprise_client import AsyncClient

from tests.support.services import Exchange, Service


class Relay(Service):
    """Stands before the server. `faults` has a word for each request in turn: "lose" drops the
    reply, "busy" answers 429, and anything else passes it on."""

    def __init__(self, server, *faults):
        super().__init__()
        self.RequestHandlerClass = type(
            "Any", (Exchange,), dict.fromkeys(("do_PUT", "do_DELETE"), Exchange.do_POST)
        )
        self.target, self.faults = server, list(faults)

    def answer(self, exchange):
        fault = self.faults.pop(0) if self.faults else None
        if fault == "busy":
            return exchange.respond(b"Busy", 429, {"Retry-After": 1})
        sent = exchange.received
        reply = self.target.request(exchange.command, sent.path, sent.body, dict(sent.headers))
        return exchange.hang_up() if fault == "lose" else exchange.respond(reply.body, reply.status)


class Awaited:
    """An AsyncClient, each of whose calls is run to its end in an event loop of its own."""

    def __init__(self, *args, **options):
        self.client = AsyncClient(*args, **options)

    def __getattr__(self, name):
        async def finish(*args, **fields):
            result = getattr(self.client, name)(*args, **fields)
            return (
                iter([item async for item in result])
                if inspect.isasyncgen(result)
                else await result
            )

        return lambda *args, **fields: asyncio.run(finish(*args, **fields))
