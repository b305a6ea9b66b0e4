import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.postgres.twins import reason_to_skip
from tests.support import stores
from tests.support.backends import BACKENDS, sandbox_config
from tests.support.clock import Clock
from tests.support.disk import database_disk, disk  # noqa: F401
from tests.support.runtimes import with_data_runtime
from tests.support.server import PATIENCE, Server
from tests.support.services import Model, Tools
from tests.support.shared import SharedServer

CENTS = {
    "type": "object",
    "properties": {"cents": {"type": "integer"}, "note": {"type": "string"}},
    "required": ["cents"],
}
KEYED = {"type": "object", "properties": {"key": {}}}


def default_config(model, tools):
    """The scripted model, and the tools `charge` (a write), `upsert` (an idempotent write) and
    `lookup` (a read)."""
    return {
        "models": {"default": model.config()},
        "tools": {
            "charge": tools.config("charge", parameters=CENTS),
            "upsert": tools.config("upsert", parameters=KEYED, idempotent=True),
            "lookup": tools.config("lookup", parameters=KEYED, effect="read"),
        },
    }


def pytest_configure():
    if stores.STORE == "postgres":
        stores.postgres_url()  # Before there are workers, so that they share it.


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The SDKs that tests import make millions of objects, and none of them is garbage."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    # A slow test that started last would run alone.
    items.sort(key=lambda item: not item.get_closest_marker("slow"))
    for item in items if stores.STORE == "postgres" else ():
        if reason := reason_to_skip(item.nodeid):
            item.add_marker(pytest.mark.skip(reason))


@pytest.fixture
def tmp_path(tmp_path):
    """Its data directories' databases last only as long as the test."""
    yield tmp_path
    stores.drop_databases(tmp_path)


@pytest.fixture(scope="session", params=BACKENDS)
def backend(request):
    """The "sandbox" configuration of each back end in turn: `serve(sandbox=backend)`."""
    return sandbox_config(request.param)


@pytest.fixture(scope="module")
def idle_servers():
    servers = []
    yield servers
    for server in servers:
        server.close()


@pytest.fixture
def reused_server(request, idle_servers, tmp_path_factory):
    """The server that an earlier test of the file has left, or a new one. None, unless the file has
    the mark `shared_server` and the test asks for `server` and not for `serve`."""
    names = request.fixturenames
    marked = request.node.get_closest_marker("shared_server")
    if not marked or "server" not in names or "serve" in names:
        yield None
        return
    if not idle_servers:
        idle_servers.append(SharedServer(tmp_path_factory.mktemp("shared"), default_config))
    server = idle_servers.pop()
    reusable = False
    yield server
    try:
        reusable = server.is_reusable()
    finally:
        if reusable:
            server.reset()
            idle_servers.append(server)
        else:
            server.close()


@pytest.fixture
def model(reused_server):
    if reused_server:
        yield reused_server.model
        return
    with Model() as service:
        yield service


@pytest.fixture
def tools(reused_server):
    if reused_server:
        yield reused_server.tools
        return
    with Tools() as service:
        yield service


@pytest.fixture
def serve(tmp_path, model, tools):
    """Starts servers. Keyword arguments replace keys of `default_config`."""
    servers = []

    def start(env=None, args=(), **overrides):
        config = default_config(model, tools) | overrides
        servers.append(Server(tmp_path / f"server{len(servers)}", config, env, args))
        return servers[-1].start()

    yield start
    for started in servers:
        started.stop()


@pytest.fixture
def server(request, reused_server):
    return reused_server or request.getfixturevalue("serve")()


@pytest.fixture
def background():
    with ThreadPoolExecutor() as pool:
        yield pool.submit


@pytest.fixture
def gate():
    """For stand-ins to wait at. It opens at the test's end, if not before."""
    opened = threading.Event()
    yield opened
    opened.set()


@pytest.fixture
def lookup_gate(tools, gate):
    """The gate, with each `lookup` waiting at it to answer 1."""
    tools.handlers["lookup"] = lambda exchange: gate.wait(PATIENCE) and exchange.respond(1)
    return gate


@pytest.fixture
def clock(tmp_path):
    return Clock(tmp_path)


@pytest.fixture
def serve_data(serve):
    """As `serve`, with the runtime `data`: numpy, pandas, matplotlib, requests and httpx."""
    return lambda **options: with_data_runtime(serve(**options))
