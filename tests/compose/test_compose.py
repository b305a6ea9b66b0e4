"""docker/compose.yaml, on the tests' base image. Run by `scripts/test compose`."""

import json
import os
import subprocess
import uuid

import pytest

from tests.support.backends import BASE_IMAGE, docker, sandbox_config
from tests.support.runtimes import Index
from tests.support.sandbox import answer
from tests.support.server import KEY, ROOT, Server, eventually

INDEX_PORT = 8000


@pytest.fixture
def compose(tmp_path):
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
    }
    plugin = subprocess.run(["docker", "compose", "version"], capture_output=True, check=False)
    program = ["docker-compose"] if plugin.returncode else ["docker", "compose"]
    command = [*program, "-f", ROOT / "docker/compose.yaml", "-p", f"reprise{uuid.uuid4().hex[:8]}"]

    def run(*arguments, **options):
        return subprocess.check_output([*command, *arguments], env=env, **options).decode()

    try:
        run("up", "--build", "--detach")
        yield run
    finally:
        print(run("logs"))
        run("down", "--volumes", "--rmi", "local")


def test_a_server_in_a_container_runs_code_in_its_siblings(compose, tmp_path):
    def inside(*command, **options):
        return compose("exec", "-T", "reprise", *command, **options)

    eventually(lambda: "Reprise is listening" in compose("logs"))
    server = Server(tmp_path)
    host, port = compose("port", "reprise", "7420").split(":")
    server.port = int(port)
    assert host == "127.0.0.1"
    code = "import os\n[os.getuid(), os.path.exists('/data'), os.path.exists('/run/docker.sock')]"
    assert answer(server, code) == [65534, False, False]
    assert "succeeded" in inside("reprise", "list")
    assert "FAIL" not in inside("reprise", "doctor", "--config", "/etc/reprise/config.json")

    # The runtime's files are in the server's volume, at a path that the engine does not have.
    with Index() as index:
        index.add_wheel("tiny", "1.0")
        ((name, wheel),) = index.files.items()
    inside("sh", "-c", f"mkdir -p /tmp/index/tiny && cat >/tmp/index/tiny/{name}", input=wheel)
    serve = f"python3 -m http.server -b 127.0.0.1 -d /tmp/index {INDEX_PORT}"
    compose("exec", "-T", "--detach", "reprise", *serve.split())
    inside("reprise", "runtime", "build", "tiny", "--config", "/etc/reprise/config.json")
    run = server.script("import tiny\nfinal_answer(tiny.VERSION)", runtime="tiny")
    assert run["answer"] == "1.0", run["error"]

    label = "reprise.instance=" + compose("logs").split("reprise.instance=")[1][:16]
    assert docker("ps", "--quiet", "--filter", f"label={label}")
    compose("kill")
    eventually(lambda: not docker("ps", "--quiet", "--filter", f"label={label}"))
