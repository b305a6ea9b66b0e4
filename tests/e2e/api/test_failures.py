"""Runs that went wrong, grouped by first cause, in the API, the browser and the command line."""

from urllib.parse import urlencode

from reprise_client import Client

from tests.support.access import member
from tests.support.exports import export_of
from tests.support.pages import Visitor
from tests.support.server import KEY, eventually
from tests.support.services import block
from tests.support.site import FETCH, Site

TOOLS = ["charge", "lookup"]
REFUSED = "charge: HTTP 429"
HOSTILE = "<script>alert(&quot;x)</script><img src=x> ?a=b&c#d"


def answering(exchange):
    """An amount or a key of 400 or more is the status to answer with, unless there is a note."""
    sent = exchange.received.json
    status = sent.get("cents", sent.get("key"))
    status = status if status >= 400 and "note" not in sent else 200
    exchange.respond({"request": f"req_{id(exchange)}"}, status)


def quietly(code):
    return f"try: {code}\nexcept ToolError: pass"


def groups(server, **filters):
    return {g["cause"]: g["count"] for g in server.items(f"/v1/failures?{urlencode(filters)}")}


def listed(server, **filters):
    return [run["id"] for run in server.items(f"/v1/runs?{urlencode(filters)}")]


def ids(*runs):
    return [run["id"] for run in runs]


def test_causes(serve, model, tools):
    tools.handlers |= {"charge": answering, "lookup": answering}
    done = "final_answer('Sorry')"

    def script(*steps):
        return {"script": list(steps)}

    def task(*steps, **agent):
        replies = (block(step) if isinstance(step, str) else step for step in steps)
        return {"task": model.task(*replies), "agent": agent}

    def delegating(*steps):
        clerk = {"name": "clerk", "tools": TOOLS, "max_steps": 2}
        return script(f"clerk('{task(*steps)['task']}')") | {"agent": {"agents": [clerk]}}

    def bad_key(exchange):
        exchange.respond({"error": {"message": "Key sk-81f3 is wrong"}}, 401)

    with Site() as site:
        site.pages["/orders/17/mail?key=5"] = site.pages["/orders/17/mail"] = lambda visit: (
            visit.respond(b"", 429)
        )
        server = serve(policy_ceiling={"allow_hosts": [site.host]})
        posting = script(f"{FETCH}fetch('{site.url}/orders/17/mail?key=5', b'x')")
        ids_inside = "order 17 of ann@example.com, ch_NffrFeUfNV, is 'late' (HTTP 503)"
        cases = [
            (script("charge(1)", "charge(429)"), REFUSED),
            (task("charge(429)", done), REFUSED),
            (script(quietly("charge(429)"), "1 / 0"), REFUSED),
            (script(quietly("charge(429)"), "charge(2)"), REFUSED),
            (task("charge(402)", "charge(402, 'another card')", done), "charge: HTTP 402"),
            (task("charge(422)", "charge(422, 'put right')", done), None),
            (task("charge('x')", "charge(3)", done), None),
            (script(quietly("charge(500)")), "charge: HTTP 500"),
            (
                posting | {"agent": {"policy": {"allow_hosts": [site.host]}}},
                f"POST {site.url}/orders/#/mail: HTTP 429",
            ),
            (script("lookup(503)"), "lookup: HTTP 503"),
            (script(quietly("lookup(503)"), "{}['email']"), "KeyError: 'email', in step 2"),
            (
                script(f'def bill(): raise ValueError("{ids_inside}\\nmore")', "bill()"),
                "ValueError: order # of #, #, is '…' (HTTP 503), in bill",
            ),
            (script("raise OSError('☃' * 999)"), "OSError: " + "☃" * 51 + ", in step 1"),
            (script("import os; os._exit(3)"), "worker_died"),
            (task("1 / 0", done), None),
            (task("1", max_steps=1), "max_steps"),
            (task("1", "lookup(503)", max_steps=3), "lookup: HTTP 503"),
            (task(bad_key), "model_error: "),
            (delegating("charge(429)", done), f"clerk: {REFUSED}"),
            (delegating("1"), "clerk: max_steps"),
        ]
        runs = [
            server.submit(**body | {"agent": {"tools": TOOLS} | body.get("agent", {})})
            for body, _ in cases
        ]
        causes = [server.wait(run)["cause"] for run in runs]

    expected = [cause for _, cause in cases]
    provider = expected.index("model_error: ")
    assert causes[provider].startswith("model_error: ")
    assert "HTTP 401" in causes[provider] and "Key # is wrong" in causes[provider]
    expected[provider] = causes[provider]
    assert causes == expected
    counts = {cause: expected.count(cause) for cause in expected if cause}
    assert groups(server) == groups(server, limit=2) == counts
    assert list(groups(server))[:2] == [REFUSED, "lookup: HTTP 503"]

    assert set(listed(server, cause=REFUSED, kind="run", limit=3)) == set(ids(*runs[:4]))
    assert listed(server, write_outcome="unknown") == ids(runs[7])
    assert listed(server, tool=site.url, write_outcome="refused") == ids(runs[8])
    assert listed(server, tool="lookup", limit=1) == ids(runs[16], runs[10], runs[9])
    assert listed(server, tool="lookup", write_outcome="done") == []
    assert listed(server, cause=REFUSED, write_outcome="done") == ids(runs[3], runs[0])
    assert server.request("GET", "/v1/runs?write_outcome=lost").json["field"] == "write_outcome"


def test_a_failure_is_open_until_it_is_resolved_or_dismissed(serve, tools):
    hook = {"secret": "whsec_" + "A" * 44, "events": ["failure.new_cause"]}
    server = serve(webhooks={"new": hook | {"url": f"{tools.url}/new"}}, projects={"other": {}})
    client, visitor = Client(server.url, KEY), Visitor(server).sign_in()
    assert "No failure is open" in visitor.open("/overview").text
    tools.handlers["charge"] = lambda exchange: exchange.respond(HOSTILE, 429)
    assert server.request("PUT", "/v1/agents/clerk", {"tools": TOOLS}).status == 200

    def fail(code, shop):
        return server.run(script=[code], agent="clerk", metadata={"shop": shop, "year": 2026})

    def show(run):
        return server.get(f"/v1/runs/{run['id']}")

    first, polite = fail("charge(1)", "a&b"), fail(quietly("charge(2)"), "c")
    odd = server.script(f"raise OSError({HOSTILE!r})")
    cause = odd["cause"]
    assert cause == f"OSError: {HOSTILE}, in step 1"
    assert client.failures()[0] == {
        "cause": REFUSED,
        "count": 2,
        "first_at": first["finished_at"],
        "last_at": polite["finished_at"],
        "runs": ids(polite, first),
    }
    assert groups(server, agent="clerk") == {REFUSED: 2}
    assert groups(server, created_after=first["created_at"]) == {REFUSED: 1, cause: 1}
    assert groups(server, created_before=polite["created_at"]) == {REFUSED: 1}
    assert client.failures({"shop": "a&b", "year": 2026})[0]["runs"] == ids(first)
    assert client.failures({"shop": "c", "year": 1}) == []
    assert groups(member(server, "other")) == {}
    shown = server.cli("failures", "--metadata", "shop=a&b", "--cause", REFUSED).stdout
    assert shown.split()[4::3] == ["1", "charge:", first["id"]]

    # What a tool or the code said stays text, and a group's link finds it again.
    held = server.script("1", policy={"approval": "every_step"})
    server.run(interactive=True)
    overview = visitor.open("/overview")
    links = [link["href"] for link in overview.find("a")]
    assert {link for link in links if link.startswith("/runs/run_")} == {f"/runs/{held['id']}"}
    assert sum(link.startswith("/retries/new?cause=") for link in links) == 2
    assert "2 runs, 2 went wrong" in overview.text and len(overview.find("svg")) == 6
    group = visitor.open(next(link for link in links if link.startswith("/failures?cause=OSE")))
    narrowed = visitor.open("/failures?" + urlencode({"cause": REFUSED, "metadata.shop": "a&b"}))
    assert narrowed.form("metadata.shop=a%26b") and "Dismiss 1 run" in narrowed.text
    for page in (overview, group, narrowed, visitor.open("/failures"), visitor.show(odd)):
        assert HOSTILE in page.text and not page.find("script") and not page.find("img", src="x")
    assert f"A write went wrong: {REFUSED}" in visitor.show(polite).text

    # A fork resolves nothing if it fails, may not write, or loses the write too.
    again = server.fork(first, writes="live")
    server.fork(first, writes="deny", code="1")
    server.fork(first, writes="deny")
    server.replay(first)
    apology = server.fork(again, writes="live", code=quietly("charge(1)"))
    assert show(first)["resolved_by"] is None and groups(server) == {REFUSED: 4, cause: 1}
    del tools.handlers["charge"]
    fixed = server.fork(apology, writes="live")
    assert {show(run)["resolved_by"] for run in (first, again, apology)} == {fixed["id"]}
    assert (fixed["cause"], fixed["resolved_by"], show(polite)["resolved_by"]) == (None,) * 3
    assert groups(server) == {REFUSED: 1, cause: 1}

    # A run that fails after the page was shown is not dismissed with the rest.
    later = server.script(f"raise OSError({HOSTILE!r})")
    form = group.forms[-1]
    assert "must say why" in visitor.send(form, note=" ").text
    assert visitor.send(form, note=HOSTILE).location == "/failures"
    assert show(odd)["dismissed"]["note"] == HOSTILE and not show(later)["dismissed"]
    assert f"Dismissed by admin: {HOSTILE}" in visitor.show(odd).text
    assert (
        server.post("/v1/dismissals", {"filter": {}, "note": "All"}, 400)["field"] == "filter.cause"
    )
    assert client.dismiss(client.failures(cause=cause)[0], "Known") == 1
    assert "Dismissed 1 run." in server.cli("failures", "--cause", REFUSED, "--dismiss", "x").stdout
    assert groups(server) == {}

    # A cause is new again once its group has been closed.
    recurrence = server.script(f"raise OSError({HOSTILE!r})")
    eventually(lambda: len(tools.received("new")) == 3)
    told = {request.json["data"]["id"]: request.json["data"] for request in tools.received("new")}
    assert told.keys() == set(ids(first, odd, recurrence)) and told[odd["id"]]["cause"] == cause
    metrics = server.request("GET", "/metrics").body.decode().splitlines()
    assert {"reprise_new_causes_total 3", "reprise_open_failures 1"} <= set(metrics)

    # An import is another server's failure.
    exported = export_of(server, recurrence)
    before = visitor.open("/overview").text
    assert server.request("DELETE", f"/v1/runs/{recurrence['id']}").status == 200
    assert server.request("POST", "/v1/imports", exported).json["cause"] == cause
    assert "3 runs, 3 went wrong" in before
    assert "2 runs, 2 went wrong" in visitor.open("/overview").text and groups(server) == {}
