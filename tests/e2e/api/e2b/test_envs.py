"""The values of `envs` reach the sandbox and its caller, and nobody else."""

import random

import e2b
import pytest
from e2b_code_interpreter import Sandbox

from tests.support.access import make_key
from tests.support.rows import all_stored
from tests.support.server import eventually
from tests.support.site import Site

CHANCE = random.Random(3)
TOKENS = WHOLE, CELL, COMMAND, *LINES = [CHANCE.randbytes(n).hex() for n in (16, 9, 99, 32, 32)]
ENVS = {
    "WHOLE": WHOLE,
    "LINES": '{{"key": "{}\n{}\\é"}}'.format(*LINES),
    "SHORT": "hunter2",
    "EMPTY": "",
    "WORD": "exception",  # Also a word of the worker's protocol.
}
SLOWLY = """
for character in os.environ["WHOLE"] + os.environ["WHOLE"][:3]:
    os.write(1, character.encode())
    time.sleep(0.001)
"""
SEND = """
from urllib.request import Request, urlopen
urlopen(Request({!r}, headers={{"Authorization": "Bearer " + os.environ["WHOLE"]}})).status
"""


@pytest.fixture
def site():
    with Site() as service:
        yield service


def test_envs_are_in_no_journal_and_outlive_a_restart(serve, point, site):
    hosts = {"allow_hosts": [site.host]}
    server = point(serve(policy_ceiling=hosts))
    assert server.request("PUT", "/v1/agents/online", {"policy": hosts}).status == 200
    sandbox = Sandbox.create("online", timeout=3600, envs=ENVS)
    assert sandbox.run_code("import os; os.environ['SHORT'] == '2retnuh'[::-1]").text == "True"
    shown = {name: value for name, value in ENVS.items() if name != "SHORT"}
    read = f"import os, time\n{{name: os.environ[name] for name in {list(shown)}}}"
    assert sandbox.run_code(read).results[0].json == shown
    assert "".join(sandbox.run_code(SLOWLY).logs.stdout) == WHOLE + WHOLE[:3]
    assert sandbox.run_code("raise OSError(os.getenv('A'))", envs={"A": CELL}).error.value == CELL
    echo = sandbox.commands.run('echo "$A"; echo "$LINES" >&2', envs={"A": COMMAND}, timeout=0)
    assert (echo.stdout, echo.stderr) == (COMMAND + "\n", ENVS["LINES"] + "\n")
    assert sandbox.run_code(SEND.format(site.url)).text == "200"
    assert site.requests[0].headers["Authorization"] == f"Bearer {WHOLE}"
    with pytest.raises(e2b.SandboxException, match="larger than 128 KiB"):
        sandbox.run_code("1", envs={"A": "a" * 140_000})

    server.kill()
    point(server.start())
    stranger = make_key(server, "other", "run")
    other = Sandbox.connect(sandbox.sandbox_id, api_key=stranger)
    with pytest.raises(e2b.SandboxException, match="only that key"):
        other.run_code(read)
    sandbox = Sandbox.connect(sandbox.sandbox_id)
    assert sandbox.run_code("os.environ['WHOLE'][::-1][:7]").text == WHOLE[::-1][:7]
    assert sandbox.run_code(read).results[0].json == shown
    sandbox.kill()
    run = eventually(lambda: (r := server.get(f"/v1/runs/{other.sandbox_id}"))["finished_at"] and r)
    assert server.replay(run)["replay"]["verdict"] == "identical"
    for route, body in [("fork", {"from_step": 3}), ("follow_up", {"task": "Go on"})]:
        refused = server.request("POST", f"/v1/runs/{run['id']}/{route}", body, key=stranger)
        assert (refused.status, b"envs" in refused.body) == (403, True)
    fork = server.fork(run, from_step=2, code="len(os.environ['WHOLE'])")
    assert server.steps(fork)[1]["result"] == len(WHOLE)

    export = server.request("GET", f"/v1/runs/{run['id']}/export").body
    assert b"[masked:" in export
    server.stop()
    stored = server.log_path.read_bytes() + all_stored(server)
    assert b"[masked:" in stored
    for token in (*TOKENS, "hunter2"):
        assert token[:16].encode() not in export + stored
