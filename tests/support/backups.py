"""Backing up and restoring, as the manual says to for the store under test."""

import shutil
import subprocess

from tests.support import stores
from tests.support.postgres import find_binaries
from tests.support.rows import on_postgres


def back_up(server, copy):
    if on_postgres(server):
        copy.mkdir()
        command = [find_binaries() / "pg_dump", "-Fc", "-Z0", "-f", copy / "dump", server.database]
        subprocess.run(command, check=True)
    else:
        done = server.cli("backup", "--data", server.data, copy)
        assert done.returncode == 0, done.stderr


def snapshot(server, copy):
    """Of a stopped server. Nothing in it says that it is a copy."""
    back_up(server, copy) if on_postgres(server) else shutil.copytree(server.data, copy)


def put_back(server, copy):
    """Stops the server, and leaves it ready to start on the copy."""
    server.stop()
    shutil.rmtree(server.data)
    if on_postgres(server):
        stores.drop_databases(server.data)
        server.choose_store()
        command = [find_binaries() / "pg_restore", "-d", server.database, copy / "dump"]
        subprocess.run(command, check=True)
        server.args = ["--restored"]
    else:
        shutil.copytree(copy, server.data)
