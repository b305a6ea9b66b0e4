"""Clients that read a reply slowly, or not at all."""

import http.client
import socket

from tests.support.server import KEY, PATIENCE

STREAM = {"Accept": "text/event-stream"}


def ask(server, path, headers=None):
    """Sends a request, and gives its response with the body unread."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE)
    connection.connect()
    # Or the kernel would take megabytes on the client's behalf.
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 17)
    sent = {"Authorization": f"Bearer {KEY}", "Connection": "close"} | (headers or {})
    connection.request("GET", path, headers=sent)
    response = connection.getresponse()
    assert response.status == 200, response.read()
    return response
