"""Other people's servers, each started on a loopback port."""

import contextlib
import socket
import subprocess
import time
import urllib.request

from tests.support.server import PATIENCE, eventually


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def fetch(url):
    """The body, or None if there is no good reply."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(url, timeout=PATIENCE) as response:
            return response.read()
    except OSError:
        return None


@contextlib.contextmanager
def running(command, env, health_url, log):
    """Enters once `health_url` answers."""

    def is_ready():
        time.sleep(0.1)
        assert process.poll() is None, log.read_text(errors="replace")[-4000:]
        return fetch(health_url)

    with (
        log.open("wb") as output,
        subprocess.Popen(command, env=env, stdout=output, stderr=output) as process,
    ):
        try:
            eventually(is_ready, 5 * PATIENCE)
            yield
        finally:
            process.kill()
