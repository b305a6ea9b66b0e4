"""Follows a page of the manual in one shell, as its reader would.

| The block                              | Is                                              |
|----------------------------------------|-------------------------------------------------|
| After a sentence that ends in `NAME`:  | Saved as that file, which a later block must use |
| `sh`                                   | Run                                             |
| `console`                              | Run, and the lines after each `$` must appear   |
| `python`                               | Run as a program                                |

In expected output `…` stands for any text, and other lines may come in between. A command must
succeed, unless it ends in `# exits with N`. RUN and ARTIFACT are the last such ids printed.
"""

import contextlib
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.support.server import BINARY, PATIENCE, ROOT, eventually, server_environment
from tests.support.stores import store_env

PORTS = (7420, 8000, 8001)  # The manual's, for which a reader gets free ones.
IDS = {"RUN": r"\brun_[0-9a-z]{26}\b", "ARTIFACT": r"\bart_\w+"}


@dataclass
class Block:
    language: str
    text: str
    file: str | None


def blocks(page):
    found = re.findall(r"(?ms)(?:`([\w./-]+\.\w+)`:\n\n)?^```(\w*)\n(.*?)^```", page)
    assert 2 * len(found) == len(re.findall(r"(?m)^ *```", page)), "a block is indented"
    return [Block(language, text, file or None) for file, language, text in found]


def exchanges(console):
    """Each command, which a backslash continues, and the lines expected of it."""
    assert console.startswith("$ "), console
    found = re.findall(r"(?m)^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", console)
    return [(command, output.splitlines()) for command, output in found]


def shows(output, expected):
    lines = (" ".join(line.split()) for line in output.splitlines())
    patterns = (".*".join(map(re.escape, " ".join(line.split()).split("…"))) for line in expected)
    return all(
        any(re.fullmatch(pattern, line) for line in lines) for pattern in patterns if pattern
    )


def reserve_port():
    """Bound but not listening, so that only a server that is told the port gets it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder


class Reader:
    """A shell in a checkout of its own, where the binary under test is already built.

    Its Python is the tests', which has every package, so pip is skipped. With `fresh` it is the
    system's, and pip runs.
    """

    def __init__(self, directory, fresh=False):
        self.fresh = fresh
        self.directory = Path(directory)
        self.checkout = self.directory / "reprise"
        self.holders = {port: reserve_port() for port in PORTS}
        self.ids = {}
        self.count = 0
        self.make_checkout()
        self.shell = subprocess.Popen(
            ["bash", "-o", "pipefail"],
            cwd=self.checkout,
            env=self.environment(),
            stdin=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def localise(self, text):
        for port, holder in self.holders.items():
            text = re.sub(rf"(?:(?<=:)|(?<=--port )){port}\b", str(holder.getsockname()[1]), text)
        return text

    def make_checkout(self):
        for name in ("examples", "scripts", "api/python"):
            copy = self.checkout / name
            shutil.copytree(ROOT / name, copy, ignore=shutil.ignore_patterns("__pycache__"))
            for path in filter(Path.is_file, copy.rglob("*")):
                path.write_text(self.localise(path.read_text()))
        (self.checkout / "tests").mkdir()
        shutil.copy(ROOT / "tests/requirements.txt", self.checkout / "tests")
        binary, python, client = (
            shlex.quote(str(path)) for path in (BINARY, sys.executable, ROOT / "api/python")
        )
        listen = self.localise('[ "$*" = "${*#*--listen}" ] && set -- "$@" --listen 127.0.0.1:7420')
        # The tutorial moves to a data directory in a temporary folder, and so to another database.
        moves = "".join(
            f'case $REPRISE_DATA in "$TMPDIR"/tmp.*) export {name}={shlex.quote(url)} ;; esac\n'
            for name, url in store_env(self.directory / "scratch").items()
        )
        wrappers = {
            "build/reprise": f'{moves}[ "$1" = serve ] && {listen}\nexec {binary} "$@"',
            "bin/python3": 'exec /usr/bin/python3 "$@"'
            if self.fresh
            else f'[ "$1 $2" = "-m pip" ] || PYTHONPATH={client} exec {python} "$@"',
        }
        for name, text in wrappers.items():
            (self.checkout / name).parent.mkdir()
            (self.checkout / name).write_text(f"#!/bin/sh\n{text}\n")
            (self.checkout / name).chmod(0o755)

    def environment(self):
        return server_environment(
            self.directory,
            **{name: value for name, value in os.environ.items() if name.startswith("PIP_")},
            HOME=str(self.directory),
            TMPDIR=str(self.directory),
            PATH=f"{self.checkout / 'bin'}:{os.environ['PATH']}",
            REPRISE_BINARY=str(self.checkout / "build/reprise"),
            REPRISE_URL=self.localise("http://127.0.0.1:7420"),
        )

    def run(self, command, expected=()):
        """A command that ends in `&` is left running once it has printed what is expected."""
        self.count += 1
        output, status = (self.directory / f"{self.count}.{end}" for end in ("out", "status"))
        for name, value in self.ids.items():
            command = re.sub(rf"\b{name}\b", value, command)
        expected = [self.localise(line) for line in expected]
        self.shell.stdin.write(
            f"{{ {self.localise(command)}\n}} </dev/null >{shlex.quote(str(output))} 2>&1\n"
            f"echo $? >{shlex.quote(str(status))}\n"
        )
        self.shell.stdin.flush()
        try:
            ended = eventually(lambda: status.exists() and status.read_text())
            assert ended.strip() == (re.findall(r"# exits with (\d+)", command) or ["0"])[0]
            if command.endswith("&"):
                eventually(lambda: shows(output.read_text(), expected))
            assert shows(output.read_text(), expected), expected
        except AssertionError as error:
            raise AssertionError(f"$ {command}\n{output.read_text()}") from error
        for name, pattern in IDS.items():
            if printed := re.findall(pattern, output.read_text()):
                self.ids[name] = printed[-1]

    def follow(self, page):
        unused = set()
        for block in blocks(page):
            unused = {name for name in unused if name not in block.text}
            if block.file:
                self.run(f"printf %s {shlex.quote(block.text)} >{block.file}")
                unused.add(block.file)
            elif block.language == "console":
                for command, expected in exchanges(block.text):
                    self.run(command, expected)
            elif block.language == "sh":
                for command in re.findall(r"(?:.*\\\n)*.+", block.text):
                    self.run(command)
            else:
                assert block.language == "python", f"nothing would check this:\n{block.text}"
                self.run(f"python3 -c {shlex.quote(block.text)}")
        assert not unused, f"no command uses {unused}"

    def close(self):
        """Ends the shell, and whatever the page left running."""
        subprocess.run(
            [self.checkout / "scripts/start", "--stop"], env=self.environment(), capture_output=True
        )
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.shell.pid, signal.SIGKILL)
        self.shell.communicate(timeout=PATIENCE)
        for holder in self.holders.values():
            holder.close()
