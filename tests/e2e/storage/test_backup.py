import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support.files import artifacts, content, upload
from tests.support.server import eventually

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
