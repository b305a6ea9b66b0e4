"""Rate and queue limits, the fair queue, run filters and Idempotency-Key."""

import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

from tests.support.access import holding, member, refusal

SLOW = ["import time; time.sleep(25)"]
QUICK = {"script": ["1"]}


def create(client, key, body=QUICK, path="/v1/runs"):
    return client.request("POST", path, body, {"Idempotency-Key": key})


def test_the_rate_limit_is_one_projects_and_refills(serve):
    server = serve(projects={"red": {"requests_per_minute": 30}})
    red = member(server, "red")
    for sent in range(1000):  # noqa: B007
        if (response := red.request("GET", "/v1/runs")).status != 200:
            break
    assert sent >= 30
    assert refusal(response) == (429, "rate_limited")
    assert server.request("GET", "/v1/runs").status == 200
    assert red.request("GET", "/v1/keys").status == 200
    assert response.headers["Retry-After"] in ("1", "2")
    time.sleep(int(response.headers["Retry-After"]))
    assert red.request("GET", "/v1/runs").status == 200


def test_a_full_queue_refuses_new_runs_only(serve):
    server = serve(projects={"red": {"max_queued_runs": 3, "max_active_runs": 1}})
    red = member(server, "red")
    first = create(red, "first", {"script": SLOW}).json
    with ThreadPoolExecutor(10) as pool:
        replies = list(pool.map(lambda n: create(red, str(n)), range(10)))
    assert sorted(reply.status for reply in replies) == [201] * 3 + [429] * 7
    refused = next(reply for reply in replies if reply.status == 429)
    assert refused.json["code"] == "queue_full"
    assert int(refused.headers["Retry-After"]) >= 1
    assert create(red, "first", {"script": SLOW}).json["id"] == first["id"]
    assert server.script("1")["status"] == "succeeded"

    queued = red.items("/v1/runs?status=queued")
    assert len(queued) == 3
    red.cancel(queued[0])
    last = red.submit(**QUICK)
    red.cancel(first)
    assert red.wait(last)["status"] == "succeeded"


def test_runs_that_wait_for_a_time_a_key_or_a_decision_are_bounded_too(serve):
    server = serve(projects={"red": {"max_unfinished_runs": 3}})
    red = member(server, "red")
    holder = red.run(interactive=True, concurrency_key="k")
    later = QUICK | {"start_at": "2999-01-01T00:00:00Z"}
    first = create(red, "later", later).json
    red.submit(**QUICK, concurrency_key="k")
    refused = create(red, "more", later)
    assert (refused.status, refused.json["code"]) == (429, "queue_full")
    assert "max_unfinished_runs of 3" in refused.json["detail"]
    assert create(red, "later", later).json["id"] == first["id"]
    assert create(server, "more", later).status == 201
    assert b"reprise_commit_failures_total 0" in server.request("GET", "/metrics").body
    red.wait(red.cancel(first))
    assert create(red, "more", later).status == 201
    red.cancel(holder)


def test_a_flood_does_not_starve_another_project(serve, tools):
    granted = {"tools": ["lookup"]}
    server = serve(max_active_runs=1, projects={"red": granted, "blue": granted})
    red, blue = member(server, "red"), member(server, "blue")
    blocker = server.submit(script=SLOW)
    runs = [
        client.submit(script=[f"lookup(key={name!r})"], agent=granted)
        for client, name in [(red, "red")] * 4 + [(blue, "blue")] * 2
    ]
    server.cancel(blocker)
    red.wait(runs[3])
    order = [call.json["key"] for call in tools.received("lookup")]
    assert order[:4] in (["red", "blue"] * 2, ["blue", "red"] * 2)


def test_filters(server):
    assert server.request("PUT", "/v1/agents/clerk", {"max_steps": 3}).status == 200
    a = server.run(**QUICK, metadata={"ticket": "T-17", "n": 1, "a b": "x&y"}, agent="clerk")
    b = server.run(**QUICK, metadata={"ticket": "T-17", "n": 2, "urgent": True})
    c = server.run(script=["1/0"], metadata={"ticket": "T-18"}, agent={"extends": "clerk"})
    d = server.replay(b)
    for query, expected in {
        "agent=clerk": [c, a],
        "agent=clerk&status=failed": [c],
        "kind=replay": [d],
        "metadata.ticket=T-17": [d, b, a],
        "metadata.ticket=T-17&metadata.n=2&kind=run": [b],
        "metadata.ticket=T-18&metadata.n=2": [],
        f"metadata.urgent=true&family={b['id']}": [d, b],
        "metadata.a%20b=x%26y": [a],
        "metadata.ticket=T-1": [],
        f"created_after={a['created_at']}&created_before={d['created_at']}": [c, b],
        f"created_before={b['created_at']}&metadata.ticket=T-17": [a],
        f"created_after={quote('2001-01-01T02:00:00+02:00')}": [d, c, b, a],
    }.items():
        found = server.items(f"/v1/runs?limit=1&{query}")
        assert [run["id"] for run in found] == [run["id"] for run in expected], query
    for bad in ("yesterday", "2026-02-30T00:00:00Z", "2026-01-01T00:00:00"):
        assert server.request("GET", f"/v1/runs?created_after={bad}").status == 400


def test_an_idempotency_key_makes_one_run_in_each_project(serve, tools):
    server = serve(projects={"red": {}})
    red = member(server, "red")
    body = {"script": ["charge(cents=1)"], "agent": {"tools": ["charge"]}}
    with ThreadPoolExecutor(8) as pool:
        [made] = set(pool.map(lambda _: create(server, "k", body).json["id"], range(8)))
    server.wait({"id": made})
    assert refusal(create(server, "k")) == (422, "idempotency_key_reused")
    theirs = create(red, "k").json["id"]
    assert theirs != made

    server.kill()
    server.start()
    assert create(server, "k", dict(reversed(body.items()))).json["id"] == made
    assert create(holding(server, red.key), "k").json["id"] == theirs
    assert create(member(server, "red", "successor"), "k").json["id"] == theirs
    for verb, again in {"replay": {}, "fork": {"from_step": 1}}.items():
        path = f"/v1/runs/{made}/{verb}?wait=60"
        assert len({create(server, verb, again, path).json["id"] for _ in range(2)}) == 1
        assert create(server, "k", again, path).status == 422
    assert len(server.items("/v1/runs")) == 3
    assert len(tools.received("charge")) == 1
