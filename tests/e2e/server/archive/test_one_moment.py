"""A run that is deleted while it is being read is skipped, and is never called invalid."""

import http.client
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.blobs import blob_held, change_blob
from tests.support.files import digest, upload
from tests.support.server import eventually

# In the order of their digests, and of the run's inputs.
FIRST, SECOND = sorted([b"one", b"two"], key=digest)


def deleting_midway(server, reading, loses_second=False):
    """Starts `reading`, and holds it at the first of a run's two files while that run and an older
    one are deleted. Returns what it then returns."""
    older = server.script("1")
    inputs = [upload(server, "a", FIRST), upload(server, "b", SECOND)]
    run = server.run(script=["1"], inputs=inputs)
    if loses_second:
        change_blob(server, digest(SECOND), None)
    with ThreadPoolExecutor() as pool:
        with blob_held(server, digest(FIRST)) as is_awaited:
            outcome = pool.submit(reading, run)
            eventually(is_awaited)
            for each in run, older:
                assert server.request("DELETE", f"/v1/runs/{each['id']}").status == 200
        return outcome.result()


def test_verify_skips_it(server):
    def verify(run):
        return server.cli("verify", "--all")

    server.script("1")
    done = deleting_midway(server, verify, loses_second=True)
    assert done.returncode == 0 and "INVALID" not in done.stdout
    assert done.stderr == "1 of 1 runs are valid\nSkipped, as they were deleted meanwhile: 2\n"


def test_an_export_is_broken_off_and_not_called_damaged(server):
    def export(run):
        return server.request("GET", f"/v1/runs/{run['id']}/export")

    with pytest.raises(http.client.IncompleteRead):
        deleting_midway(server, export, loses_second=True)
    eventually(lambda: "was deleted during its export" in server.log)


@pytest.mark.parametrize("command", ["check", "backup"])
def test_a_check_and_a_backup_see_the_moment_before(server, tmp_path, command):
    words = [command, "--data", server.data] + [tmp_path / "copy"] * (command == "backup")
    done = deleting_midway(server, lambda run: server.cli(*words))
    assert done.returncode == 0 and "Runs: 2, files: 2. No damage" in done.stdout, done.stderr
