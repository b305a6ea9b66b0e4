import pytest

from tests.conftest import CENTS, KEYED
from tests.support import cluster
from tests.support.server import PATIENCE


@pytest.fixture
def namespace():
    """Ask for it before `serve`, so that it outlives the servers."""
    cluster.prepare()
    made = cluster.Namespace()
    yield made
    left = made.pods()
    made.delete()
    assert not left, "a server that has stopped left pods"


@pytest.fixture
def start(namespace, serve, tools):
    """Starts a server on the test's namespace; keyword arguments are keys of "sandbox"."""
    patient = {
        "charge": tools.config("charge", parameters=CENTS, timeout_seconds=PATIENCE),
        "lookup": tools.config("lookup", parameters=KEYED, timeout_seconds=PATIENCE, effect="read"),
    }
    return lambda **settings: serve(sandbox=namespace.config(**settings), tools=patient)
