"""A small disk for the data directory of the first server that a test starts."""

import errno
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import server as support
from tests.support import stores
from tests.support.rows import accept_events, on_postgres, refuse_events, sql
from tests.support.server import BINARY


class Disk:
    """A tmpfs of 8 MiB, mounted where only the server sees it."""

    def __init__(self, path):
        self.path = path

    def fill(self, leave=0):
        with (self.path / "ballast").open("ab", 0) as ballast:
            with pytest.raises(OSError) as raised:
                while True:
                    ballast.write(bytes(1 << 20))
            assert raised.value.errno == errno.ENOSPC
            ballast.truncate(ballast.tell() - leave)

    def free(self):
        (self.path / "ballast").unlink()


@pytest.fixture
def disk(tmp_path, monkeypatch):
    data = tmp_path / "server0" / "data"
    data.mkdir(parents=True)
    root = os.geteuid() == 0
    own_user = [] if root else ["--user", "--map-current-user", "--keep-caps"]
    mount = 'mount -t tmpfs -o size=8m,mode=700 tmpfs "$0" && echo mounted && exec cat'
    command = ["unshare", *own_user, "--mount", "sh", "-c", mount, data]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("this user may not mount a tmpfs, even in a namespace")
        enter = f"nsenter -t {holder.pid} -m" + ("" if root else " -U --preserve-credentials")
        wrapper = tmp_path / "reprise"
        wrapper.write_text(f'#!/bin/sh\nexec {enter} {shlex.quote(str(BINARY.resolve()))} "$@"\n')
        wrapper.chmod(0o700)
        monkeypatch.setattr(support, "BINARY", wrapper)
        yield Disk(Path(f"/proc/{holder.pid}/root{data}"))


class PostgresDisk:
    """Is not really filled: each commit of an event gets the error that it then would."""

    def __init__(self, database):
        self.database = database

    def fill(self):
        refuse_events(self, error="disk_full")

    def free(self):
        accept_events(self)


@pytest.fixture
def database_disk(request, tmp_path):
    """The disk that holds the first server's database."""
    if stores.STORE == "postgres":
        return PostgresDisk(stores.database_of(tmp_path / "server0" / "data"))
    return request.getfixturevalue("disk")


def assert_intact(disk, server):
    if on_postgres(server):
        assert server.cli("check", "--data", server.data).returncode == 0
        return
    server.stop()
    copy = shutil.copytree(disk.path, server.directory / "copy")
    assert sql(copy / "reprise.db", "PRAGMA integrity_check") == [("ok",)]
