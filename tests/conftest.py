import pytest

from tests.support.backends import BACKENDS, sandbox_config
from tests.support.runtimes import with_data_runtime
from tests.support.server import Server
from tests.support.services import Model, Tools

CENTS = {
    "type": "object",
    "properties": {"cents": {"type": "integer"}, "note": {"type": "string"}},
    "required": ["cents"],
}
KEYED = {"type": "object", "properties": {"key": {}}}


@pytest.fixture(scope="session", params=BACKENDS)
def backend(request):
    """The "sandbox" configuration of each back end in turn: `serve(sandbox=backend)`."""
    return sandbox_config(request.param)


@pytest.fixture
def model():
    with Model() as service:
        yield service


@pytest.fixture
def tools():
    with Tools() as service:
        yield service


@pytest.fixture
def serve(tmp_path, model, tools):
    """Starts servers. Each has the scripted model and the tools `charge` (a write), `upsert` (an
    idempotent write) and `lookup` (a read); keyword arguments replace keys of the configuration."""
    servers = []

    def start(env=None, args=(), **overrides):
        config = {
            "models": {"default": model.config()},
            "tools": {
                "charge": tools.config("charge", parameters=CENTS),
                "upsert": tools.config("upsert", parameters=KEYED, idempotent=True),
                "lookup": tools.config("lookup", parameters=KEYED, effect="read"),
            },
        }
        servers.append(Server(tmp_path / f"server{len(servers)}", config | overrides, env, args))
        return servers[-1].start()

    yield start
    for started in servers:
        started.stop()


@pytest.fixture
def server(serve):
    return serve()


@pytest.fixture
def serve_data(serve):
    """As `serve`, with the runtime `data`: numpy, pandas, matplotlib, requests and httpx."""
    return lambda **options: with_data_runtime(serve(**options))
