"""Which of a test's servers holds a project."""

import json

from tests.support.postgres import query
from tests.support.server import eventually


def holder_first(servers, project="default"):
    """The servers that run, once one of them holds the project."""
    running = [server for server in servers if server.process]
    sql = "SELECT url FROM leases JOIN servers USING (epoch) WHERE project = %s AND NOT leaving"

    def find():
        ports = [int(url.rpartition(":")[2]) for (url,) in query(running[0].database, sql, project)]
        return next((server for server in running if server.port in ports), None)

    holder = eventually(find)
    return [holder, *(server for server in running if server is not holder)]


def logged(server, request_id):
    """The lines of its log about that request."""
    lines = (json.loads(line) for line in server.log.splitlines() if request_id in line)
    return [line for line in lines if line.get("request_id") == request_id]
