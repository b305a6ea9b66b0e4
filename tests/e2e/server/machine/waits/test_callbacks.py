"""Callback URLs, as an outside service uses them."""

from tests.support.access import holding, make_key, refusal
from tests.support.durability import answer, crash, failure, reason
from tests.support.pages import Form, Visitor
from tests.support.server import KEY, PATIENCE
from tests.support.services import block
from tests.support.waiting import PATIENT, WAITS, post

BASE = "https://example.com/reprise"
AGENT = PATIENT | {"tools": [*WAITS, "callback_url"]}
FORM = {"Content-Type": "application/x-www-form-urlencoded"}


def call_back(server, url, body=None, headers=None):
    return server.request("POST", url.removeprefix(BASE), body, headers, key=None)


def given_url(tools):
    (request,) = tools.received("charge")
    return request.json["note"]


def test_what_services_post_arrives_once_each_and_the_url_can_do_nothing_else(serve, tools):
    server = serve(public_url=BASE + "/")
    code = "charge(1, note=callback_url('bank'))\nwait_for_signal('go')\n"
    run = server.script(code + "list(iter(lambda: wait_for_signal('bank', 0), None))", **AGENT)
    url = given_url(tools)
    assert url.startswith(f"{BASE}/v1/callbacks/") and run["id"][4:] not in url
    posts = [
        ("", b'{"status": "pending", "id": 1}', None),
        ("?attempt=2", b'{"id":1,"status":"pending"}', FORM),  # A repeat, mislabelled.
        ("", b'{"name": "go", "value": 1}', None),
        ("", b"id=tr_1&note=a+b%26%C3%A9&blank=", FORM),
        ("", b"item=1&item=2", FORM),
        ("", b"<paid>\xe9</paid>", {"Content-Type": "text/xml"}),
        ("?id=7&blank=", None, None),
        ("", None, None),
        ("", {"try": 1}, {"Webhook-Id": "a"}),
        ("", {"try": 2}, {"Webhook-Id": "a"}),  # A repeat.
        ("", {"try": 1}, {"Idempotency-Key": "b"}),
    ]
    for number, (query, body, headers) in enumerate(posts):
        response = call_back(server, url + query, body, headers)
        assert (response.status, response.json) == (200, {"status": "ok"})
        if number == 0:
            crash(server)
    assert reason(server.wait(run)) == "signal"
    assert refusal(call_back(server, url[:-1] + "x", {})) == (404, "not_found")
    for key in None, KEY:
        too_large = server.request("POST", url.removeprefix(BASE), bytes(2**20 + 1), key=key)
        assert refusal(too_large) == (413, "too_large") and "1 MiB" in too_large.json["detail"]
    assert server.request("GET", url.removeprefix(BASE), key=None).status == 401
    token = url.rpartition("/")[2]
    assert server.request("GET", f"/v1/runs/{run['id']}", key=token).status == 401

    post(server, run, "signals", {"name": "go"})
    assert answer(server.wait(run)) == [
        {"status": "pending", "id": 1},
        {"name": "go", "value": 1},
        {"id": "tr_1", "note": "a b&é", "blank": ""},
        "item=1&item=2",
        "<paid>\ufffd</paid>",
        {"id": "7"},
        True,
        {"try": 1},
        {"try": 1},
    ]
    assert server.replay(run)["replay"]["verdict"] == "identical"
    assert call_back(server, url, posts[0][1]).status == 200
    assert refusal(call_back(server, url, {"new": 1})) == (409, "run_ended")
    assert token[:-1] not in server.log and "/v1/callbacks/{token}" in server.log
    assert server.request("DELETE", f"/v1/runs/{run['id']}?family=true").status < 300
    assert refusal(call_back(server, url, posts[0][1])) == (404, "not_found")

    # It cannot fill the run's mailbox, even if equal posts are kept.
    run = server.script("upsert(callback_url('bank', True))\nwait_for_signal('go')", **AGENT)
    url = tools.received("upsert")[0].json["key"]
    replies = (call_back(server, url, b"\1" * 65000) for _ in range(99))
    taken, full = next((n, reply) for n, reply in enumerate(replies) if reply.status != 200)
    assert (taken, *refusal(full)) == (43, 409, "mailbox_full")
    assert post(server, run, "signals", {"name": "other", "value": "x" * 260000}).status == 200


def test_a_reader_is_not_shown_the_url_and_a_large_post_arrives(serve, tools):
    server = serve(public_url=BASE)
    code = """from urllib.parse import quote
url = callback_url('bank')
print(url, quote(url, safe=''))
charge(1, note=url)"""
    last = "[len(wait_for_signal('bank')), url]"
    run = server.script(code, "upsert(url * 2000)", last, **AGENT)
    url = given_url(tools)
    assert call_back(server, url, b"x" * 2**20).status == 200
    assert answer(server.wait(run)) == [2**20, url]

    reader = make_key(server, "reader", "read", "review")
    for path, accept in (
        ("", "*/*"),  # From memory, twice: neither key's reply may become the other's.
        ("", "*/*"),
        ("/steps", "*/*"),
        ("/calls", "*/*"),
        ("/events", "*/*"),
        ("/events", "text/event-stream"),
    ):
        ask = "GET", f"/v1/runs/{run['id']}{path}", None, {"Accept": accept}
        assert url in server.request(*ask).body.decode()
        shown = holding(server, reader).request(*ask).body.decode()
        assert "cbtoken_" + "x" * 40 in shown and url[-40:] not in shown, path
    visitor = Visitor(server)
    visitor.send(Form("/sign-in"), key=reader)
    page = visitor.show(run)
    assert "cbtoken_xxx" in page.text and url[-40:] not in page.text


def test_a_retry_has_the_url_that_the_service_has_and_a_follow_up_another(serve, model, tools):
    server = serve()
    refused = server.request("POST", "/v1/runs", {"script": ["1"], "agent": AGENT})
    assert refused.status == 400 and "public_url" in refused.json["detail"]
    server.config["public_url"] = BASE
    crash(server)

    tools.handlers["upsert"] = lambda exchange: exchange.respond("no", 403)
    code = "charge(1, note=callback_url('bank'))\nupsert(1)\nfinal_answer(wait_for_signal('bank'))"
    task = model.task(block(code), block("final_answer(callback_url('bank'))"))
    run = server.run(task=task, agent=AGENT | {"max_steps": 1})
    assert failure(run) == "max_steps"
    assert refusal(call_back(server, given_url(tools), "paid")) == (409, "run_ended")

    del tools.handlers["upsert"]
    retry = server.post(f"/v1/runs/{run['id']}/retry?wait={PATIENCE}", {}, 201)
    assert reason(retry) == "signal"
    assert call_back(server, given_url(tools), "paid").status == 200
    assert answer(server.wait(retry)) == "paid"
    turn = server.post(f"/v1/runs/{retry['id']}/follow_up?wait={PATIENCE}", {"task": "On."}, 201)
    assert answer(turn).startswith(BASE) and answer(turn) != given_url(tools)
