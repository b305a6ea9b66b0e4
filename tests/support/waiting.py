"""What the tests of sleeps, signals and messages share."""

from tests.support.durability import TOOLS
from tests.support.server import eventually

WAITS = [*TOOLS, "sleep", "wait_for_signal"]
# A run that the worker failed to find idle would stay running for longer than a test waits.
PATIENT = {"tools": WAITS, "policy": {"step_wall_seconds": 600, "run_wall_seconds": 3600}}


def show(server, run):
    return server.get(f"/v1/runs/{run['id']}")


def parked(server, run, reason, after=None):
    """Returns the run once it waits for that reason, in another wait than `after` showed."""

    def look():
        found = show(server, run)
        assert not found["finished_at"], (found["status"], found["error"], found["answer"])
        waiting = found["waiting"]
        is_new = waiting and not (after and waiting["id"] == after["waiting"]["id"])
        return is_new and waiting["reason"] == reason and found

    return eventually(look)


def ended(server, run):
    eventually(lambda: show(server, run)["finished_at"])
    return show(server, run)


def post(server, run, kind, body, key=None):
    headers = {"Idempotency-Key": key} if key else None
    return server.request("POST", f"/v1/runs/{run['id']}/{kind}", body, headers)


def signal(server, run, name, value=None, key=None):
    response = post(server, run, "signals", {"name": name, "value": value}, key)
    assert response.status == 200, response.body
    return response.json


def message(server, run, text, key=None, **fields):
    response = post(server, run, "messages", {"text": text, **fields}, key)
    assert response.status == 200, response.body
    return response.json
