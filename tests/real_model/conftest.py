import os

import pytest

from tests.real_model.common import REPLY_SECONDS, SAMPLING, local_model
from tests.support.server import Server


@pytest.fixture
def provider(cases, tmp_path):
    """The model's configuration. Asks for `cases` so that nothing is downloaded without them."""
    if url := os.environ.get("OPENAI_BASE_URL"):
        key = os.environ.get("OPENAI_API_KEY")
        named = {"base_url": url, "model": os.environ.get("REPRISE_MODEL", "local")}
        yield named | ({"api_key": {"env": "OPENAI_API_KEY"}} if key else {})
        return

    with local_model(tmp_path) as url:
        yield {"base_url": url, "model": "local"}


@pytest.fixture
def server(provider, tmp_path):
    model = {"provider": "openai", "timeout_seconds": REPLY_SECONDS} | provider | SAMPLING
    config = {"models": {"default": model}}
    env = {"OPENAI_API_KEY": os.environ.get("OPENAI_API_KEY")}
    started = Server(tmp_path / "server", config, env).start()
    yield started
    started.stop()
