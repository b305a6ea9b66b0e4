"""Starting the server: its flags, configuration file, key and data directory."""

import contextlib
import itertools
import json
import os
import socket
import stat
import subprocess
import urllib.request

import pytest

from tests.support.rows import sql
from tests.support.server import BINARY, KEY, PATIENCE, Server, eventually, server_environment

ANY_PORT = ("--listen", "127.0.0.1:0")


@pytest.fixture
def launch(tmp_path):
    def start(*args, env=None, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        data = dict(itertools.pairwise(args)).get("--data") or tmp_path
        env = server_environment(data, HOME=str(tmp_path), **(env or {}))
        return subprocess.Popen([BINARY, "serve", *args], env=env, text=True, **options)

    return start


@contextlib.contextmanager
def serving(process):
    """Yields the announced URL. The server must then stop cleanly, having printed nothing more."""
    with process:
        try:
            line = process.stdout.readline()
            assert line.startswith("Reprise is listening on "), process.stderr.read()
            yield line.split()[-1]
        finally:
            process.terminate()
        assert process.stdout.read() == ""
        assert process.wait(PATIENCE) == 0, process.stderr.read()


def refusal(process, status=1):
    """The one plain line with which the server refused to start."""
    try:
        out, err = process.communicate(timeout=PATIENCE)
    finally:
        process.kill()
    assert (process.returncode, out) == (status, ""), err
    assert err.startswith("reprise: ")
    assert err.count("\n") == 1, err
    return err


def healthy(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/healthz") as got:
        return got.status == 200


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b"", "line 1"),
        (b'{\n"models": {},\n}', "line 3"),
        (b'{"models": "caf\xe9"}', "UTF-8"),
        (b"[]", "expected an object"),
        (b'{"modles": {}}', "modles: unknown field"),
        (b'{"a\\nb": 1}', "unknown field"),
        (b'{"tools": {}, "tools": {}}', "tools: appears twice"),
        (b'{"tools": []}', "tools: expected an object"),
        (b'{"max_active_runs": 0}', "max_active_runs"),
        (b'{"max_active_runs": "8"}', "max_active_runs"),
        (b'{"models": {"m": {"provider": "none", "model": "m"}}}', "models.m.provider"),
        (b'{"tools": {"t": {"type": "http", "uri": "x"}}}', "tools.t.uri"),
        (
            b'{"tools": {"t": {"url": "http://a", "parameters": {"properties": {"order": {}}},'
            b'"identity": ["ordre"]}}}',
            "tools.t.identity.ordre: is not an argument",
        ),
        (
            b'{"secrets": {"S": {"value": "12345678", "hosts": [{"host": "a", "identity": []}]}}}',
            "identity: unknown field",
        ),
        (b'{"sandbox": {"backend": "none"}}', "sandbox.backend"),
        (b'{"policy_ceiling": {"memory_mb": -1}}', "policy_ceiling.memory_mb"),
    ],
)
def test_bad_configuration(launch, tmp_path, text, words):
    path = tmp_path / "config.json"
    path.write_bytes(text)
    line = refusal(launch("--config", path, *ANY_PORT))
    assert str(path) in line
    assert words in line


def test_unreadable_configuration(launch, tmp_path):
    for path in (tmp_path / "missing.json", tmp_path):
        assert str(path) in refusal(launch("--config", path, *ANY_PORT))


def test_a_missing_secret_is_named(launch, tmp_path, model):
    path = tmp_path / "config.json"
    path.write_text(json.dumps({"models": {"m": model.config(api_key={"env": "NOT_SET"})}}))
    line = refusal(launch("--config", path, *ANY_PORT))
    assert "models.m.api_key" in line
    assert "NOT_SET" in line


def test_configuration_as_windows_saves_it(launch, tmp_path):
    path = tmp_path / "config.json"
    path.write_bytes(b'\xef\xbb\xbf{\r\n\t"max_active_runs": 2\r\n}\r\n')
    with serving(launch("--config", path, *ANY_PORT)) as url:
        assert healthy(url)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["--port", "1"], "--port"),
        (["-x"], "-x"),
        (["--data"], "--data"),
        (["--data", ""], "data"),
        (["config.json"], "config.json"),
        (["--listen", "7420"], "HOST:PORT"),
    ],
)
def test_bad_usage(launch, args, words):
    assert words in refusal(launch(*ANY_PORT, *args), 2)


def test_help(launch):
    process = launch("--help")
    assert "--listen HOST:PORT" in process.communicate()[0]
    assert process.returncode == 0


@pytest.mark.parametrize(
    ("variables", "directory"),
    [
        ({}, ".local/share/reprise"),
        ({"XDG_DATA_HOME": "xdg"}, "xdg/reprise"),
        ({"XDG_DATA_HOME": "xdg", "REPRISE_DATA": "own"}, "own"),
    ],
)
def test_default_data_directory(launch, tmp_path, variables, directory):
    env = {name: str(tmp_path / value) for name, value in variables.items()}
    with serving(launch(*ANY_PORT, env=env, umask=0)):
        data = tmp_path / directory
        assert (data / "reprise.db").exists()
        assert not any(path.stat().st_mode & 0o077 for path in (data, *data.iterdir()))


@pytest.mark.parametrize("variable", [None, ""])
def test_the_first_start_makes_a_key(tmp_path, variable):
    server = Server(tmp_path, env={"REPRISE_API_KEY": variable})
    path = server.data / "admin.key"
    keys = set()
    for _ in range(2):
        server.start()
        try:
            keys.add(key := path.read_text().strip())
            assert server.request("GET", "/v1/runs", key=key).status == 200
            assert server.request("GET", "/v1/runs", key=" ").status == 401
        finally:
            server.stop()
    assert len(keys) == 1
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert server.log.count(str(path)) == 1
    assert key not in server.log

    server.env["REPRISE_API_KEY"] = KEY + "\r\n"
    server.start()
    try:
        assert server.request("GET", "/v1/runs").status == 200
        assert server.request("GET", "/v1/runs", key=key).status == 401
    finally:
        server.stop()


def test_a_blank_key_is_refused(launch, tmp_path):
    (tmp_path / "admin.key").write_text("\n")
    assert "admin.key" in refusal(launch("--data", tmp_path, *ANY_PORT))
    assert "REPRISE_API_KEY" in refusal(launch(*ANY_PORT, env={"REPRISE_API_KEY": " "}))


def test_the_data_directory_is_locked(launch, server):
    assert str(server.data) in refusal(launch("--data", server.data, *ANY_PORT))
    assert server.script("1")["answer"] == 1
    server.kill()
    assert len(server.start().items("/v1/runs")) == 1


def test_a_port_in_use_takes_up_no_run(launch, server, model):
    def stored():
        return [sql(server, f"SELECT * FROM {table} ORDER BY 1, 2") for table in ("runs", "events")]

    asked = []
    run = server.submit(task=model.task(asked.append))
    eventually(lambda: asked)
    server.stop()
    before = stored()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        line = refusal(launch("--data", server.data, "--listen", address))
    assert address in line
    assert "in use" in line
    assert stored() == before
    assert server.start().get(f"/v1/runs/{run['id']}")["status"] in ("queued", "running")


def test_ipv6(launch):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    with serving(launch("--listen", "[::1]:0")) as url:
        assert url.startswith("http://[::1]:")
        assert healthy(url)


@pytest.mark.parametrize("how", ["closed", "unread"])
def test_standard_output_may_be_gone(launch, how):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"

    def answers():
        assert process.poll() is None, process.stderr.read()
        with contextlib.suppress(OSError):
            return healthy(f"http://{address}")

    close = (lambda: os.close(1)) if how == "closed" else None
    with launch("--listen", address, preexec_fn=close) as process:
        process.stdout.close()
        try:
            eventually(answers)
        finally:
            process.terminate()
        assert process.wait(PATIENCE) == 0
