"""`kubectl apply -k docker/kubernetes`, with a model and a tool in the server's pod."""

import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import cluster
from tests.support.durability import answer, events, failure
from tests.support.server import BASE_IMAGE, KEY, ROOT, Server, eventually
from tests.support.services import block

SERVER_IMAGE = "reprise-server:0.1.0"
NAMESPACES = ("reprise", "reprise-workers", "reprise-nodes")
REPLIES = [block("receipt = charge(cents=500)"), block("final_answer(receipt)")]
# The outside services, on the pod's loopback. Charges are kept where they outlive the pod.
SERVICES = f"""
import threading
from services import Model, Service, Tools
class Both(Model, Tools):
    def server_bind(self):
        self.server_address = ("127.0.0.1", 9000)
        super().server_bind()
    def answer(self, exchange):
        if exchange.path != "/charge":
            return Model.answer(self, exchange)
        with open("/data/charges", "ab") as charges:
            charges.write(exchange.received.body)
        exchange.respond("receipt-1")
both = Both()
both.scripts["Charge the card"] = {REPLIES!r}
both.scripts[""] = ["Here"]  # For `doctor`.
threading.Event().wait()
"""
CONFIG = {
    "models": {
        "default": {
            "provider": "openai",
            "base_url": "http://127.0.0.1:9000/v1",
            "model": "scripted",
        }
    },
    "tools": {
        "charge": {
            "type": "http",
            "url": "http://127.0.0.1:9000/charge",
            "description": "Charges a card.",
            "parameters": {"type": "object", "properties": {"cents": {"type": "integer"}}},
        }
    },
}


def kubectl(*arguments, **options):
    return cluster.kubectl("--namespace=reprise", *arguments, **options)


def inside(*command, **options):
    return kubectl("exec", "-i", "reprise-0", "--", *command, **options)


class Deployment(Server):
    forward = None

    def connect(self):
        """To the pod of the moment, which is also given the outside services."""
        self.disconnect()
        kubectl("rollout", "status", "statefulset/reprise", "--timeout=300s")
        kubectl("wait", "pod/reprise-0", "--for=condition=Ready", "--timeout=300s")
        command = [
            *cluster.KUBECTL,
            "--namespace=reprise",
            "port-forward",
            "service/reprise",
            ":7420",
        ]
        self.forward = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        self.port = int(self.forward.stdout.readline().split(":")[1].split()[0])
        inside("tee", "/tmp/services.py", input=(ROOT / "tests/support/services.py").read_text())
        inside("tee", "/tmp/serve.py", input=SERVICES)
        listening = "until grep -q ':2328 ' /proc/net/tcp; do sleep 0.1; done"
        inside(
            "timeout",
            "60",
            "sh",
            "-c",
            f"setsid python3 /tmp/serve.py >/tmp/log 2>&1 & {listening}",
            input="",
        )

    def disconnect(self):
        if self.forward:
            self.forward.kill()
            self.forward.communicate()


def remove():
    cluster.kubectl("delete", "namespace", *NAMESPACES, "--ignore-not-found")


@pytest.fixture
def deployment(tmp_path):
    """The shipped manifests, under the overlay of docs/operations/kubernetes.md."""
    cluster.prepare()
    cluster.build(SERVER_IMAGE, "server.Dockerfile", BASE_IMAGE, ROOT)
    cluster.cluster("load", SERVER_IMAGE)
    remove()
    cluster.cluster("up")  # Frees the volume.
    cluster.on_node("main", f"rm -r {cluster.PROFILES}")

    shipped = json.loads((cluster.MANIFESTS / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(shipped | CONFIG))
    named = {"name": "reprise", "namespace": "reprise"}
    overlay = {
        "resources": [os.path.relpath(cluster.MANIFESTS, tmp_path)],
        "configMapGenerator": [named | {"behavior": "replace", "files": ["config.json"]}],
        "secretGenerator": [named | {"literals": [f"REPRISE_API_KEY={KEY}"]}],
    }
    (tmp_path / "kustomization.yaml").write_text(json.dumps(overlay))
    assert "would violate" not in cluster.kubectl("apply", "-k", tmp_path, stderr=subprocess.STDOUT)
    deployed = Deployment(tmp_path / "server")
    try:
        deployed.connect()
        yield deployed
    finally:
        deployed.disconnect()
        subprocess.run(
            [*cluster.KUBECTL, "-nreprise", "logs", "reprise-0", "--tail=20"], stdout=2, check=False
        )
        remove()
        cluster.prepare_node("main")


def check_restoring(server, run):
    """With the very commands of docs/operations/kubernetes.md."""
    manual = (ROOT / "docs/operations/kubernetes.md").read_text()
    section = manual.split("## Disaster recovery")[1].split("\n## ")[0]
    back_up, restore, unpause = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)
    env = os.environ | {
        "PATH": f"{cluster.STATE}:{os.environ['PATH']}",
        "KUBECONFIG": str(cluster.STATE / "kubeconfig"),
        "KUBECACHEDIR": str(cluster.STATE / "cache"),
        "k": "kubectl -n reprise",
    }

    def shell(commands):
        return cluster.output("sh", "-ec", commands, env=env, cwd=server.directory, input="")

    waiting = server.script("final_answer(ask_user('Go on?'))", tools=["ask_user"])
    shell(back_up)
    later = server.script("1")
    with ThreadPoolExecutor() as background:
        restored = background.submit(shell, restore)
        released = "--for=jsonpath={.status.phase}=Released"
        cluster.kubectl("wait", "pv/local", released, "--timeout=300s")
        cluster.cluster("up")  # Offers an empty volume.
        verified = restored.result()
    assert run["id"] in verified and "INVALID" not in verified
    server.connect()
    assert "charges" not in inside("ls", "/data", input=""), "the old volume was not lost"
    assert "paused" in server.request("GET", "/readyz").json["detail"]
    assert server.request("GET", f"/v1/runs/{later['id']}").status == 404

    shell(unpause)
    server.connect()
    assert answer(server.decide(waiting, "answer", answer="yes")) == "yes"
    assert server.replay(run)["replay"]["verdict"] == "identical"


def test_the_manifests_run_the_main_job(deployment):
    server = deployment
    checked = inside("reprise", "doctor", "--config", "/etc/reprise/config.json", input="")
    assert "kubernetes, Python" in checked and "FAIL" not in checked
    run = server.run(task="Charge the card", agent={"tools": ["charge"]})
    assert (answer(run), run["sandbox"]["backend"]) == ("receipt-1", "kubernetes")
    assert "succeeded" in inside("reprise", "list", input="")

    slow = server.submit(script=["import time\ntime.sleep(8)\nfinal_answer('awake')"])
    eventually(lambda: events(server, slow, "sandbox.started"))
    kubectl("delete", "pod", "reprise-0")
    server.connect()
    assert answer(server.wait(slow)) == "awake"
    assert server.replay(run)["replay"]["verdict"] == "identical"
    mended = server.fork(run, from_step=1, code="final_answer([charge(cents=500), 'again'])")
    assert answer(mended) == ["receipt-1", "again"]
    assert json.loads(inside("cat", "/data/charges", input="")) == {"cents": 500}
    assert failure(server.script("open('/data/reprise.db')")) == "exception"

    check_restoring(server, run)

    account = "--as=system:serviceaccount:reprise:reprise"
    for request in (
        "get secrets -nreprise",
        "create pods -nreprise",
        "get nodes",
        "create pods --subresource=exec -nreprise-workers",
    ):
        asked = [*cluster.KUBECTL, "auth", "can-i", *request.split(), account]
        assert subprocess.run(asked, capture_output=True, text=True, check=False).stdout == "no\n"
