"""A web site on loopback, over HTTP or HTTPS, for a sandbox's requests to reach."""

import contextlib
import ssl
import subprocess
from textwrap import dedent

from tests.support.services import Exchange, Service

# Code for a sandbox: fetch(URL, …) gives [status, text, Reprise-Error] whatever the status.
FETCH = """
import json, os, urllib.error, urllib.request
def fetch(url, data=None, headers={}, method=None):
    try:
        reply = urllib.request.urlopen(urllib.request.Request(url, data, headers, method=method))
    except urllib.error.HTTPError as error:
        reply = error
    return [reply.status, reply.read().decode(), reply.headers["Reprise-Error"]]
"""


def make_certificate(directory):
    """Returns the paths of a self-signed certificate for loopback, and of its key."""
    paths = directory / "site.pem", directory / "site.key"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=site"
    names = "subjectAltName=DNS:localhost,IP:127.0.0.1"
    subprocess.run(
        [*command.split(), "-addext", names, "-out", paths[0], "-keyout", paths[1]],
        check=True,
        capture_output=True,
    )
    return paths


class Visit(Exchange):
    do_HEAD = do_PUT = do_DELETE = Exchange.do_POST

    def handle(self):
        with contextlib.suppress(ssl.SSLError):
            super().handle()


class Site(Service):
    """Answers with the request's body, or else "hello", unless `pages` has a function under the
    path that takes the `Exchange`."""

    def __init__(self, certificate=None):
        super().__init__()
        self.RequestHandlerClass = Visit
        self.pages = {}
        self.context = None
        self.host = f"127.0.0.1:{self.server_port}"
        if certificate:
            self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self.context.load_cert_chain(*certificate)
            self.host = f"localhost:{self.server_port}"
            self.url = f"https://{self.host}"

    def get_request(self):
        connection, peer = super().get_request()
        if self.context:
            connection = self.context.wrap_socket(connection, True, do_handshake_on_connect=False)
        return connection, peer

    def answer(self, visit):
        page = self.pages.get(visit.path.partition("?")[0])
        if page:
            page(visit)
        elif visit.command == "HEAD":
            visit.respond(b"", headers={"Content-Length": 5})
        else:
            visit.respond(visit.received.body or b"hello")


def run_code(server, *steps, hosts=(), secrets=(), policy=None, **variables):
    """Runs a script that has `fetch` and the variables."""
    script = [FETCH + dedent(steps[0]), *map(dedent, steps[1:])]
    agent = {"secrets": list(secrets), "policy": {"allow_hosts": list(hosts)} | (policy or {})}
    return server.run(script=script, agent=agent, variables=variables)


def answer_of(run):
    assert run["status"] == "succeeded", run["error"] or run["waiting"]
    return run["answer"]
