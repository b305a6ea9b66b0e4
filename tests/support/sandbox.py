"""What the tests of sandboxes share."""

import json
import subprocess
from textwrap import dedent

from tests.support.server import BINARY, PATIENCE, clean_environment, eventually

STUBBORN = """
import signal
for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
    signal.signal(number, signal.SIG_IGN)
while True:
    pass
"""


def answer(server, code, variables=None, **policy):
    run = server.run(script=[dedent(code)], variables=variables or {}, agent={"policy": policy})
    assert run["status"] == "succeeded", run["error"]
    return run["answer"]


def failure(server, code, **policy):
    run = server.script(dedent(code), policy=policy)
    assert run["status"] == "failed", run["answer"]
    return run["error"]["code"]


def refusal(tmp_path, sandbox, **env):
    """What a server says when it will not start."""
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"sandbox": sandbox}))
    command = [BINARY, "serve", "--config", config, "--data", tmp_path / "data"]
    done = subprocess.run(
        [*command, "--listen", "127.0.0.1:0"],
        env=clean_environment(**env),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        check=False,
    )
    assert (done.returncode, done.stdout) == (1, ""), done.stderr
    return done.stderr


def until_forked(server):
    """A project's first runs take fresh sandboxes. Once it has a template, none does."""
    eventually(lambda: server.script("1")["sandbox"]["forked"])
    return server


def limits(server):
    return server.script("1")["sandbox"]["limits"]
