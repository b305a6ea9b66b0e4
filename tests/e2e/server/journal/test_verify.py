import json

import pytest

from tests.support.access import make_key, member, refusal
from tests.support.blobs import change_blob
from tests.support.exports import Export, Signer, digest, event_hash, export_of
from tests.support.rows import sql


def charge(server):
    return server.script("charge(cents=5)", "final_answer('paid')", tools=["charge"])


def verify(server, run):
    return server.get(f"/v1/runs/{run['id']}/verification")


def seq_of(server, run, kind):
    return next(event["seq"] for event in server.events(run) if event["type"] == kind)


def test_an_untouched_run_is_valid(server):
    run = charge(server)
    events, found = server.events(run), verify(server, run)
    assert len(found.pop("signers")) == 1
    assert found == {
        "valid": True,
        "events": len(events),
        "head": events[-1]["hash"],
        "sealed": True,
        "first_bad_event": None,
        "problem": None,
    }
    for other in (server.replay(run), server.fork(run)):
        assert verify(server, other)["valid"]
    waiting = verify(server, server.script("1", policy={"approval": "every_step"}))
    assert (waiting["valid"], waiting["sealed"]) == (True, False)
    assert server.request("GET", "/v1/runs/run_none/verification").status == 404


def test_each_change_to_the_database_is_found(server):
    edit = "UPDATE events SET {} WHERE run = :run AND seq = :seq".format
    index = "UPDATE runs SET {} WHERE id = :run".format
    head = "UPDATE run_heads SET head = replace(head, {}) WHERE run = :run".format
    changes = [
        (edit("data = replace(data, '5', '6')"), "call.requested", "does not match its hash"),
        (edit("at = at + 1"), "step.started", "does not match its hash"),
        (edit("data = '{'"), "run.seeded", "not a JSON object"),
        ("DELETE FROM ledger WHERE sender = :run", None, "in the ledger"),
        ("UPDATE ledger SET outcome = 2 WHERE sender = :run", None, "in the ledger"),
        ("UPDATE ledger SET exact = 'x' WHERE sender = :run", None, "in the ledger"),
        ("DELETE FROM events WHERE run = :run AND seq = :seq", "call.sent", "is missing"),
        ("DELETE FROM events WHERE run = :run AND seq >= :seq", "run.finished", "cut short"),
        ("DELETE FROM events WHERE run = :run", "run.created", "cut short"),
        ("DELETE FROM seals WHERE run = :run", None, "no seal by this server"),
        (index("status = 'failed'"), None, "its status"),
        (index("family = 'run_other'"), None, "its family"),
        (index("state = replace(state, 'paid', 'free')"), None, "its answer"),
        (index("state = replace(state, '\"answer\":\"paid\",', '')"), None, "its answer"),
        (index('state = \'{"task":"x",\' || substr(state, 2)'), None, "its task"),
        (head(""" '"task":null', '"task":"x"' """), None, "task"),
        ("DELETE FROM run_heads WHERE run = :run", None, "missing or damaged"),
    ]
    for change, kind, words in changes:
        run = charge(server)
        seq = kind and seq_of(server, run, kind)
        sql(server, change.replace(":run", "?").replace(":seq", str(seq)), run["id"])
        found = verify(server, run)
        assert (found["valid"], found["first_bad_event"]) == (False, seq), change
        assert words in found["problem"], change


@pytest.mark.parametrize("resealed", [False, True])
def test_a_recomputed_chain_is_found(server, tmp_path, resealed):
    run, head = charge(server), ""
    rows = "SELECT seq, type, at, data FROM events WHERE run = ? ORDER BY seq"
    for seq, kind, at, data in sql(server, rows, run["id"]):
        forged = data.replace('"cents":5', '"cents":6')
        head = event_hash(head, run["id"], seq, kind, at, forged)
        update = "UPDATE events SET data = ?, hash = ? WHERE run = ? AND seq = ?"
        sql(server, update, forged, head, run["id"], seq)
    if resealed:
        seal = Signer(tmp_path).seal(run["id"], head)
        update = "UPDATE seals SET public_key = ?, signature = ?"
        sql(server, update, seal["public_key"], seal["signature"])
    found = verify(server, run)
    assert (found["valid"], found["sealed"], found["head"]) == (False, False, head)
    assert ("no seal by this server" if resealed else "rewritten") in found["problem"]


def test_a_cut_tail_without_its_seal_is_found(server):
    run = charge(server)
    sql(server, "DELETE FROM events WHERE seq > 4")
    sql(server, "DELETE FROM seals")
    assert "its status" in verify(server, run)["problem"]


def test_a_changed_blob_is_found(server, tmp_path):
    export = Export.parse(export_of(server, charge(server))).renamed()
    export.attach("step.finished", "artifacts", "a.txt", b"abc")
    run = server.post("/v1/imports", export.write(Signer(tmp_path)), 201)
    assert verify(server, run)["valid"]
    for content, words in ((b"abd", "its digest"), (b"ab", "size"), (None, "missing")):
        change_blob(server, digest(b"abc"), content)
        found = verify(server, run)
        assert found["first_bad_event"] == seq_of(server, run, "step.finished")
        assert not found["valid"]
        assert words in found["problem"]


def test_the_command_names_the_first_bad_event(server, tmp_path):
    good, bad = charge(server), charge(server)
    path = tmp_path / "run.jsonl"
    path.write_bytes(export_of(server, bad))
    assert server.cli("verify", good["id"], bad["id"], path).returncode == 0
    seq = seq_of(server, bad, "call.requested")
    sql(server, "UPDATE events SET at = 1 WHERE run = ? AND seq = ?", bad["id"], seq)
    path.write_bytes(path.read_bytes().replace(b'"cents":5', b'"cents":6'))

    result = server.cli("verify", "--all")
    assert result.returncode == 1
    assert f"{bad['id']}: INVALID from event {seq}:" in result.stdout
    assert f"{good['id']}: valid" in result.stdout
    result = server.cli("verify", "--json", path)
    assert (result.returncode, json.loads(result.stdout)["first_bad_event"]) == (1, seq)
    assert server.cli("verify").returncode == 2
    assert server.cli("verify", tmp_path / "absent").returncode == 2


def test_all_covers_every_project_but_only_for_the_administrator(serve):
    server = serve(projects={"red": {}, "gone": {}})
    key = make_key(server, "auditor", "admin", project="red")
    red, bad = member(server, "red").script("1"), member(server, "gone").script("1")
    waiting = {server.run(interactive=True)["id"] for _ in range(100)}
    server.stop()
    sql(server, "UPDATE events SET at = 1 WHERE run = ? AND seq = 2", bad["id"])
    del server.config["projects"]["gone"]
    server.start()

    result = server.cli("verify", "--all")
    assert result.returncode == 1 and "101 of 102 runs are valid" in result.stderr
    assert f"{bad['id']}: INVALID" in result.stdout and "in the project gone" in result.stdout
    lines = map(json.loads, server.cli("verify", "--all", "--json").stdout.splitlines())
    expected = dict.fromkeys(waiting, "default") | {red["id"]: "red", bad["id"]: "gone"}
    assert {line["run"]: line["project"] for line in lines} == expected
    filtered = server.request("GET", "/v1/runs?all_projects=true&status=failed")
    assert refusal(filtered) == (400, "invalid_parameter")
    assert server.request("GET", "/v1/runs/absent/verification?all_projects=true").status == 404

    for path in ("/v1/runs", f"/v1/runs/{bad['id']}/verification"):
        assert server.request("GET", f"{path}?all_projects=true", key=key).status == 403
    server.env["REPRISE_API_KEY"] = key
    result = server.cli("verify", "--all")
    assert [line.split(":")[0] for line in result.stdout.splitlines()] == [red["id"]]
    assert result.returncode == 0 and "Only this key's project" in result.stderr
