"""Three servers under load meet faults of their own, of the network and of the database.
REPRISE_CLUSTER_FAULTS says how many, and REPRISE_SEED chooses them and the runs."""

import contextlib
import http.client
import os
import signal
import time

import pytest

from tests.postgres.fleet import NO_EPOCH_CHECK, WITNESS, Fleet, seeded_faults
from tests.postgres.load import Load, SlowBank, load_config
from tests.support.clock import MINUTE
from tests.support.postgres import query
from tests.support.server import eventually
from tests.support.services import Recorder

FAULTS = int(os.environ.get("REPRISE_CLUSTER_FAULTS", "5"))
SEED = int(os.environ.get("REPRISE_SEED", "1"))


@pytest.fixture
def bank():
    with SlowBank() as service:
        yield service


@pytest.fixture
def hooks():
    with Recorder() as service:
        yield service


@pytest.fixture
def fleet(tmp_path, model, tools, bank, hooks, clock):
    with Fleet(tmp_path, load_config(model, tools, bank, hooks), clock) as started:
        yield started


@pytest.fixture
def load(fleet, model, bank, hooks):
    made = Load(fleet, model, bank, hooks, SEED)
    for node in fleet.nodes:
        node.before_waking = made.surprise
    return made


def endure(fleet, load, clock, *rounds):
    """Each round is some faults and their number. Returns a summary."""

    def await_moment():
        """A schedule's time has just come, and a write is in flight."""
        load.await_writes(2)
        clock.advance(MINUTE)
        load.await_writes(1)

    try:
        with load:
            for faults, count in rounds:
                fleet.suffer(faults, count, await_moment)
                load.await_writes(5)
                fleet.check()
        fleet.check()
        return load.check()
    except BaseException:
        print(fleet.describe_history())
        raise


@pytest.mark.slow
def test_faults_under_load(fleet, load, clock):
    began = time.monotonic()
    summary = endure(fleet, load, clock, (seeded_faults(SEED), FAULTS))
    print(
        f"\n{FAULTS} faults in {time.monotonic() - began:.0f} s: {dict(fleet.met)}\n"
        f"{fleet.takeovers()} takeovers\n{summary}"
    )
    assert fleet.takeovers()


@pytest.mark.long
def test_the_same_fails_without_the_epoch_check(fleet, load, clock):
    fleet.database.query(NO_EPOCH_CHECK)
    freezes = (fault for fault in seeded_faults(SEED) if fault.kind.name == "freeze")
    with pytest.raises(AssertionError, match="a server committed without its lease") as failure:
        endure(fleet, load, clock, *[(freezes, 1)] * 10)
    print(f"Without the epoch check, {str(failure.value).splitlines()[0]}")


@pytest.mark.long
@pytest.mark.parametrize("is_checked", [True, False])
def test_only_the_epoch_check_keeps_a_woken_server_from_losing_a_run(servers, is_checked):
    pair = servers(2)
    database = pair[0].database
    query(database, WITNESS + ("" if is_checked else NO_EPOCH_CHECK))
    query(database, "UPDATE renewal_delay SET seconds = 60")
    assert pair[0].script("final_answer(1)")["answer"] == 1
    holder = "SELECT url FROM leases JOIN servers USING (epoch)"
    other, woken = sorted(pair, key=lambda server: [(server.url,)] == query(database, holder))

    woken.process.send_signal(signal.SIGSTOP)
    try:
        eventually(lambda: time.sleep(0.1) or query(database, holder) == [(other.url,)])
        assert other.script("final_answer(2)")["answer"] == 2
    finally:
        woken.process.send_signal(signal.SIGCONT)

    def create():
        with contextlib.suppress(OSError, http.client.HTTPException):
            body = {"script": ["final_answer(3)"]}
            reply = woken.request("POST", "/v1/runs", body, {"Idempotency-Key": "late"})
            return reply.status != 503 and reply.json

    acknowledged = eventually(create)
    query(database, "UPDATE renewal_delay SET seconds = 0")
    if is_checked:
        assert other.wait(acknowledged)["answer"] == 3
    else:
        # It is stored, but the project's holder knows nothing of it, and runs later ones.
        assert other.script("final_answer(4)")["answer"] == 4
        assert other.get(f"/v1/runs/{acknowledged['id']}?wait=3")["status"] == "queued"


@pytest.mark.long
def test_a_rolling_restart_fails_no_request_and_raises_no_doubt(fleet, load, clock):
    with load:
        for node in fleet.nodes:
            load.await_writes(10)
            clock.advance(MINUTE)
            node.terminate(0)
        load.await_writes(10)
    print(f"\n{load.check()}")
    assert not load.doubts
    assert len([request for request in load.bank.requests if request.body]) == len(load.bank.writes)
