"""What the readers of a large run cost the server and its other callers."""

import json
import multiprocessing
import os
import re
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.bench.harness import Figure, median_ms, peak_mib, say, serving
from tests.support.readers import STREAM, ask
from tests.support.server import eventually
from tests.support.services import Tools

CLIENTS = 50
CAP_MIB = 700
SECONDS = 12
# Each makes a journal of about 100 MB.
SHAPES = {
    "50 calls of 2 MB": ["sum(len(look(size=2_000_000)) for _ in range(50))"],
    "1,000 steps of 100 kB": ["print('x' * 80_000)"] * 1000,
    "10,000 calls of 10 kB": ["sum(len(look(size=10_000)) for _ in range(1000))"] * 10,
    "one step's output": [
        "import sys\nfor f in sys.stdout, sys.stderr: f.write('\\0' * 8_000_000)"
    ],
}
POLICY = {"output_kb": 8192, "step_wall_seconds": 600, "step_cpu_seconds": 600}


def page_through(server, run, number):
    name, limit = [("calls", 1), ("events", 10), ("steps", 1)][number % 3]
    path, cursor = f"/v1/runs/{run}/{name}?limit={limit}", "0"
    while cursor:
        with ask(server, f"{path}&cursor={cursor}") as response:
            end = b""
            while piece := response.read(1 << 16):
                end = end[-64:] + piece[-64:]
                yield
        cursor = json.loads(b"{" + end[end.rindex(b'"next_cursor"') :])["next_cursor"]


def large_reply(server, run, number):
    path, headers = [
        (f"/v1/runs/{run}/steps", None),
        (f"/v1/runs/{run}/events", STREAM),
        (f"/v1/runs/{run}/export", None),
        (f"/runs/{run}", None),
    ][number % 4]
    return ask(server, path, headers)


def stream(server, run, number):
    with large_reply(server, run, number) as response:
        while response.read(1 << 16):
            yield


def stall(server, run, number):
    with large_reply(server, run, number):
        yield
        time.sleep(10 * SECONDS)


def client(server, run, number, progress):
    while True:
        for _ in (page_through, stream, stall)[number % 3](server, run, number // 3):
            progress[number] += 1


@contextmanager
def capped(server):
    """Starts the server in a control group inside this process's own, with a memory limit, if the
    machine allows that. Gives whether it does."""
    groups = Path("/proc/self/cgroup").read_text()
    if found := re.search(r":memory:(.*)", groups):
        own, limit = Path(f"/sys/fs/cgroup/memory{found[1]}"), "memory.limit_in_bytes"
    else:
        own, limit = Path(f"/sys/fs/cgroup{groups.split('::')[-1].strip()}"), "memory.max"
    group, is_capped = own / f"reprise-bench-{os.getpid()}", False
    with suppress(OSError):
        group.mkdir()
        with (group / limit).open("r+") as file:
            file.write(str(CAP_MIB << 20))
        (group / "cgroup.procs").write_text("0")
        is_capped = True
    try:
        try:
            server.start()
        finally:
            if is_capped:
                (own / "cgroup.procs").write_text("0")
        yield is_capped
    finally:
        server.stop()
        for path, _, _ in os.walk(group, topdown=False):
            os.rmdir(path)


def measure(server, script):
    """The server's peak, a small run's time when idle and when busy, and whether it was capped."""
    key = server.post("/v1/keys", {"name": "other", "scopes": ["run"], "project": "other"}, 201)
    agent = {"tools": ["look"], "policy": POLICY, "max_steps": 1000}
    run = server.submit(script=script, agent=agent)
    eventually(lambda: server.wait(run)["status"] not in ("queued", "running"), 900)
    assert server.wait(run)["status"] == "succeeded", server.wait(run)
    server.stop()

    def small_run():
        body = {"script": ["x = 1", "x += 1", "final_answer(x)"]}
        assert server.request("POST", "/v1/runs?wait=60", body, key=key["key"]).json["answer"] == 2

    progress = multiprocessing.RawArray("q", CLIENTS)
    clients = [
        multiprocessing.Process(target=client, args=(server, run["id"], number, progress))
        for number in range(CLIENTS)
    ]
    with capped(server) as is_capped:
        idle = median_ms(small_run, 21, 0.2)
        try:
            for each in clients:
                each.start()
            eventually(lambda: all(progress))
            busy = median_ms(small_run, 21, SECONDS / 21)
            assert all(each.is_alive() for each in clients), "a client failed"
        finally:
            for each in filter(multiprocessing.Process.is_alive, clients):
                each.kill()
                each.join()
        return peak_mib(server), idle, busy, is_capped


def big_run(model):
    with Tools() as tools:
        tools.handlers["look"] = lambda call: call.respond("x" * call.received.json["size"])
        size = {"type": "object", "properties": {"size": {"type": "integer"}}}
        look = tools.config("look", parameters=size, effect="read")
        for shape, script in SHAPES.items():
            say(f"Making a run of {shape}")
            with serving(model, tools={"look": look}, projects={"other": {}}) as server:
                peak, idle, busy, is_capped = measure(server, script)
            yield Figure(
                f"{CLIENTS} clients page through, stream and stall on 100 MB in {shape}",
                f"Server {peak:.0f} MiB, {f'capped at {CAP_MIB}' if is_capped else 'with no cap'}; "
                f"another project's run {busy:.0f} ms, and {idle:.0f} ms when idle",
                "Under 150 MiB; 3 times",
                peak < 150 and busy <= 3 * idle,
            )
