"""A store on PostgreSQL with no server around it, which runs jobs made of any SQL.

A job is a list of steps. A string is a statement for db_run(). A dict has "query" or "scan", and
perhaps "columns", "limit", "nested" (a step for each row) and "ignored" (its failure is).
A job's outcome is its rows, or the code of its error."""

import json
import subprocess
from pathlib import Path

from tests.support.server import BINARY, PATIENCE, clean_environment

REFUSE = {}  # The step at which a job fails of its own accord.


def steps(job):
    return [{"run": step} if isinstance(step, str) else step for step in job]


class StoreShell:
    def __init__(self, directory, url, **env):
        self.log_path = Path(f"{directory}.log")
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                [BINARY.with_name("store_shell"), directory, url],
                env=clean_environment(**env),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )

    @property
    def log(self):
        return self.log_path.read_text()

    def receive(self):
        line = self.process.stdout.readline()
        assert line, self.log
        return json.loads(line)

    def await_open(self):
        self.epoch = self.receive()
        return self

    def send(self, *jobs, kind="write"):
        print(json.dumps([{kind: steps(job)} for job in jobs]), file=self.process.stdin, flush=True)

    def group(self, *jobs):
        """Writes in one commit."""
        self.send(*jobs)
        return self.receive()

    def write(self, *job):
        return self.group(job)[0]

    def read(self, *job):
        self.send(job, kind="read")
        return self.receive()[0]

    def close(self):
        with self.process as process:
            process.stdin.close()
            process.terminate()
            try:
                assert process.wait(PATIENCE) == 0, self.log
            finally:
                process.kill()
