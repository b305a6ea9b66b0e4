import os
import socket
import subprocess
import urllib.request

import pytest

from tests.real_model.common import AT_ONCE, SAMPLING
from tests.support.server import ROOT, Server, eventually


def is_ready(process, url, log):
    assert process.poll() is None, log.read_text(errors="replace")[-4000:]
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=10):
            return True
    except OSError:
        return False


@pytest.fixture
def provider(cases, tmp_path):
    """The model's configuration. Asks for `cases` so that nothing is downloaded without them."""
    if url := os.environ.get("OPENAI_BASE_URL"):
        key = os.environ.get("OPENAI_API_KEY")
        named = {"base_url": url, "model": os.environ.get("REPRISE_MODEL", "local")}
        yield named | ({"api_key": {"env": "OPENAI_API_KEY"}} if key else {})
        return

    script = ROOT / "scripts" / "local-model"
    subprocess.run([script, "--prepare"], check=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, log = f"http://127.0.0.1:{port}/v1", tmp_path / "model.log"
    # The requests that go at once each get a share, and smolagents' are long.
    env = os.environ | {"REPRISE_LOCAL_CONTEXT": "20480", "LLAMA_ARG_N_PARALLEL": str(AT_ONCE)}
    with log.open("wb") as output:
        process = subprocess.Popen(
            [script, "--port", str(port)], stdout=output, stderr=output, env=env
        )
    try:
        eventually(lambda: is_ready(process, f"{url}/models", log), 600)
        yield {"base_url": url, "model": "local"}
    finally:
        process.kill()
        process.wait()


@pytest.fixture
def server(provider, tmp_path):
    config = {"models": {"default": {"provider": "openai"} | provider | SAMPLING}}
    env = {"OPENAI_API_KEY": os.environ.get("OPENAI_API_KEY")}
    started = Server(tmp_path / "server", config, env).start()
    yield started
    started.stop()
