"""A real PostgreSQL of a test's own, on a loopback port."""

import contextlib
import itertools
import os
import pwd
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import psycopg

USER = "reprise"
# Small, since tests run side by side. Only a crash of the whole machine needs fsync.
SETTINGS = {
    "listen_addresses": "127.0.0.1",
    "unix_socket_directories": "",
    "max_connections": 300,
    "shared_buffers": "32MB",
    "fsync": "off",
}


def find_binaries():
    """The folder of initdb and pg_ctl, or None."""
    folders = []
    if shutil.which("pg_config"):
        asked = subprocess.run(
            ["pg_config", "--bindir"], capture_output=True, text=True, check=False
        )
        folders += asked.stdout.splitlines()
    folders += sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    folders += os.get_exec_path()
    return next((Path(each) for each in folders if Path(each, "initdb").exists()), None)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def query(url, sql, *params):
    """Runs `sql`, whose parameters are %s, in a transaction of its own, and returns its rows."""
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(sql, params or None)
        return cursor.fetchall() if cursor.description else []


class Postgres:
    """`with Postgres() as postgres` starts one, and removes it afterwards. Its superuser is USER,
    who needs no password. With `standby_of`, it begins as a streaming replica of that one."""

    query = staticmethod(query)

    def __init__(self, standby_of=None, parent=None, **settings):
        self.binaries = find_binaries()
        assert self.binaries, "PostgreSQL is not installed"
        # It refuses to run as root, and no other user can enter pytest's folders.
        self.directory = Path(tempfile.mkdtemp(prefix="reprise-postgres-", dir=parent))
        self.owner = {}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            self.owner = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        self.own(self.directory)
        self.data = self.directory / "data"
        self.log_path = self.directory / "postgres.log"
        self.port = free_port()
        self.settings = SETTINGS | settings
        self.numbers = itertools.count(1)
        self.running = False
        self.held_port = contextlib.ExitStack()
        self.hold_port()
        if standby_of:
            source = ("-d", standby_of.url(), "--checkpoint=fast", "--write-recovery-conf")
            self.run("pg_basebackup", "-D", self.data, "--no-sync", *source)
        else:
            language = ("--encoding=UTF8", "--locale=C.UTF-8")
            self.run("initdb", "-D", self.data, "--no-sync", "-U", USER, "-A", "trust", *language)

    def __enter__(self):
        return self.start()

    def __exit__(self, *error):
        self.close()

    @property
    def log(self):
        return self.log_path.read_text(errors="replace") if self.log_path.exists() else ""

    def own(self, path):
        """Gives a file to the user that PostgreSQL runs as."""
        if self.owner:
            os.chown(path, self.owner["user"], self.owner["group"])

    def hold_port(self):
        """While it is stopped, or another test might take the port."""
        holder = self.held_port.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        with contextlib.suppress(OSError):
            holder.bind(("127.0.0.1", self.port))

    def run(self, program, *args):
        done = subprocess.run(
            [self.binaries / program, *args],
            cwd=self.directory,
            env={"PATH": os.environ["PATH"]},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=False,
            **self.owner,
        )
        assert done.returncode == 0, done.stdout + done.stderr + self.log[-4000:]
        return done.stdout

    def control(self, *args):
        self.run("pg_ctl", "-D", self.data, "--wait", "--timeout=120", *args)

    def write_settings(self):
        quoted = {name: str(value).replace("'", "''") for name, value in self.settings.items()}
        lines = [f"{name} = '{value}'\n" for name, value in quoted.items()]
        (self.data / "postgresql.conf").write_text(f"port = {self.port}\n" + "".join(lines))

    def configure(self, **settings):
        """Changes settings. Those that need no restart take effect soon after this returns."""
        self.settings |= settings
        self.write_settings()
        if self.running:
            self.control("reload")

    def start(self):
        self.write_settings()
        self.control("-l", self.log_path, "start")
        self.held_port.close()
        self.running = True
        return self

    def stop(self, mode="fast"):
        """The mode "immediate" is a crash."""
        if self.running:
            self.running = False
            self.control("-m", mode, "stop")
            self.hold_port()

    def restart(self, mode="fast"):
        self.stop(mode)
        self.start()

    def promote(self):
        self.control("promote")

    def close(self):
        self.stop("immediate")
        self.held_port.close()
        shutil.rmtree(self.directory, ignore_errors=True)

    def url(self, database="postgres", port=None):
        """`port` is that of a proxy before it."""
        return f"postgresql://{USER}@127.0.0.1:{port or self.port}/{database}"

    def new_database(self, options=""):
        """Makes an empty database, with those options of CREATE DATABASE, and returns its URL."""
        name = f"test_{os.getpid()}_{next(self.numbers)}"
        query(self.url(), f"CREATE DATABASE {name} {options}")
        return self.url(name)

    def drop_database(self, url):
        name = url.partition("?")[0].rpartition("/")[2]
        query(self.url(), f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")
