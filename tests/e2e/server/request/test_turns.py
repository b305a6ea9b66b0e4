"""A conversation is stored once, turn by turn, and is read, checked and moved as a whole."""

import json

from tests.e2e.api.test_streams import Stream, journal
from tests.support.backups import back_up, put_back
from tests.support.blobs import change_blob
from tests.support.durability import answer, charged, crash, failure, reason
from tests.support.exports import digest, export_of
from tests.support.files import artifacts, content, upload
from tests.support.pages import Visitor
from tests.support.rows import sql
from tests.support.server import eventually
from tests.support.services import block

AGENT = {"tools": ["charge", "lookup", "ask_user"]}
# Each turn has two steps. An answer this long is stored with an outline.
WORK = """n += 1
paid.append(charge(n)['receipt']); lookup(key=n)
open(f'/outputs/{n}.txt', 'w').write(f'file {n}'); print('turn', n)"""
CONCLUDE = "final_answer([paid, str(n) * (70_000 if n < 3 else 1)])"


def follow_up(server, run, task="Go on.", status=201, **body):
    return server.post(f"/v1/runs/{run['id']}/follow_up?wait=120", {"task": task} | body, status)


def converse(server, model, count):
    task = model.task(*[block(WORK), block(CONCLUDE)] * (count + 2))
    turns = [server.run(task=task, variables={"n": 0, "paid": []}, agent=AGENT)]
    while len(turns) < count:
        turns.append(follow_up(server, turns[-1], f"Task {len(turns) + 1}."))
    return turns


def verification(server, run):
    return server.get(f"/v1/runs/{run['id']}/verification")


def shown(server, run):
    files = [content(server, artifact) for artifact in artifacts(server, run)]
    return server.steps(run), server.calls(run), server.events(run), files


def test_a_turn_shows_the_steps_that_earlier_turns_store(server, model, tools):
    turns = converse(server, model, 7)
    last = turns[-1]
    assert answer(last)[0] == charged(tools) == [1, 2, 3, 4, 5, 6, 7]
    assert (last["step_count"], last["earlier_steps"], last["write_counts"]["done"]) == (14, 12, 7)
    stored = "SELECT count(*) FROM events WHERE type = ?"
    assert sql(server, stored, "step.finished") == sql(server, stored, "call.finished") == [(14,)]

    steps, calls, events, files = shown(server, last)
    assert files == [b"file %d" % n for n in range(1, 8)]
    assert [step["source"] for step in steps] == ["journal"] * 12 + ["live"] * 2
    assert [call["source"] for call in calls] == ["journal"] * 12 + ["live"] * 2
    assert all(step["observation"] for step in steps[:-1])
    assert [step["message"] for step in steps[2::2]] == [f"Task {n}." for n in range(2, 8)]
    same = ["number", "executed_code", "stdout", "result", "used", "started_at"]
    for turn in turns:
        for own, later in zip(server.steps(turn), steps, strict=False):
            assert [own[key] for key in same] == [later[key] for key in same]
        assert [call["result"] for call in server.calls(turn)] == [
            call["result"] for call in calls[: turn["step_count"]]
        ]
    assert steps[3]["result"][1] == "2" * 70_000

    path = f"/v1/runs/{last['id']}"
    for name, whole in (("steps", steps), ("calls", calls), ("events", events)):
        assert server.items(f"{path}/{name}?limit=3") == whole
    assert len(server.items(f"{path}/artifacts?limit=2")) == 7
    assert [event["seq"] for event in events] == list(range(1, len(events) + 1))
    types = [event["type"] for event in events]
    assert [types.count(f"run.{end}") for end in ("created", "finished")] == [1, 1]
    finished = [event["data"] for event in events if event["type"] == "step.finished"]
    assert [(data["step"], data.get("source")) for data in finished] == [
        (n, "journal" if n <= 12 else None) for n in range(1, 15)
    ]
    assert finished[1]["result"][1] == "1" * 70_000
    hashes = {(run, seq): h for run, seq, h in sql(server, "SELECT run, seq, hash FROM events")}
    for event in events:
        place = event.get("stored", {"run": last["id"], "seq": event["seq"]})
        assert hashes[place["run"], place["seq"]] == event["hash"]
    for after in (0, 2, 9, len(events) - 3):
        assert journal(Stream(server, last, after).until()) == events[after:]

    visitor = Visitor(server).sign_in()
    page = visitor.show(last).text
    assert all(f"turn {n}" in page and f"{n}.txt" in page for n in range(1, 8))
    assert "2" * 70_000 in visitor.show(last, "/steps/4").text
    assert "verified" in visitor.show(last, "?verify=1").text
    assert "turn 1" in server.cli("show", last["id"]).stdout

    # Each of these begins from what is stored.
    crash(server)
    assert server.replay(last)["replay"]["verdict"] == "identical"
    fork = server.fork(turns[3], from_step=7)
    assert answer(fork)[0] == [1, 2, 3, 4] and len(charged(tools)) == 7
    assert [step["observation"] for step in server.steps(fork)[:6]] == [
        step["observation"] for step in steps[:6]
    ]
    assert sql(server, f"{stored} AND run = ?", "step.finished", fork["id"]) == [(2,)]
    assert answer(follow_up(server, fork))[0] == [1, 2, 3, 4, 8]
    assert answer(follow_up(server, server.replay(turns[1])))[0] == [1, 2, 9]
    assert answer(follow_up(server, last))[0] == [1, 2, 3, 4, 5, 6, 7, 10]
    assert server.cli("verify", "--all").returncode == 0

    # The index of the turns is checked, and can be built again.
    server.stop()
    sql(server, "DELETE FROM run_earlier_events WHERE run = ?", turns[2]["id"])
    server.start()
    assert not verification(server, last)["valid"]
    server.stop()
    sql(server, "INSERT INTO unindexed (run) VALUES (?)", turns[2]["id"])
    server.start()
    eventually(lambda: not sql(server, "SELECT run FROM unindexed"))
    assert verification(server, last)["valid"]
    assert shown(server, last) == (steps, calls, events, files)


def test_a_turns_export_stands_alone(serve, model, tools, tmp_path):
    first, second = serve(), serve()
    turns = converse(first, model, 3)
    text = export_of(first, turns[2])
    header, *lines = text.splitlines(keepends=True)
    starts = [n for n, line in enumerate(lines) if line.startswith(b'{"turn"')]
    one, two, three = (lines[a:b] for a, b in zip(starts, [*starts[1:], None], strict=True))
    assert [json.loads(lines[n])["turn"] for n in starts] == [turn["id"] for turn in turns]
    assert json.loads(header)["version"] == 2
    assert json.loads(export_of(first, turns[0]).splitlines()[0])["version"] == 1

    for wrong in (
        two + three,
        one + three,
        one + two,
        two + one + three,
        one + one + two + three,
        one[:-1] + two + three,
        one + two + three + three,
        [line.replace(b"turn 1", b"turn 9") for line in lines],
    ):
        refused = second.post("/v1/imports", header + b"".join(wrong), 400)
        assert refused["code"] == "invalid_export", refused
    assert not second.items("/v1/runs")

    (tmp_path / "run.jsonl").write_bytes(text)
    assert second.cli("verify", tmp_path / "run.jsonl").returncode == 0
    second.post("/v1/imports", export_of(first, turns[1]), 201)
    assert second.post("/v1/imports", text, 201)["id"] == turns[2]["id"]
    second.post("/v1/imports", text, 200)
    first.post("/v1/imports", export_of(second, turns[2]), 200)
    assert all(run["imported"] for run in second.items("/v1/runs"))
    assert second.cli("verify", "--all").returncode == 0
    assert shown(second, turns[2]) == shown(first, turns[2])
    assert second.replay(turns[2])["replay"]["verdict"] == "identical"
    assert answer(second.fork(turns[2], from_step=5))[0] == charged(tools) == [1, 2, 3]
    assert answer(follow_up(second, turns[2]))[0] == [1, 2, 3, 4]


def test_no_turn_is_lost_or_changed_unnoticed(serve, model, tmp_path):
    server = serve()
    turns = converse(server, model, 3)
    ids, whole = [turn["id"] for turn in turns], shown(server, turns[2])
    for turn in ids:
        assert server.request("DELETE", f"/v1/runs/{turn}").json["code"] == "has_family"
    backup = tmp_path / "backup"
    back_up(server, backup)

    def restore(statement=None):
        put_back(server, backup)
        if statement:
            sql(server, statement, ids[0])
        server.start()

    for damage in (
        "DELETE FROM events WHERE run = ?",
        "DELETE FROM events WHERE run = ? AND type = 'run.finished'",
        "UPDATE events SET data = replace(data, 'turn 1', 'turn 9') WHERE run = ?",
    ):
        restore(damage)
        found = verification(server, turns[2])
        assert not found["valid"] and ids[0] in found["problem"], damage
        for method, path, body in (
            ("GET", "steps", None),
            ("GET", "events", None),
            ("POST", "follow_up", {"task": "More."}),
            ("POST", "fork", {}),
            ("POST", "replay", {}),
        ):
            problem = server.request(method, f"/v1/runs/{ids[2]}/{path}", body).json
            assert problem["code"] == "journal_damaged", (damage, path)
            assert ids[0] in problem["detail"], (damage, path)
        assert server.cli("export", ids[2], "-o", tmp_path / "run.jsonl").returncode != 0

    restore()
    assert shown(server, turns[2]) == whole and verification(server, turns[2])["valid"]
    change_blob(server, digest(b"file 1"), b"file 9")
    assert ids[0] in verification(server, turns[2])["problem"]
    deleted = server.request("DELETE", f"/v1/runs/{ids[1]}?family=true").json["deleted"]
    assert deleted == ids
    for table in ("events", "run_turns", "run_earlier_events"):
        assert not sql(server, f"SELECT * FROM {table}")


def test_a_follow_up_takes_inputs_and_variables(serve, model, tmp_path):
    server, other = serve(), serve()
    look = """import pathlib
files = {p.name: p.read_text() for p in sorted(pathlib.Path('/inputs').rglob('*.txt'))}
seen.append([files, x, globals().get('y')])
"""
    tell = block(look + "final_answer(seen)")
    task = model.task(tell, tell, block(look + "ask_user('Now?')\nfinal_answer(seen)"), tell)
    first = server.run(
        task=task,
        variables={"seen": [], "x": 1},
        inputs=[upload(server, "a.txt", b"old")],
        agent=AGENT,
    )
    given = [upload(server, "a.txt", b"new"), upload(server, "more/b.txt", b"b")]
    second = follow_up(server, first, inputs=given, variables={"x": {"deep": 2}, "y": "why"})
    expected = [[{"a.txt": "old"}, 1, None], [{"a.txt": "new", "b.txt": "b"}, {"deep": 2}, "why"]]
    assert answer(second) == expected
    assert [(file["path"], file.get("step")) for file in second["inputs"]] == [
        ("a.txt", None),
        ("a.txt", 2),
        ("more/b.txt", 2),
    ]
    said = model.conversations(task)[-1][-1]["content"]
    assert "/inputs/more/b.txt" in said and "why" in said

    for body, field in (
        ({"variables": {"charge": 1}}, "variables.charge"),
        ({"variables": {"not a name": 1}}, "variables.not a name"),
        ({"variables": []}, "variables"),
        ({"inputs": {}}, "inputs"),
        ({"inputs": [upload(server, "more", b"a folder's path")]}, "inputs"),
        ({"inputs": [upload(server, "a.txt/c", b"in a file")]}, "inputs"),
        ({"inputs": [given[0], given[0]]}, "inputs"),
    ):
        assert follow_up(server, second, status=400, **body)["field"].startswith(field), body
    large = {"inputs": [upload(server, "large", bytes(2 << 20))]}
    small = {"policy": {"workspace_mb": 1}}
    assert follow_up(server, second, status=413, agent=small, **large)["code"] == "too_large"

    # A variable replaces the earlier one whole, and once.
    third = follow_up(server, second, variables={"x": {"other": 3}})
    assert reason(third) == "question"
    crash(server)
    expected.append([expected[1][0], {"other": 3}, "why"])
    assert answer(server.decide(third, "answer", answer="Yes")) == expected
    assert answer(server.fork(second, message="Again.")) == expected[:2]
    other.post("/v1/imports", export_of(server, third), 201)
    assert other.replay(third)["replay"]["verdict"] == "identical"

    (tmp_path / "c.txt").write_text("c")
    expected.append([{"a.txt": "new", "c.txt": "c", "b.txt": "b"}, {"other": 3}, 4])
    for each in (server, other):
        ran = each.cli(
            "follow-up", third["id"], "On.", "--var", "y=4", "--input", tmp_path / "c.txt"
        )
        assert json.loads(ran.stdout) == expected, ran.stderr


def test_waking_reads_a_large_result_only_to_run_its_step_again(server, model, tools):
    tools.handlers["lookup"] = lambda exchange: exchange.respond("large " * 20_000)
    task = model.task(
        # No checkpoint holds a generator.
        block("pages = [lookup(), lookup()]; sizes = (len(p) for p in pages); final_answer(0)"),
        block("page = lookup(); ask_user('Now?'); final_answer([len(page), *sizes])"),
    )
    first = server.run(task=task, agent=AGENT)
    crash(server)
    woken, damaged, cancelled = (follow_up(server, first) for _ in range(3))
    crash(server)
    assert answer(server.decide(woken, "answer", answer="Yes")) == [120_000] * 3
    assert len(tools.received("lookup")) == 5
    assert server.replay(woken)["replay"]["verdict"] == "identical"
    assert verification(server, woken)["valid"]

    server.stop()
    change = "UPDATE events SET data = replace(data, 'large', 'LARGE') WHERE run IN (?, ?)"
    sql(
        server,
        f"{change} AND type = 'call.finished'",
        damaged["id"],
        cancelled["id"],
    )
    server.start()
    assert failure(server.decide(damaged, "answer", answer="Yes")) == "journal_damaged"
    assert server.cancel(cancelled)["status"] == "cancelled"
    assert not verification(server, cancelled)["valid"]


def test_a_failed_turns_write_is_not_repeated_by_any_later_one(server, model, tools):
    steps = ["final_answer(charge(1))", "charge(2); 1 / 0", "2 / 0", "charge(2); charge(1)"]
    run = server.run(task=model.task(*map(block, steps)), agent=AGENT | {"max_steps": 1})
    for _ in steps[1:]:
        run = follow_up(server, run)
    assert charged(tools) == [1, 2, 1]
    assert [bool(call["earlier"]) for call in server.calls(run)] == [False, False, True, False]


def test_a_turn_without_a_step_passes_on_all_that_it_was_given(server, model):
    refusals = [1]

    def refuse_once(exchange):
        if refusals and refusals.pop():
            exchange.respond({"error": "No."}, 400)
        else:
            exchange.say(block("final_answer([w, x, y, open('/inputs/a').read()])"))

    task = model.task(block("w = 0; final_answer(w)"), refuse_once)
    first = server.run(task=task)
    given = {"variables": {"x": 1, "y": 1}, "inputs": [upload(server, "a", b"a")]}
    failed = follow_up(server, first, "Second.", **given)
    assert (failed["status"], failed["step_count"]) == ("failed", 1)
    third = follow_up(server, failed, "Third.", variables={"y": 2})
    assert answer(third) == [0, 1, 2, "a"] and third["follows"] == failed["id"]
    steps = server.steps(third)
    assert steps[0]["observation"] and all(n in steps[1]["message"] for n in ("Second.", "Third."))
    assert verification(server, third)["valid"]
    assert server.replay(third)["replay"]["verdict"] == "identical"
