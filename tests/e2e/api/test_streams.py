"""A run's events as a stream."""

import http.client
import json
import socket
import threading
from dataclasses import dataclass

import pytest

from tests.support.server import KEY, PATIENCE
from tests.support.services import block

ACCEPT = {"Accept": "text/event-stream"}


@dataclass
class Event:
    id: int | None
    type: str
    data: dict


class Stream:
    def __init__(self, server, run, last=None, query="", window=None, key=KEY):
        self.connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE)
        if window:
            self.connection.sock = socket.socket()
            self.connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, window)
            self.connection.sock.settimeout(PATIENCE)
            self.connection.sock.connect(("127.0.0.1", server.port))
        headers = ACCEPT | {"Authorization": f"Bearer {key}"}
        if last is not None:
            headers["Last-Event-ID"] = str(last)
        self.connection.request("GET", f"/v1/runs/{run['id']}/events{query}", headers=headers)
        self.response = self.connection.getresponse()
        assert self.response.status == 200
        assert self.response.headers.get_content_type() == "text/event-stream"

    def until(self, last_type=None):
        """Reads through an event of that type, or to the stream's end."""
        events, fields = [], {}
        while line := self.read_line():
            if line != "\n":
                name, _, value = line[:-1].partition(": ")
                fields[name] = value
                continue
            number = int(fields["id"]) if "id" in fields else None
            events.append(Event(number, fields["event"], json.loads(fields["data"])))
            if fields["event"] == last_type:
                return events
            fields = {}
        self.response.close()
        assert last_type is None, events
        return events

    def read_line(self):
        try:
            return self.response.readline().decode()
        except (http.client.IncompleteRead, ConnectionError):
            return ""


def journal(events):
    return [event.data for event in events if event.id]


def output(events, stream="stdout"):
    live = (event.data for event in events if event.type == "live.output")
    return "".join(data["text"] for data in live if data["stream"] == stream)


def approve(server, run):
    return server.decide(server.wait(run), "approve")


def test_a_finished_run_streams_what_its_pages_hold_and_ends(server):
    run = server.script(*["x = 1"] * 30, "final_answer('a\\nb')")
    paged = server.events(run)
    events = Stream(server, run).until()
    assert journal(events) == paged
    assert [(e.id, e.type) for e in events[:-1]] == [(e["seq"], e["type"]) for e in paged]
    assert (events[1].type, events[1].data["data"]) == ("run.seeded", {})
    assert events[-1] == Event(None, "end", run)

    assert journal(Stream(server, run, query="?cursor=5").until()) == paged[5:]
    assert journal(Stream(server, run, last=70, query="?cursor=5").until()) == paged[70:]
    assert [event.type for event in Stream(server, run, last=len(paged)).until()] == ["end"]


def test_a_stream_that_cannot_start_is_a_problem_document(server):
    path = f"/v1/runs/{server.script('1')['id']}/events"
    assert server.request("GET", "/v1/runs/run_none/events", headers=ACCEPT).status == 404
    assert server.request("GET", path, headers=ACCEPT, key=None).status == 401
    refused = server.request("GET", path, headers=ACCEPT | {"Last-Event-ID": "-1"})
    assert (refused.status, refused.json["field"]) == (400, "Last-Event-ID")
    head = server.request("HEAD", path, headers=ACCEPT)
    assert (head.status, head.body) == (200, b"")


@pytest.mark.parametrize("halt", ["kill", "stop"])
def test_a_stream_resumes_across_a_restart_with_no_gap_and_no_repeat(server, halt):
    steps = ["print('rebuilt')", "print('fresh')"]
    run = server.script(*steps, policy={"approval": "every_step"})
    stream = Stream(server, run)
    approve(server, run)
    before = stream.until("step.finished")
    assert output(before) == "rebuilt\n"
    getattr(server, halt)()
    before += stream.until()
    assert "end" not in [event.type for event in before]

    server.start()
    stream = Stream(server, run, last=journal(before)[-1]["seq"])
    approve(server, run)
    after = stream.until()
    assert journal(before + after) == server.events(run)
    assert output(after) == "fresh\n"
    assert after[-1].data["status"] == "succeeded"


def test_output_arrives_while_its_step_runs_in_whole_characters(server, tools):
    release = threading.Event()
    tools.handlers["lookup"] = lambda exchange: (release.wait(PATIENCE), exchange.respond(1))
    code = """import os, time
os.write(1, b'caf\\xc3')
time.sleep(0.3)
lookup()
os.write(1, b'\\xa9\\n\\nid: 99\\n')
os.write(2, b'bad')"""
    run = server.script(code, tools=["lookup"], policy={"approval": "every_step"})
    stream = Stream(server, run)
    server.post(
        f"/v1/runs/{run['id']}/decisions", {"id": run["waiting"]["id"], "decision": "approve"}
    )
    events = stream.until("live.output")
    assert events[-1] == Event(None, "live.output", {"step": 1, "stream": "stdout", "text": "caf"})
    assert "step.started" in [event.type for event in events]
    release.set()
    events += stream.until("step.finished")
    assert (output(events), output(events, "stderr")) == ("café\n\nid: 99\n", "bad")
    assert not output(stream.until())


def test_a_stream_is_for_the_run_s_project_and_stops_with_its_key(serve):
    server = serve(projects={"blue": {}})
    own, other = (
        server.post("/v1/keys", {"name": name, "project": name, "scopes": ["read"]}, 201)["key"]
        for name in ("default", "blue")
    )
    run = server.script("1", policy={"approval": "every_step"})
    path = f"/v1/runs/{run['id']}/events"
    assert server.request("GET", path, headers=ACCEPT, key=other).status == 404
    stream = Stream(server, run, key=own)
    stream.until("run.waiting")
    assert server.request("DELETE", "/v1/keys/default").status < 300
    server.cancel(run)
    assert stream.until() == []


def test_a_slow_reader_is_dropped_and_can_resume(server):
    steps = ["charge(cents=1)", *["print('x' * 1_000_000)"] * 12]
    run = server.script(*steps, tools=["charge"], policy={"approval": "writes"})
    slow = Stream(server, run, window=16384)
    assert approve(server, run)["status"] == "succeeded"
    before = slow.until()
    assert "end" not in [event.type for event in before]
    after = Stream(server, run, last=journal(before)[-1]["seq"]).until()
    assert journal(before + after) == server.events(run)


def test_tokens_arrive_before_the_reply_is_recorded(server, model):
    listening = threading.Event()
    reply = block("final_answer('naïve ☃')")
    task = model.task(lambda exchange: (listening.wait(PATIENCE), exchange.say(reply)))
    stream = Stream(server, server.submit(task=task))
    listening.set()
    tokens = [event for event in stream.until("model.replied") if event.type == "live.token"]
    assert {(token.id, token.data["step"]) for token in tokens} == {(None, 1)}
    assert "".join(token.data["text"] for token in tokens) == reply
    assert stream.until()[-1].data["answer"] == "naïve ☃"
