"""What is particular to the Docker back end. See also test_sandbox.py."""

import json
import shutil
import socketserver
import subprocess
import threading
import uuid

import pytest

from tests.support.backends import BASE_IMAGE, docker, sandbox_config
from tests.support.sandbox import STUBBORN, answer, refusal
from tests.support.server import BINARY, Server, eventually
from tests.support.services import Exchange


@pytest.fixture
def sandbox():
    return sandbox_config("docker")


@pytest.fixture
def derive():
    """Makes a base image with one more instruction. Ask for it before `serve`, so that it removes
    the images only once the servers have stopped."""
    name = f"reprise-base:{uuid.uuid4().hex}"
    label = f"label=base={name}"

    def make(instruction):
        container = docker("create", BASE_IMAGE, "true")
        docker("commit", "-c", f"LABEL base={name}", "-c", instruction, container, name)
        docker("rm", container)
        return name

    yield make
    eventually(lambda: not docker("ps", "--all", "--quiet", "--filter", label))
    while images := docker("images", "--quiet", "--filter", label).split():
        docker("rmi", images[0])  # The newest, on which none depends.


def containers(label):
    return set(docker("ps", "--all", "--quiet", "--filter", f"label={label}").split())


def label_of(server):
    return "reprise.instance=" + server.log.split("reprise.instance=")[1][:16]


def test_a_warm_container_is_confined_used_once_and_removed(serve, sandbox):
    server = serve(sandbox=sandbox | {"warm_workers": 1, "extra_warm_workers": 0})
    label = label_of(server)
    (warm,) = containers(label)
    (details,) = json.loads(docker("inspect", warm))
    wanted = {
        "NetworkMode": "none",
        "ReadonlyRootfs": True,
        "Memory": 512 << 20,
        "PidsLimit": 65,
        "LogConfig": {"Type": "none", "Config": {}},
    }
    assert {key: details["HostConfig"][key] for key in wanted} == wanted
    assert details["HostConfig"]["MemorySwap"] in (512 << 20, -1)  # -1: the kernel cannot.
    assert [mount for mount in details["Mounts"] if mount["Type"] != "tmpfs"] == []

    assert server.script("1")["sandbox"]["limits"] == {
        "memory_mb": "cgroup",
        "max_processes": "cgroup",
        "workspace_mb": "tmpfs",
        "step_cpu_seconds": "sampled",
    }
    code = """
        import re
        re.search("([0-9a-f]{12})[0-9a-f]{52}/hostname", open("/proc/self/mountinfo").read())[1]
    """
    used = answer(server, code)
    # What stays is the sandbox that previews code, and a new spare.
    eventually(lambda: len(now := containers(label)) == 2 and used not in now)
    server.stop()
    eventually(lambda: not containers(label))


def test_a_killed_servers_containers_end_and_only_its_orphans_are_removed(
    serve, sandbox, tools, tmp_path
):
    server = serve(sandbox=sandbox)
    label = label_of(server)
    cling = """
import os, signal
os.kill(1, signal.SIGSTOP)
try:
    held = open("/proc/1/fd/0", "w")
except PermissionError:
    lookup(key=1)
"""
    run = server.submit(script=[cling + STUBBORN], agent={"tools": ["lookup"]})
    eventually(lambda: tools.requests)
    assert containers(label)
    server.kill()
    eventually(lambda: not containers(label))

    # As if the server had died between creating a container and starting it.
    orphan = docker("create", "--label", label, BASE_IMAGE, "true")[:12]
    shutil.copytree(server.data, tmp_path / "copy" / "data")
    copy = Server(tmp_path / "copy", server.config).start()
    try:
        assert containers(label) == {orphan}
        server.start()
        assert orphan not in containers(label)
        server.cancel(run)
    finally:
        copy.stop()


@pytest.mark.slow
@pytest.mark.long
def test_the_image_is_made_on_first_use_and_gives_no_variable(sandbox, derive, serve):
    settings = sandbox | {"base_image": derive("ENV FROM_THE_IMAGE=1 PYTHONPATH=/etc")}
    server = serve(sandbox=settings)
    assert "building the image reprise-worker:" in server.log
    code = "import os\ndict(os.environ)"
    assert answer(server, code) == answer(serve(), code)


def test_a_container_that_is_killed_from_outside_fails_only_its_run(serve, sandbox, tools):
    server = serve(sandbox=sandbox)
    run = server.submit(
        script=["import time; lookup(key=1); time.sleep(60)"], agent={"tools": ["lookup"]}
    )
    eventually(lambda: tools.requests)
    subprocess.run(
        ["docker", "kill", *containers(label_of(server))], capture_output=True, check=False
    )
    assert server.wait(run)["error"]["code"] == "worker_died"
    assert answer(server, "1 + 1") == 2


@pytest.mark.long
def test_an_image_that_cannot_be_made_gives_the_cause_and_the_command(tmp_path, sandbox, derive):
    base = derive("ENV PATH=/nowhere")
    message = refusal(tmp_path, sandbox | {"base_image": base})
    assert "apt-get: not found" in message
    assert f"--build-arg BASE={base} - <docker/worker.Dockerfile" in message


def test_an_unknown_oci_runtime_is_refused(tmp_path, sandbox):
    assert "sandbox.oci_runtime" in refusal(tmp_path, sandbox | {"oci_runtime": "absent"})


def test_settings_that_lead_to_no_engine(tmp_path):
    plain, absent = {"backend": "docker"}, tmp_path / "absent"
    unreachable = f"cannot reach Docker at {absent}"
    assert unreachable in refusal(tmp_path, plain, DOCKER_HOST=f"unix://{absent}")
    assert "must start with unix://" in refusal(tmp_path, plain, DOCKER_HOST="tcp://127.0.0.1:1")
    plain["socket"] = str(absent)
    assert unreachable in refusal(tmp_path, plain, DOCKER_HOST="tcp://127.0.0.1:1")
    assert "sandbox.socket" in refusal(tmp_path, plain | {"socket": "docker.sock"})
    assert "sandbox.base_image" in refusal(tmp_path, plain | {"base_image": 'a"&b'})
    assert "sandbox.cgroup" in refusal(tmp_path, plain | {"cgroup": False})


class Engine(socketserver.UnixStreamServer):
    """Tells its version, and then fails."""

    def answer(self, exchange):
        exchange.respond(self.version, 200 if exchange.path == "/version" else 500)


def test_the_api_version_is_agreed_and_podman_is_refused(tmp_path):
    sandbox = {"backend": "docker", "socket": str(tmp_path / "s")}
    handler = type("Handler", (Exchange,), {"disable_nagle_algorithm": False})
    with Engine(sandbox["socket"], handler) as engine:
        engine.requests = []
        threading.Thread(target=engine.serve_forever, args=(0.01,), daemon=True).start()
        for newest, oldest, path in [("1.41", "1.12", "/v1.41"), ("1.52", "1.44", "/v1.44")]:
            engine.version = {"ApiVersion": newest, "MinAPIVersion": oldest}
            refusal(tmp_path, sandbox)
            assert engine.requests[-1].path == f"{path}/info"
        engine.version = {"ApiVersion": "1.40"}
        assert "Docker 20.10" in refusal(tmp_path, sandbox)
        engine.version = {"ApiVersion": "1.41", "Components": [{"Name": "Podman Engine"}]}
        command = [BINARY, "doctor", "--config", tmp_path / "config.json", "--data", tmp_path / "d"]
        done = subprocess.run(command, env={}, capture_output=True, text=True, check=False)
        engine.shutdown()
    assert done.returncode == 1 and "is Podman, which cannot run the sandboxes" in done.stdout
