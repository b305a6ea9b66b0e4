"""The real binary, started on a loopback port of its own choosing, and a client for it."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from tests.support import stores

ROOT = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("REPRISE_BINARY", ROOT / "build" / "reprise"))
BASE_IMAGE = "reprise-base:test"  # Made by scripts/base-image.
KEY = "test-key-0123456789"
PATIENCE = 120


def eventually(condition, seconds=PATIENCE):
    """Polls until `condition` gives something true, and returns that."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


def clean_environment(**extra):
    kept = ("PATH", "ASAN_OPTIONS", "UBSAN_OPTIONS")
    env = {name: os.environ[name] for name in kept if name in os.environ} | extra
    return {name: value for name, value in env.items() if value is not None}


def server_environment(data, **extra):
    """For a server that a test starts by hand. On PostgreSQL, none makes a key of its own."""
    store = stores.store_env(data)
    return clean_environment(**store | ({"REPRISE_API_KEY": KEY} if store else {}) | extra)


@dataclass
class Response:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Server:
    def __init__(self, directory, config=None, env=None, args=()):
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        self.data = self.directory / "data"
        self.config = config or {}
        self.env = {"HOME": str(self.directory), "REPRISE_API_KEY": KEY} | (env or {})
        self.args = list(args)
        self.log_path = self.directory / "server.log"
        self.process = None
        self.port = 0
        self.own_database = ""
        self.held_port = contextlib.ExitStack()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    @property
    def database(self):
        """The URL of its PostgreSQL database once it has started; None on SQLite."""
        return self.env.get(stores.VARIABLE)

    def choose_store(self):
        """The one that goes with `data`, unless the test has chosen."""
        if self.env.get(stores.VARIABLE, self.own_database) == self.own_database:
            self.env |= stores.store_env(self.data)
            self.own_database = self.database or ""

    def start(self):
        """Starts the server, or starts it again on the same data with today's `config`."""
        self.choose_store()
        config = self.directory / "config.json"
        config.write_text(json.dumps(self.config))
        command = [BINARY, "serve", "--config", config, "--data", self.data]
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                [*command, "--listen", "127.0.0.1:0", *self.args],
                env=clean_environment(**self.env),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        with self.process.stdout as announcement:
            line = announcement.readline().decode()
        assert line.startswith("Reprise is listening on "), self.log
        self.port = int(line.rsplit(":", 1)[1])
        return self

    def stop(self):
        """A clean exit is part of every test: under the sanitizers it also means no leak."""
        process, self.process = self.process, None
        self.held_port.close()
        if process:
            process.send_signal(signal.SIGTERM)
            try:
                assert process.wait(PATIENCE) == 0, self.log[-6000:]
            finally:
                process.kill()

    def kill(self):
        process, self.process = self.process, None
        process.kill()
        assert process.wait() == -signal.SIGKILL, self.log[-6000:]
        self.hold_port()

    def keep_port(self):
        """Has it start again where its clients know it."""
        self.args += ["--listen", f"127.0.0.1:{self.port}"]

    def hold_port(self):
        """Or another test's server might take it, and answer clients that are still trying it.
        This server can have it again by asking for it."""
        self.held_port.close()
        holder = self.held_port.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        with contextlib.suppress(OSError):
            holder.bind(("127.0.0.1", self.port))

    def request(self, method, path, body=None, headers=None, key=KEY):
        """`body` is sent as it is if it is bytes, and otherwise as JSON."""
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body).encode()
        sent = {"Authorization": f"Bearer {key}"} if key else {}
        if body is not None:
            sent["Content-Type"] = "application/json"
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE + 10)
        try:
            connection.request(method, path, body, sent | (headers or {}))
            response = connection.getresponse()
            return Response(response.status, response.headers, response.read())
        finally:
            connection.close()

    def get(self, path):
        response = self.request("GET", path)
        assert response.status == 200, response.body
        return response.json

    def post(self, path, body=None, status=200):
        response = self.request("POST", path, body)
        assert response.status == status, response.body
        return response.json

    def submit(self, **body):
        return self.post("/v1/runs", body, 201)

    def run(self, **body):
        """Creates a run, and returns it when it has ended or is waiting."""
        return self.post(f"/v1/runs?wait={PATIENCE}", body, 201)

    def script(self, *steps, **agent):
        return self.run(script=list(steps), agent=agent)

    def wait(self, run):
        return self.get(f"/v1/runs/{run['id']}?wait={PATIENCE}")

    def replay(self, run):
        return self.post(f"/v1/runs/{run['id']}/replay?wait={PATIENCE}", None, 201)

    def fork(self, run, **body):
        return self.post(f"/v1/runs/{run['id']}/fork?wait={PATIENCE}", body, 201)

    def decide(self, run, decision, **fields):
        body = {"id": run["waiting"]["id"], "decision": decision, **fields}
        return self.post(f"/v1/runs/{run['id']}/decisions?wait={PATIENCE}", body)

    def cancel(self, run):
        return self.post(f"/v1/runs/{run['id']}/cancel?wait={PATIENCE}")

    def items(self, path):
        """Every item of a paged list."""
        page = self.get(path)
        items = page["data"]
        while page["next_cursor"]:
            page = self.get(f"{path}{'&' if '?' in path else '?'}cursor={page['next_cursor']}")
            items += page["data"]
        return items

    def steps(self, run):
        return self.items(f"/v1/runs/{run['id']}/steps")

    def calls(self, run):
        return self.items(f"/v1/runs/{run['id']}/calls")

    def events(self, run):
        return self.items(f"/v1/runs/{run['id']}/events")

    def cli(self, *args, **options):
        """Runs a client subcommand against this server."""
        env = clean_environment(**self.env, REPRISE_URL=self.url)
        options = {"capture_output": True, "text": True, "timeout": PATIENCE, "env": env} | options
        return subprocess.run([BINARY, *args], check=False, **options)
