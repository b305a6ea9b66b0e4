import os

import pytest

from tests.support.server import KEY, PATIENCE


@pytest.fixture
def point(monkeypatch):
    """Sets the three variables by which the SDK finds a server, and clears its others."""
    for name in [name for name in os.environ if name.startswith("E2B_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr("e2b.connection_config.REQUEST_TIMEOUT", PATIENCE)

    def at(server, key=KEY):
        monkeypatch.setenv("E2B_API_URL", server.url)
        monkeypatch.setenv("E2B_SANDBOX_URL", server.url)
        monkeypatch.setenv("E2B_API_KEY", key)
        return server

    return at
