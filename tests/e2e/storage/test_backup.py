import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support.access import member, refusal
from tests.support.backups import back_up, put_back, snapshot
from tests.support.directory import contents, try_start, writing
from tests.support.durability import Gate, answer, charged, failure, keys
from tests.support.files import artifacts, content, digest, upload
from tests.support.rows import sql
from tests.support.server import eventually
from tests.support.services import block

STEP = """
receipt = charge(cents=1)
open('/outputs/out.txt', 'w').write(open('/inputs/in.txt').read() + '!')
final_answer(receipt)
"""


def test_a_backup_under_load_restores_verifies_and_replays(serve, tools, tmp_path):
    server, done, finished = serve(), threading.Event(), []

    def load(name):
        while not done.is_set():
            text = f"{name} {len(finished)}".encode()
            inputs = [upload(server, "in.txt", text)]
            run = server.run(script=[STEP], inputs=inputs, agent={"tools": ["charge"]})
            assert run["status"] == "succeeded"
            finished.append((run, text + b"!"))

    with ThreadPoolExecutor() as pool:
        loads = [pool.submit(load, name) for name in "abc"]
        try:
            eventually(lambda: len(finished) >= 4 or any(each.done() for each in loads))
            promised = finished[:4]
            taken = server.cli("backup", "--data", server.data, f"{tmp_path}/copy/")
        finally:
            done.set()
    for each in loads:
        each.result()
    assert taken.returncode == 0, taken.stderr
    assert (tmp_path / "copy/signing.key").read_bytes() == (
        server.data / "signing.key"
    ).read_bytes()
    assert not any(path.stat().st_mode & 0o077 for path in (tmp_path / "copy").rglob("*"))

    server.stop()
    shutil.rmtree(server.data)
    restored = server.cli("restore", tmp_path / "copy", "--data", server.data)
    assert restored.returncode == 0, restored.stderr
    charges = len(tools.received("charge"))
    server.args = ["--paused"]
    server.start()
    for run in server.items("/v1/runs"):
        assert server.cancel(run)["status"] in ("succeeded", "cancelled")
    server.stop()
    server.args = []
    server.start()
    verified = server.cli("verify", "--all")
    assert verified.returncode == 0, verified.stdout
    for run, output in promised:
        assert content(server, artifacts(server, run)[0]) == output
        assert server.replay(run)["replay"]["verdict"] == "identical"
    assert len(tools.received("charge")) == charges


def test_a_backup_overwrites_nothing_and_leaves_no_part(server, serve, tmp_path):
    (tmp_path / "out/full").mkdir(parents=True)
    (tmp_path / "out/full/precious").touch()
    refused = server.cli("backup", "--data", server.data, tmp_path / "out/full")
    assert refused.returncode == 2
    assert "empty directory" in refused.stderr
    assert server.cli("backup", "--data", tmp_path / "none", tmp_path / "out/new").returncode == 2
    assert sorted(path.name for path in (tmp_path / "out").rglob("*")) == ["full", "precious"]

    other = serve()
    other.stop()
    for name, source in ("foreign", other), ("added", server), ("served", server):
        assert server.cli("backup", "--data", source.data, tmp_path / name).returncode == 0
    (tmp_path / "added/config.json").touch()
    sql(tmp_path / "served/reprise.db", "DELETE FROM meta WHERE name = 'backup'")
    for target, words in (
        (tmp_path / "foreign", "another directory's"),
        (tmp_path / "added", "it holds config.json"),
        (tmp_path / "served", "has been served"),
        (other.data, "but it holds"),
    ):
        before = contents(target)
        refused = server.cli("backup", "--data", server.data, target)
        assert refused.returncode == 2 and words in refused.stderr
        refused = server.cli("restore", tmp_path / "added", "--data", target)
        assert refused.returncode == 2 and "overwrites nothing" in refused.stderr
        assert contents(target) == before


def test_a_missing_file_is_reported(server, tmp_path):
    (server.data / "blobs" / upload(server, "a", b"lost")["file"]).unlink()
    taken = server.cli("backup", "--data", server.data, tmp_path / "copy")
    assert taken.returncode == 1
    assert "missing" in taken.stderr


def test_a_backup_adds_to_an_earlier_one_and_never_trades_it_for_damage(server, tmp_path):
    hourly, monday = tmp_path / "out/hourly", tmp_path / "out/monday"
    hourly.parent.mkdir()

    def back_up(target, *args, status=0):
        done = server.cli("backup", "--data", server.data, target, *args)
        assert done.returncode == status, done.stderr
        return done

    def inode(directory, text):
        return (directory / "blobs" / digest(text)).stat().st_ino

    first, doomed = server.script(writing("first")), server.script(writing("doomed"))
    assert "Files copied anew: 2." in back_up(hourly).stdout
    before = inode(hourly, b"first")
    second = server.script(writing("second"))
    assert server.request("DELETE", f"/v1/runs/{doomed['id']}").status == 200
    assert "Files copied anew: 1.\nRuns: 2, files: 2. No damage" in back_up(hourly).stdout
    assert "Files copied anew: 0." in back_up(monday, "--base", hourly).stdout
    assert inode(hourly, b"first") == inode(monday, b"first") == before
    assert inode(server.data, b"first") != before
    assert not (hourly / "blobs" / digest(b"doomed")).exists()
    assert sorted(os.listdir(hourly.parent)) == ["hourly", "monday"]

    third = server.script(writing("third"))
    (server.data / "blobs" / digest(b"third")).write_text("THIRD")
    (server.data / "blobs" / digest(b"second")).unlink()
    sql(server, "UPDATE events SET at = 0 WHERE run = ?", first["id"])
    good = contents(hourly)
    for _ in range(2):
        hurt = back_up(hourly, status=1).stderr
        assert all(f"{run['id']}: HURT" in hurt for run in (first, second, third))
        (kept,) = hourly.parent.glob("hourly.*")
        assert contents(kept) == good
    assert (hourly / "blobs" / digest(b"second")).read_text() == "second"

    target = tmp_path / "restored"
    refused = server.cli("restore", hourly, "--data", target)
    assert refused.returncode == 2 and "runs hurt: 2." in refused.stdout
    assert os.listdir(target) == []
    assert server.cli("restore", hourly, "--data", target, "--accept-loss").returncode == 1
    assert "Runs: 3," in server.cli("check", "--data", target).stdout

    assert server.cli("restore", kept, "--data", tmp_path / "older").returncode == 0
    assert "is kept as" in server.cli("backup", "--data", tmp_path / "older", hourly).stdout


def test_a_restore_that_was_interrupted_is_not_served_and_can_be_repeated(server, tmp_path):
    server.script(writing("kept"))
    assert server.cli("backup", "--data", server.data, tmp_path / "copy").returncode == 0
    server.stop()
    shutil.rmtree(server.data)
    draft = shutil.copytree(tmp_path / "copy", server.data / "restore.partial")
    (draft / "moving").touch()
    (draft / "blobs").rename(server.data / "blobs")
    assert "run `reprise restore` again" in try_start(server)
    assert server.cli("restore", tmp_path / "copy", "--data", server.data).returncode == 0
    assert not draft.exists()
    assert "1 of 1 runs are valid" in server.start().cli("verify", "--all").stderr


def restore(server, copy, *args):
    put_back(server, copy)
    server.args = list(args) or server.args
    server.start()
    server.args = []


def cause(run):
    assert run["status"] == "waiting", run
    return run["waiting"]["cause"]


def test_restored_runs_ask_before_they_write_until_the_mark_is_cleared(serve, tools, tmp_path):
    server = serve()
    code = "ask_user('Go?')\nfinal_answer([charge({0})['receipt'], charge({0} + 1)['receipt']])"
    gone_on, idle = (server.script(code.format(n), tools=["charge", "ask_user"]) for n in (10, 20))
    ended = server.script("final_answer(charge(30)['receipt'])", tools=["charge"])
    back_up(server, tmp_path / "copy")
    assert answer(server.decide(gone_on, "answer", answer="yes")) == [2, 3]
    assert server.get("/v1/restored") == {"runs": 0, "unfinished": 0}
    assert "restored from a backup" not in server.log

    restore(server, tmp_path / "copy")
    assert "restored from a backup; runs: 3, unfinished: 2" in server.log
    run = server.decide(gone_on, "answer", answer="yes")
    assert cause(run) == "restored"
    assert keys(tools, "charge")[1].startswith(run["id"].replace("run_", "eff_"))
    run = server.decide(run, "happened", result={"receipt": 2})
    assert answer(server.decide(run, "happened", result={"receipt": 3})) == [2, 3]
    assert answer(server.fork(ended)) == 1
    fork = server.fork(ended, code="final_answer(charge(31)['receipt'])", writes="live")
    idle = server.decide(idle, "answer", answer="yes")
    assert cause(fork) == cause(idle) == "restored"
    assert cause(server.decide(idle, "did_not_happen")) == "restored"
    assert answer(server.script("final_answer(charge(40)['receipt'])", tools=["charge"])) == 5
    assert charged(tools) == [30, 10, 11, 20, 40]

    server.stop()
    server.start()
    assert "Restored runs: 3, unfinished: 1." in server.cli("restored").stdout
    assert b"reprise_restored_runs 3" in server.request("GET", "/metrics").body
    owner = member(server, "default")
    assert refusal(owner.request("DELETE", "/v1/restored")) == (403, "forbidden")
    assert "is cleared" in server.cli("restored", "--clear").stdout
    assert "admin cleared the mark of the restored runs: 3" in server.log
    eventually(lambda: all(server.wait(each)["status"] == "succeeded" for each in (idle, fork)))
    assert sorted(charged(tools)[5:]) == [21, 31]
    server.stop()
    server.start()
    assert "No run is marked" in server.cli("restored").stdout


def test_any_copy_can_be_marked_and_the_mark_binds_descendants(serve, model, tools, tmp_path):
    server = serve()
    manager = {"tools": ["charge", "ask_user"], "agents": [{"name": "clerk", "tools": ["charge"]}]}
    paying = model.task(block("final_answer(charge(1)['receipt'])"))
    parent = server.script(f"ask_user('Go?')\nfinal_answer(clerk('{paying}'))", **manager)
    later = block("final_answer(charge(2)['receipt'])")
    finished = server.run(task=model.task(block("final_answer(0)"), later), agent=manager)
    cut_short = server.run(task=model.task(block("ask_user('Go?')"), later), agent=manager)
    tools.handlers["upsert"] = gate = Gate()
    resending = server.submit(script=["upsert(key=1)"], agent={"tools": ["upsert"]})
    gate.wait()
    server.kill()
    gate.open()
    snapshot(server, tmp_path / "snapshot")
    restore(server, tmp_path / "snapshot", "--restored")

    resending = server.wait(resending)
    assert cause(resending) == "unknown_outcome" and len(tools.received("upsert")) == 1
    assert failure(server.decide(resending, "fail")) == "effect_in_doubt"
    decision = {"id": parent["waiting"]["id"], "decision": "answer", "answer": "yes"}
    server.post(f"/v1/runs/{parent['id']}/decisions", decision)
    child = eventually(lambda: server.items("/v1/runs?kind=child&status=waiting"))[0]
    assert cause(child) == "restored"
    server.decide(child, "happened", result={"receipt": 7})
    assert answer(server.wait(parent)) == 7

    def follow(run):
        return server.wait(server.post(f"/v1/runs/{run['id']}/follow_up", {"task": "Pay"}, 201))

    assert cause(follow(server.cancel(cut_short))) == "restored" and charged(tools) == []
    assert answer(follow(finished)) == 1
