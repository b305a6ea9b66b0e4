"""A data directory of each released version opens whole, and its runs go on.

An archive holds a backup, whose signing key signs nothing else, and in shown.json what the API then
gave for each path; or in keys.json the key that the tool server got with each amount.
Never make one anew: add one for each new version.
"""

import contextlib
import json
import os
import shutil
import sqlite3
import subprocess
from urllib.parse import quote

import pytest

from tests.support.directory import contents, try_start
from tests.support.durability import answer, charged, failure, keys
from tests.support.exports import export_of
from tests.support.files import artifacts, content
from tests.support.pages import Visitor
from tests.support.rows import sql
from tests.support.server import ROOT, Server
from tests.support.services import block
from tests.support.shop import counts, fates, settled

DOUBT = ["happened", "did_not_happen", "retry", "fail"]
TYPO = "NameError: name 'typo' is not defined, in step 1"


def restricted_to(old, new):
    """`new`, without the fields that have been added since."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: restricted_to(old[key], new[key]) for key in old.keys() & new.keys()}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(restricted_to, old, new))
    return new


def unpack(name, tmp_path):
    """Into the directory of the first server that the test starts."""
    directory = tmp_path / "server0"
    directory.mkdir()
    archive = ROOT / "tests/e2e/formats" / f"{name}.tar.gz"
    subprocess.run(["tar", "-C", directory, "-xf", archive], check=True)
    return directory


@pytest.mark.parametrize("version", [1])
def test_it_opens_whole(serve, tools, tmp_path, version):
    directory = unpack(f"database-{version}", tmp_path)
    server = serve()
    for path, old in json.loads((directory / "shown.json").read_text()).items():
        assert restricted_to(old, server.items(path)) == old, path

    runs = {run["metadata"]["name"]: run for run in server.items("/v1/runs")}
    for run in runs.values():
        assert server.get(f"/v1/runs/{run['id']}/verification")["valid"]
    assert [content(server, artifact) for artifact in artifacts(server, runs["done"])] == [b"paid"]
    assert server.replay(runs["done"])["replay"]["verdict"] == "identical"
    [group] = server.items("/v1/failures")
    assert (group["cause"], group["runs"]) == (TYPO, [runs["failed"]["id"]])
    assert runs["failed"] in server.items("/v1/runs?tool=charge&write_outcome=done")
    mended = server.fork(runs["failed"], code="final_answer(charge(cents=7)['receipt'])")
    assert server.items("/v1/failures") == []
    assert answer(mended) == 2
    assert answer(server.decide(runs["waiting"], "answer", answer="yes")) == [3, "yes"]
    assert charged(tools) == []


@pytest.mark.parametrize("name", ["database-1", "database-1-turns"])
def test_it_is_checked_copied_and_restored_and_gains_its_identity(serve, tmp_path, name):
    data = unpack(name, tmp_path) / "data"
    old = data.rename(tmp_path / "old")
    offline = Server(data.parent)
    for command in (
        ["check", "--data", old],
        ["backup", "--data", old, tmp_path / "copy"],
        ["restore", tmp_path / "copy", "--data", tmp_path / "other"],
        ["restore", old, "--data", data],
    ):
        done = offline.cli(*command)
        assert done.returncode == 0 and "No damage" in done.stdout, done.stderr
    assert sql(tmp_path / "copy/reprise.db", "PRAGMA user_version") == [(1,)]
    server = serve(args=["--paused"])
    assert server.get("/v1/restored")["runs"] == len(server.items("/v1/runs"))
    server.stop()

    shutil.rmtree(data)
    old.rename(data)
    for part in ("signing.key", "reprise.db", "blobs")[: 3 if name == "database-1" else 2]:
        (data / part).rename(tmp_path / "aside")
        before = contents(data)
        assert f"{part} is missing" in try_start(server) and contents(data) == before
        (tmp_path / "aside").rename(data / part)
    (data / "signing.key").unlink()
    assert server.cli("key", "replace", "signing", "--data", data).returncode == 0
    assert server.start().cli("verify", "--all").returncode == 0
    assert os.listdir(data / "blobs/identity") == [(data / "last-commit").read_text()[:16]]


@pytest.fixture
def released(serve, tmp_path):
    """The server, its runs by name, and the keys of their writes by amount. The old server was
    killed while it sent the writes of the runs called "held"."""
    sent = json.loads((unpack("database-1-writes", tmp_path) / "keys.json").read_text())
    server = serve()
    listed = [run for run in server.items("/v1/runs") if run["kind"] != "child"]
    runs = {run["metadata"]["name"]: server.wait(run) for run in listed}
    return server, runs, {int(cents): key for cents, key in sent.items()}


def test_its_waits_take_every_decision(released, tools):
    server, runs, old_keys = released
    assert server.cli("verify", "--all").returncode == 0
    assert old_keys[10] in Visitor(server).sign_in().show(runs["lost happened"]).text
    assert f"key    | {old_keys[10]}" in server.cli("show", runs["lost happened"]["id"]).stdout
    for fault, first in (("lost", 10), ("held", 20)):
        ended = {}
        for cents, decision in enumerate(DOUBT, first):
            run = runs[f"{fault} {decision}"]
            waiting, earlier = run["waiting"], run["waiting"]["earlier"]
            assert (waiting["cause"], waiting["decisions"]) == ("unknown_outcome", DOUBT)
            assert (earlier["key"], earlier["arguments"]["cents"]) == (old_keys[cents], cents)
            assert earlier["sent_at"] >= run["created_at"] and earlier["error"]["message"]
            result = {"result": "paid"} if decision == "happened" else {}
            ended[decision] = server.decide(run, decision, **result)
        assert answer(ended["happened"]) == "paid"
        assert answer(ended["did_not_happen"])["echo"]["cents"] == first + 1
        assert answer(ended["retry"])["echo"]["cents"] == first + 2
        assert failure(ended["fail"]) == "effect_in_doubt"
        anew, resent = keys(tools, "charge")[-2:]
        assert anew not in old_keys.values() and resent == old_keys[first + 2]

    for subject in ("call", "step"):
        assert runs[f"{subject} approve"]["waiting"]["decisions"] == ["approve", "reject"]
        run = server.decide(runs[f"{subject} approve"], "approve")
        assert answer(server.decide(run, "approve") if subject == "step" else run)
        assert server.decide(runs[f"{subject} reject"], "reject")["status"] == "failed"
    assert charged(tools) == [11, 12, 21, 22, 30, 40]
    assert server.cli("verify", "--all").returncode == 0


def test_its_writes_are_known_to_the_guard(released, tools):
    server, runs, old_keys = released
    # The old server took a 503 for a refusal, and sent an approved repeat under a new key.
    assert runs["busy"]["write_counts"] == {"done": 0, "refused": 0, "unknown": 1}
    for cents, run in (
        (50, server.decide(runs["retrying"], "answer", answer="yes")),
        (60, server.fork(runs["busy"], writes="live")),
        (80, server.decide(runs["fork of doubt"], "approve")),
    ):
        assert run["waiting"]["cause"] == "unknown_outcome"
        assert run["waiting"]["earlier"]["key"] == old_keys[cents]
        assert server.decide(run, "happened", result=1)["status"] == "succeeded"
    mended = server.fork(runs["typo"], code="final_answer(charge(70))", writes="live")
    assert answer(mended) == {"receipt": "old 70"}
    assert charged(tools) == []


def test_its_runs_replay_though_the_workers_frames_have_changed(released, tools):
    server, runs, _ = released
    assert 'File "<_reprise.tools>", line' in server.steps(runs["printed"])[0]["stderr"]
    # These passed tracebacks to tools.
    runs["reported waiting"] = server.decide(runs["reported waiting"], "answer", answer="yes")
    assert answer(runs["reported waiting"]) == "yes"
    ordinary = ("busy", "typo", "threads", "timeout", "task", "follow-up", "manager")
    for name in ("printed", "reported", "reported waiting", *ordinary):
        replay = server.replay(runs[name])["replay"]
        assert replay["verdict"] == "identical", (name, replay)
    assert not tools.requests


def test_its_conversations_go_on_though_each_turn_has_a_copy_of_the_last(
    serve, model, tools, tmp_path
):
    directory = unpack("database-1-turns", tmp_path)
    paying = block("paid.append(charge(len(paid) + 1)['echo']['cents'])\nfinal_answer(paid)")
    assert model.task(paying) == "Scripted task <0>"
    server, other = serve(), serve()
    for path, old in json.loads((directory / "shown.json").read_text()).items():
        assert restricted_to(old, server.items(path)) == old, path

    def follow_up(server, run):
        return server.post(f"/v1/runs/{run['id']}/follow_up?wait=120", {"task": "More."}, 201)

    runs = {run["metadata"]["name"]: run for run in server.items("/v1/runs")}
    assert answer(server.decide(runs["third"], "answer", answer="yes")) == [1, 2, "yes"]
    assert answer(server.fork(runs["second"])) == [1, 2] and not charged(tools)
    fifth = follow_up(server, follow_up(server, runs["third"]))
    assert answer(fifth) == [1, 2, "yes", 4, 5] and charged(tools) == [4, 5]
    assert [step["number"] for step in server.steps(fifth)] == [1, 2, 3, 4, 5]
    assert server.cli("verify", "--all").returncode == 0

    other.post("/v1/imports", (directory / "second.jsonl").read_bytes(), 201)
    other.post("/v1/imports", export_of(server, fifth), 201)
    assert other.replay(fifth)["replay"]["verdict"] == "identical"
    assert answer(follow_up(other, runs["second"])) == [1, 2, 3]


def test_its_text_without_spaces_is_indexed_anew(serve, tmp_path):
    (path,) = unpack("database-1", tmp_path).glob("data/*.db")
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript(
            "UPDATE run_search SET request = '旧的订单' WHERE rowid = 1;"
            "INSERT INTO findings (id, project, run, author, at, text) "
            "SELECT 'f', project, id, 'admin', 1, '重复扣费了' FROM runs WHERE number = 1"
        )
    server = serve()
    assert len(server.items(f"/v1/runs?search={quote('订单')}")) == 1
    assert len(server.items(f"/v1/findings?search={quote('扣费')}")) == 1


def test_its_failed_runs_are_retried(released, tools):
    server, runs, old_keys = released
    body = {"runs": [runs["typo"]["id"], runs["busy"]["id"]]}
    assert fates(server.post("/v1/retries?dry_run=true", body)) == (1, 0, 1)
    batch = settled(server, server.post("/v1/retries", body, 201))
    assert counts(batch) == {"failed": 1, "waiting": 1} and batch["failed_as_before"] == 1
    typo, busy = ({"id": item["retry"]} for item in server.items(f"/v1/retries/{batch['id']}/runs"))
    assert server.calls(typo)[0]["source"] == "journal"
    doubt = server.wait(busy)
    assert doubt["waiting"]["earlier"]["key"] == old_keys[60]
    assert answer(server.decide(doubt, "did_not_happen")) and charged(tools) == [60]
    assert server.wait(runs["busy"])["resolved_by"] == busy["id"]
