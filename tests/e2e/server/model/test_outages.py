"""Runs wait for a model that is down, and go on by themselves when it is back."""

import json
import os
import time

import pytest

from tests.support.durability import TOOLS, answer, charged, crash, events, failure
from tests.support.server import eventually
from tests.support.services import block

# The full-size trial: REPRISE_OUTAGE="200 120".
RUNS, SECONDS = map(int, os.environ.get("REPRISE_OUTAGE", "12 0").split())


class Provider:
    """A model's reply that fails while `down`, in each of the ways of an outage."""

    def __init__(self, text):
        self.text = text
        self.down = False
        self.failures = 0

    def __call__(self, exchange):
        if not self.down:
            return exchange.say(self.text)
        self.failures += 1
        if status := (0, 429, 503)[self.failures % 3]:
            return exchange.respond({"error": {"message": "<b>overloaded</b>"}}, status)
        return exchange.hang_up()


@pytest.fixture
def provider():
    return Provider(block("final_answer('back')"))


def start(serve, model, **settings):
    models = {"default": model.config(max_retries=0) | settings}
    return serve(models=models, max_active_runs=4)


def waiting(server):
    return server.items("/v1/runs?status=waiting")


def test_runs_outlast_an_outage_and_a_kill_with_one_probe_for_all(serve, model, tools, provider):
    server = start(serve, model, **({"max_retries": 1} if SECONDS else {}))
    fresh, paying = model.task(provider), model.task(block("charge(1)"), provider)
    assert answer(server.run(task=fresh)) == "back"
    provider.down = True
    began = time.monotonic()
    agent = {"tools": TOOLS, "policy": {"approval_expiry_seconds": 1}}
    runs = [server.submit(task=(fresh, paying)[n % 2], agent=agent) for n in range(RUNS)]
    eventually(lambda: len(waiting(server)) == RUNS)
    wait = waiting(server)[0]["waiting"]
    assert (wait["reason"], wait["decisions"]) == ("outage", [])
    assert answer(server.script("'a slot is free'"))

    time.sleep(max(0, began + SECONDS / 2 - time.monotonic()))
    crash(server)
    restarted, failures = time.monotonic(), provider.failures
    late = server.submit(task=fresh)
    eventually(lambda: events(server, late, "run.waiting"))
    time.sleep(max(0, began + SECONDS - time.monotonic()))
    requests = provider.failures - failures
    # A try is two requests at most, and the pause between probes doubles from half a second.
    assert requests <= 2 * (12 + (time.monotonic() - restarted) / 15)
    provider.down = False
    assert {answer(server.wait(run)) for run in [*runs, late]} == {"back"}
    assert charged(tools) == [1] * (RUNS // 2)
    back = time.monotonic() - began - SECONDS
    print(f"{requests} requests after the kill; the last run ended {back:.0f} s after the outage")


def test_a_model_that_has_never_answered_fails_the_run_at_once(serve, model, provider):
    provider.down = True
    run = start(serve, model).run(task=model.task(provider))
    assert failure(run) == "model_unavailable"
    assert "429" in run["error"]["message"]
    assert "has not answered since the server started" in run["error"]["message"]


@pytest.mark.parametrize("seconds", [0, 0.3])
def test_the_wait_has_an_end(serve, model, provider, seconds):
    server = start(serve, model, outage_wait_seconds=seconds)
    provider.down = True
    run = server.run(task=model.task(block("1"), provider))
    assert failure(run) == "model_unavailable"
    assert bool(events(server, run, "run.waiting")) == bool(seconds)
    assert ("waited 0.3 seconds" in run["error"]["message"]) == bool(seconds)


def test_a_run_in_an_outage_can_be_cancelled_but_not_decided(serve, model, provider):
    server = start(serve, model)
    provider.down = True
    run = server.submit(task=model.task(block("1"), provider))
    wait = eventually(lambda: server.get(f"/v1/runs/{run['id']}")["waiting"])
    body = {"id": wait["id"], "decision": "approve"}
    assert server.post(f"/v1/runs/{run['id']}/decisions", body, 409)["code"] == "stale_decision"
    assert server.cancel(run)["status"] == "cancelled"


def test_a_fallback_that_rejects_the_request_does_not_end_the_wait(serve, model, tools, provider):
    tools.handlers["chat/completions"] = lambda e: e.respond({"error": {"message": "no key"}}, 401)
    default = model.config(max_retries=0, fallback="spare")
    server = serve(models={"default": default, "spare": {"base_url": tools.url}})
    provider.down = True
    run = server.submit(task=model.task(block("1"), provider))
    assert "no key" in eventually(lambda: waiting(server))[0]["waiting"]["message"]
    provider.down = False
    assert answer(server.wait(run)) == "back"


def test_a_refusal_shows_that_a_model_works_until_a_reload_moves_it(serve, model, tools, provider):
    server = start(serve, model)
    refused = server.run(task=model.task(lambda exchange: exchange.say("No.", "content_filter")))
    assert failure(refused) == "model_refused"

    def reload(**settings):
        server.config["models"]["default"] |= settings
        (server.directory / "config.json").write_text(json.dumps(server.config))
        server.post("/v1/reload")

    reload(timeout_seconds=99)
    provider.down = True
    run = server.submit(task=model.task(provider))
    eventually(lambda: events(server, run, "run.waiting"))
    provider.down = False
    assert answer(server.wait(run)) == "back"

    tools.handlers["chat/completions"] = lambda exchange: exchange.respond({}, 503)
    reload(base_url=tools.url, outage_wait_seconds=1)
    assert "check its settings" in server.run(task=model.task(provider))["error"]["message"]
