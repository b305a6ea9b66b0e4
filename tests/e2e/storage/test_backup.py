import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support.access import member, refusal
from tests.support.durability import Gate, answer, charged, failure, keys
from tests.support.files import artifacts, content, upload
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
    (tmp_path / "copy").rename(server.data)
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


def test_a_backup_overwrites_nothing_and_leaves_no_part(server, tmp_path):
    (tmp_path / "out/full").mkdir(parents=True)
    (tmp_path / "out/full/precious").touch()
    refused = server.cli("backup", "--data", server.data, tmp_path / "out/full")
    assert refused.returncode == 2
    assert "empty directory" in refused.stderr
    assert server.cli("backup", "--data", tmp_path / "none", tmp_path / "out/new").returncode == 2
    assert sorted(path.name for path in (tmp_path / "out").rglob("*")) == ["full", "precious"]


def test_a_missing_file_is_reported(server, tmp_path):
    (server.data / "blobs" / upload(server, "a", b"lost")["file"]).unlink()
    taken = server.cli("backup", "--data", server.data, tmp_path / "copy")
    assert taken.returncode == 1
    assert "missing" in taken.stderr


def restore(server, copy, *args):
    server.stop()
    shutil.rmtree(server.data)
    copy.rename(server.data)
    server.args = list(args)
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
    assert server.cli("backup", "--data", server.data, tmp_path / "copy").returncode == 0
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
    shutil.copytree(server.data, tmp_path / "snapshot")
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
