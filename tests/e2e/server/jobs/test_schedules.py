"""Schedules, on a calendar that the tests move. Their times are a day apart, or nearly an hour, so
that none comes by itself."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest
from reprise_client import Client

from tests.support.access import holding, make_key, refusal
from tests.support.backups import back_up, put_back
from tests.support.blobs import age_blobs, stored_blobs
from tests.support.clock import DAY, HOUR
from tests.support.durability import Gate, answer, reason
from tests.support.files import upload
from tests.support.pages import Visitor
from tests.support.rows import all_stored, sql
from tests.support.server import KEY, eventually
from tests.support.services import block

TELL = {"script": ["final_answer(scheduled_at)"]}
STAY = {"interactive": True, "agent": {"policy": {"approval_expiry_seconds": 90 * DAY}}}
TOKEN = "token-of-the-schedule"


def move(clock, text):
    clock.set(datetime.fromisoformat(text).timestamp())


def nine(day):
    return f"2031-06-{day:02}T09:00:00+00:00"


@pytest.fixture
def start(serve, clock):
    move(clock, "2031-06-01T00:00:00Z")
    return lambda **options: serve(env=clock.env, **options)


def put(server, name, run=TELL, **fields):
    body = {"cron": "0 9 * * *", "run": run} | fields
    response = server.request("PUT", f"/v1/schedules/{name}", body)
    assert response.status == 200, response.body
    return response.json


def show(server, name):
    return server.get(f"/v1/schedules/{name}")


def history(server, name, until):
    """Oldest first, once it has reached that time."""

    def reached():
        entries = show(server, name)["history"]
        return entries and until in (entries[0]["time"], entries[0]["through"]) and entries

    return [(entry["outcome"], entry["time"]) for entry in reversed(eventually(reached))]


def runs(server, name):
    return server.items(f"/v1/runs?metadata.schedule={name}")[::-1]


def times(server, name):
    return sorted(run["metadata"]["scheduled_at"] for run in runs(server, name))


def failing(server):
    lines = server.request("GET", "/metrics").body.decode().splitlines()
    return next(int(each.split()[1]) for each in lines if each.startswith("reprise_failing_sch"))


def test_each_time_has_one_run_through_kills_and_changes_of_the_clocks(start, clock):
    server = start()
    move(clock, "2031-03-29T12:00:00Z")
    nightly = {"cron": "30 2 * * *", "time_zone": "Europe/Berlin"}
    stored = put(server, "nightly", **nightly)
    spring = ["2031-03-30T03:00:00+02:00", "2031-03-31T02:30:00+02:00"]
    assert stored["next_times"][:2] == spring and len(stored["next_times"]) == 5

    move(clock, spring[0])
    history(server, "nightly", spring[0])
    assert answer(server.wait(runs(server, "nightly")[0])) == spring[0]

    # The server is down at the time, and a deployment stores the schedule again before it is seen.
    server.kill()
    move(clock, spring[1])
    server.args = ["--paused"]
    put(server.start(), "nightly", **nightly)
    server.kill()
    server.args = []
    server.start().kill()
    history(server.start(), "nightly", spring[1])

    # Neither a calendar that goes back nor the deletion of the run brings a time round again.
    deleted = server.wait(runs(server, "nightly")[1])
    eventually(lambda: server.request("DELETE", f"/v1/runs/{deleted['id']}").status == 200)
    clock.advance(-3 * DAY)
    assert put(server, "nightly", **nightly)["next_times"][0] == "2031-04-01T02:30:00+02:00"

    autumn = ["2031-10-26T02:30:00+02:00", "2031-10-27T02:30:00+01:00"]
    move(clock, autumn[0])
    history(server, "nightly", autumn[0])
    move(clock, "2031-10-26T02:30:00+01:00")
    server.kill()
    assert show(server.start(), "nightly")["next_times"][0] == autumn[1]
    move(clock, autumn[1])
    assert history(server, "nightly", autumn[1]) == [
        ("started", spring[0]),
        ("missed", "2031-04-01T02:30:00+02:00"),
        ("started", autumn[0]),
        ("started", autumn[1]),
    ]
    assert times(server, "nightly") == [spring[0], *autumn]


def test_missed_times_and_a_kill_while_they_are_caught_up(start, clock):
    server = start()
    later = {"script": ["1"], "concurrency_key": "taken"}
    assert reason(server.run(**STAY, concurrency_key="taken")) == "next_step"
    for missed in ("latest", "skip", "all"):
        put(server, missed, later, missed=missed, cron="0 * * * *")
    server.stop()
    move(clock, "2031-06-07T00:02:00Z")
    last = "2031-06-07T00:00:00+00:00"
    server.start()
    eventually(lambda: runs(server, "all"))
    server.kill()
    server.start()

    first = ("missed", "2031-06-01T01:00:00+00:00")
    assert history(server, "latest", last) == [first, ("started", last)]
    assert history(server, "skip", last) == [first]
    assert (times(server, "latest"), times(server, "skip")) == ([last], [])
    assert len(history(server, "all", last)) == 100
    hours = [datetime.fromisoformat(text).timestamp() for text in times(server, "all")]
    assert hours == [hours[-1] - HOUR * back for back in reversed(range(100))]


def test_overlap_pausing_and_running_now(start, clock):
    server = start()
    for overlap in ("allow", "skip", "queue"):
        put(server, overlap, STAY, overlap=overlap)
    assert put(server, "paused", STAY, paused=True)["paused_by"] == "admin"
    assert put(server, "paused", STAY)["paused"]
    for day in (1, 2):
        move(clock, nine(day))
        found = [history(server, name, nine(day))[-1][0] for name in ("allow", "skip", "queue")]
    assert found == ["started", "skipped", "started"]
    assert [reason(server.wait(run)) for run in runs(server, "allow")] == ["next_step"] * 2
    first, second = runs(server, "queue")
    assert reason(server.wait(first)) == "next_step"
    assert server.get(f"/v1/runs/{second['id']}")["status"] == "queued"
    server.cancel(first)
    assert reason(server.wait(second)) == "next_step"
    assert refusal(server.request("POST", "/v1/schedules/skip/run")) == (409, "schedule_busy")
    server.cancel(runs(server, "skip")[0])

    def run_now(key):
        clock.advance(2)
        made = server.request("POST", "/v1/schedules/skip/run", None, {"Idempotency-Key": key})
        return made.json.get("id")

    asked = run_now("a")
    assert (run_now("a"), run_now("b")) == (asked, None)
    assert show(server, "skip")["history"][0]["asked_by"] == "admin"
    server.cancel({"id": asked})
    with ThreadPoolExecutor(4) as pool:
        made = pool.map(lambda _: server.request("POST", "/v1/schedules/skip/run"), range(4))
        assert sorted(each.status for each in made) == [201, 409, 409, 409]

    assert not server.post("/v1/schedules/paused/resume")["paused"]
    assert server.post("/v1/schedules/allow/pause")["paused"]
    assert server.request("DELETE", "/v1/schedules/queue").status == 200
    move(clock, nine(3))
    assert history(server, "paused", nine(3)) == [("started", nine(3))]
    assert times(server, "allow") == times(server, "queue") == [nine(1), nine(2)]
    assert [each["name"] for each in server.items("/v1/schedules?limit=2")] == [
        "allow",
        "paused",
        "skip",
    ]


def test_a_run_that_cannot_be_made_is_shown(start, clock, model):
    limits = {"models": ["default"], "max_active_runs": 1, "max_queued_runs": 1}
    server = start(projects={"gone": {}, "small": limits})
    owner = holding(server, make_key(server, "ana", "run"))
    gone, small = (make_key(server, "bo", "run", project=name) for name in ("gone", "small"))
    assert server.request("PUT", "/v1/agents/clerk", {}).status == 200
    put(server, "orphan", TELL | {"agent": "clerk"})
    put(owner, "hers", TELL | {"credentials": {"user_token": TOKEN}})
    put(holding(server, gone), "left")
    put(holding(server, small), "crowded")
    put(server, "damaged")
    put(server, "sound")
    assert server.request("DELETE", "/v1/agents/clerk").status == 200
    assert server.request("DELETE", "/v1/keys/ana").status == 200
    assert show(server, "hers")["error"]["code"] == "key_revoked"
    assert refusal(server.request("POST", "/v1/schedules/hers/run")) == (409, "key_revoked")
    server.stop()
    assert sql(server, "SELECT run FROM credentials") == []
    sql(server, "UPDATE schedules SET definition = '{' WHERE name = 'damaged'")
    del server.config["projects"]["gone"]
    small = holding(server.start(), small)
    gate = Gate.saying(block("final_answer(1)"))
    small.submit(task=model.task(gate))
    gate.wait()
    queued = small.submit(**TELL)
    move(clock, nine(1))

    assert history(server, "sound", nine(1)) == [("started", nine(1))]
    for name, code in {"orphan": "unknown_agent", "hers": "key_revoked"}.items():
        assert history(server, name, nine(1)) == [("failed", nine(1))]
        found = show(server, name)
        assert found["error"]["code"] == found["history"][0]["error"]["code"] == code
    eventually(lambda: failing(server) == 5)
    eventually(lambda: "the schedule left of gone cannot make its run" in server.log)
    assert "3 schedules could not make a run" in Visitor(server).sign_in().open("/overview").text

    # A fault that passes loses no time.
    assert show(small, "crowded")["error"]["code"] == "queue_full"
    small.cancel(queued)
    clock.advance(HOUR)
    assert history(small, "crowded", nine(1)) == [("started", nine(1))]
    assert show(small, "crowded")["error"] is None
    gate.open()

    assert put(server, "hers")["error"] is None
    move(clock, nine(2))
    assert history(server, "hers", nine(2))[-1] == ("started", nine(2))
    assert [run["author"] for run in runs(server, "hers")] == ["admin"]


def test_credentials_and_files_last_and_a_restore_pauses(start, clock, tools, tmp_path):
    header = {"Authorization": {"credential": "user_token"}}
    server = start(tools={"mine": tools.config("mine", effect="read", headers=header)})
    owner = holding(server, make_key(server, "ana", "run"))
    kept, spare = upload(server, "a", b"kept"), upload(server, "b", b"spare")
    run = {
        "script": ["mine()\nfinal_answer(open('/inputs/a').read())"],
        "agent": {"tools": ["mine"]},
        "inputs": [kept],
        "credentials": {"user_token": TOKEN},
    }
    stored = put(owner, "weekly", run, cron="0 9 8 * *")
    assert stored["credentials"] == ["user_token"] and TOKEN not in json.dumps(stored)
    refused = server.request("PUT", "/v1/schedules/weekly", stored)
    assert (refused.json["code"], refused.json["field"]) == ("missing_field", "run.credentials")
    server.stop()
    assert TOKEN.encode() not in all_stored(server)
    move(clock, nine(7))
    age_blobs(server, 7 * DAY)
    server.start()
    eventually(lambda: spare["file"] not in stored_blobs(server))
    back_up(server, tmp_path / "copy")

    move(clock, nine(8))
    history(server, "weekly", nine(8))
    assert answer(server.wait(runs(server, "weekly")[0])) == "kept"
    # Whoever asks, the run is the schedule's key's, so no other key can inherit its credentials.
    asked = server.post("/v1/schedules/weekly/run?wait=100", None, 201)
    assert (answer(asked), asked["author"]) == ("kept", "ana")
    assert [each.headers["Authorization"] for each in tools.received("mine")] == [TOKEN] * 2

    put_back(server, tmp_path / "copy")
    assert show(server.start(), "weekly")["paused_by"] == "(restore)"
    assert server.post("/v1/schedules/weekly/resume")["history"] == []
    assert runs(server, "weekly") == []


def test_refusals_and_the_limit(server):
    for field, fields in {
        "cron": {"cron": None},
        "time_zone": {"time_zone": 2},
        "overlap": {"overlap": "never"},
        "missed": {"missed": 1},
        "paused": {"paused": "yes"},
        "timezone": {"timezone": "UTC"},
        "credentials": {"credentials": {"a": TOKEN}},
        "run": {"run": []},
        "run.task": {"run": {}},
        "run.agent.tools": {"run": TELL | {"agent": {"tools": ["absent"]}}},
        "run.start_at": {"run": TELL | {"start_at": nine(1)}},
        "run.metadata": {"run": TELL | {"metadata": 1}},
        "run.variables.scheduled_at": {"run": TELL | {"variables": {"scheduled_at": 1}}},
        "run.credentials.a": {"run": TELL | {"credentials": {"a": "short"}}},
    }.items():
        refused = server.request(
            "PUT", "/v1/schedules/a", {"cron": "@yearly", "run": TELL} | fields
        )
        assert (refused.status, refused.json["field"]) == (400, field), refused.body
    for name in (".a", "a%20b", "a" * 48):
        assert server.request("PUT", f"/v1/schedules/{name}", {}).json["field"] == "name"
    assert server.items("/v1/schedules") == []

    stored = put(server, "a", paused=True)
    assert server.request("PUT", "/v1/schedules/a", stored).json["run"] == TELL
    assert server.request("GET", "/v1/schedules/a?after=soon").json["field"] == "after"
    assert server.request("POST", "/v1/schedules/a/run", {"task": "x"}).json["field"] == "task"
    server.stop()
    sql(
        server,
        "WITH RECURSIVE copies (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM copies WHERE n < 998) "
        "INSERT INTO schedules SELECT project, n, author, 1, 1, 1, paused_by, 1, NULL, NULL, NULL, "
        "definition FROM schedules, copies",
    )
    put(server.start(), "a")
    assert refusal(server.request("PUT", "/v1/schedules/b", stored)) == (409, "too_many_schedules")


def test_the_page_the_commands_and_the_client(start, tmp_path):
    server = start()
    visitor = Visitor(server).sign_in()
    form = visitor.open("/schedules").form("/schedules")
    typed = {"name": "report", "time_zone": "Asia/Tokyo", "overlap": "skip", "missed": "all"}
    typed["run"] = json.dumps(TELL | {"metadata": {"note": "<img src=x>"}})
    refused = visitor.send(form, cron="0 25 * * *", **typed)
    assert "hour must be" in refused.text and refused.form("/schedules").fields["name"] == "report"
    page = visitor.open(visitor.send(form, cron="0 18 * * Mon-Fri", **typed).location)
    assert "Mon 2031-06-02 18:00" in page.text and "Fri 2031-06-06 18:00" in page.text
    assert "<img src=x>" in page.text and not page.find("img", src="x")
    assert visitor.send(form, cron="@daily", **typed).status == 409
    run = visitor.submit(page.form("/run"))
    assert answer(run).endswith("+09:00") and visitor.submit(page.form("/run"))["id"] == run["id"]
    visitor.send(page.form("/report"), cron="0 19 * * *")
    assert (show(server, "report")["cron"], show(server, "report")["missed"]) == (
        "0 19 * * *",
        "all",
    )
    page = visitor.open(visitor.send(page.form("/pause")).location)
    assert "paused by admin" in page.text and page.find("a", href=f"/runs/{run['id']}")
    visitor.send(page.form("/resume"))
    assert "Sun 2031-06-01 19:00" in visitor.open("/schedules").text

    def cli(*words):
        done = server.cli("schedule", *words)
        assert done.returncode == 0, done.stderr
        return done.stdout

    (tmp_path / "report.json").write_text(cli("show", "report", "--json"))
    copied = cli("put", "copy", tmp_path / "report.json", "--time-zone", "Europe/Paris")
    assert "2031-06-05T19:00:00+02:00" in copied
    assert "+02:00" in cli("run", "copy") and "started" in cli("pause", "copy")
    assert [line.split()[:2] for line in cli("list").splitlines()[1:]] == [
        ["copy", "paused"],
        ["report", "active"],
    ]
    cli("put", "copy", "--cron", "@monthly", "--task", "Sum up the month.")
    assert show(server, "copy")["run"] == {"task": "Sum up the month."}
    assert "active" in cli("resume", "copy") and cli("delete", "copy") == "Deleted copy\n"
    assert "cron: the minute" in server.cli("schedule", "put", "x", "--cron", "x * * * *").stderr
    assert visitor.send(page.form("/delete")).location == "/schedules"

    client = Client(server.url, KEY)
    stored = client.put_schedule("c", "0 9 * * *", TELL, time_zone="America/Lima")
    assert stored["next_times"][0] == "2031-06-01T09:00:00-05:00"
    assert client.pause_schedule("c")["paused"] and not client.resume_schedule("c")["paused"]
    assert client.run_schedule("c")["id"] == client.schedule("c")["history"][0]["run"]
    assert [each["name"] for each in client.schedules()] == ["c"]
    client.delete_schedule("c")
    assert list(client.schedules()) == []
