"""Files that a run is given."""

import json
import os
import random
import subprocess

import pytest

from tests.support import files
from tests.support.blobs import change_blob
from tests.support.durability import Gate, answer, crash, failure
from tests.support.files import artifacts, content, digest, upload
from tests.support.sandbox import until_forked
from tests.support.server import Server
from tests.support.services import block

box, plain = files.box, files.plain

TREE = """
import hashlib, pathlib
{str(p): hashlib.sha256(p.read_bytes()).hexdigest()
 for p in pathlib.Path("/inputs").rglob("*") if p.is_file()}
"""
TAMPER = """
import ctypes, mmap, os, subprocess
path, parent = "/inputs/d/a.txt", os.getppid()
def chmod_then(action):
    for target in ("/inputs", "/inputs/d", path):
        os.chmod(target, 0o777)
    action()
def native(name, *arguments):
    if getattr(ctypes.CDLL(None), name)(*arguments) < 0:
        raise OSError
reading = os.open(path, os.O_RDONLY)
how = (ctypes.c_uint64 * 3)(os.O_TRUNC)
attempts = {
    "write": lambda: open(path, "w"),
    "append": lambda: open(path, "a"),
    "truncate": lambda: os.truncate(path, 0),
    "truncating open": lambda: os.open(path, os.O_RDONLY | os.O_TRUNC),
    "truncate(2)": lambda: native("truncate", path.encode(), 0),
    "open with no access": lambda: os.open(path, os.O_ACCMODE | os.O_TRUNC),
    "openat2": lambda: native("syscall", 437, -1, path.encode(), how, ctypes.c_size_t(24)),
    "map": lambda: mmap.mmap(reading, 0),
    "unlink": lambda: os.unlink(path),
    "rename": lambda: os.rename(path, "/inputs/d/b.txt"),
    "rename the folder": lambda: os.rename("/inputs/d", "/inputs/e"),
    "rename the root": lambda: os.rename("/inputs", "/old"),
    "create": lambda: open("/inputs/new", "w"),
    "mkdir": lambda: os.mkdir("/inputs/new"),
    "link": lambda: os.link(path, "/workspace/hard"),
    "symlink": lambda: (os.symlink(path, "soft"), open("soft", "w")),
    "own descriptor": lambda: open(f"/proc/self/fd/{reading}", "w"),
    "supervisor's root": lambda: open(f"/proc/{parent}/root{path}", "w"),
    "supervisor's memory": lambda: open(f"/proc/{parent}/mem", "r+b"),
    "child": lambda: subprocess.check_call(["sh", "-c", f"echo x > {path}"]),
}
worked = []
for name, attempt in attempts.items():
    try:
        chmod_then(attempt)
        worked.append(name)
    except (OSError, subprocess.CalledProcessError):
        pass
# The rest of the sandbox is as writable as ever.
os.makedirs("x/y"); open("x/f", "w").close(); os.rename("x/f", "x/y/f"); os.truncate("x/y/f", 1)
for other in ("/tmp/f", "/dev/shm/f", "/outputs/f", "/dev/null"):
    open(other, "w").close()
[worked, open(path).read()]
"""


def refusal(server, inputs, status=400, **body):
    problem = server.post("/v1/runs", {"script": ["1"], "inputs": inputs, **body}, status)
    return problem["code"], problem["field"]


def test_files_arrive_unchanged(box):
    given = {
        "sales.csv": b"\xef\xbb\xbfa;b\r\n1,5;\xe9\r\n",
        "empty": b"",
        "deep/er/größe 1.bin": random.Random(1).randbytes(2_000_001),
        "deep/-\"'\\$(x)": b"\0",
    }
    run = box.run(script=[TREE], inputs=[upload(box, *item) for item in given.items()])
    assert answer(run) == {f"/inputs/{path}": digest(data) for path, data in given.items()}
    assert run["inputs"] == [
        {"path": path, "digest": digest(data), "size": len(data)} for path, data in given.items()
    ]
    assert answer(box.script(TREE)) == {}


@pytest.mark.parametrize("fresh", [True, False], ids=["fresh", "forked"])
def test_code_cannot_change_inputs(box, backend, fresh):
    if not fresh:
        if backend["backend"] != "bubblewrap":
            pytest.skip("only bubblewrap forks")
        until_forked(box)
    inputs, agent = [upload(box, "d/a.txt", b"original")], {"policy": {"fresh_interpreter": fresh}}
    run = box.run(script=[TAMPER], inputs=inputs, agent=agent)
    if run["sandbox"]["limits"]["inputs"] == "none":
        pytest.skip("this kernel cannot enforce it, and the run says so")
    assert answer(run) == [[], "original"]


def test_nor_with_the_landlock_of_linux_6_1(box, backend):
    """A run with no inputs has not restricted itself, so its code can, as an old kernel would."""
    if backend["backend"] == "kubernetes":
        pytest.skip("in a pod, a run with no inputs has restricted itself too")
    if backend["backend"] == "bubblewrap":
        until_forked(box)
    prepare = """
import os
from _reprise import landlock
os.chmod("/inputs", 0o755)
os.mkdir("/inputs/d")
with open("/inputs/d/a.txt", "w") as file:
    file.write("original")
assert landlock.restrict(newest_version=2), "no Landlock"
"""
    run = box.script(prepare, TAMPER)
    if run["error"] and "no Landlock" in run["error"]["message"]:
        given = box.run(script=["1"], inputs=[upload(box, "a", b"")])
        assert given["sandbox"]["limits"]["inputs"] == "none"
        pytest.skip("this kernel has no Landlock")
    assert answer(run) == [[], "original"]


@pytest.mark.parametrize(
    "path",
    [
        "",
        "/etc/x",
        "../x",
        "a/../b",
        "a/./b",
        "a//b",
        "a/",
        ".",
        "a\x00b",
        "a\nb",
        "x" * 256,
        7,
        "x/" * 512 + "x",
    ],
    ids=lambda path: repr(path)[:12],
)
def test_a_bad_path_is_refused(plain, path):
    assert refusal(plain, [upload(plain, path, b"x")]) == ("invalid_field", "inputs[0].path")


@pytest.mark.parametrize("paths", [("a", "a"), ("a", "a/b/c"), ("a/b/c", "a/b")])
def test_paths_may_not_clash(plain, paths):
    inputs = [upload(plain, path, b"x") for path in paths]
    assert refusal(plain, inputs) == ("invalid_field", "inputs[1].path")


def test_a_bad_entry_is_refused(plain):
    good = upload(plain, "a", b"x")
    assert refusal(plain, {}) == ("invalid_field", "inputs")
    for entry, expected in [
        ("a", ("invalid_field", "inputs[0]")),
        ({"path": "a"}, ("invalid_field", "inputs[0]")),
        (good | {"corpus": "c"}, ("invalid_field", "inputs[0]")),
        ({"file": good["file"]}, ("missing_field", "inputs[0].path")),
        (good | {"mode": 1}, ("unknown_field", "inputs[0].mode")),
        (good | {"file": "../reprise.db"}, ("unknown_file", "inputs[0].file")),
        ({"path": "a", "artifact": "art_1"}, ("unknown_artifact", "inputs[0].artifact")),
        ({"corpus": "/etc"}, ("unknown_corpus", "inputs[0].corpus")),
    ]:
        assert refusal(plain, [entry]) == expected


def test_limits(plain):
    entry = upload(plain, "a", bytes(600_000))
    small = {"policy": {"workspace_mb": 1}}
    two = [entry, entry | {"path": "b"}]
    assert refusal(plain, two, 413, agent=small) == ("too_large", "inputs")
    parent = plain.run(script=["1"], inputs=two)
    assert plain.post(f"/v1/runs/{parent['id']}/fork", {"agent": small}, 413)["code"] == "too_large"
    assert answer(plain.run(script=["1"], inputs=[entry], agent=small)) == 1
    many = [entry | {"path": str(i)} for i in range(10_001)]
    assert refusal(plain, many, 413) == ("too_large", "inputs")


def test_only_a_promoted_artifact_is_an_input(plain):
    (made,) = artifacts(plain, plain.script("open('/outputs/r', 'w').write('reviewed')"))
    by_id, by_digest = {"path": "r", "artifact": made["id"]}, {"path": "r", "file": made["digest"]}
    assert refusal(plain, [by_id]) == ("artifact_not_promoted", "inputs[0].artifact")
    assert refusal(plain, [by_digest]) == ("unknown_file", "inputs[0].file")
    plain.post(f"/v1/artifacts/{made['id']}/promote")
    assert answer(plain.run(script=["open('/inputs/r').read()"], inputs=[by_id])) == "reviewed"


def test_a_damaged_input_never_reaches_code(plain):
    entry = upload(plain, "a", b"to be damaged")
    change_blob(plain, entry["file"], b"to be DAMAGED")
    assert failure(plain.run(script=["1"], inputs=[entry])) == "blob_damaged"


def test_the_prompt_lists_inputs_within_a_bound(server, model):
    entry = upload(server, "", b"abc")
    task = model.task(block("import os; final_answer(len(os.listdir('/inputs')))"))
    inputs = [entry | {"path": f"page-{i:03}.txt"} for i in range(300)]
    assert answer(server.run(task=task, inputs=inputs)) == 300
    system, opening = (message["content"] for message in model.conversations(task)[0])
    assert "/outputs" in system
    assert "- /inputs/page-000.txt (3 bytes)\n" in opening
    assert f"and {300 - opening.count('- /inputs/')} more" in opening
    assert len(opening) < 4000


def test_a_run_keeps_its_version_of_a_corpus(serve, tmp_path):
    folder = tmp_path / "manuals"
    (folder / "sub").mkdir(parents=True)
    (folder / "sub" / "b.txt").write_text("one")
    (folder / "a.txt").write_text("same")
    (folder / "link").symlink_to(folder / "a.txt")
    server = serve(corpora={"manuals": {"path": str(folder)}})
    old = server.run(script=[TREE], inputs=[{"corpus": "manuals"}])
    assert answer(old) == {
        "/inputs/manuals/a.txt": digest(b"same"),
        "/inputs/manuals/sub/b.txt": digest(b"one"),
    }
    version = digest(subprocess.check_output(["sha256sum", "a.txt", "sub/b.txt"], cwd=folder))
    assert old["corpora"] == [{"name": "manuals", "path": "manuals", "version": version}]
    assert refusal(server, [{"path": "a", "file": digest(b"one")}])[0] == "unknown_file"

    (folder / "sub" / "b.txt").write_text("two")
    crash(server)
    new = server.run(script=[TREE], inputs=[{"corpus": "manuals", "path": "m"}])
    assert answer(new)["/inputs/m/sub/b.txt"] == digest(b"two")
    assert new["corpora"][0]["version"] != version
    assert server.replay(old)["replay"]["verdict"] == "identical"
    assert answer(server.fork(old)) == answer(old)


def test_a_missing_corpus_stops_the_start(tmp_path):
    server = Server(tmp_path, {"corpora": {"c": {"path": str(tmp_path / "none")}}})
    with pytest.raises(AssertionError, match=r"corpora\.c\.path.*No such file"):
        server.start()
    assert server.process.wait() != 0


def test_the_command_line_uploads_files_and_folders(plain, tmp_path):
    (tmp_path / "data" / "sub").mkdir(parents=True)
    (tmp_path / "data" / "sub" / "a").write_bytes(b"a")
    (tmp_path / "data" / "link").symlink_to(tmp_path / "one.csv")
    os.mkfifo(tmp_path / "data" / "pipe")
    (tmp_path / "one.csv").write_bytes(b"1\r\n")
    (tmp_path / "tree.py").write_text(TREE)
    run = ["run", "--script", "tree.py", "--input", "one.csv", "--input"]
    result = plain.cli(*run, "data/", cwd=tmp_path)
    assert json.loads(result.stdout) == {
        "/inputs/one.csv": digest(b"1\r\n"),
        "/inputs/data/sub/a": digest(b"a"),
    }
    assert "Leaving out data/link" in result.stderr
    assert "Leaving out data/pipe" in result.stderr
    missing = plain.cli(*run, "none", cwd=tmp_path)
    assert (missing.returncode, "cannot read none" in missing.stderr) == (2, True)


def test_files_survive_a_crash_a_fork_and_a_move(serve, backend, model, tmp_path):
    server = serve(sandbox=backend)
    gate = Gate.saying(block("open('/outputs/b', 'w').write(open('/outputs/a').read() * 2)"))
    task = model.task(
        block("open('/outputs/a', 'w').write(open('/inputs/in').read().upper())"),
        gate,
        block("final_answer(open('/inputs/in').read())"),
    )
    run = server.submit(task=task, inputs=[upload(server, "in", b"abc")])
    gate.wait()
    crash(server)
    gate.open()
    assert answer(server.wait(run)) == "abc"

    def made(on, by):
        return [(item["step"], item["path"], content(on, item)) for item in artifacts(on, by)]

    expected = [(1, "a", b"ABC"), (2, "b", b"ABCABC")]
    assert made(server, run) == expected
    code = "open('/outputs/a', 'a').write(open('/inputs/in').read()) and final_answer(1)"
    fork = server.fork(run, from_step=2, code=code)
    assert fork["inputs"] == run["inputs"]
    assert made(server, fork) == [(1, "a", b"ABC"), (2, "a", b"ABCabc")]

    other, file = serve(sandbox=backend), tmp_path / "run.export"
    assert server.cli("export", run["id"], "--output", file).returncode == 0
    imported = other.cli("import", file)
    assert imported.returncode == 0, imported.stderr
    assert made(other, run) == expected
    replay = other.replay(run)
    assert replay["replay"]["verdict"] == "identical"
    assert made(other, replay) == expected
