"""What the tests of inputs and artifacts share."""

import hashlib

import pytest

from tests.support.server import Server


def digest(data):
    return hashlib.sha256(data).hexdigest()


def upload(server, path, data):
    """Uploads the bytes, and returns the entry of `inputs` that puts them at `path`."""
    return {"path": path, "file": server.post("/v1/files", data, 201)["digest"]}


def artifacts(server, run):
    return server.items(f"/v1/runs/{run['id']}/artifacts")


def content(server, artifact):
    response = server.request("GET", f"/v1/artifacts/{artifact['id']}/content")
    assert response.status == 200, response.body
    return response.body


def shared_server(directory, **config):
    server = Server(directory, config).start()
    yield server
    server.stop()


@pytest.fixture(scope="module")
def box(backend, tmp_path_factory):
    """A module's server for each back end."""
    yield from shared_server(tmp_path_factory.mktemp("box"), sandbox=backend)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A module's server for what no back end has a part in."""
    yield from shared_server(tmp_path_factory.mktemp("plain"))
