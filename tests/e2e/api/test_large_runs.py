"""A request costs what it returns: the index of steps and calls, and replies in pieces."""

import http.client
import json
import re
import sqlite3
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from tests.support.exports import export_of
from tests.support.readers import STREAM, ask
from tests.support.rows import holds_no_snapshot, sql
from tests.support.server import ROOT, eventually

TEXT = 'é"\\\n\0 '
AGENT = {"tools": ["lookup", "charge"], "policy": {"output_kb": 8192}}


@pytest.fixture
def server(serve, tools):
    """Its `lookup(key=N)` gives a list of N strings of a thousand bytes."""
    tools.handlers["lookup"] = lambda call: call.respond(["x" * 997] * call.received.json["key"])
    return serve()


def varied(server):
    """A run that is too long to be checked whole, with a large value of each kind."""
    run = server.script(
        "lookup(key=1), lookup(key=700), charge(cents=1, note='n' * 100_000)\nNone",
        f"print({TEXT!r} * 50_000)\nfor name in 'abc': open(f'/outputs/{{name}}', 'w').write(name)",
        "open('/outputs/d', 'w').write('d')\nfor _ in range(30): lookup(key=10)",
        f"# {'c' * 100_000}\nraise ValueError('e' * 100_000)",
        **AGENT,
    )
    assert run["step_count"] == 4
    return run


def streamed(body):
    found = re.findall(rb"^id: \d+\nevent: .*\ndata: (.*)\n\n", body, re.M)
    return list(map(json.loads, found))


def shown(server, run):
    lists = ("steps", "calls", "events", "artifacts")
    return {name: server.items(f"/v1/runs/{run['id']}/{name}") for name in lists}


def as_version_1(server):
    """Moves the runs to a database with the first schema."""
    server.stop()
    database = server.data / "reprise.db"
    newer = database.rename(server.directory / "newer.db")
    ((application,),) = sql(newer, "PRAGMA application_id")
    with closing(sqlite3.connect(database)) as db:
        db.executescript((ROOT / "storage/migrations/001.sql").read_text())
        db.executescript(f"PRAGMA user_version = 1; PRAGMA application_id = {application}")
        db.execute("ATTACH ? AS newer", [str(newer)])
        for table in "events", "seals", "runs", "run_heads", "run_blobs":
            columns = ", ".join(row[1] for row in db.execute(f"PRAGMA main.table_info({table})"))
            db.execute(f"INSERT INTO {table} SELECT {columns} FROM newer.{table}")
        db.execute("REPLACE INTO meta SELECT * FROM newer.meta WHERE name = 'instance'")
        db.commit()
    (server.data / "last-commit").unlink()


def proc(server, file, field):
    text = Path(f"/proc/{server.process.pid}/{file}").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", text)[1])


def test_large_values_come_whole_by_every_way(server):
    run = varied(server)
    lists = shown(server, run)
    steps, calls, events = lists["steps"], lists["calls"], lists["events"]
    assert calls[1]["result"] == ["x" * 997] * 700
    assert calls[2]["arguments"] == {"cents": 1, "note": "n" * 100_000}
    assert steps[1]["stdout"] == TEXT * 50_000 + "\n"
    assert len(steps[3]["executed_code"]) > 100_000
    assert steps[0]["used"] == {"tools": ["lookup", "charge"], "hosts": [], "denied": []}
    assert [call for step in steps for call in step["calls"]] == calls
    assert [file for step in steps for file in step["artifacts"]] == lists["artifacts"]
    assert [file["path"][-1] for file in lists["artifacts"]] == list("abcd")
    for name, items in lists.items():
        assert server.items(f"/v1/runs/{run['id']}/{name}?limit=2") == items

    stored = sql(server, "SELECT data FROM events WHERE seq > 2 ORDER BY seq")
    assert [event["data"] for event in events[2:]] == [json.loads(data) for (data,) in stored]
    assert streamed(ask(server, f"/v1/runs/{run['id']}/events", STREAM).read()) == events
    exported = export_of(server, run).split(b"\n")[3 : len(events) + 1]
    assert [json.loads(line)["data"] for line in exported] == [it["data"] for it in events[2:]]
    assert server.get(f"/runs/{run['id']}/steps/1/json") == steps[0] | {"artifacts": []}
    assert "c" * 100_000 in server.request("GET", f"/runs/{run['id']}/steps/4").body.decode()
    assert "c" * 100_000 in server.request("GET", f"/runs/{run['id']}/fork").body.decode()


@pytest.mark.normal_build
@pytest.mark.parametrize(
    "script",
    [
        ["for _ in range(12): lookup(key=2000)"],
        ["for _ in range(400): lookup(key=60)"],
        ["print('x' * 300_000)"] * 80,
        ["print('\\0' * 4_000_000)"],
    ],
    ids=["large calls", "many calls", "many steps", "huge output"],
)
def test_readers_of_24_mb_hold_little(server, script):
    run = server.script("lookup(key=1)", *script, **AGENT)
    assert run["status"] == "succeeded"
    path, page = f"/v1/runs/{run['id']}", f"/runs/{run['id']}"
    server.stop()
    server.start()
    for small in "steps?limit=1", "calls?limit=1", "events?limit=3", "artifacts":
        before = proc(server, "io", "rchar")
        server.get(f"{path}/{small}")
        assert proc(server, "io", "rchar") - before < 1_000_000, small
    before = proc(server, "io", "rchar")
    assert server.request("GET", page).status == 200
    assert proc(server, "io", "rchar") - before < 4_000_000

    with ExitStack() as stack:
        replies = [(f"{path}/steps",), (f"{path}/export",), (f"{path}/events", STREAM)] * 8
        stalled = [stack.enter_context(ask(server, *reply)) for reply in replies]
        server.script("1")
        eventually(lambda: holds_no_snapshot(server))
        assert len(json.load(stalled[0])["data"]) == run["step_count"]
        if "libasan" not in Path(f"/proc/{server.process.pid}/maps").read_text():
            assert proc(server, "status", "VmHWM") < 55 * 1024


def test_whole_replies_that_wait_are_kept_out_of_memory(server):
    run = server.script("final_answer('x' * 7_000_000)")
    with ExitStack() as stack:
        stalled = [stack.enter_context(ask(server, f"/v1/runs/{run['id']}")) for _ in range(8)]
        maps = Path(f"/proc/{server.process.pid}/maps")
        assert len(re.findall(rf"{server.data}/#\d+ \(deleted\)", maps.read_text())) == 4
        assert all(json.load(reply) == run for reply in stalled)
    eventually(lambda: f"{server.data}/#" not in maps.read_text())


def test_a_failure_after_the_headers_breaks_the_connection(server):
    run = server.script("for _ in range(8): lookup(key=2000)", **AGENT)
    path = f"/v1/runs/{run['id']}"
    last = "(SELECT max(seq) FROM events WHERE type = 'call.finished')"
    sql(server, f"UPDATE events SET data = replace(data, 'xx', 'xy') WHERE seq = {last}")
    assert len(server.get(f"{path}/calls?limit=1")["data"]) == 1
    replies = [("steps", None), ("calls", None), ("export", None), ("events", STREAM)]
    for name, headers in replies:
        with (
            pytest.raises(http.client.IncompleteRead),
            ask(server, f"{path}/{name}", headers) as it,
        ):
            it.read()

    run = server.script("for _ in range(8): lookup(key=2000)", **AGENT)
    path = f"/v1/runs/{run['id']}"
    stalled = [ask(server, f"{path}/{name}", headers) for name, headers in replies]
    assert server.request("DELETE", path).status == 200
    for reply in stalled:
        with pytest.raises(http.client.IncompleteRead), reply:
            reply.read()


def test_the_page_of_a_long_run_claims_only_what_it_checked(server):
    run = varied(server)

    def page(query=""):
        return server.request("GET", f"/runs/{run['id']}{query}").body.decode()

    assert "not checked as a whole" in page()
    assert "verified" not in page()
    assert "1 write made" in page()
    assert "bytes left out" in page()
    assert "verified" in page("?verify=1")
    sql(server, "UPDATE events SET at = at + 1 WHERE seq = 3")
    assert "Its journal is damaged" in page("?verify=1")
    sql(server, "UPDATE events SET at = at + 1 WHERE type = 'step.finished'")
    assert "Its journal is damaged" in page()
    assert server.request("GET", f"/v1/runs/{run['id']}/steps").json["code"] == "journal_damaged"


def test_a_changed_index_is_found_and_can_be_built_again(server):
    run = varied(server)
    before = shown(server, run)
    for statement, words in [
        ("UPDATE run_calls SET status = 4 WHERE number = 3", "steps or calls"),
        ("INSERT INTO run_steps SELECT id, 9, 0, 0, 0, 0, '' FROM runs", "steps or calls"),
        ("UPDATE run_steps SET events = ' 1:1 0 x', calls = -1", "steps or calls"),
        ("UPDATE outlines SET data = replace(data, 'x', 'y')", "large events"),
        ("DELETE FROM outlines", "large events"),
    ]:
        sql(server, statement)
        assert words in server.get(f"/v1/runs/{run['id']}/verification")["problem"], statement
        assert server.request("GET", f"/runs/{run['id']}").status in (200, 404)
        server.stop()
        sql(server, "INSERT INTO unindexed (run) SELECT id FROM runs")
        server.start()
        eventually(lambda: not sql(server, "SELECT run FROM unindexed"))
        assert server.get(f"/v1/runs/{run['id']}/verification")["valid"]
    assert shown(server, run) == before


def test_version_1_is_indexed_though_a_journal_is_damaged(server):
    bad, good = varied(server), varied(server)
    waiting = server.script(
        "lookup(key=100)\ncharge(cents=2)", "1", **AGENT | {"policy": {"approval": "writes"}}
    )
    before = [shown(server, run) for run in (bad, good, waiting)]
    as_version_1(server)
    edit = "UPDATE events SET at = at + ? WHERE run = ? AND seq = 3"
    sql(server, edit, 1, bad["id"])
    server.start()
    assert [shown(server, run) for run in (good, waiting)] == before[1:]
    assert server.decide(waiting, "approve")["status"] == "succeeded"
    assert all(server.get(f"/v1/runs/{run['id']}/verification")["valid"] for run in (good, waiting))
    for name in "steps", "calls", "artifacts", "export":
        refusal = server.request("GET", f"/v1/runs/{bad['id']}/{name}").json
        assert (refusal["code"], "event 3 " in refusal["detail"]) == ("journal_damaged", True)
    assert b"Its journal is damaged" in server.request("GET", f"/runs/{bad['id']}").body

    server.stop()
    sql(server, edit, -1, bad["id"])
    assert shown(server.start(), bad) == before[0]
