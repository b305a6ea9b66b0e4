"""Each accident of docs/operations/backups.md is made to happen, and its steps are followed."""

import os
import re
import shlex
import shutil
import subprocess
import time

import pytest

from tests.support import server as support
from tests.support.directory import try_start, writing
from tests.support.durability import answer, charged
from tests.support.files import artifacts, content, digest, upload
from tests.support.rows import sql
from tests.support.server import ROOT, clean_environment, eventually
from tests.support.shop import retry

PAGE = (ROOT / "docs/operations/backups.md").read_text()
SECTION = PAGE.split("\n## Recovering from accidents\n")[1].split("\n## ")[0]
PROCEDURES = dict(re.findall(r"^### (.*?)\n.*?^```sh\n(.*?)^```", SECTION, re.M | re.S))
ACCIDENTS = {}
FILE = f"blobs/{digest(b'report')}"


def accident(title):
    return lambda function: ACCIDENTS.setdefault(title, function)


class Site:
    """A server with a run that has an artifact, a run that waits before a write, and a backup."""

    def __init__(self, server, tools, backup, title):
        self.server, self.tools, self.backup, self.title = server, tools, backup, title
        self.data = server.data
        self.ended = self.chosen = server.script(writing("report"))
        code = "ask_user('Go?')\nfinal_answer(charge(5)['receipt'])"
        self.waiting = server.script(code, tools=["charge", "ask_user"])
        assert server.cli("backup", "--data", server.data, backup).returncode == 0

    def follow_the_steps(self):
        """Returns what they printed."""
        printed = ""
        for line in PROCEDURES[self.title].splitlines():
            if line.startswith('reprise serve --data "$DATA"'):
                self.server.args = shlex.split(line, comments=True)[4:]
                self.server.start()
                continue
            env = clean_environment(
                **self.server.env,
                REPRISE_URL=self.server.url,
                DATA=str(self.data),
                BACKUP=str(self.backup),
                RUN=self.chosen["id"],
            )
            script = f'reprise() {{ {shlex.quote(str(support.BINARY))} "$@"; }}\n{line}'
            done = subprocess.run(["sh", "-c", script], env=env, capture_output=True, text=True)
            assert done.returncode == 0, (line, done.stderr)
            printed += done.stdout + done.stderr
        return printed

    def go_on(self):
        return self.server.decide(self.waiting, "answer", answer="yes")

    def assert_whole(self):
        assert content(self.server, artifacts(self.server, self.ended)[0]) == b"report"
        assert "2 of 2 runs are valid" in self.server.cli("verify", "--all").stderr
        assert self.server.cli("check", "--data", self.data).returncode == 0

    def assert_the_write_is_not_repeated(self):
        assert self.go_on()["waiting"]["cause"] == "restored" and charged(self.tools) == [5]


@accident("The database is lost or damaged")
def damaged_database(site):
    assert answer(site.go_on()) == 1
    site.server.stop()
    database = site.data / "reprise.db"
    ((page,),) = sql(database, "SELECT rootpage FROM sqlite_schema WHERE name = 'events'")
    with database.open("r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(bytes(4096))
    checked = site.server.cli("check", "--data", site.data)
    assert checked.returncode == 1 and f"{site.ended['id']}: HURT" in checked.stderr
    assert site.server.cli("backup", "--data", site.data, site.backup).returncode == 2
    site.follow_the_steps()
    site.assert_whole()
    site.assert_the_write_is_not_repeated()


@accident("The database's log is lost")
def lost_log(site):
    site.server.stop()
    site.server.start()
    assert answer(site.go_on()) == 1
    site.server.kill()
    (site.data / "reprise.db-wal").unlink()
    assert "--restored" in try_start(site.server)
    assert "Problems: 1, runs hurt: 0." in site.follow_the_steps()
    site.assert_whole()
    site.assert_the_write_is_not_repeated()


@accident("A stored file is lost or damaged")
def damaged_file(site):
    (site.data / FILE).write_text("REPORT")
    checked = site.server.cli("check", "--data", site.data)
    assert checked.returncode == 1
    assert re.findall(r"(run_\w+): HURT", checked.stderr) == [site.ended["id"]]
    assert "Files mended: 1." in site.follow_the_steps()
    site.assert_whole()
    site.server.stop()
    shutil.rmtree(site.data / "blobs")
    assert "Files mended: 1." in site.follow_the_steps()
    site.server.start()
    site.assert_whole()

    inputs = [upload(site.server, "in", b"report")]
    (site.data / FILE).unlink()
    failed = site.server.run(script=["open('/inputs/in').read()"], inputs=inputs)
    assert failed["error"]["code"] == "blob_damaged" and "--mend" in failed["error"]["message"]
    site.follow_the_steps()
    assert answer(retry(site.server, failed)) == "report"


@accident("Every stored file is lost")
def lost_files(site):
    site.server.stop()
    shutil.rmtree(site.data / "blobs")
    assert "--accept-loss" in try_start(site.server)
    assert re.findall(r"(run_\w+): HURT", site.follow_the_steps()) == [site.ended["id"]]
    assert answer(site.go_on()) == 1


@accident("A backup is damaged")
def damaged_backup(site):
    (site.backup / FILE).write_text("REPORT")
    restore = ("restore", site.backup, "--data", site.server.directory / "restored")
    assert site.server.cli(*restore).returncode == 2
    site.follow_the_steps()
    assert site.server.cli(*restore).returncode == 0


@accident("The signing key is lost or has leaked")
def lost_signing_key(site):
    site.server.stop()
    (site.data / "signing.key").unlink()
    assert "reprise key replace signing" in try_start(site.server)
    site.follow_the_steps()
    assert answer(site.go_on()) == 1
    site.assert_whole()


@accident("The administrator's key is lost or has leaked")
def leaked_admin_key(site):
    site.server.stop()
    site.server.env["REPRISE_API_KEY"] = None
    site.server.start().stop()
    former = (site.data / "admin.key").read_text().strip()
    site.follow_the_steps()
    for key, status in (former, 401), ((site.data / "admin.key").read_text().strip(), 200):
        assert site.server.request("GET", "/v1/runs", key=key).status == status


@accident("The sweep has stopped")
def stopped_sweep(site):
    site.server.stop()
    for text in (b"%d" % n for n in range(11)):
        (site.data / "blobs" / digest(text)).write_bytes(text)
        os.utime(site.data / "blobs" / digest(text), (time.time() - 7200,) * 2)
    site.server.start()
    eventually(lambda: "the sweep has stopped" in site.server.log)
    site.server.stop()
    site.follow_the_steps()
    eventually(lambda: len(list(site.data.glob("blobs/trash/*"))) == 11)
    site.assert_whole()


@accident("The disk is full")
def full_disk(site):
    server = site.server
    site.chosen = server.script("open('/outputs/a', 'w').write('x' * 2_000_000)")
    site.disk.fill()
    body = {"id": site.waiting["waiting"]["id"], "decision": "answer", "answer": "yes"}
    server.post(f"/v1/runs/{site.waiting['id']}/decisions", body, 507)
    assert "Runs: 3," in site.follow_the_steps()
    eventually(lambda: server.wait(site.waiting)["status"] == "succeeded")
    assert charged(site.tools) == [5]
    site.assert_whole()


@accident("A run's journal is damaged")
def damaged_journal(site):
    site.server.stop()
    site.chosen = site.waiting
    edit = "UPDATE events SET at = at + 1 WHERE run = ? AND seq = 3"
    sql(site.data / "reprise.db", edit, site.chosen["id"])
    site.server.start()
    assert f"event 3 of {site.chosen['id']}" in site.follow_the_steps()
    assert "1 of 1 runs are valid" in site.server.cli("verify", "--all").stderr
    assert charged(site.tools) == []


@pytest.mark.parametrize("title", PROCEDURES)
def test_a_procedure_works(request, tools, tmp_path, title):
    assert ACCIDENTS.keys() == set(re.findall(r"^### (.*)", SECTION, re.M)) == PROCEDURES.keys()
    disk = request.getfixturevalue("disk") if ACCIDENTS[title] is full_disk else None
    site = Site(request.getfixturevalue("serve")(), tools, tmp_path / "backup", title)
    site.disk = disk
    ACCIDENTS[title](site)
