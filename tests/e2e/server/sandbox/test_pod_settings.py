"""What of the Kubernetes back end needs no cluster. The rest is in tests/kubernetes."""

import json
import socket
import subprocess

import pytest

from tests.support.sandbox import refusal
from tests.support.server import BINARY


@pytest.fixture
def sandbox():
    """Its API server is a port that is ours, and on which nothing listens."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        server = f"https://127.0.0.1:{bound.getsockname()[1]}"
        yield {"backend": "kubernetes", "image": "worker:1", "server": server, "token": "private"}


@pytest.mark.parametrize(
    "wrong",
    [
        {"image": None},
        {"server": None},
        {"server": "http://127.0.0.1:1"},
        {"server": "https://user@127.0.0.1:1"},
        {"token": None},
        {"token": {"file": "absent"}},
        {"authority": "absent"},
        {"authority": __file__},
        {"namespace": "a/../b"},
        {"node_selector": {"pool": 1}},
        {"node_selector": {"kubernetes.io/arch": "s390x"}},
        {"tolerations": ["all"]},
        {"cpu_request": 2},
        {"base_image": "debian"},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_a_bad_setting_is_named(tmp_path, sandbox, wrong):
    assert f"sandbox.{next(iter(wrong))}" in refusal(tmp_path, sandbox | wrong)


def test_no_server_starts_without_its_cluster(tmp_path, sandbox):
    message = refusal(tmp_path, sandbox)
    assert f"cannot reach Kubernetes at {sandbox['server']}" in message
    assert "private" not in message


def test_the_nodes_profile_allows_two_namespaces_and_no_mount():
    profile = json.loads(subprocess.check_output([BINARY, "seccomp-profile"]))
    allowed = [rule for rule in profile["syscalls"] if rule["action"] == "SCMP_ACT_ALLOW"]
    (unshare,) = (rule for rule in allowed if rule["names"] == ["unshare"])
    assert [(arg["op"], arg["value"]) for arg in unshare["args"]] == [("SCMP_CMP_EQ", 0x50000000)]
    assert profile["defaultAction"] == "SCMP_ACT_ERRNO"
    assert not {"mount", "setns", "ptrace", "bpf"} & {n for rule in allowed for n in rule["names"]}
