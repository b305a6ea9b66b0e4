"""A data directory knows its own parts, and a server that misses one changes nothing."""

import json
import os
import shutil

import pytest

from tests.support.directory import contents, try_start, writing
from tests.support.durability import answer, charged
from tests.support.exports import export_of
from tests.support.files import artifacts, content, digest
from tests.support.rows import sql
from tests.support.server import KEY, clean_environment

NO_VARIABLE = {"REPRISE_API_KEY": None}
FILE = f"blobs/{digest(b'own')}"
HARMS = ["remove", "empty", "cut", "swap"]
# For each harm, words of the refusal, or None if the server works.
EXPECTED = {
    "reprise.db": ["is missing", "is empty", "cut short", "another data directory"],
    "signing.key": ["is missing", "is empty", "cut short", "is not the key"],
    "admin.key": ["is missing", "is empty", "cut short", "not this directory's"],
    "last-commit": [None, None, None, "another data directory"],
    "reserve": [None, None, None, None],
    "blobs": ["is missing", "has none of the files", None, "another data directory"],
    "blobs/identity": [None, None, None, "another data directory"],
    FILE: [None, None, None, None],
}
AFTER_A_CRASH = {
    "reprise.db": ["is missing", "is empty", "cut short", "do not belong together"],
    "reprise.db-wal": ["but once had", "but once had", "but once had", "do not belong together"],
    "reprise.db-shm": [None, None, None, None],
}


def filled(serve, tmp_path, text):
    """A server that reads admin.key, with a run that has ended and one that waits after a write."""
    data = tmp_path / f"server{len(list(tmp_path.glob('server?')))}/data"
    data.mkdir(parents=True)
    (data / "admin.key").write_text(KEY if text == "own" else text)
    server = serve(env=NO_VARIABLE if text == "own" else None)
    server.script(writing(text))
    code = "receipt = charge(1)['receipt']\nask_user('Go?')\nfinal_answer(receipt)"
    return server, server.script(code, tools=["charge", "ask_user"])


def harm(path, how, foreign):
    if path.is_dir() and how == "cut":
        files = sorted(each for each in path.iterdir() if each.is_file())
        files[0].unlink()
    elif path.is_dir():
        shutil.rmtree(path)
        if how != "remove":
            shutil.copytree(foreign, path) if how == "swap" else path.mkdir()
    elif how == "remove":
        path.unlink()
    elif how == "swap":
        shutil.copy(foreign, path)
    else:
        os.truncate(path, path.stat().st_size // 2 if how == "cut" else 0)


def put_back(path, saved):
    if saved.is_dir():
        shutil.rmtree(path, ignore_errors=True)
        shutil.copytree(saved, path)
    else:
        shutil.copy(saved, path)


@pytest.mark.parametrize("ending", ["stop", "kill"])
@pytest.mark.normal_build
def test_each_file_is_removed_emptied_cut_and_swapped(serve, tools, tmp_path, ending):
    (server, waiting), (other, _) = filled(serve, tmp_path, "own"), filled(serve, tmp_path, "other")
    runs = server.items("/v1/runs")
    getattr(server, ending)()
    getattr(other, ending)()
    saved = shutil.copytree(server.data, tmp_path / "saved")
    known = {name.split("/")[0] for name in EXPECTED | (AFTER_A_CRASH if ending == "kill" else {})}
    assert set(os.listdir(saved)) == known
    server.args = ["--paused"]
    server.config["sandbox"] = {"warm_workers": 0}

    for name, outcomes in (EXPECTED if ending == "stop" else AFTER_A_CRASH).items():
        foreign = other.data / name.replace(digest(b"own"), digest(b"other"))
        for how, words in zip(HARMS, outcomes, strict=True):
            put_back(server.data, saved)
            harm(server.data / name, how, foreign)
            before = contents(server.data)
            refusal = try_start(server)
            if words:
                assert refusal and words in refusal, (name, how, refusal)
                assert name.split("/")[0] in refusal and "Nothing was changed" in refusal
                assert contents(server.data) == before, (name, how)
            else:
                assert refusal is None, (name, how)
                assert server.items("/v1/runs") == runs
                server.stop()
            put_back(server.data / name, saved / name)
            checked = server.cli("check", "--data", server.data)
            assert "Runs: 2, files: 1. No damage" in checked.stdout, (name, how, checked.stderr)

    server.args = []
    server.start()
    assert answer(server.decide(waiting, "answer", answer="yes")) == 1
    assert [content(server, each) for each in artifacts(server, runs[1])] == [b"own"]
    assert charged(tools) == [1, 1]


def test_a_backups_database_is_not_mixed_with_a_log_and_marks_its_runs(server, tmp_path):
    server.script("1")
    assert server.cli("backup", "--data", server.data, tmp_path / "copy").returncode == 0
    server.script("2")
    server.kill()
    shutil.copy(tmp_path / "copy/reprise.db", server.data)
    assert "move the log away" in try_start(server)
    assert "move the log away" in server.cli("doctor", "--data", server.data).stdout
    (server.data / "reprise.db-wal").unlink()
    assert server.start().get("/v1/restored")["runs"] == 1
    server.stop()
    assert try_start(server) is None


def test_a_command_with_a_server_of_its_own_makes_no_new_database(server):
    server.script(writing("a"))
    server.stop()
    (server.data / "reprise.db").unlink()
    listed = server.cli("list", "--data", server.data, env=clean_environment())
    assert listed.returncode == 2 and "reprise.db is missing" in listed.stderr
    assert not (server.data / "reprise.db").exists()


def test_a_replaced_key_vouches_for_good_seals_alone(serve):
    server, other = serve(), serve()
    good, forged = server.script("1"), server.script("2")
    imported = server.post("/v1/imports", export_of(other, other.script("3")), 201)
    replace = ("key", "replace", "signing", "--data", server.data)
    assert "another server is using" in server.cli(*replace).stderr

    def verification(run):
        return server.get(f"/v1/runs/{run['id']}/verification")

    (former,) = verification(good)["signers"]
    server.stop()
    copy_seal = (
        "UPDATE seals SET signature = (SELECT signature FROM seals WHERE run = ?) WHERE run = ?"
    )
    sql(server, copy_seal, good["id"], forged["id"])
    old_key = (server.data / "signing.key").read_bytes()
    replaced = server.cli(*replace)
    assert replaced.returncode == 1 and "old seal is bad: 1" in replaced.stderr
    assert f"Former public key: {former}" in replaced.stdout and "again: 2." in replaced.stdout
    (kept,) = server.data.glob("signing.key.*")
    assert kept.read_bytes() == old_key

    # As if it had been killed before the file was in place.
    kept.rename(server.data / "signing.key")
    assert "is not the key" in try_start(server)
    assert "again: 2." in server.cli(*replace).stdout
    server.start()
    (current,) = verification(server.script("4"))["signers"]
    assert [verification(run)["valid"] for run in (good, imported, forged)] == [True, True, False]
    assert {former, current} < set(verification(good)["signers"])
    export = export_of(server, good)
    assert json.loads(export.splitlines()[-1])["seals"][0]["public_key"] == current
    assert other.post("/v1/imports", export, 201)["imported"]["signer"] == current
