"""Reprise as it is installed: built from a clone, and run once the clone and the build are gone."""

import os
import shutil
import subprocess

import pytest

from tests.support import server as support
from tests.support.server import ROOT
from tests.support.services import block

IN_CONTAINER = """
set -e
apt-get update -qq
apt-get install -qq -y --no-install-recommends /tmp/reprise.deb >&2
as_service() { runuser -u reprise -- env REPRISE_DATA=/var/lib/reprise reprise "$@"; }
echo 'final_answer(6 * 7)' | as_service run --config /etc/reprise/config.json --script -
as_service replay "$(as_service list | grep -o 'run_[0-9a-z]*')"
apt-get purge -qq -y reprise >&2
test -f /var/lib/reprise/reprise.db
test ! -e /etc/reprise/config.json
"""


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    top = tmp_path_factory.mktemp("package")
    clone, build = top / "clone", top / "clone" / "build"
    call("git", "clone", "--quiet", ROOT.as_uri(), clone)
    call("cmake", "-S", clone, "-B", build, "-G", "Ninja")
    call("cmake", "--build", build, "--parallel", str(os.cpu_count()))
    call("cmake", "--install", build, "--prefix", top / "prefix")
    call("cpack", cwd=build)
    (package,) = build.glob("*.deb")
    shutil.move(package, top / "reprise.deb")
    shutil.rmtree(clone)
    return top


def test_the_installed_binary_runs_and_replays_a_task(installed, monkeypatch, serve, model, tools):
    monkeypatch.setattr(support, "BINARY", installed / "prefix/bin/reprise")
    server = serve()
    task = model.task(block("final_answer(charge(cents=5)['receipt'])"))
    run = server.run(task=task, agent={"tools": ["charge"]})
    assert run["answer"] == 1
    assert server.replay(run)["replay"]["verdict"] == "identical"
    assert len(tools.received("charge")) == 1


def test_the_unit_is_valid(installed):
    unit = installed / "prefix/lib/systemd/system/reprise.service"
    env = os.environ | {"MANPATH": str(installed / "prefix/share/man")}
    assert call("systemd-analyze", "verify", unit, env=env) == ""
    call("dpkg-deb", "--extract", installed / "reprise.deb", installed / "unpacked")
    packaged = installed / "unpacked/usr/lib/systemd/system/reprise.service"
    assert "\nExecStart=/usr/bin/reprise serve " in packaged.read_text()


def test_the_package_runs_in_a_clean_container(installed):
    # Docker's default profiles refuse the namespaces and the /proc that bubblewrap makes.
    relaxed = [
        f"--security-opt={name}=unconfined" for name in ("seccomp", "apparmor", "systempaths")
    ]
    options = [*relaxed, "reprise-base:test"]
    container = call("docker", "create", *options, "sh", "-c", IN_CONTAINER).strip()
    try:
        call("docker", "cp", installed / "reprise.deb", f"{container}:/tmp/reprise.deb")
        said = call("docker", "start", "--attach", container)
    finally:
        call("docker", "rm", "--force", container)
    assert said.startswith("42\n")
    assert "identical" in said
