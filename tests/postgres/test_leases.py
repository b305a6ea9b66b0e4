"""Which server runs a project, and what becomes of its work when that changes."""

import base64
import hashlib
import signal
import socket
import subprocess
import threading
from collections import Counter
from datetime import datetime

import pytest

from tests.e2e.server.http.test_tls import make_certificate
from tests.support import stores
from tests.support.access import member
from tests.support.clock import DAY
from tests.support.database_proxy import DatabaseProxy
from tests.support.durability import Gate, answer, charged, events, reason
from tests.support.postgres import query
from tests.support.processes import descendants, processes
from tests.support.server import BINARY, PATIENCE, clean_environment, eventually
from tests.support.services import Tools

CHARGE = "final_answer(charge(cents=1))"
PROJECTS = {name: {} for name in "abcde"}


def start(server, *steps, **policy):
    agent = {"tools": list(server.config["tools"]), "policy": policy}
    return server.submit(script=list(steps), agent=agent)


def holders(database):
    """The URL of each project's holder."""
    held = "SELECT project, url FROM leases JOIN servers USING (epoch) WHERE NOT leaving"
    return dict(query(database, held))


def await_holder(database, server):
    eventually(lambda: holders(database).get("default") == server.url)


def states(database):
    return [state for (state,) in query(database, "SELECT state FROM servers ORDER BY epoch")]


def terminate(server):
    """Returns the process, which is the caller's to wait for."""
    process, server.process = server.process, None
    process.send_signal(signal.SIGTERM)
    return process


def metric(server, name):
    lines = server.request("GET", "/metrics").body.decode().splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith(f"{name} "))


@pytest.fixture
def proxy(database):
    with DatabaseProxy(int(database.rpartition(":")[2].partition("/")[0])) as proxy:
        proxy.env = {stores.VARIABLE: proxy.url(database)}
        yield proxy


def test_a_lone_server_holds_its_projects_from_its_start_even_after_a_kill(
    servers, database, tools
):
    gate = tools.handlers["charge"] = Gate()
    (server,) = servers(1, projects=PROJECTS)
    assert holders(database) == dict.fromkeys([*PROJECTS, "default"], server.url)
    assert metric(server, "reprise_leases") == 6
    run = start(server, CHARGE)
    gate.wait()
    server.kill()
    query(database, "UPDATE servers SET expires_at = now() + interval '1 hour'")
    server.start()
    assert set(holders(database).values()) == {server.url}
    assert states(database) == ["stopped", "live"]

    run = server.wait(run)
    assert reason(run) == "effect_in_doubt"
    assert "may_arrive_from" not in run["waiting"]["earlier"]
    server.stop()
    assert (holders(database), states(database)) == ({}, ["stopped", "stopped"])


@pytest.mark.long
def test_a_dead_servers_runs_go_on_and_its_write_is_in_doubt(servers, database, tools):
    gate, keyed = tools.handlers["charge"], tools.handlers["upsert"] = Gate(), Gate()
    first, second = servers(2)
    sleeper = first.submit(script=["sleep(6)"], agent={"tools": ["sleep"]})
    eventually(lambda: events(first, sleeper, "call.waiting"))
    writer = start(first, CHARGE)
    repeater = start(first, "final_answer(upsert(key='k'))")
    gate.wait()
    keyed.wait()
    first.kill()
    await_holder(database, second)

    eventually(lambda: second.wait(sleeper)["status"] == "succeeded")
    assert answer(second.wait(repeater)) == "done"
    assert len({sent.headers["Idempotency-Key"] for sent in tools.received("upsert")}) == 1
    waiting = second.wait(writer)["waiting"]
    assert waiting["earlier"]["may_arrive_from"] == 1
    assert "may yet arrive until that server is known to have stopped" in waiting["message"]
    assert charged(tools) == [1]
    assert states(database) == ["deposed", "live"]

    first.start()
    assert states(database) == ["stopped", "live", "live"]
    assert query(database, "SELECT * FROM late_writes") == []


class SlowToConnect(Tools):
    """Its backlog is full until it is opened, so a connection is made only after that."""

    request_queue_size = 0

    def __init__(self):
        self.opened = threading.Event()
        super().__init__()
        self.filler = socket.create_connection(self.server_address)

    def serve_forever(self, *args):
        self.opened.wait(PATIENCE)
        self.socket.listen(16)
        self.filler.close()
        super().serve_forever(*args)


def test_a_frozen_server_that_wakes_sends_nothing_and_joins_again(servers, database):
    with SlowToConnect() as tools:
        first, second = servers(2, tools={"charge": tools.config("charge")})
        run = start(first, CHARGE)
        eventually(lambda: events(first, run, "call.sent"))
        sandboxes = set(descendants(first.process.pid))
        first.process.send_signal(signal.SIGSTOP)
        try:
            tools.opened.set()
            await_holder(database, second)
            run = second.wait(run)
            assert run["waiting"]["earlier"]["may_arrive_from"] == 1
            assert second.decide(run, "did_not_happen")["status"] == "succeeded"
        finally:
            first.process.send_signal(signal.SIGCONT)

        eventually(lambda: states(database) == ["stopped", "live", "live"])
        assert first.wait(run)["status"] == "succeeded"
        assert charged(tools) == [1]
        eventually(lambda: not sandboxes & set(processes()))


def test_sigterm_hands_over_once_a_write_in_flight_has_settled(servers, database, tools):
    gate = tools.handlers["charge"] = Gate()
    first, second = servers(2)
    run = start(second, "paid = charge(cents=1)", "final_answer(paid)")
    gate.wait()
    process = terminate(first)
    eventually(lambda: query(database, "SELECT epoch FROM leases WHERE leaving") == [(1,)])
    assert first.request("GET", "/readyz").status == 503
    gate.open()
    assert process.wait(PATIENCE) == 0, first.log

    assert answer(second.wait(run)) == "done"
    assert charged(tools) == [1]
    assert [call["status"] for call in events(second, run, "call.finished")] == ["succeeded"]
    assert not any(start.get("recovery") for start in events(second, run, "run.started"))
    assert states(database) == ["stopped", "live"]


@pytest.mark.long
def test_a_draining_server_keeps_a_busy_project_and_serves_it(servers, database, tools):
    gate = tools.handlers["lookup"] = Gate()
    (first,) = servers(1, drain_seconds=3600)
    (second,) = servers(1)
    run = start(first, "final_answer(lookup(key='k'))")
    gate.wait()
    process = terminate(first)
    eventually(lambda: states(database) == ["leaving", "live"])
    assert answer(second.script("final_answer(1)")) == 1
    assert holders(database) == {"default": first.url}
    gate.open()
    assert process.wait(PATIENCE) == 0, first.log
    assert answer(second.wait(run)) == "done"
    assert len(tools.received("lookup")) == 1


@pytest.mark.long
def test_projects_spread_over_the_servers_that_can_run_them(servers, database):
    (paused,) = servers(1, args=["--paused"], projects=PROJECTS)
    assert set(holders(database).values()) == {paused.url}
    first, second = servers(2, projects=PROJECTS)

    def shares():
        return Counter(holders(database).values())

    eventually(lambda: shares() == {first.url: 3, second.url: 3})
    (ignorant,) = servers(1)
    first.stop()
    eventually(lambda: shares() == {second.url: 5, ignorant.url: 1})
    assert holders(database)["default"] == ignorant.url


@pytest.mark.long
def test_timers_work_in_a_project_that_has_left_and_come_back(servers, database, clock, tools):
    projects = {name: {"tools": ["charge"]} for name in "abc"}
    (first,) = servers(1, env=clock.env, projects=projects)
    owners = [member(first, name) for name in projects]
    steps = [f"sleep({DAY})\ncharge(cents=1)", f"sleep({DAY})\ncharge(cents=2)"]
    runs = [owner.submit(script=steps, agent={"tools": ["sleep", "charge"]}) for owner in owners]
    (second,) = servers(1, env=clock.env, projects=projects)
    eventually(lambda: Counter(holders(database).values()) == {first.url: 2, second.url: 2})

    def await_events(kind, count):
        for owner, run in zip(owners, runs, strict=True):
            eventually(lambda owner=owner, run=run: len(events(owner, run, kind)) == count)

    await_events("call.waiting", 1)
    clock.advance(DAY + 1)
    await_events("call.waiting", 2)
    second.stop()
    clock.advance(DAY + 1)
    await_events("run.finished", 1)
    assert charged(tools) == [1, 1, 1, 2, 2, 2]


@pytest.mark.long
def test_a_schedule_and_its_webhook_happen_once_through_handovers(servers, clock, tools):
    def move(day, hour):
        clock.set(datetime.fromisoformat(f"2031-06-0{day}T{hour}:00:00+00:00").timestamp())

    move(1, "00")
    secret = f"whsec_{base64.b64encode(bytes(32)).decode()}"
    hook = {"url": f"{tools.url}/hook", "secret": secret}
    everyone = servers(3, env=clock.env, webhooks={"all": hook})
    body = {"cron": "0 9 * * *", "run": {"script": ["final_answer(1)"]}}
    assert everyone[1].request("PUT", "/v1/schedules/daily", body).status == 200
    for day, server in enumerate(everyone, 1):
        move(day, "09")
        eventually(lambda day=day: len(tools.received("hook")) >= day)
        runs = server.items("/v1/runs")
        server.stop()
    told = [request.json["data"]["id"] for request in tools.received("hook")]
    assert told == [run["id"] for run in reversed(runs)]
    assert len(told) == 3


@pytest.mark.long
@pytest.mark.parametrize("fault", ["cut", "blackhole"])
def test_runs_stand_still_while_the_database_is_away(proxy, servers, database, tools, fault):
    gate = tools.handlers["charge"] = Gate()
    first, second = servers(2, env=proxy.env)
    code = "final_answer([charge(cents=1), charge(cents=2)])"
    run = start(first, code, step_wall_seconds=12)
    gate.wait()
    lines = len(first.log.splitlines())
    getattr(proxy, fault)()
    gate.open()
    long_expired = "SELECT max(expires_at) < now() - interval '8 s' FROM servers"
    eventually(lambda: query(database, long_expired) == [(True,)])
    assert charged(tools) == [1]
    assert len(first.log.splitlines()) - lines <= 6, first.log
    if fault == "cut":
        assert metric(first, "reprise_database_away") == 1
    proxy.restore()

    eventually(lambda: all("the database is back" in each.log for each in (first, second)))
    eventually(lambda: second.request("GET", "/readyz").status == 200)
    assert answer(second.wait(run)) == ["done", "done"]
    assert charged(tools) == [1, 2]
    assert states(database) == ["live", "live"]


@pytest.mark.long
def test_a_server_that_is_cut_off_is_deposed_and_comes_back(proxy, servers, database, tools):
    gate = tools.handlers["lookup"] = Gate()
    (first,), (second,) = servers(1, env=proxy.env), servers(1)
    run = start(first, "lookup(key='k')\nfinal_answer(charge(cents=1))")
    gate.wait()
    proxy.cut()
    eventually(lambda: "runs stand still" in first.log)
    gate.open()
    await_holder(database, second)
    assert second.wait(run)["status"] == "succeeded"
    proxy.restore()
    eventually(lambda: states(database) == ["stopped", "live", "live"])
    assert first.wait(run)["status"] == "succeeded"
    assert charged(tools) == [1]


@pytest.mark.long
@pytest.mark.parametrize("fault", ["cut", "blackhole"])
def test_sigterm_ends_a_server_whose_database_is_away(servers, proxy, tools, fault):
    gate = tools.handlers["charge"] = Gate()
    (server,) = servers(1, env=proxy.env)
    start(server, CHARGE)
    gate.wait()
    getattr(proxy, fault)()
    gate.open()
    assert terminate(server).wait(PATIENCE) in (0, 1)
    assert "stops without the database" in server.log


def serve_briefly(tmp_path, url, *args):
    command = [BINARY, "serve", "--data", tmp_path / "data", "--listen", "127.0.0.1:0", *args]
    env = clean_environment(HOME=str(tmp_path), **{stores.VARIABLE: url})
    return subprocess.run(
        command, env=env, capture_output=True, text=True, timeout=PATIENCE, check=False
    )


def test_a_start_without_the_database_fails_with_the_cause(tmp_path, database, proxy):
    proxy.cut()
    done = serve_briefly(tmp_path, proxy.url(database))
    assert done.returncode == 1
    assert "cannot connect to the database" in done.stderr


@pytest.mark.parametrize("url", ["localhost:1", "http://", "http://a:b@localhost", "http://a/b"])
def test_a_bad_url_to_advertise_is_refused(tmp_path, database, url):
    done = serve_briefly(tmp_path, database, "--advertise", url)
    assert done.returncode == 2
    assert "must be http://HOST:PORT" in done.stderr


@pytest.mark.long
def test_the_url_for_peers_and_the_removal_of_old_servers(servers, database):
    (server,) = servers(1, env={"REPRISE_ADVERTISE_URL": "http://localhost:1/"})
    assert holders(database) == {"default": "http://localhost:1"}
    server.stop()
    query(database, "UPDATE servers SET expires_at = now() - interval '2 days'")
    (server,) = servers(1, args=["--listen", "0.0.0.0:0"])
    assert holders(database) == {"default": server.url}
    assert states(database) == ["live"]


@pytest.mark.long
def test_the_key_of_a_reloaded_certificate_is_announced(servers, database, tmp_path):
    def announced():
        files = make_certificate(tmp_path)
        command = ["openssl", "pkey", "-pubout", "-outform", "DER", "-in", files["key"]]
        key = subprocess.run(command, check=True, capture_output=True).stdout
        return files, [(f"sha256//{base64.b64encode(hashlib.sha256(key).digest()).decode()}",)]

    files, first = announced()
    (server,) = servers(1, tls=files)
    assert query(database, "SELECT tls_key FROM servers") == first
    _, second = announced()
    server.process.send_signal(signal.SIGHUP)
    eventually(lambda: query(database, "SELECT tls_key FROM servers") == second)
