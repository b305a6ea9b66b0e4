"""Pods, streams, nodes and the server go away. Runs finish, and no write is made twice."""

import json
import subprocess
import threading

import pytest

from tests.support import cluster
from tests.support.durability import answer, charged, events, failure
from tests.support.server import PATIENCE, eventually
from tests.support.services import block

AGENT = {"tools": ["charge", "lookup"], "policy": {"step_wall_seconds": 300}}
# Its processor time is looked at several times before it is known what became of its pod.
FRUGAL = {"step_wall_seconds": 300, "step_cpu_seconds": 2}


class Held:
    """Runs that have made two writes, and wait in the middle of their second step."""

    def __init__(self, server, tools, count=1, agent=AGENT):
        self.server, self.tools = server, tools
        self.released = threading.Event()
        tools.handlers["lookup"] = self.hold
        self.runs = [server.submit(script=self.script(10 * n), agent=agent) for n in range(count)]
        eventually(lambda: len(tools.received("lookup")) == count)

    @staticmethod
    def script(base):
        return [
            f"kept = [charge({base + 1})['echo']['cents']]",
            f"kept += [charge({base + 2})['echo']['cents'], lookup()]\n"
            f"final_answer([*kept, charge({base + 3})['echo']['cents']])",
        ]

    def hold(self, exchange):
        self.released.wait(PATIENCE)
        exchange.respond("found")

    def losses(self):
        lost = (events(self.server, run, "sandbox.lost") for run in self.runs)
        return [event["message"] for some in lost for event in some]

    def finish(self):
        self.released.set()
        bases = range(0, 10 * len(self.runs), 10)
        for base, run in zip(bases, self.runs, strict=True):
            assert answer(self.server.wait(run)) == [base + 1, base + 2, "found", base + 3]
            assert not any(step["killed"] for step in self.server.steps(run))
        assert sorted(charged(self.tools)) == [base + n for base in bases for n in (1, 2, 3)]


def test_a_pod_is_deleted_in_mid_step_and_the_server_is_killed(namespace, start, tools):
    server = start()
    held = Held(server, tools, count=3)
    victim = min(namespace.run_pods())
    namespace.kubectl("delete", "pod", victim)
    assert eventually(held.losses) == [f"the pod was deleted (pod {namespace.name}/{victim})"]
    eventually(lambda: sum(len(events(server, r, "sandbox.started")) for r in held.runs) == 4)

    before = namespace.pods().keys()
    server.kill()
    server.start()
    assert len(before) == 4 and not before & namespace.pods().keys()
    held.finish()
    assert server.replay(held.runs[0])["replay"]["verdict"] == "identical"
    eventually(lambda: not namespace.pods())


def test_a_write_in_flight_outlasts_its_pod(namespace, start, tools):
    def delete_then_answer(exchange):
        namespace.kubectl("delete", "pods", "--all", "--force")
        eventually(lambda: len(events(server, run, "sandbox.started")) == 2)
        exchange.respond("charged")

    server = start()
    tools.handlers["charge"] = delete_then_answer
    run = server.submit(script=["final_answer(charge(5))"], agent=AGENT)
    assert answer(server.wait(run)) == "charged"
    assert charged(tools) == [5]


def test_an_evicted_pod(namespace, start, tools):
    held = Held(start(), tools)
    (name,) = namespace.run_pods()
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    path = f"/api/v1/namespaces/{namespace.name}/pods/{name}/eviction"
    cluster.kubectl("create", "--raw", path, "-f-", input=json.dumps(eviction))
    assert "EvictionByEvictionAPI" in eventually(held.losses)[0]
    held.finish()


def test_a_pod_past_its_deadline(start, tools):
    held = Held(start(deadline_seconds=10), tools)
    assert eventually(held.losses)
    held.finish()


def test_the_api_server_is_killed(start, tools):
    held = Held(start(), tools, count=2, agent=AGENT | {"policy": FRUGAL})
    cluster.on_node("main", "kill -9 $(pidof kube-apiserver)")
    eventually(lambda: len(held.losses()) == 2)
    held.finish()


@pytest.fixture
def second_node():
    cluster.cluster("join", "second")
    cluster.prepare_node("second")
    yield "second"
    cluster.kubectl("uncordon", "main")
    cluster.cluster("leave", "second")


@pytest.mark.parametrize("step_wall_seconds", [300, 12], ids=["found-silent", "at-the-wall-limit"])
def test_a_node_dies_without_a_word(second_node, namespace, start, tools, step_wall_seconds):
    server = start()
    cluster.kubectl("cordon", "main")
    policy = FRUGAL | {"step_wall_seconds": step_wall_seconds}
    held = Held(server, tools, agent=AGENT | {"policy": policy})
    assert [pod["spec"]["nodeName"] for pod in namespace.run_pods().values()] == [second_node]
    # Freezing a cgroup fails now and then.
    pause = ["docker", "pause", f"reprise-node-{second_node}"]
    eventually(lambda: subprocess.run(pause, check=False).returncode == 0)
    cluster.kubectl("cordon", second_node)
    cluster.kubectl("uncordon", "main")
    wanted = "nothing came from the pod" if step_wall_seconds == 300 else "fallen silent"
    assert wanted in eventually(held.losses)[0]
    held.finish()
    eventually(lambda: not namespace.pods())


def test_losses_without_progress_have_an_end(namespace, start):
    server = start()
    run = server.submit(script=["import time\ntime.sleep(300)"], agent=AGENT)
    while server.get(f"/v1/runs/{run['id']}?wait=0.5")["status"] in ("queued", "running"):
        namespace.kubectl("delete", "pods", "--all", "--force")
    assert failure(server.wait(run)) == "sandbox_lost"
    assert len(events(server, run, "sandbox.lost")) == 10


def test_lost_spares_and_a_lost_previewer_are_replaced(namespace, start, model):
    server = start(warm_workers=2)
    assert answer(server.run(task=model.task(block("final_answer(1)")))) == 1
    namespace.kubectl("delete", "pods", "--all")
    run = server.run(task=model.task(block("final_answer(2)")))
    assert answer(run) == 2
    assert "preview" in events(server, run, "step.previewed")[0]
    eventually(lambda: len(namespace.pods()) == 4)  # With the one that the last run keeps.


def test_orphans_are_collected_and_nothing_else(namespace, start):
    start(warm_workers=1)
    (kept,) = namespace.pods()
    gone = start(warm_workers=1)
    (orphan,) = namespace.pods().keys() - {kept}
    gone.kill()

    def copy(name, labels):
        pod = namespace.get("pod", kept)
        del pod["status"], pod["spec"]["nodeName"]
        pod["metadata"] = {"name": name, "labels": pod["metadata"]["labels"] if labels else {}}
        namespace.kubectl("create", "-f-", input=json.dumps(pod))

    copy("forgotten", labels=True)
    copy("stranger", labels=False)
    eventually(lambda: not namespace.pods().keys() & {orphan, "forgotten"})
    assert namespace.pods().keys() == {kept, "stranger"}
    namespace.kubectl("delete", "pod", "stranger", "--force")
