"""Files that a run makes."""

import hashlib
import json
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

import pytest

from tests.e2e.server.sandbox.test_sandbox import FORGE
from tests.support import files
from tests.support.blobs import stored_blobs
from tests.support.durability import UNRECORDED, answer, crash, failure
from tests.support.files import artifacts, content, digest
from tests.support.services import block

box, plain = files.box, files.plain

WRITE = """
import os
def write(path, text="x"):
    with open(os.path.join(b"/outputs", os.fsencode(path)), "w") as file:
        file.write(text)
"""


def listing(server, run):
    return [(item["step"], item["path"]) for item in artifacts(server, run)]


def skipped(step):
    return {entry["path"]: entry["reason"] for entry in step["skipped_outputs"]}


def test_new_and_changed_files_are_captured(box):
    run = box.script(
        WRITE + "os.mkdir('/outputs/d'); write('d/b', 'one'); write('a', '')",
        "write('d/b', 'two')",
        "write('d/b', 'two'); open('/workspace/scratch', 'w').write('x')",
        "os.rename('/outputs/a', '/outputs/c')",
        "left_open = open('/outputs/z', 'w'); left_open.write('last'); final_answer(1)",
    )
    found = artifacts(box, run)
    assert [(item["step"], item["path"], content(box, item)) for item in found] == [
        (1, "a", b""),
        (1, "d/b", b"one"),
        (2, "d/b", b"two"),
        (4, "c", b""),
        (5, "z", b"last"),
    ]
    assert found[2] == {
        "id": found[2]["id"],
        "run": run["id"],
        "step": 2,
        "path": "d/b",
        "digest": digest(b"two"),
        "size": 3,
        "status": "pending",
        "promoted_by": None,
        "promoted_at": None,
    }
    assert [item for step in box.steps(run) for item in step["artifacts"]] == found
    assert box.items(f"/v1/runs/{run['id']}/artifacts?limit=2") == found
    assert box.replay(run)["replay"]["verdict"] == "identical"


def test_a_step_that_raises_keeps_its_files(plain):
    run = plain.script(WRITE + "write('partial'); 1 / 0")
    assert (failure(run), listing(plain, run)) == ("exception", [(1, "partial")])


def test_only_regular_files_with_plain_names_are_taken(box):
    odd = """
os.symlink("/etc/passwd", "/outputs/link"); os.symlink("..", "/outputs/up")
os.symlink("/dev/zero", "/outputs/device"); os.mkfifo("/outputs/pipe")
write(b"latin\\xe9"); write("two\\nlines"); write("locked"); os.chmod("/outputs/locked", 0)
write("sparse"); os.truncate("/outputs/sparse", 1 << 40); write("good")
os.makedirs("/outputs/" + "d/" * 600)
"""
    run = box.script(WRITE + odd, "1")
    first, second = box.steps(run)
    assert listing(box, run) == [(1, "good")]
    assert skipped(first) == {
        **dict.fromkeys(["link", "up", "device", "pipe"], "not_a_file"),
        **dict.fromkeys(["latin\ufffd", "two\nlines"], "bad_name"),
        "d/" * 65 + "d": "bad_name",
        "locked": "unreadable",
        "sparse": "too_large",
    }
    assert skipped(second) == {}


def test_limits_are_reported_to_the_model(server, model):
    links = "write('a', 'x' * 600_000); os.link('/outputs/a', '/outputs/b')"
    many = "for i in range(1001): write(f'n{i:04}', '')"
    task = model.task(block(WRITE + links), block(many), block("final_answer(1)"))
    run = server.run(task=task, agent={"policy": {"workspace_mb": 1}})
    first, second, _ = server.steps(run)
    assert (len(first["artifacts"]), skipped(first)) == (1, {"b": "too_large"})
    assert (len(second["artifacts"]), skipped(second)) == (1000, {"n1000": "too_many"})
    assert '"b": too_large' in first["observation"]


def test_a_run_has_a_limit_too(plain):
    steps = [WRITE + f"write('a', chr({65 + i}) * (1 << 20))" for i in range(17)]
    run = plain.script(*steps, policy={"workspace_mb": 1})
    assert len(artifacts(plain, run)) == 16
    assert skipped(plain.steps(run)[-1]) == {"a": "too_large"}


@pytest.mark.parametrize(
    "frame",
    [{"type": "piece"}, {"type": "file", "size": -1}, {"type": "skipped"}, {"type": "sealed"}],
    ids=lambda frame: frame["type"],
)
def test_a_forged_frame_ends_the_step(plain, frame):
    run = plain.script(FORGE + f"forge({json.dumps(frame).encode()})")
    assert (failure(run), artifacts(plain, run)) == ("worker_protocol", [])


def test_a_worker_cannot_claim_a_blob(plain):
    claim = {"path": "stolen", "digest": files.upload(plain, "", b"secret")["file"], "size": 6}
    done = {"type": "done", "step": 1, "final": True, "result": 7, "artifacts": [claim]}
    run = plain.script(FORGE + f"forge({json.dumps(done).encode()})")
    assert (answer(run), artifacts(plain, run)) == (7, [])


def test_a_replay_compares_artifacts_and_a_rebuild_keeps_the_record(plain):
    run = plain.script(WRITE + f"write('noise', {UNRECORDED})", "1")
    difference = plain.replay(run)["replay"]["first_difference"]
    assert (difference["step"], difference["field"]) == (1, "artifacts")
    blobs = stored_blobs(plain)
    fork = plain.fork(run, from_step=2)
    assert [item["digest"] for item in artifacts(plain, fork)] == [
        difference["recorded"][0]["digest"]
    ]
    assert stored_blobs(plain) == blobs


def test_a_download_cannot_run_in_our_origin(plain):
    name = 'é"; x=<b>.html'
    (page,) = artifacts(plain, plain.script(WRITE + f"write({name!r}, '<script>1</script>')"))
    path = f"/v1/artifacts/{page['id']}/content"
    headers = plain.request("GET", path).headers
    assert headers["Content-Type"] == "application/octet-stream"
    assert headers["X-Content-Type-Options"] == "nosniff"
    assert "sandbox" in headers["Content-Security-Policy"]
    exact = re.escape(quote(name, safe=""))
    assert re.fullmatch(
        rf"attachment; filename=\"[\w.]+\"; filename\*=UTF-8''{exact}",
        headers["Content-Disposition"],
    )
    assert plain.request("GET", path, key=None).status == 401


def test_promotion_is_recorded_once_and_lasts(server):
    run = server.script(WRITE + "write('a'); write('b')")
    events = server.events(run)
    first, second = artifacts(server, run)
    promoted = server.post(f"/v1/artifacts/{first['id']}/promote")
    assert (promoted["status"], promoted["promoted_by"]) == ("promoted", run["author"])
    assert promoted["promoted_at"] >= run["finished_at"]
    crash(server)
    assert server.post(f"/v1/artifacts/{first['id']}/promote") == promoted
    assert server.get(f"/v1/artifacts/{first['id']}") == promoted
    assert server.steps(run)[0]["artifacts"] == [promoted, second]
    assert server.events(run) == events
    stem = first["id"].removesuffix("_1_1")
    for unknown in ("x", stem, stem + "_1_3", stem + "_2_1", stem + "_01_1", stem + "_" + "9" * 15):
        assert server.post(f"/v1/artifacts/{unknown}/promote", None, 404)["code"] == "not_found"


def test_the_command_line(plain, tmp_path):
    run = plain.script(WRITE + "write('report\\u202e.txt', 'text')")
    (made,) = json.loads(plain.cli("artifacts", run["id"], "--json").stdout)
    table = plain.cli("artifacts", run["id"]).stdout
    assert made["id"] in table
    assert "\u202e" not in table
    assert plain.cli("download", made["id"]).stdout == "text"
    assert plain.cli("download", "../runs").returncode == 2
    (tmp_path / "read.py").write_text("open('/inputs/report\\u202e.txt').read()")
    use = ["run", "--script", tmp_path / "read.py", "--artifact", made["id"]]
    assert "promote it first" in plain.cli(*use).stderr
    assert "promoted" in plain.cli("promote", made["id"]).stdout
    assert plain.cli(*use).stdout == "text\n"


@pytest.mark.normal_build
def test_100_mib_pass_in_bounded_memory(serve, backend, tmp_path):
    server = serve(sandbox=backend)
    given, copy, script = tmp_path / "big", tmp_path / "copy", tmp_path / "copy.py"
    piece, expected = random.Random(2).randbytes(1 << 20), hashlib.sha256(b"!")
    with given.open("wb") as file:
        for number in range(100):
            file.write(data := bytes([number]) + piece[1:])
            expected.update(data)
    script.write_text(
        "import shutil\n"
        "with open('/outputs/copy', 'wb') as out:\n"
        "    out.write(b'!'); shutil.copyfileobj(open('/inputs/big', 'rb'), out)"
    )

    def round_trip():
        result = server.cli("run", "--script", script, "--input", given, "--json")
        assert result.returncode == 0, result.stderr
        (made,) = artifacts(server, json.loads(result.stdout))
        assert server.cli("download", made["id"], "--output", copy).returncode == 0
        return made

    answered = 0
    with ThreadPoolExecutor() as pool:
        work = pool.submit(round_trip)
        while not work.done():
            runs = server.get("/v1/runs")["data"]
            answered += any(run["status"] == "running" for run in runs)
            time.sleep(0.02)
    assert work.result()["digest"] == digest(copy.read_bytes()) == expected.hexdigest()
    assert answered > 0
    process = Path(f"/proc/{server.process.pid}")
    if "libasan" not in (process / "maps").read_text():
        peak = re.search(r"VmHWM:\s*(\d+) kB", (process / "status").read_text())
        assert int(peak[1]) < 100 * 1024
    for large in (given, copy, *(server.data / "blobs").glob("?" * 64)):
        large.unlink()
