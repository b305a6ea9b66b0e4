"""What a server on PostgreSQL needs for its start, and what it keeps on its own disk."""

import shutil

from tests.support.directory import try_start
from tests.support.server import KEY, Server


def test_a_start_needs_a_key_and_keeps_nothing_in_its_directory(tmp_path):
    server = Server(tmp_path)
    for key in None, "", " ":
        server.env["REPRISE_API_KEY"] = key
        assert "REPRISE_API_KEY" in try_start(server)
    server.env["REPRISE_API_KEY"] = KEY
    try:
        run = server.start().script("1")
        assert not [*server.data.glob("*.db*"), *server.data.glob("*.key")]
        assert not any(
            path.stat().st_mode & 0o077 for path in (server.data, *server.data.iterdir())
        )
        server.stop()
        shutil.rmtree(server.data)
        assert server.start().items("/v1/runs") == [run]
    finally:
        server.stop()
