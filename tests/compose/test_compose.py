"""The Compose files of docker/, on the tests' base image. Run by `scripts/test compose`."""

import contextlib
import json
import os
import subprocess
import uuid

import pytest
from reprise_client import Client

from tests.support.backends import BASE_IMAGE, docker, sandbox_config
from tests.support.runtimes import Index
from tests.support.sandbox import answer
from tests.support.server import KEY, ROOT, Server, eventually

INDEX_PORT = 8000
SERVERS = ("reprise1", "reprise2", "reprise3")
PASSWORD = "it's a p@ss/word"


@contextlib.contextmanager
def composed(file, tmp_path, **variables):
    config = {
        "sandbox": {"backend": "docker", "base_image": BASE_IMAGE},
        "runtimes": {
            "tiny": {"packages": ["tiny==1.0"], "index": f"http://127.0.0.1:{INDEX_PORT}"}
        },
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    env = {name: os.environ[name] for name in ("PATH", "HOME")} | {
        "DOCKER_SOCKET": sandbox_config("docker")["socket"],
        "REPRISE_API_KEY": KEY,
        "REPRISE_BASE": BASE_IMAGE,
        "REPRISE_CONFIG": str(tmp_path / "config.json"),
        "REPRISE_PORT": "0",
        **variables,
    }
    plugin = subprocess.run(["docker", "compose", "version"], capture_output=True, check=False)
    program = ["docker-compose"] if plugin.returncode else ["docker", "compose"]
    command = [*program, "-f", ROOT / file, "-p", f"reprise{uuid.uuid4().hex[:8]}"]

    def run(*arguments, **options):
        return subprocess.check_output([*command, *arguments], env=env, **options).decode()

    try:
        run("up", "--build", "--detach")
        yield run
    finally:
        print(run("logs"))
        run("down", "--volumes", "--rmi", "local")


@pytest.fixture
def compose(tmp_path):
    with composed("docker/compose.yaml", tmp_path) as run:
        yield run


@pytest.fixture
def compose_three(tmp_path):
    secrets = {"REPRISE_DATABASE_PASSWORD": PASSWORD, "REPRISE_CLUSTER_SECRET": "5e" * 32}
    with composed("docker/postgres/compose.yaml", tmp_path, **secrets) as run:
        yield run


def published(compose, service, tmp_path):
    server = Server(tmp_path)
    host, port = compose("port", service, "7420").split(":")
    server.port = int(port)
    assert host == "127.0.0.1"
    return server


def build_runtime(compose, service):
    def inside(*command, **options):
        return compose("exec", "-T", service, *command, **options)

    with Index() as index:
        index.add_wheel("tiny", "1.0")
        ((name, wheel),) = index.files.items()
    inside("sh", "-c", f"mkdir -p /tmp/index/tiny && cat >/tmp/index/tiny/{name}", input=wheel)
    serve = f"python3 -m http.server -b 127.0.0.1 -d /tmp/index {INDEX_PORT}"
    compose("exec", "-T", "--detach", service, *serve.split())
    inside("reprise", "runtime", "build", "tiny", "--config", "/etc/reprise/config.json")


def test_a_server_in_a_container_runs_code_in_its_siblings(compose, tmp_path):
    def inside(*command, **options):
        return compose("exec", "-T", "reprise", *command, **options)

    eventually(lambda: "Reprise is listening" in compose("logs"))
    server = published(compose, "reprise", tmp_path)
    code = "import os\n[os.getuid(), os.path.exists('/data'), os.path.exists('/run/docker.sock')]"
    assert answer(server, code) == [65534, False, False]
    assert "succeeded" in inside("reprise", "list")
    assert "FAIL" not in inside("reprise", "doctor", "--config", "/etc/reprise/config.json")

    # The runtime's files are in the server's volume, at a path that the engine does not have.
    build_runtime(compose, "reprise")
    run = server.script("import tiny\nfinal_answer(tiny.VERSION)", runtime="tiny")
    assert run["answer"] == "1.0", run["error"]

    label = "reprise.instance=" + compose("logs").split("reprise.instance=")[1][:16]
    assert docker("ps", "--quiet", "--filter", f"label={label}")
    compose("kill")
    eventually(lambda: not docker("ps", "--quiet", "--filter", f"label={label}"))


def test_runs_outlive_each_of_three_servers(compose_three, tmp_path):
    compose = compose_three

    def await_ready(*services):
        for service in services:
            inspect = (
                "inspect",
                "-f{{.State.Health.Status}}",
                compose("ps", "-q", service).strip(),
            )
            eventually(lambda inspect=inspect: docker(*inspect) == "healthy", 300)

    def park():
        code = "import tiny\nfinal_answer([tiny.VERSION, wait_for_signal('go')])"
        run = client.run(script=[code], agent={"runtime": "tiny", "tools": ["wait_for_signal"]})
        assert run["status"] == "waiting", run
        return run

    await_ready(*SERVERS)
    front = published(compose, "proxy", tmp_path)
    client = Client(front.url, KEY, retries=12)
    doctor = ("reprise", "doctor", "--config", "/etc/reprise/config.json")
    assert "FAIL" not in compose("exec", "-T", "reprise2", *doctor)
    build_runtime(compose, "reprise1")

    # Only the server that is left can hold the project, so each must have the runtime.
    for left in SERVERS:
        run, others = park(), [name for name in SERVERS if name != left]
        compose("kill", *others)
        assert client.signal(run, "go", left, wait=True)["answer"] == ["1.0", left]
        compose("start", *others)
        await_ready(*others)

    run = park()
    for name in SERVERS:
        compose("up", "--detach", "--no-deps", "--force-recreate", name)
        assert client.get(run)["status"] == "waiting"
        await_ready(name)
    compose("restart", "database")
    assert client.signal(run, "go", 7, wait=True)["answer"] == ["1.0", 7]
    verified = compose("exec", "-T", "reprise3", "reprise", "verify", "--all")
    assert run["id"] in verified and "INVALID" not in verified
    assert PASSWORD not in compose("logs")
