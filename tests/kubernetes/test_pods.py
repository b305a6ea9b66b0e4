"""What a worker's pod is like. The sandbox suite has what code in it cannot do."""

import json
import time

from tests.support import cluster
from tests.support.durability import Gate, answer, events, failure
from tests.support.processes import cpu_seconds
from tests.support.sandbox import limits
from tests.support.server import eventually


def test_a_pod_has_the_policys_limits_and_the_operators_placement(namespace, start, tools):
    runtime_class = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "runc"}
    runtime_class["metadata"] = {"name": "plain"}
    cluster.kubectl("apply", "-f-", input=json.dumps(runtime_class))
    toleration = {"key": "sandboxes", "operator": "Exists"}
    server = start(
        runtime_class="plain",
        node_selector={"kubernetes.io/hostname": "main"},
        tolerations=[toleration],
        image_pull_secrets=["registry"],
        cpu_limit=0.5,
    )
    gate = tools.handlers["lookup"] = Gate()
    agent = {"tools": ["lookup"], "policy": {"memory_mb": 100, "workspace_mb": 8}}
    run = server.submit(script=["lookup()"], agent=agent)
    gate.wait()
    (pod,) = namespace.run_pods().values()
    gate.open()
    assert answer(server.wait(run)) == "done"

    labels = cluster.kubectl("get", "namespace", namespace.name, "-ojsonpath={.metadata.labels}")
    assert json.loads(labels)["pod-security.kubernetes.io/enforce"] == "restricted"
    spec = pod["spec"]
    assert spec["containers"][0]["resources"] == {
        "requests": {"cpu": "10m", "memory": "100Mi"},
        "limits": {"cpu": "500m", "memory": "100Mi"},
    }
    assert [v.get("emptyDir") for v in spec["volumes"]] == [
        {"medium": "Memory", "sizeLimit": "8Mi"}
    ] * 5
    assert (spec["runtimeClassName"], spec["activeDeadlineSeconds"]) == ("plain", 86400)
    assert spec["nodeSelector"]["kubernetes.io/hostname"] == "main"
    assert toleration in spec["tolerations"] and spec["imagePullSecrets"] == [{"name": "registry"}]
    assert limits(server) == {
        "memory_mb": "cgroup",
        "max_processes": "rlimit",
        "workspace_mb": "tmpfs",
        "step_cpu_seconds": "sampled",
    }


def test_the_pod_has_a_network_that_the_code_has_not(namespace, start, tools):
    server = start()
    gate = tools.handlers["lookup"] = Gate()
    code = (
        "import socket\nlookup()\n[socket.if_nameindex(), open('/proc/net/route').readlines()[1:]]"
    )
    run = server.submit(script=[code], agent={"tools": ["lookup"]})
    gate.wait()
    (name,) = namespace.run_pods()
    assert "eth0" in namespace.kubectl("exec", name, "--", "ls", "/sys/class/net")
    gate.open()
    interfaces, routes = answer(server.wait(run))
    assert "eth0" not in dict(interfaces).values() and routes == []


def test_a_runs_data_cannot_be_read_in_the_pods_log(namespace, start, tools):
    server = start()
    gate = tools.handlers["lookup"] = Gate()
    code = (
        "import sys\nprint('private ' * 999)\nprint('private', file=sys.stderr)\nlookup('private')"
    )
    run = server.submit(script=[code], agent={"tools": ["lookup"]})
    gate.wait()
    (name,) = namespace.run_pods()
    log = namespace.kubectl("logs", name, errors="replace")
    gate.open()
    assert len(log) > 4000 and "private" not in log
    assert answer(server.wait(run)) == "done"


def test_code_cannot_reach_the_nodes_disk_or_the_init_process(start):
    code = """
import os, resource, signal
def refused(action, *arguments):
    try:
        action(*arguments)
    except OSError:
        return True
    return False
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGSTOP, signal.SIGKILL):
    refused(os.kill, 1, number)
paths = ("/root/termination-log", "/dev/termination-log", "/inputs/a", "/proc/1/fd/1")
opened = [path for path in paths if not refused(open, path, "a")]
opened, refused(os.setpriority, 0, 1, 19), refused(resource.prlimit, 1, resource.RLIMIT_CPU, (0, 0))
"""
    assert answer(start().script(code)) == [[], True, True]


def test_a_worker_that_does_not_read_costs_the_server_no_time(start, tools):
    def answer_at_length(exchange):
        time.sleep(1)  # The supervisor is stopped meanwhile.
        exchange.respond("x" * (15 << 20))

    server = start()
    tools.handlers["lookup"] = answer_at_length
    code = """
import os, signal, threading
threading.Timer(0.3, os.kill, (os.getppid(), signal.SIGSTOP)).start()
lookup()
"""
    run = server.submit(
        script=[code], agent={"tools": ["lookup"], "policy": {"step_wall_seconds": 8}}
    )
    eventually(lambda: events(server, run, "call.finished"))
    before = cpu_seconds(server.process.pid)
    assert failure(server.wait(run)) == "step_wall_limit"
    assert cpu_seconds(server.process.pid) - before < 2, "the loop spins"


def test_a_stopped_supervisor_does_not_outlive_the_server(namespace, start):
    server = start()
    code = """
import os, signal, time
os.kill(os.getppid(), signal.SIGSTOP)
open("/workspace/stopped", "w").close()
time.sleep(600)
"""
    run = server.submit(script=[code], agent={"policy": {"step_wall_seconds": 600}})
    eventually(lambda: server.get(f"/v1/runs/{run['id']}")["sandbox"])
    (name,) = namespace.run_pods()
    eventually(lambda: namespace.kubectl("exec", name, "--", "ls", "/workspace"))
    server.kill()
    eventually(lambda: namespace.get("pod", name)["status"]["phase"] == "Succeeded")
    namespace.kubectl("delete", "pods", "--all")
