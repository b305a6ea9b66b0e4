"""Here every server is on PostgreSQL, whatever REPRISE_TEST_STORE says, unless its `env` has None
for REPRISE_DATABASE_URL."""

import contextlib

import pytest

from tests.conftest import default_config
from tests.support import stores
from tests.support.server import Server


@pytest.fixture(autouse=True, scope="module")
def on_postgres():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stores, "STORE", "postgres")
        yield


@pytest.fixture
def database(tmp_path):
    """The URL of an empty database."""
    return stores.database_of(tmp_path / "shared")


@pytest.fixture
def servers(tmp_path, database, model, tools):
    """`a, b = servers(2)` starts that many more on `database`, with one key and a data directory
    each. The other arguments are those of `serve`."""
    made = []

    def start(count, env=None, args=(), **overrides):
        config = default_config(model, tools) | overrides
        env = {stores.VARIABLE: database} | (env or {})
        for _ in range(count):
            made.append(Server(tmp_path / f"node{len(made)}", dict(config), env, args))
            stack.callback(made[-1].stop)
            made[-1].start()
        return made[-count:]

    with contextlib.ExitStack() as stack:
        yield start
