"""Keys, and a client that sends one."""

import copy
import subprocess
from functools import partial

from tests.support.server import BINARY


def make_key(server, name, *scopes, project="default"):
    body = {"name": name, "project": project, "scopes": list(scopes)}
    return server.post("/v1/keys", body, 201)["key"]


def holding(server, key):
    """The same server, with every request made under `key`."""
    client = copy.copy(server)
    client.request = partial(server.request, key=key)
    client.key = key
    return client


def member(server, project, name="owner", scope="admin"):
    return holding(server, make_key(server, name, scope, project=project))


def refusal(response):
    return response.status, response.json["code"]


def routes():
    listing = subprocess.run([BINARY, "routes"], capture_output=True, text=True, check=True)
    return [tuple(line.split()) for line in listing.stdout.splitlines()]
