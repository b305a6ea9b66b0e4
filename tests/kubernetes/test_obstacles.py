"""What keeps a pod from starting is named on the run, or by a server that will not start."""

import json
import subprocess

import pytest

from tests.support import cluster
from tests.support.durability import answer, events, failure
from tests.support.pages import Visitor
from tests.support.runtimes import publish_runtimes
from tests.support.sandbox import refusal
from tests.support.server import PATIENCE, eventually
from tests.support.services import block


def delay_of(server, run):
    return eventually(lambda: server.get(f"/v1/runs/{run['id']}").get("sandbox_delay"))


def set_quota(namespace, pods):
    patch = json.dumps({"spec": {"hard": {"pods": str(pods)}}})
    namespace.kubectl("patch", "quota", "workers", "--patch", patch)
    eventually(lambda: namespace.get("quota", "workers")["status"]["hard"]["pods"] == str(pods))


@pytest.mark.parametrize("by_model", [False, True], ids=["script", "task"])
def test_a_run_waits_for_its_quota(namespace, start, model, by_model):
    server = start()
    set_quota(namespace, 0)
    code = "final_answer(7)"
    run = server.submit(**({"task": model.task(block(code))} if by_model else {"script": [code]}))
    assert "exceeded quota: workers" in delay_of(server, run)
    assert "exceeded quota" in Visitor(server).sign_in().show(run).text
    set_quota(namespace, 5)
    run = server.wait(run)
    assert answer(run) == 7 and "sandbox_delay" not in run
    assert "exceeded quota" in events(server, run, "sandbox.delayed")[0]["message"]


def test_a_pod_that_fits_no_node(namespace, serve, tmp_path):
    huge = {"memory_mb": 140_000}
    server = serve(sandbox=namespace.config(), policy_ceiling=huge)
    run = server.submit(script=["1"], agent={"policy": huge})
    assert "cannot be scheduled: Unschedulable: 0/1 nodes" in delay_of(server, run)
    assert "Insufficient memory" in server.cancel(run)["sandbox_delay"]


def test_a_run_that_never_gets_a_pod_fails_with_the_cause(namespace, start, tmp_path):
    server = start(start_seconds=6)
    set_quota(namespace, 0)
    (tmp_path / "step.py").write_text("1")
    done = server.cli("run", "--json", "--script", tmp_path / "step.py")
    assert "Waiting for a sandbox: Kubernetes answered 403" in done.stderr
    run = json.loads(done.stdout)
    assert failure(run) == "sandbox_unavailable" and "exceeded quota" in run["error"]["message"]


def test_a_runtime_waits_for_its_image(start):
    server = start()
    config = server.directory / "recipes.json"
    config.write_text(json.dumps({"runtimes": {"bare": {"packages": []}}}))
    server.cli("runtime", "build", "bare", "--config", config, "--data", server.data)
    digest = (server.data / "runtimes/names/bare").resolve(strict=True).name
    cluster.on_node("main", f"ctr images list -q | grep {digest} | xargs -r ctr images remove")
    run = server.submit(script=["final_answer(7)"], agent={"runtime": "bare"})
    delay = delay_of(server, run)
    assert "ImagePull" in delay and f"reprise-runtime:{digest}" in delay
    publish_runtimes(server)
    assert answer(server.wait(run)) == 7


@pytest.mark.parametrize(
    ("patch", "wanted"),
    [
        ({"op": "remove", "path": "/rules/0/verbs/0"}, 'cannot create resource "pods"'),
        ({"op": "remove", "path": "/rules/0/verbs/1"}, 'cannot get resource "pods"'),
        ({"op": "remove", "path": "/rules/1"}, 'resource "pods/attach"'),
    ],
    ids=["create", "get", "attach"],
)
def test_a_denied_permission(namespace, start, patch, wanted):
    server = start()
    namespace.kubectl("patch", "role", "reprise", "--type=json", "--patch", json.dumps([patch]))
    run = server.script("1")
    assert failure(run) == "sandbox_unavailable" and wanted in run["error"]["message"]


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        ({"image": "absent:1", "start_seconds": 6}, "ImagePull"),
        ({"image": "Not A Name"}, "InvalidImageName"),
        ({"node_selector": {"pool": "absent"}, "start_seconds": 3}, "node affinity/selector"),
        ({"runtime_class": "absent"}, 'RuntimeClass "absent" not found'),
        ({"seccomp_profile": "absent.json", "start_seconds": 6}, "cannot load seccomp profile"),
        ({"seccomp_profile": "RuntimeDefault"}, "the pod cannot leave its network"),
        ({"token": "not-a-token"}, "it does not accept the token"),
        ({"namespace": "default"}, 'cannot list resource "pods"'),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_server_that_can_have_no_safe_pod_does_not_start(namespace, tmp_path, settings, wanted):
    assert wanted in refusal(tmp_path, namespace.config(**settings))


def test_an_api_server_of_another_authority_is_refused(namespace, tmp_path):
    other = tmp_path / "other.crt"
    make = ["openssl", "req", "-x509", "-nodes", "-subj", "/CN=other", "-newkey", "ed25519"]
    subprocess.run(
        [*make, "-keyout", tmp_path / "key", "-out", other], check=True, timeout=PATIENCE
    )
    assert "certificate" in refusal(tmp_path, namespace.config(authority=str(other)))


def test_a_token_is_replaced_under_a_running_server(namespace, start, tmp_path):
    file = tmp_path / "token"
    file.write_text(namespace.token() + "\n")
    server = start(
        token={"file": str(file)}, server=namespace.server.replace("127.0.0.1", "localhost")
    )
    namespace.kubectl("create", "rolebinding", "next", "--role=reprise", namespace.account("next"))
    namespace.kubectl("delete", "rolebinding", "server")
    assert "forbidden" in server.script("1")["error"]["message"]
    file.write_text(namespace.token("next"))
    assert answer(server.script("final_answer(7)")) == 7
