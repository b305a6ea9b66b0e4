"""A server that serves one test after another, for files with the mark `shared_server`. Starting a
server costs more than most tests do."""

import re

from tests.support.server import Server
from tests.support.services import Model, Tools


class SharedServer(Server):
    def __init__(self, directory, configure):
        self.model, self.tools = Model(), Tools()
        super().__init__(directory, configure(self.model, self.tools))
        self.first_process = self.start().process
        self.last_created = None

    def request(self, method, path, *args, **options):
        """A list of runs leaves out those of earlier tests."""
        if method == "GET" and path.partition("?")[0] == "/v1/runs" and self.last_created:
            path += f"{'&' if '?' in path else '?'}created_after={self.last_created}"
        return super().request(method, path, *args, **options)

    def is_reusable(self):
        """Whether it is as it started, but for runs that have ended."""
        if self.process is not self.first_process or self.process.poll() is not None:
            return False
        if self.model.socket.fileno() < 0 or self.tools.socket.fileno() < 0:
            return False
        unfinished = ("queued", "running", "waiting")
        paths = ["/v1/agents", *(f"/v1/runs?status={status}" for status in unfinished)]
        return not any(self.get(path)["data"] for path in paths)

    def reset(self):
        # Not parsed, as an answer may hold a number that is too long for Python.
        if newest := re.search(rb'"created_at":"(.*?)"', self.request("GET", "/v1/runs").body):
            self.last_created = newest[1].decode()
        model, tools = self.model, self.tools
        for record in model.requests, model.scripts, tools.requests, tools.handlers:
            record.clear()

    def close(self):
        with self.model, self.tools:
            self.stop()
