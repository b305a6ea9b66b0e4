"""Batches of retries, through the API, the Python client and their pages."""

import pytest
from reprise_client import Client

from tests.support.durability import crash
from tests.support.pages import Visitor
from tests.support.server import KEY, eventually
from tests.support.shop import GRANTS, HOSTILE, OUTAGE, Shop, counts, fates, settled

GROUP = {"filter": {"cause": OUTAGE}, "rate": 1000}


@pytest.fixture
def shop(model, tools):
    return Shop(model, tools)


@pytest.fixture
def server(serve, shop, model):
    models = {"default": model.config(), "other": model.config(model="other")}
    return serve(**shop.settings(), models=models, projects={"other": {}})


def test_it_stops_keeps_its_rate_is_cancelled_and_goes_on_with_another_agent(server, shop, model):
    runs = [server.submit(**shop.refund_and_mail(number)) for number in range(4)]
    runs = [server.wait(run) for run in runs]
    stopped = settled(server, server.post("/v1/retries", GROUP | {"stop_after": 2}, 201))
    assert (stopped["status"], counts(stopped)) == ("stopped", {"failed": 2, "pending": 2})
    assert stopped["failed_as_before"] == 2

    shop.down = False
    slow = server.post("/v1/retries", GROUP | {"rate": 0.001}, 201)
    path = f"/v1/retries/{slow['id']}"
    eventually(lambda: server.get(path)["counts"]["succeeded"])
    crash(server)
    assert server.post("/v1/retries", GROUP | {"rate": 0.001}, 201)["id"] == slow["id"]
    visitor = Visitor(server).sign_in()
    page = visitor.open(f"/retries/{slow['id']}")
    assert page.refreshes and "1 of 4 succeeded" in page.text
    assert not visitor.open(visitor.send(page.form("/cancel")).location).refreshes
    client = Client(server.url, KEY)
    cancelled = client.cancel_batch(slow)
    assert (cancelled["status"], cancelled["cancelled_by"]) == ("cancelled", "admin")
    assert counts(cancelled) == {"succeeded": 1, "pending": 3}

    server.request("PUT", "/v1/agents/clerk", GRANTS | {"instructions": "Be brief."})
    agent = {"extends": "clerk@1", "model": "other"}
    assert fates(client.forecast(**GROUP, agent=agent)) == (3, 3, 0)
    seen = []
    rest = client.retry_all(**GROUP, agent=agent, progress=seen.append)
    assert (rest["status"], counts(rest), seen[-1]) == ("finished", {"succeeded": 3}, rest)
    for item in client.batch_runs(rest):
        used = client.get(item["retry"])["agent"]
        assert (used["name"], used["version"], used["model"]) == ("clerk", 1, "other")
    assert model.requests[-1].json["model"] == "other"
    assert client.retry_all(**GROUP, agent=agent) == rest
    assert shop.refunds == shop.mails == [f"order {number}" for number in range(4)]
    assert server.items("/v1/failures") == []

    assert [batch["id"] for batch in server.items("/v1/retries?limit=1")] == [
        batch["id"] for batch in (rest, slow, stopped)
    ]
    for run in runs:
        assert server.request("DELETE", f"/v1/runs/{run['id']}?family=true").status == 200
    assert server.items("/v1/retries") == []


def test_it_pays_nobody_twice_and_counts_the_retries_that_depart(server, shop):
    task = shop.task("pay('a', 'first card')", "pay('a', 'second card')")
    paid = server.run(task=task, agent=GRANTS)
    changing = server.script("import time\nrefund('b', time.time_ns())\nmail('b')", **GRANTS)
    hostile = server.script(f"raise ValueError({HOSTILE!r})")
    fine = server.script("1")
    shop.declined, shop.down = set(), False
    body = {"runs": [run["id"] for run in (paid, changing, hostile, fine, paid)], "rate": 1000}

    forecast = server.post("/v1/retries", body | {"dry_run": True})
    assert (forecast["total"], forecast["skipped"], fates(forecast)) == (3, 1, (2, 1, 1))
    assert len(server.items("/v1/runs")) == 4
    visitor = Visitor(server).sign_in()
    preview = visitor.open(f"/retries/new?cause={HOSTILE.replace(' ', '+')}")
    assert HOSTILE in preview.text and not preview.find("img", src="x")

    batch = settled(server, server.post("/v1/retries", body, 201))
    assert counts(batch) == {"waiting": 2, "failed": 1, "skipped": 1}
    items = server.items(f"/v1/retries/{batch['id']}/runs?limit=3")
    assert [item["departed"] for item in items] == [False, True, False, False]
    assert items[3]["error"]["code"] == "nothing_to_retry" and batch["departed"] == 1
    assert "1 departed from the forecast" in visitor.open(f"/retries/{batch['id']}").text
    assert server.post("/v1/retries", body, 201)["id"] == batch["id"]
    shown = server.cli("retry", batch["id"])
    assert shown.returncode == 1 and f"waiting: {items[0]['retry']}" in shown.stdout
    assert (shop.paid, shop.refunds, shop.mails) == ([("a", "second card")], ["b"], [])

    failed = [items[2]["retry"]]
    for wrong, status, code in (
        ({}, 400, "missing_field"),
        ({"runs": []}, 400, "invalid_field"),
        ({"runs": [1]}, 400, "invalid_field"),
        ({"runs": failed, "rate": 0}, 400, "invalid_field"),
        ({"runs": failed, "agent": "nobody"}, 400, "unknown_agent"),
        ({"filter": {"caus": "x"}}, 400, "unknown_field"),
        ({"filter": {"created_after": "Monday"}}, 400, "invalid_field"),
        ({"filter": {"cause": "none such"}}, 409, "nothing_to_retry"),
        ({"runs": ["run_" + "0" * 26]}, 404, "not_found"),
    ):
        assert server.post("/v1/retries", wrong, status)["code"] == code, wrong

    other = server.post(
        "/v1/keys", {"name": "k", "project": "other", "scopes": ["read", "run"]}, 201
    )
    assert server.request("POST", "/v1/retries", {"runs": failed}, key=other["key"]).status == 404
