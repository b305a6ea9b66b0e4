"""A model provider on loopback that answers at once, in a process of its own.

It parses no JSON, so that it takes next to nothing from what is measured. The task says what to
reply, and each reply is numbered, so the last number in a request says which is next.
"""

import asyncio
import json
import re
import subprocess
import sys
import time
from urllib.request import urlopen

TASK = re.compile(rb"Bench task: (\d+) steps, hold (\d+), loops (\d+)( with pandas)?")
TURN = re.compile(rb"# turn (\d+)")
FRAME = "import pandas as pd\nfinal_answer(int(pd.DataFrame({'n': [1, -1]}).n.sum()))"
USAGE = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}


def task(steps, hold=0, loops=0, pandas=False):
    """The reply for step `hold` waits for `release`. With `loops`, the one step computes. With no
    `steps`, every step gives an answer, as the turns of a conversation do. With `pandas`, the one
    step sums a column."""
    return f"Bench task: {steps} steps, hold {hold}, loops {loops}{' with pandas' * pandas}."


def answer(steps):
    return sum(range(steps))


def computation(loops):
    return f"total = 0\nfor i in range({loops}):\n    total = (total + i * i) % 1000003"


def code(turn, steps, loops):
    if loops:
        return f"{computation(loops)}\nfinal_answer(total)"
    if not steps:
        return f"total += len(note)  # turn {turn}\nfinal_answer(total)"
    if turn == steps:
        return f"final_answer({'total' if steps > 1 else 0})"
    return f"total = {'total' if turn > 1 else 0} + {turn}  # turn {turn}\nprint(total)"


class Connection(asyncio.Protocol):
    held = []  # noqa: RUF012
    log = []  # noqa: RUF012

    def connection_made(self, transport):
        self.transport = transport
        self.data = bytearray()

    def data_received(self, data):
        self.data += data
        start = self.data.find(b"\r\n\r\n") + 4
        length = re.search(rb"(?i)content-length: *(\d+)", self.data[:start])
        if start < 4 or len(self.data) < start + (int(length[1]) if length else 0):
            return
        request, self.data = self.data, bytearray()
        if request.startswith(b"POST"):
            self.complete(request[start:])
        else:
            self.send(json.dumps(getattr(self, request.split()[1][1:].decode())()))

    def complete(self, body):
        *numbers, pandas = TASK.search(body).groups()
        steps, hold, loops = map(int, numbers)
        last = TURN.match(body, max(body.rfind(b"# turn "), 0))
        turn = int(last[1]) + 1 if last else 1
        self.log.append((turn, time.monotonic(), len(body)))
        content = {
            "role": "assistant",
            "content": f"Go.\n<code>\n{FRAME if pandas else code(turn, steps, loops)}\n</code>",
        }
        choice = {"index": 0, "finish_reason": "stop"}
        if re.search(rb'"stream": ?true', body[:200] + body[-200:]):
            chunk = json.dumps({"choices": [choice | {"delta": content}], "usage": USAGE})
            reply = f"data: {chunk}\n\ndata: [DONE]\n\n", "text/event-stream"
        else:
            reply = (json.dumps({"choices": [choice | {"message": content}], "usage": USAGE}),)
        if turn == hold:
            self.held.append((self, reply))
        else:
            self.send(*reply)

    def send(self, body, kind="application/json"):
        head = f"HTTP/1.1 200 OK\r\nContent-Type: {kind}\r\nContent-Length: {len(body)}\r\n\r\n"
        self.transport.write((head + body).encode())

    def waiting(self):
        return sum(not connection.transport.is_closing() for connection, _ in self.held)

    def release(self):
        while self.held:
            connection, reply = self.held.pop()
            if not connection.transport.is_closing():
                connection.send(*reply)

    def requests(self):
        """The turn, time of arrival and size of each request since this was last asked."""
        log, Connection.log = Connection.log, []
        return log


class Model:
    def __enter__(self):
        self.process = subprocess.Popen([sys.executable, __file__], stdout=subprocess.PIPE)
        self.url = f"http://127.0.0.1:{int(self.process.stdout.readline())}"
        return self

    def __exit__(self, *details):
        self.process.kill()
        self.process.wait()

    def __getstate__(self):
        return {"url": self.url}

    def ask(self, what):
        with urlopen(f"{self.url}/{what}") as reply:
            return json.load(reply)


async def main():
    loop = asyncio.get_running_loop()
    server = await loop.create_server(Connection, "127.0.0.1", 0, backlog=4096)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
