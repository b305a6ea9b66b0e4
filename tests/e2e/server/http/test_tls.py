import contextlib
import http.client
import json
import signal
import socket
import ssl
import subprocess

import pytest

from tests.support.server import BINARY, KEY, PATIENCE, clean_environment, eventually

AUTHORIZED = {"Authorization": f"Bearer {KEY}"}


def make_certificate(directory):
    directory.mkdir(exist_ok=True)
    files = {"certificate": str(directory / "cert.pem"), "key": str(directory / "key.pem")}
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*command.split(), "-out", files["certificate"], "-keyout", files["key"]],
        check=True,
        capture_output=True,
    )
    return files


@pytest.fixture
def secure(serve, tmp_path):
    return serve(tls=make_certificate(tmp_path))


def trust(server):
    return ssl.create_default_context(cafile=server.config["tls"]["certificate"])


def connect(server, context=None):
    return contextlib.closing(
        http.client.HTTPSConnection(
            "127.0.0.1", server.port, timeout=PATIENCE, context=context or trust(server)
        )
    )


def ask(connection, method, path, body=None, headers=AUTHORIZED):
    connection.request(method, path, body, headers)
    response = connection.getresponse()
    return response, response.read()


def test_runs_and_cookies_over_tls(secure):
    with connect(secure) as connection:
        script = json.dumps({"script": ["final_answer('x' * 100_000)"]})
        _, run = ask(connection, "POST", "/v1/runs?wait=60", script)
        assert json.loads(run)["answer"] == "x" * 100_000
        assert ask(connection, "POST", "/v1/files", b"x" * 3_000_000)[0].status == 201
        form = {"Content-Type": "application/x-www-form-urlencoded"}
        response, _ = ask(connection, "POST", "/sign-in", f"key={KEY}", form)
        assert "; Secure" in response.headers["Set-Cookie"]


def test_plain_text_and_old_versions_get_nothing(secure):
    with socket.create_connection(("127.0.0.1", secure.port), PATIENCE) as plain:
        plain.sendall(b"GET /healthz HTTP/1.1\r\nHost: x\r\n\r\n")
        with contextlib.suppress(ConnectionResetError):
            assert b"HTTP" not in plain.recv(1000)
    context = trust(secure)
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    with connect(secure, context) as connection:
        assert ask(connection, "GET", "/healthz")[0].status == 200
    old = f"openssl s_client -tls1_1 -cipher ALL:@SECLEVEL=0 -connect 127.0.0.1:{secure.port}"
    refusal = subprocess.run(old.split(), input=b"", capture_output=True, check=False)
    assert b"alert protocol version" in refusal.stderr


def test_the_body_guards_hold(secure):
    for headers, size, status in ({}, 1 << 20, 401), (AUTHORIZED, 17 << 20, 413):
        with connect(secure) as connection:
            response, body = ask(connection, "POST", "/v1/files", b"x" * size, headers)
            assert response.status == json.loads(body)["status"] == status


def test_a_held_request_notices_what_follows_it(secure):
    with connect(secure) as connection:
        script = json.dumps({"script": ["while True: __import__('time').sleep(1)"]})
        run = json.loads(ask(connection, "POST", "/v1/runs", script)[1])["id"]

    def send(stream, path, extra=""):
        stream.sendall(
            f"GET {path} HTTP/1.1\r\nAuthorization: Bearer {KEY}\r\n{extra}\r\n".encode()
        )

    def dial():
        plain = socket.create_connection(("127.0.0.1", secure.port), PATIENCE)
        return trust(secure).wrap_socket(plain, server_hostname="127.0.0.1")

    with dial() as stream:
        send(stream, f"/v1/runs/{run}?wait=0.3")
        send(stream, "/healthz", "Connection: close\r\n")
        assert b"".join(iter(lambda: stream.recv(9999), b"")).count(b"HTTP/1.1 200") == 2
    with dial() as stream, contextlib.suppress(ssl.SSLError):
        send(stream, f"/v1/runs/{run}?wait=600", "X-Request-Id: leaver\r\n")
        stream.setblocking(False)
        stream.unwrap()
    eventually(lambda: "leaver" in secure.log, 20)


def test_sighup_reloads_and_keeps_what_works(secure, tmp_path):
    old = trust(secure)
    (tmp_path / "key.pem").write_text("half written")
    secure.process.send_signal(signal.SIGHUP)
    eventually(lambda: "keeping the old certificate" in secure.log)
    with connect(secure, old) as kept:
        assert ask(kept, "GET", "/healthz")[0].status == 200
        make_certificate(tmp_path)
        secure.process.send_signal(signal.SIGHUP)
        eventually(lambda: "reloaded the certificate" in secure.log)
        assert ask(kept, "GET", "/healthz")[0].status == 200
    with connect(secure) as connection:
        assert ask(connection, "GET", "/healthz")[0].status == 200


def test_the_command_line_checks_the_certificate(secure, tmp_path):
    def command(*args, **env):
        env = clean_environment(**secure.env, **env)
        return subprocess.run([BINARY, *args], env=env, capture_output=True, text=True, check=False)

    url = f"https://127.0.0.1:{secure.port}"
    assert "certificate" in command("list", REPRISE_URL=url).stderr
    assert (
        command("list", REPRISE_URL=url, SSL_CERT_FILE=str(tmp_path / "cert.pem")).returncode == 0
    )


def test_a_temporary_server_is_reached_though_its_configuration_has_tls(secure, tmp_path):
    options = ["--config", secure.directory / "config.json", "--data", tmp_path / "own"]
    own = secure.cli("list", *options, env=clean_environment(**secure.env))
    assert own.returncode == 0, own.stderr


def test_a_bad_setting_stops_the_start(tmp_path):
    one, other = make_certificate(tmp_path), make_certificate(tmp_path / "other")
    for tls, field in [
        ({}, "tls.certificate"),
        ({"certificate": one["certificate"]}, "tls.key"),
        (one | {"key": other["key"]}, "tls.key"),
        (one | {"certificate": str(tmp_path / "absent")}, "No such file"),
    ]:
        (tmp_path / "config.json").write_text(json.dumps({"tls": tls}))
        command = "serve --config config.json --data data --listen 127.0.0.1:0"
        done = subprocess.run(
            [BINARY, *command.split()],
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=60,
            check=False,
        )
        assert done.returncode == 1
        assert field in done.stderr
