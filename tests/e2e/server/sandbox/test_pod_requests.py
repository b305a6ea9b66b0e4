"""What the Kubernetes back end says to an API server, and how it reads the answers."""

import json
import ssl
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

from tests.support.sandbox import refusal
from tests.support.site import make_certificate

NEXT_PAGE = "a+b/c=&"
RUNNING = {"containerStatuses": [{"name": "worker", "state": {"running": {}}}]}
EVICTED = {"reason": "Evicted", "message": "the node is full"}


class Api(BaseHTTPRequestHandler):
    """Has two orphans. A new pod runs once it is watched, and is evicted once it has its orders."""

    protocol_version = "HTTP/1.1"

    def log_message(self, *args):
        pass

    def reply(self, *values):
        body = "".join(json.dumps(value) + "\n" for value in values).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_POST(self):
        self.server.pod = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.reply({})

    def do_DELETE(self):
        self.server.deleted.add(urlsplit(self.path).path.rpartition("/")[2])
        self.reply({})

    def do_GET(self):
        query = parse_qs(urlsplit(self.path).query)
        if "stdin" in query:
            self.attach()
        elif "watch" in query:
            self.server.watched_from = query["resourceVersion"]
            status = EVICTED if self.server.orders else RUNNING
            self.reply({"type": "BOOKMARK"}, {"type": "MODIFIED", "object": {"status": status}})
        elif "limit" in query:
            last = query.get("continue") == [NEXT_PAGE]
            names = {"second" if last else "first"} - self.server.deleted
            items = [{"metadata": {"name": name}} for name in names]
            self.reply({"items": items, "metadata": {"continue": "" if last else NEXT_PAGE}})
        else:
            self.reply({"metadata": {"resourceVersion": "7 8"}})

    def attach(self):
        self.send_response(101)
        self.send_header("Sec-WebSocket-Protocol", "v4.channel.k8s.io")
        self.end_headers()
        _, length, mask = struct.unpack(">HH4s", self.rfile.read(8))
        frame = bytes(byte ^ mask[i % 4] for i, byte in enumerate(self.rfile.read(length)))[1:]
        self.server.orders = json.loads(frame[8 : 8 + int.from_bytes(frame[:4], "big")])
        self.close_connection = True


@pytest.fixture
def api(tmp_path):
    certificate, key = make_certificate(tmp_path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with ThreadingHTTPServer(("127.0.0.1", 0), Api) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.deleted, server.orders = set(), None
        server.settings = {
            "backend": "kubernetes",
            "server": f"https://127.0.0.1:{server.server_port}",
            "authority": str(certificate),
            "token": "private",
            "image": "worker:1",
        }
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_pod_is_created_watched_given_orders_and_found_evicted(tmp_path, api):
    tolerations = [{"key": "pool", "tolerationSeconds": 2**53 + 1}]
    placement = {"tolerations": tolerations, "image_pull_secrets": ["registry"]}
    message = refusal(tmp_path, api.settings | placement | {"node_selector": {"pool": "a"}})

    assert "the pod was stopped: Evicted: the node is full" in message
    assert {"first", "second"} <= api.deleted
    assert api.watched_from == ["7 8"]
    annotations = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "true"}
    assert api.pod["metadata"]["annotations"] == annotations
    spec = api.pod["spec"]
    assert spec["tolerations"] == tolerations
    assert spec["imagePullSecrets"] == [{"name": "registry"}]
    assert spec["nodeSelector"]["pool"] == "a" and "runtimeClassName" not in spec
    assert spec["automountServiceAccountToken"] is False
    (container,) = spec["containers"]
    assert container["resources"]["limits"] == {"cpu": "1000m", "memory": "512Mi"}
    assert container["securityContext"]["capabilities"] == {"drop": ["ALL"]}
    assert api.orders["writable"] == [mount["mountPath"] for mount in container["volumeMounts"]]
    assert (api.orders["memory_mb"], api.orders["rlimits"]["RLIMIT_CORE"]) == (512, 0)
    assert api.orders["environment"]["PWD"] == "/workspace"
