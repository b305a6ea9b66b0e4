import contextlib
import json
import os
import re
import resource
import select
import signal
import socket
import subprocess
import sys

import pytest

from tests.support.server import (
    BINARY,
    KEY,
    PATIENCE,
    ROOT,
    clean_environment,
    eventually,
    server_environment,
)


def logged(server):
    lines = (json.loads(line) for line in server.log.splitlines())
    return {line["request_id"]: line for line in lines if line["message"] == "request"}


def dial(server, stack, sent=b""):
    stream = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), PATIENCE))
    stream.sendall(sent)
    return stream


def upload_head(size):
    head = f"POST /v1/files HTTP/1.1\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {size}"
    return f"{head}\r\n\r\n".encode()


def start_held_run(server, tools):
    run = server.submit(script=["final_answer(lookup(key=1))"], agent={"tools": ["lookup"]})
    eventually(lambda: tools.received("lookup"))
    return run


def test_each_request_has_an_id_and_a_line(server):
    made = server.request("POST", "/v1/runs", {"script": ["1"]}, {"X-Request-Id": "trace-1"})
    assert made.headers["X-Request-Id"] == "trace-1"
    server.get("/healthz")
    server.get("/readyz")
    server.request("GET", "/sign-in?token=hush", key=None)
    for offered in 'a"b c', "x" * 129:
        refused = server.request("GET", "/hush", None, {"X-Request-Id": offered}, key="hush")
        assert refused.json["request_id"] == refused.headers["X-Request-Id"]
        assert refused.json["request_id"].startswith("req_")
    lines = eventually(lambda: len(logged(server)) == 4 and logged(server))
    expected = {"method": "POST", "route": "/v1/runs", "status": 201, "run": made.json["id"]}
    assert lines["trace-1"].items() >= expected.items()
    assert lines["trace-1"]["key"]
    assert lines[refused.json["request_id"]]["status"] == 401
    assert "hush" not in server.log
    assert KEY not in server.log


def test_a_server_stops_when_its_terminal_closes(tmp_path):
    ours, theirs = os.openpty()
    command = [BINARY, "serve", "--data", tmp_path, "--listen", "127.0.0.1:0"]
    env = server_environment(tmp_path)
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=theirs) as process:
        try:
            process.stdout.readline()
            os.close(theirs)
            os.close(ours)
            process.send_signal(signal.SIGHUP)
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()


def test_log_level(serve):
    server = serve(log_level="warn")
    server.script("1")
    assert '"info"' not in server.log


def test_draining_lets_active_runs_finish(serve, tools, lookup_gate):
    server = serve(drain_seconds=600, max_active_runs=1)
    run = start_held_run(server, tools)
    queued = server.submit(script=["1"])
    server.process.send_signal(signal.SIGTERM)
    eventually(lambda: server.request("GET", "/readyz", key=None).status == 503)
    assert server.post("/v1/runs", {"script": ["1"]}, 503)["code"] == "shutting_down"
    server.get("/healthz")
    lookup_gate.set()
    assert server.process.wait(PATIENCE) == 0
    server.args = ["--paused"]
    server.start()
    assert server.get(f"/v1/runs/{run['id']}")["answer"] == 1
    assert server.get(f"/v1/runs/{queued['id']}")["status"] == "queued"


def test_a_command_that_only_reads_takes_up_no_run(serve, tools, lookup_gate):
    server = serve(drain_seconds=1)
    run = start_held_run(server, tools)
    server.stop()
    lookup_gate.set()
    shown = subprocess.run(
        [BINARY, "show", "--json", "--data", server.data, run["id"]],
        env=clean_environment(**server.env),
        capture_output=True,
        check=True,
    )
    assert json.loads(shown.stdout)["status"] == "queued"
    assert len(tools.received("lookup")) == 1


def test_what_outlasts_the_drain_waits_for_a_server_that_is_not_paused(serve, tools, lookup_gate):
    server = serve(drain_seconds=1)
    run = start_held_run(server, tools)
    server.stop()
    lookup_gate.set()
    server.args = ["--paused"]
    server.start()
    assert server.request("GET", "/readyz").json["detail"] == "the server is paused"
    assert server.get(f"/v1/runs/{run['id']}?wait=0.3")["status"] == "queued"
    assert len(tools.received("lookup")) == 1
    server.stop()
    server.args = []
    assert server.start().wait(run)["answer"] == 1


def test_a_store_that_cannot_commit_is_not_ready(server):
    soft, hard = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (1, hard))
    assert server.request("PUT", "/v1/agents/a", {}).status == 507
    # As under a quota, free space shows nothing wrong; nor does a write that stores nothing.
    assert b"\nreprise_disk_full 1\n" in server.request("GET", "/metrics").body
    assert server.request("DELETE", "/v1/agents/absent").status == 404
    assert "database" in server.request("GET", "/readyz").json["detail"]
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (soft, hard))
    server.script("1")
    server.get("/readyz")


@pytest.mark.slow
@pytest.mark.long
def test_slow_clients_time_out_while_others_are_served(server):
    with contextlib.ExitStack() as stack:
        silent = dial(server, stack, b"GET /healthz HTTP/1.1\r\n")
        trickling = dial(server, stack, upload_head(10_000))
        assert server.script("final_answer(1)")["answer"] == 1
        for _ in range(PATIENCE):
            if select.select([trickling], [], [], 1)[0]:
                break
            trickling.sendall(b"x")
            server.get("/healthz")
        for stream in silent, trickling:
            assert stream.recv(999).startswith(b"HTTP/1.1 408")


def test_bodies_in_flight_are_bounded(server):
    size = 16 << 20
    with contextlib.ExitStack() as stack:
        streams = [dial(server, stack, upload_head(size) + bytes(size - 1)) for _ in range(18)]
        refused = select.select(streams, [], [], PATIENCE)[0]
        assert b"server_busy" in refused[0].recv(999)
        assert server.script("final_answer(1)")["answer"] == 1
    eventually(lambda: server.request("POST", "/v1/files", bytes(size)).status == 201)


def test_running_out_of_descriptors(server):
    soft, hard = resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)
    with contextlib.ExitStack() as stack:
        early = dial(server, stack, b"GET /healthz HTTP/1.1\r\n")
        server.get("/healthz")
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (100, hard))
        for _ in range(120):
            dial(server, stack)
        eventually(lambda: "cannot accept connections" in server.log)
        early.sendall(b"\r\n")
        assert early.recv(999).startswith(b"HTTP/1.1 200")
    server.get("/healthz")
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (soft, hard))
    assert server.script("final_answer(1)")["answer"] == 1


def test_the_manual_page_has_every_command_and_option():
    def output(*command):
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    page = output(sys.executable, ROOT / "packaging/manual.py", BINARY).replace("\\-", "-")
    sections = dict(re.findall(r"^\.SS (\S+)\n(.*?)^\.fi", page, re.M | re.S))
    listed = output(BINARY, "--help").split("Commands:\n")[1].split("\n\n")[0]
    assert list(sections) == [line.split()[0] for line in listed.splitlines()]
    for command in "serve", "backup", "run":
        for option in re.findall(r"--[a-z-]+", output(BINARY, command, "--help")):
            assert option in sections[command]
