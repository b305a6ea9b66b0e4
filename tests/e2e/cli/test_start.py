"""scripts/start with no model: the demonstration, followed as its reader would."""

import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest

from tests.support.pages import Visitor
from tests.support.server import BINARY, KEY, ROOT, Server, eventually, server_environment


class Started:
    """What one start printed, and a client for what it left running."""

    def __init__(self, directory, output):
        self.output = output
        self.links = [urlsplit(link) for link in re.findall(r"http\S+/sign-in\S+", output)]
        self.runs = [{"id": link.query.rpartition("/")[2]} for link in self.links]
        self.server = Server(directory)
        self.server.port = self.links[0].port

    def follow(self, number):
        """A new browser opens a link, and presses its button."""
        visitor, link = Visitor(self.server), self.links[number - 1]
        form = visitor.open(f"{link.path}?{link.query}").form("/sign-in")
        return visitor, visitor.open(visitor.send(form).location)

    def ledger(self):
        entries = httpx.get(re.search(r"http\S+/ledger", self.output)[0], trust_env=False).json()
        return [entry["operation"] for entry in entries]


@pytest.fixture
def script(tmp_path):
    env = server_environment(
        tmp_path / "my data",
        PATH=f"{tmp_path}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}",
        HOME=str(tmp_path),
        REPRISE_DATA=str(tmp_path / "my data"),
        REPRISE_BINARY=str(BINARY),
        REPRISE_API_KEY=KEY,
    )

    def call(*args):
        command = [ROOT / "scripts/start", *args]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    yield call
    call("--stop")


def has_ended(pid):
    try:
        return ") Z " in Path(f"/proc/{pid}/stat").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return True


@pytest.mark.parametrize("starts", [1, pytest.param(3, marks=pytest.mark.long)])
def test_the_demonstration(script, tmp_path, starts):
    def start():
        started = Started(tmp_path, script("--listen", "127.0.0.1:0"))
        pids.extend(int(file.read_text()) for file in tmp_path.glob("my data/*.pid"))
        return started

    pids = []
    first = start()
    shown = re.search(r"(?s)\$ scripts/start.*?\n(.*?)```", (ROOT / "README.md").read_text())[1]
    assert re.sub(r"http\S+", "", shown) in re.sub(r"http\S+", "", first.output)
    failed, retry, waiting = map(first.server.wait, first.runs)
    assert (failed["cause"], waiting["waiting"]["reason"]) == ("send_email: HTTP 503", "approval")
    assert [call["source"] for call in first.server.calls(retry)] == ["journal", "journal", "live"]
    assert "Demonstration, scripted" in first.follow(2)[1].text
    before = first.ledger()
    assert [before.count(name) for name in ("charge_order", "send_email", "refund_order")] == [
        3,
        1,
        0,
    ]

    again = start() if starts > 1 else first
    assert (again.runs, again.ledger()) == (first.runs, before)
    visitor, page = again.follow(3)
    assert visitor.submit(page.form("/decisions"), decision="approve")["status"] == "succeeded"
    visitor, page = again.follow(1)
    (preview,) = (a["href"] for a in page.find("a") if a["href"].startswith("/retries/new"))
    assert visitor.send(visitor.open(preview).form("/retries")).location
    eventually(lambda: again.server.wait(failed)["resolved_by"])
    assert again.ledger() == [*before, "refund_order", "send_email"]

    if starts == 3:
        anew = start()
        statuses = [anew.server.wait(run)["status"] for run in anew.runs]
        assert statuses == ["failed", "succeeded", "waiting"]
        assert [run in first.runs for run in anew.runs] == [False, True, False]

    script("--stop")
    assert len(pids) == 2 * starts and all(map(has_ended, pids))
    assert "Sanitizer" not in "".join(log.read_text() for log in tmp_path.glob("my data/*.log*"))


def test_a_start_goes_on_without_the_shop_if_pip_fails(script, tmp_path):
    python = tmp_path / "bin/python3"
    python.parent.mkdir()
    python.write_text(
        f'#!/bin/sh\ncase "$*" in *uvicorn*) exit 1;; esac\nexec {sys.executable} "$@"\n'
    )
    python.chmod(0o755)
    output = script("--listen", "127.0.0.1:0")
    assert '"largest":97' in output and "/sign-in" in output and "demonstration" not in output
