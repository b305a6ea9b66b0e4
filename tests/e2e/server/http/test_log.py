"""The log, when it goes to a pipe whose reader is slow, stalled or gone."""

import contextlib
import fcntl
import http.client
import json
import os
import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.server import BINARY, KEY, PATIENCE, eventually, server_environment

PADDING = "x" * 120


class Piped:
    """A server whose two outputs share a pipe that is full before it starts."""

    def __init__(self, stack, directory, blocking=True, config="{}"):
        reader, self.writer = os.pipe()
        self.reader = stack.enter_context(os.fdopen(reader, "rb"))
        size = fcntl.fcntl(self.writer, fcntl.F_SETPIPE_SZ, 4096)
        os.write(self.writer, b"\n" * size)
        os.set_blocking(self.writer, blocking)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        (directory / "config.json").write_text(config)
        options = ["--config", directory / "config.json", "--data", directory / "data"]
        self.process = subprocess.Popen(
            [BINARY, "serve", *options, "--listen", f"127.0.0.1:{self.port}"],
            env=server_environment(directory / "data", REPRISE_API_KEY=KEY),
            stdout=self.writer,
            stderr=self.writer,
        )
        stack.callback(self.process.wait)
        stack.callback(self.process.kill)
        self.link = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        stack.callback(self.link.close)

    def connect(self):
        def listens():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.port)) == 0

        eventually(listens)
        return self

    def get(self, path, name="other"):
        self.link.request(
            "GET", path, None, {"Authorization": f"Bearer {KEY}", "X-Request-Id": name}
        )
        return self.link.getresponse().read()

    def dropped(self):
        return int(re.search(rb"\nreprise_log_lines_dropped_total (\d+)", self.get("/metrics"))[1])

    def lines(self):
        """All that is written until the server exits."""
        os.close(self.writer)
        return [line for line in self.reader.read().decode().splitlines() if line]


@pytest.fixture
def stack():
    with contextlib.ExitStack() as entered:
        yield entered


def test_lines_that_find_no_room_are_counted_and_the_rest_stay_whole(stack, tmp_path):
    server = Piped(stack, tmp_path).connect()
    sent = 0
    while not server.dropped():
        assert sent < 10_000
        for _ in range(500):
            server.get("/v1/none", f"{sent}-{PADDING}")
            sent += 1
    assert os.get_blocking(server.writer)
    counted = server.dropped()
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(server.lines)
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
    lines = [json.loads(line) for line in reading.result() if not line.startswith("Reprise is")]
    numbers = [
        int(x["request_id"].split("-")[0]) for x in lines if PADDING in x.get("request_id", "")
    ]
    assert numbers == list(range(len(numbers)))
    [(place, report)] = [(n, line) for n, line in enumerate(lines) if "dropped" in line]
    assert report["dropped"] >= counted >= sent - len(numbers) > 0
    assert PADDING not in json.dumps(lines[place:])


@pytest.mark.parametrize("blocking", [True, False])
def test_a_late_reader_gets_every_line(stack, tmp_path, blocking):
    server = Piped(stack, tmp_path, blocking).connect()
    server.get("/v1/runs", "only")
    server.process.terminate()
    lines = server.lines()
    assert f"Reprise is listening on http://127.0.0.1:{server.port}" in lines
    assert '"request_id":"only"' in lines[-2] and "shutting down" in lines[-1]


def test_a_stalled_reader_does_not_hold_the_exit(stack, tmp_path):
    server = Piped(stack, tmp_path).connect()
    os.close(server.writer)
    assert json.loads(server.get("/v1/runs"))["data"] == []
    server.process.terminate()
    assert server.process.wait(PATIENCE) == 0


def test_lines_for_a_reader_that_has_gone_are_counted(stack, tmp_path):
    server = Piped(stack, tmp_path).connect()
    os.close(server.writer)
    server.reader.close()
    eventually(server.dropped)


def test_a_fatal_error_reaches_the_reader(stack, tmp_path):
    server = Piped(stack, tmp_path, config='{"modles": {}}')
    assert re.match("reprise: .*modles", server.lines()[-1])
    assert server.process.wait(PATIENCE) == 1
