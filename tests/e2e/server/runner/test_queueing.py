"""`priority`, `start_at` and `concurrency_key`. Nothing is timed: a run stays where it is until the
test lets it go, and the calendar is the test's."""

import contextlib
import http.client
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone

import pytest
from reprise_client import Client

from tests.support.access import member
from tests.support.clock import DAY, HOUR
from tests.support.durability import Gate, answer, crash, failure
from tests.support.exports import export_of
from tests.support.pages import Visitor
from tests.support.rows import sql
from tests.support.server import KEY, PATIENCE, eventually
from tests.support.services import block

pytestmark = pytest.mark.shared_server

AGENT = {"tools": ["lookup", "charge", "ask_user"]}
ANN = {"concurrency_key": "ann"}
NEVER = "2999-01-01T00:00:00Z"


class Desk:
    """Notes the runs that report to it, in order, and keeps those that the test has named."""

    def __init__(self, tools, *kept):
        self.seen, self.gates = [], {name: threading.Event() for name in kept}
        tools.handlers["lookup"] = self.answer

    def answer(self, exchange):
        name = exchange.received.json["key"]
        self.seen.append(name)
        if name in self.gates:
            self.gates[name].wait(PATIENCE)
        exchange.respond({})

    def has_seen(self, count):
        eventually(lambda: len(self.seen) >= count)
        return self.seen


def report(server, name, **fields):
    return server.submit(script=[f"lookup({name!r})"], agent=AGENT, **fields)


def hold(server, **fields):
    """A run that has started, and waits for a person."""
    run = server.run(script=["ask_user('Go on?')"], agent=AGENT, **ANN | fields)
    assert run["status"] == "waiting"
    return run


def now(server, run):
    return server.get(f"/v1/runs/{run['id']}")


def blocker(server, run):
    run = now(server, run)
    assert run["status"] == "queued"
    return run.get("blocked_by")


def at(unix_seconds):
    return datetime.fromtimestamp(unix_seconds, timezone.utc).isoformat()


def post_many(server, count, **body):
    def post(share):
        headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
        connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE)
        with contextlib.closing(connection):
            for _ in range(share):
                connection.request("POST", "/v1/runs", json.dumps(body).encode(), headers)
                response = connection.getresponse()
                assert response.read() and response.status == 201

    with ThreadPoolExecutor(20) as pool:
        list(pool.map(post, [count // 20] * 20))


@pytest.mark.slow
@pytest.mark.normal_build
def test_an_urgent_run_behind_ten_thousand_takes_the_next_free_slot(serve, model, tools):
    server, desk = serve(max_active_runs=1), Desk(tools, "urgent", "also urgent")
    first = Gate.saying(block("final_answer(1)"))  # A tool would time out on a slow machine.
    server.submit(task=model.task(first))
    first.wait()
    post_many(server, 10_000, script=["1"])
    report(server, "urgent", priority=2)
    report(server, "also urgent", priority=1)
    first.open()
    desk.has_seen(1)
    crash(server)
    desk.has_seen(2)
    desk.gates["urgent"].set()
    assert desk.has_seen(3) == ["urgent", "urgent", "also urgent"]
    assert b'reprise_runs{status="queued"} 10000\n' in server.request("GET", "/metrics").body
    server.stop()
    desk.gates["also urgent"].set()


def test_priority_orders_a_project_and_takes_no_turn_from_another(serve, tools):
    server = serve(max_active_runs=1, projects={"red": {"tools": ["lookup", "charge"]}})
    red, desk = member(server, "red"), Desk(tools, "first")
    report(server, "first")
    desk.has_seen(1)
    for name, priority in [("low", -1), ("plain", 0), ("high", 5), ("high too", 5)]:
        report(server, name, priority=priority)
    for name in ("red", "red too"):
        report(red, name, priority=-1000)
    desk.gates["first"].set()
    assert desk.has_seen(7) == ["first", "red", "high", "red too", "high too", "plain", "low"]


def test_a_run_waits_for_its_time_across_a_crash_and_holds_up_nobody(serve, tools, clock):
    server = serve(env=clock.env, max_active_runs=1, projects={"default": {"max_queued_runs": 1}})
    desk, nine = Desk(tools), round(clock.now()) + 3 * DAY
    third = report(server, "third", start_at=at(nine + HOUR), **ANN)
    report(server, "second", start_at=at(nine), **ANN)
    report(server, "first", start_at=at(nine + HOUR), priority=1, **ANN)
    dropped = report(server, "dropped", start_at=at(nine))
    later = report(server, "later", start_at=at(nine + DAY), priority=9, **ANN)
    assert datetime.fromisoformat(third["start_at"]).timestamp() == nine + HOUR
    assert server.cancel(dropped)["status"] == "cancelled"
    crash(server)
    server.wait(report(server, "past", start_at="2001-01-01T01:00:00+01:00", **ANN))
    assert desk.seen == ["past"] and blocker(server, third) is None
    server.kill()
    server.config["projects"] = {}
    clock.set(nine + 2 * HOUR)
    server.start()
    assert server.wait(third)["status"] == "succeeded"
    assert desk.seen == ["past", "first", "second", "third"]
    assert [event["type"] for event in server.events(third)][2:4] == ["run.due", "run.started"]
    assert len(server.events(later)) == 2
    clock.advance(DAY)
    assert server.wait(later)["status"] == "succeeded"
    assert server.get(f"/v1/runs/{later['id']}/verification")["valid"]


def test_a_backlog_of_due_runs_keeps_no_urgent_one_asleep(serve, tools, clock):
    limits = {"default": {"max_queued_runs": 4}}
    server, desk = serve(env=clock.env, max_active_runs=1, projects=limits), Desk(tools, "first")
    hold(server)
    nine = clock.now() + DAY
    for fields in [ANN] * 3 + [{}] * 3:
        report(server, "plain", start_at=at(nine), **fields)
    urgent = report(server, "urgent", start_at=at(nine + 1), priority=1)
    report(server, "first")
    desk.has_seen(1)
    clock.set(nine + 2)
    due = "SELECT count(*) FROM events WHERE type = 'run.due'"
    # The blocked runs, the two that the queue has room for, and the urgent one.
    eventually(lambda: sql(server, due) == [(6,)])
    assert server.events(urgent)[-1]["type"] == "run.due"
    desk.gates["first"].set()
    assert desk.has_seen(5) == ["first", "urgent"] + ["plain"] * 3


def test_a_key_is_held_through_waits_and_crashes_and_passes_on_in_order(serve, tools):
    server = serve(max_active_runs=2, projects={"red": {}})
    desk, holder = Desk(tools, "high"), hold(server)
    names = {"plain": 0, "low": -1, "high": 1, "gone": 2, "plain too": 0}
    runs = {name: report(server, name, priority=rank, **ANN) for name, rank in names.items()}
    assert server.cancel(runs.pop("gone"))["status"] == "cancelled"
    for restart in (crash, lambda server: server.stop() or server.start()):
        restart(server)
        assert answer(server.run(script=["1"], concurrency_key="bob")) == 1
        assert {blocker(server, run) for run in runs.values()} == {holder["id"]}
    assert answer(member(server, "red").run(script=["1"], **ANN)) == 1
    server.decide(holder, "answer", answer="yes")
    desk.has_seen(1)
    runs["highest"] = report(server, "highest", priority=9, **ANN)
    crash(server)
    desk.has_seen(2)
    assert blocker(server, runs["highest"]) == runs["high"]["id"]
    desk.gates["high"].set()
    assert "blocked_by" not in server.wait(runs["low"])
    assert desk.seen == ["high", "high", "highest", "plain", "plain too", "low"]


def test_a_key_is_taken_at_the_start_and_its_holder_hurries_for_an_urgent_waiter(serve, tools):
    server, desk = serve(max_active_runs=1), Desk(tools, "first")
    holder = server.run(script=["ask_user('?')\nlookup('holder')"], agent=AGENT, priority=-5, **ANN)
    report(server, "first")
    desk.has_seen(1)
    server.post(
        f"/v1/runs/{holder['id']}/decisions",
        {"id": holder["waiting"]["id"], "decision": "answer", "answer": 1},
    )
    slow = report(server, "slow bob", priority=-1, concurrency_key="bob")
    report(server, "plain")
    urgent = report(server, "urgent bob", priority=2, concurrency_key="bob")
    report(server, "urgent ann", priority=1, **ANN)
    assert [blocker(server, run) for run in (slow, urgent)] == [urgent["id"], None]
    desk.gates["first"].set()
    desk.has_seen(6)
    assert desk.seen[:3] == ["first", "urgent bob", "holder"] and desk.seen[-1] == "slow bob"


def with_clerk(server, model, code):
    clerk = {"name": "clerk", **AGENT}
    script = [f"clerk({model.task(block(code))!r})"]
    return server.submit(script=script, agent=AGENT | {"agents": [clerk]}, priority=3, **ANN)


def test_sub_agents_share_the_hold_and_a_cancelled_run_gives_it_up(server, model):
    holder = server.wait(with_clerk(server, model, "final_answer(ask_user('Go on?'))"))
    clerk = now(server, {"id": holder["sub_agent_waiting"]["run"]})
    assert (clerk["priority"], clerk["concurrency_key"]) == (3, "ann")
    waiter = with_clerk(server, model, "final_answer(7)")
    assert blocker(server, waiter) == holder["id"]
    path = f"/v1/runs/{holder['id']}?family=true"
    assert server.request("DELETE", path).json["code"] == "family_busy"
    assert blocker(server, waiter) == holder["id"]
    server.post(f"/v1/runs/{holder['id']}/cancel")
    assert answer(server.wait(waiter)) == 7
    eventually(lambda: server.request("DELETE", path).status < 300)
    assert answer(server.run(script=["1"], **ANN)) == 1


def test_damage_to_a_holder_or_a_waiter_passes_the_key_on(serve, model, tools):
    server, desk = serve(), Desk(tools)
    holder = server.wait(with_clerk(server, model, "ask_user('Go on?')"))
    hurt, sound = report(server, "hurt", **ANN), report(server, "sound", **ANN)
    server.stop()
    for run in (holder, hurt):
        sql(server, "UPDATE events SET at = 1 WHERE run = ?", run["id"])
    server.start()
    assert server.wait(sound)["status"] == "succeeded" and desk.seen == ["sound"]
    assert [failure(now(server, run)) for run in (holder, hurt)] == ["journal_damaged"] * 2
    clerk = now(server, {"id": holder["sub_agent_waiting"]["run"]})
    assert clerk["status"] == "cancelled"
    commits = sql(server, "SELECT run, type FROM events ORDER BY rowid")
    assert commits.index((clerk["id"], "run.finished")) < commits.index(
        (sound["id"], "run.started")
    )


def queueing(run):
    return run["priority"], run["start_at"], run["concurrency_key"]


def test_what_goes_on_from_a_run_inherits_its_key_and_priority(server, model, tools):
    tools.handlers["charge"] = lambda exchange: exchange.respond({}, 400)
    task = model.task(block("try: charge(5)\nexcept Exception: pass\nfinal_answer(1)"))
    first = server.run(task=task, agent=AGENT, priority=3, start_at="2001-01-01T00:00:00Z", **ANN)
    assert queueing(first) == (3, "2001-01-01T00:00:00.000Z", "ann")
    holder = hold(server)

    def derive(source, how, **body):
        return server.post(f"/v1/runs/{source['id']}/{how}", body, 201)

    replay, trial = server.replay(first), server.fork(first, trial=True)
    assert [(answer(run), *queueing(run)) for run in (replay, trial)] == [(1, 0, None, None)] * 2
    exported = export_of(server, first)
    heirs = [
        derive(first, "follow_up", task="Again"),
        derive(first, "fork"),
        derive(first, "retry"),
    ]
    assert [queueing(run) for run in heirs] == [(3, None, "ann")] * 3
    heirs.append(derive(replay, "fork"))
    assert [blocker(server, run) for run in heirs] == [holder["id"]] * 4
    other = derive(first, "fork", priority=0, concurrency_key="bob", start_at=NEVER)
    assert queueing(other) == (0, "2999-01-01T00:00:00.000Z", "bob")
    for how in ("retry", "replay"):
        refused = server.post(f"/v1/runs/{holder['id']}/{how}", {"concurrency_key": "bob"}, 400)
        assert refused["field"] == "concurrency_key"
    for run in (*heirs, other):
        server.cancel(run)
    path = f"/v1/runs/{first['id']}?family=true"
    eventually(lambda: server.request("DELETE", path).status < 300)

    imported = server.request("POST", "/v1/imports", exported).json
    assert queueing(imported) == queueing(first)
    fork = derive(imported, "fork", code="final_answer(2)")
    assert blocker(server, fork) == holder["id"]
    server.cancel(holder)
    assert answer(server.wait(fork)) == 2


def test_a_batch_respects_keys_and_is_not_held_up_by_one(serve, tools):
    server = serve()
    client = Client(server.url, KEY)
    tools.handlers["charge"] = lambda exchange: exchange.respond({}, 400)
    keys = ["ann", "ann", "bob"]
    runs = [server.run(script=["charge(5)"], agent=AGENT, concurrency_key=key) for key in keys]
    del tools.handlers["charge"]
    holder = hold(server)
    ids = [run["id"] for run in runs]
    batch = client.retry_all(runs=ids, stop_after=1, rate=1000, priority=-2, wait=False)

    def statuses():
        return [item["status"] for item in client.batch_runs(batch)]

    eventually(lambda: statuses() == ["running", "pending", "succeeded"])
    retry = client.get(next(client.batch_runs(batch))["retry"])
    assert (retry["blocked_by"], retry["priority"]) == (holder["id"], -2)
    server.cancel(holder)
    assert client.batch(batch, wait=True)["counts"]["succeeded"] == 3


@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("priority", [1001, -1001, 1.5, "high"]),
        (
            "start_at",
            [5, "tomorrow", "2030-01-31T09:00:00", "2030-02-30T09:00:00Z", "1969-01-01T00:00:00Z"],
        ),
        ("concurrency_key", ["", "k" * 257, 7]),
    ],
)
def test_a_bad_value_is_named(server, field, values):
    for value in values:
        assert server.post("/v1/runs", {"script": ["1"], field: value}, 400)["field"] == field


def test_the_client_the_command_line_and_the_browser(server, tmp_path):
    key = "<b>ann</b>"
    holder, client = hold(server, concurrency_key=key), Client(server.url, KEY)
    time = datetime(2999, 1, 1, 2, tzinfo=timezone(timedelta(hours=2)))
    by_client = client.run(
        script=["1"], priority=-4, start_at=time, concurrency_key=key, wait=False
    )
    with pytest.raises(ValueError, match="time zone"):
        client.run(script=["1"], start_at=time.replace(tzinfo=None))

    (tmp_path / "one.py").write_text("1")
    command = ["run", "--script", tmp_path / "one.py", "--concurrency-key", key, "--detach"]
    printed = server.cli(*command, "--priority", "-4", "--start-at", NEVER)
    by_command = client.get(printed.stdout.strip())
    assert "Starts no earlier than 2999-01-01" in server.cli("show", by_command["id"]).stdout
    blocked = json.loads(server.cli(*command, "--json").stdout)
    assert f"Waiting for {holder['id']}" in server.cli("show", blocked["id"]).stdout

    visitor = Visitor(server).sign_in()
    form = visitor.open("/runs/new").form("/runs/new")
    typed = {"script": "1", "priority": "-4", "concurrency_key": key}
    assert "expected a time" in visitor.send(form, **typed, start_at="soon").text
    location = visitor.send(form, **typed, start_at=NEVER).location
    by_form = client.get(location.removeprefix("/runs/"))
    page = visitor.show(by_form)
    assert "Starts in " in page.text and key in page.text and key not in page.source
    assert visitor.show(blocked).find("a", href=f"/runs/{holder['id']}")
    assert "same concurrency key" in visitor.open("/runs").text

    for run in (by_client, by_command, by_form):
        assert queueing(server.cancel(run)) == (-4, "2999-01-01T00:00:00.000Z", key)
    server.cancel(holder)
    assert answer(server.wait(blocked)) == 1
