"""The Python client reaches every route, in both forms, and its types are the API's."""

import json
import random
import re
import runpy
import subprocess
import sys
from datetime import UTC, datetime

import pytest
from reprise_client import APIError, Client, ConnectionFailed, RepriseError, fields, shapes
from reprise_client.codec import EventParser

from tests.support.relay import Awaited, Relay
from tests.support.server import KEY, ROOT
from tests.support.services import Service, block

DOCUMENT = json.loads((ROOT / "api/openapi.json").read_text())
SCHEMAS = DOCUMENT["components"]["schemas"]


def own_routes():
    """A front has the paths that another project's SDK expects. Those carry a tag."""
    return {
        (method.upper(), path)
        for path, item in DOCUMENT["paths"].items()
        for method, operation in item.items()
        if method != "parameters" and "front" not in operation.get("tags", ())
    }


class Recorder(Relay):
    def __init__(self, server):
        super().__init__(server)
        self.reached = set()

    def answer(self, exchange):
        for method, path in own_routes():
            pattern = re.sub(r"\{\w+\}", "[^/]+", path)
            if method == exchange.command and re.fullmatch(
                pattern, exchange.received.path.partition("?")[0]
            ):
                self.reached.add((method, path))
        return super().answer(exchange)


def tour_of_runs(client, model):
    script = ["open('/outputs/a', 'w').write('A')", "final_answer(charge(5))"]
    agent = {"tools": ["charge"], "policy": {"approval": "writes"}}
    assert client.plan_run(script=script, agent=agent)["agent"]["tools"] == ["charge"]
    run = client.run(script=script, agent=agent, metadata={"paid": True})
    run = client.decide(run, "approve")
    assert [found["id"] for found in client.list(metadata={"paid": True})] == [run["id"]]
    assert list(client.list(created_after=datetime(2999, 1, 1, tzinfo=UTC))) == []
    assert [step["number"] for step in client.steps(client.get(run), after=1)] == [2]
    assert [call["outcome"] for call in client.calls(run)] == ["done"]
    assert next(client.events(run, after=2))["seq"] == 3
    (artifact,) = client.artifacts(run)
    assert client.artifact(artifact["id"]) == artifact and client.download(artifact) == b"A"
    assert client.promote(artifact)["promoted_by"] == "admin"
    finding = client.add_finding(run, "Too dear", step=2)
    assert list(client.findings(run)) == list(client.findings(search="dear")) == [finding]
    assert client.verify(run)["valid"]
    assert client.test_rules([{"name": "no", "tool": "charge", "action": "deny"}])["denied"] == 1
    assert client.replay(run)["replay"]["verdict"] == "identical"
    assert len(client.plan_fork(run)["reusable"]) == 1
    assert client.compare_trial(client.fork(run, trial=True))["differences"] == []
    exported = client.export(run)
    assert len(client.delete(run, family=True)) == 3
    assert client.import_run(exported)["answer"] == run["answer"]

    asking = client.run(script=["charge(6)"], agent=agent)
    assert client.decide_many([asking], "reject")[0]["status"] == "decided"
    assert client.wait(asking)["status"] == "failed"
    assert client.cancel(client.run(interactive=True))["status"] == "cancelled"
    talk = client.run(model.task(block("final_answer(1)"), block("final_answer(2)")))
    assert client.follow_up(talk, "And then?")["answer"] == 2


def tour_of_waits(client, model):
    code = "ask_user(callback_url('b'))\nfinal_answer([wait_for_signal(name) for name in 'ab'])"
    run = client.run(
        script=[code], agent={"tools": ["ask_user", "callback_url", "wait_for_signal"]}
    )
    client.callback(run["waiting"]["question"], {"paid": 5})
    run = client.decide(run, "answer", answer="Done")
    assert client.signal(run, "a", 1, wait=True)["answer"] == [1, {"paid": 5}]
    task = model.task(block("wait_for_signal('never')"), block("final_answer(2)"))
    run = client.run(task, agent={"tools": ["wait_for_signal"]})
    run = client.message(run, "Stop waiting", interrupt=True, wait=True)
    assert run["answer"] == 2


def tour_of_incidents(client):
    failed = client.run(script=["1 / 0"], metadata={"job": "sums"})
    (group,) = client.failures({"job": "sums"})
    assert client.forecast(filter={"cause": group["cause"]})["total"] == 1
    batch = client.retry_all(runs=[failed["id"]])
    assert [each["id"] for each in client.batches()] == [client.cancel_batch(batch)["id"]]
    assert next(client.batch_runs(batch))["retry"] == client.retry(failed)["id"]
    assert client.dismiss(group["cause"], "Never mind") == 2


def tour_of_the_rest(client):
    assert client.put_agent("clerk", {"max_steps": 3}) == client.agent("clerk@1")
    assert list(client.agents()) == [client.delete_agent("clerk")]
    client.put_schedule("yearly", "0 0 1 1 *", {"script": ["7"]})
    later = client.schedule("yearly", after=datetime(2100, 6, 1, tzinfo=UTC), limit=1)
    assert later["next_times"] == ["2101-01-01T00:00:00+00:00"]
    assert client.pause_schedule("yearly")["paused"]
    assert not client.resume_schedule("yearly")["paused"]
    assert client.run_schedule("yearly")["answer"] == 7
    assert next(client.schedules())["name"] == client.delete_schedule("yearly")["name"]
    assert client.create_key("reader", ["read"])["key"]
    assert next(client.keys())["name"] == client.revoke_key("reader")["name"]
    assert "/sign-in?token=" in client.sign_in_link()
    assert client.reload() == []
    assert client.restored() == client.clear_restored() == {"runs": 0, "unfinished": 0}
    assert client.alive() and client.ready() and "reprise_runs" in client.metrics()
    assert client.openapi()["paths"].keys() == DOCUMENT["paths"].keys()
    assert client.upload(b"abc")["size"] == 3


def upload_a_file_that_shrinks(client, relay, file):
    """The first part's reply is lost, and meanwhile the file is cut."""
    file.write_bytes(bytes(9 << 20))
    answer = relay.answer

    def cut(exchange):
        if exchange.command == "PUT":
            file.write_bytes(b"")
        return answer(exchange)

    relay.answer, relay.faults = cut, ["pass", "lose"]
    with pytest.raises(RepriseError, match="shrank"):
        client.upload(file)


@pytest.mark.parametrize("form", [pytest.param(Client, marks=pytest.mark.long), Awaited])
def test_every_route_has_a_method(serve, model, tools, tmp_path, form):
    with Recorder(serve(public_url="https://reprise.invalid")) as relay:
        client = form(relay.url, KEY)
        tour_of_runs(client, model)
        tour_of_waits(client, model)
        tour_of_incidents(client)
        tour_of_the_rest(client)
        upload_a_file_that_shrinks(client, relay, tmp_path / "file")
    assert own_routes() - relay.reached == set(), (
        "add a method to async_client.py, run scripts/format, and call it above; "
        'or, if the route is for another SDK, give it "tags": ["front"] in api/openapi.json'
    )


def test_the_blocking_client_is_made_from_the_async_one():
    made = runpy.run_path(str(ROOT / "scripts/sync_client.py"))["modules"]()
    assert "client.py" in [path.name for path in made]
    stale = [path.name for path, text in made.items() if path.read_text() != text]
    assert stale == [], "edit async_NAME.py, and run scripts/format"


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("NewRun", {"task"}),
        ("Fork", set()),
        ("Retry", set()),
        ("FollowUp", {"task"}),
        ("Decision", {"id", "decision"}),
        ("FailureFilter", set()),
        ("NewBatch", {"dry_run"}),
        ("NewSchedule", {"cron", "run"}),
    ],
)
def test_every_field_of_a_request_is_a_typed_keyword(name, parameters):
    assert {*getattr(fields, name).__annotations__, *parameters} == {*SCHEMAS[name]["properties"]}


def test_results_have_only_members_that_the_api_describes():
    names = (vars(shapes).keys() & SCHEMAS.keys()) - {"Event", "Decided"}
    assert len(names) > 15
    for name in names:
        assert {*getattr(shapes, name).__annotations__} <= {*SCHEMAS[name]["properties"]}, name


@pytest.mark.long
def test_a_type_checker_sees_both_forms(tmp_path):
    program = """from reprise_client import AsyncClient, Client, tool
@tool(effect="read")
def double(n: int) -> int: return 2 * n
async def main(a: AsyncClient, b: Client) -> int:
    async for run in a.list(status="failed"): b.retry(run)["id"].upper()
    (await a.run("Go", tools=[double], priority=1))["id"].upper()
    a.get("id")["id"]  # wrong
    await b.get("id")  # wrong
    b.run("Go", prority=1)  # wrong
    double("1")  # wrong
    return double(1)
"""
    command = [sys.executable, "-m", "mypy", f"--cache-dir={tmp_path}", "-c", program]
    report = subprocess.run(command, cwd=ROOT / "api/python", capture_output=True, text=True).stdout
    wrong = {n for n, line in enumerate(program.splitlines(), 1) if line.endswith("# wrong")}
    assert {int(n) for n in re.findall(r":(\d+): error", report)} == wrong, report


def test_what_is_not_safe_to_repeat_is_sent_once(server):
    run = server.script("1")
    with Relay(server, "busy", "lose") as relay:
        client = Client(relay.url, KEY)
        with pytest.raises(ConnectionFailed):
            client.add_finding(run, "Once")
        assert [finding["text"] for finding in client.findings(run)] == ["Once"]
        relay.faults = ["lose"]
        assert not client.ready()
        with pytest.raises(ValueError, match="cannot name"):
            client.delete_agent("..")
        with pytest.raises(APIError, match="404"):
            client.get("../keys")


def test_only_the_proxy_settings_of_its_own_url_count(monkeypatch):
    with Service() as proxy, Service() as server:
        proxy.answer = lambda exchange: exchange.respond(b"proxied")
        server.answer = lambda exchange: exchange.respond(b"direct")
        monkeypatch.setenv("all_proxy", proxy.url.replace("http", "socks5"))
        monkeypatch.setenv("http_proxy", proxy.url.removeprefix("http://"))
        for bypassed, reply in (("fd00::/8", "proxied"), ("[::1],127.0.0.1", "direct")):
            monkeypatch.setenv("no_proxy", bypassed)
            assert Client(server.url, KEY).metrics() == reply


def test_a_stream_may_be_cut_into_any_pieces():
    text = ': hi\n\nid: 1\r\nevent: a\r\ndata: "\u2028é"\r\n\r\ndata:2\n\nid: 3\ndata: 3\n'.encode()
    for seed in range(200):
        cuts = sorted(random.Random(seed).choices(range(len(text)), k=seed % 20))
        parser = EventParser()
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        events = [event for piece in pieces for event in parser.feed(piece)]
        assert events == [shapes.Event("1", "a", "\u2028é"), shapes.Event(None, "message", 2)]
