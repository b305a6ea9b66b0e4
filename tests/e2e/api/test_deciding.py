"""What a person is shown of a write that waits, and may decide, in every front."""

import json
import re
import shlex

import pytest
from reprise_client import Client

from tests.support.access import member
from tests.support.durability import answer, charged, keys
from tests.support.pages import Visitor
from tests.support.server import KEY
from tests.support.site import Site, run_code

DOUBT = ["happened", "did_not_happen", "retry", "fail"]
HOSTILE = "<img src=x>\x1b[2J\u202e\nFail the run:"


def retrying(first, second):
    return f"try: charge({first})\nexcept ToolError: pass\nfinal_answer(charge({second}))"


def fail_once(tools, words="overloaded"):
    def fail(exchange):
        del tools.handlers["charge"]
        exchange.respond(words.encode(), 503)

    tools.handlers["charge"] = fail


def shown(server, run):
    """The decision's part of the page, and the terminal's text. Both offer the wait's decisions."""
    page = Visitor(server).sign_in().show(run)
    terminal = server.cli("show", run["id"]).stdout
    commands = [line for line in terminal.splitlines() if re.match(r"  \S*reprise decide ", line)]
    assert [shlex.split(command)[3] for command in commands] == run["waiting"]["decisions"]
    buttons = page.find("button", name="decision")
    assert [button["value"] for button in buttons] == run["waiting"]["decisions"]
    assert not page.find("img", src="x")
    assert not {"\x1b", "\u202e"} & {*page.text, *terminal}
    return page.text.split("What the code names")[0], terminal.split(" is waiting ")[1]


def test_a_doubt_shows_what_was_sent_and_what_came_back(server, tools):
    fail_once(tools)
    run = server.script(retrying(500, 500), tools=["charge"])
    waiting, [key] = run["waiting"], keys(tools, "charge")
    earlier = waiting["earlier"]
    assert (waiting["cause"], waiting["decisions"]) == ("unknown_outcome", DOUBT)
    assert (earlier["key"], earlier["arguments"], earlier["sends"]) == (key, {"cents": 500}, 1)
    assert run["write_counts"] == {"done": 0, "refused": 0, "unknown": 1}
    for text in shown(server, run):
        assert all(fact in text for fact in (key, earlier["sent_at"], "500", "overloaded"))
    refused = {"id": waiting["id"], "decision": "same"}
    assert (
        "did_not_happen" in server.post(f"/v1/runs/{run['id']}/decisions", refused, 400)["detail"]
    )

    done = server.cli("decide", run["id"], "did_not_happen")
    assert done.returncode == 0 and "Writes: 1 done, 1 refused\n" in done.stderr
    assert "failed, outcome unknown" in done.stderr
    assert [call["outcome"] for call in server.calls(run)] == ["unknown", "done"]
    assert len(set(keys(tools, "charge"))) == 2
    text = Visitor(server).sign_in().show(run).text
    assert "1 write made 1 write refused" in text and "in doubt" not in text


def test_a_reworded_write_stands_beside_the_first(server, tools):
    fail_once(tools, HOSTILE)
    run = server.script(retrying(f"5, {HOSTILE!r}", "5, 'plain'"), tools=["charge"])
    assert run["waiting"]["cause"] == "other_unknown"
    assert run["waiting"]["differences"] == {"note": {"earlier": HOSTILE, "now": "plain"}}
    page, terminal = shown(server, run)
    assert "Did the earlier write take place?" in page
    assert 'They differ in noteEarlier"<img src=x>' in page and 'This call"plain"' in page
    assert 'in note\n         |   earlier: "<img src=x>' in terminal
    assert terminal.count("\nFail the run:") == 1
    visitor = Visitor(server).sign_in()
    assert "<img src=x>" in visitor.open("/inbox").text.split("Did this take place?")[1]

    run = visitor.submit(visitor.show(run).form("/decisions"), decision="happened", result="7")
    assert run["waiting"]["decisions"] == ["approve", "reject", "same"]
    assert all("plain" in text and "img" in text for text in shown(server, run))
    client = Client(server.url, KEY)
    run = client.decide(client.get(run["id"]), "same")
    assert (answer(run), charged(tools)) == (7, [5])
    assert run["write_counts"] == {"done": 1, "refused": 0, "unknown": 0}
    call = client.steps(run)[0]["calls"][1]
    assert (call["earlier"], [*call["differences"]]) == ({"run": run["id"], "call": 1}, ["note"])
    text = visitor.show(run).text
    assert "1 write made 1 write reused" in text and "from the record of call 1" in text
    assert f"from the journal: call 1 of {run['id']}" in server.cli("show", run["id"]).stdout


@pytest.fixture
def site():
    with Site() as service:
        yield service


def test_a_request_shows_its_own_key_and_no_secret(serve, site):
    value = "sk-Zq7vXk29wLp4"
    server = serve(
        secrets={"TOKEN": {"value": value, "hosts": [site.host]}},
        policy_ceiling={"allow_hosts": [site.host]},
    )
    site.pages["/pay"] = lambda visit: visit.respond(f"down {visit.headers['X-Key']}", 500)
    code = """
        for shop in ("north", "south"):
            headers = {"X-Key": os.environ["TOKEN"], "Idempotency-Key": "own-" + shop, "Shop": shop}
            fetch(url + "/pay", b"cents=5", headers)
    """
    run = run_code(server, code, hosts=[site.host], secrets=["TOKEN"], url=site.url)
    assert run["waiting"]["earlier"]["result"]["status"] == 500
    headers = {"earlier": {"shop": "north"}, "now": {"shop": "south"}}
    assert run["waiting"]["differences"] == {"headers": headers}
    assert [request.headers["X-Key"] for request in site.requests] == [value]
    run = server.decide(run, "happened", result={"status": 200, "body": "down to the cent"})
    assert "same" in run["waiting"]["decisions"]
    for text in (json.dumps([run, server.events(run)]), *shown(server, run)):
        assert "own-north" in text and "down" in text and value not in text


def test_an_identity_that_spans_a_project_shows_nothing_of_another(serve, tools):
    charge = tools.config("charge", identity=["order"], identity_scope="project")
    grants = {"tools": ["charge"]}
    server = serve(tools={"charge": charge}, projects={"red": grants, "blue": grants})
    red, blue = member(server, "red"), member(server, "blue")
    fail_once(tools)
    first = red.script("charge(order=1, note='crimson')", **grants)
    other = blue.script("final_answer(charge(order=1, note='navy'))", **grants)
    assert answer(other) and "crimson" not in json.dumps([other, blue.events(other)])

    waiting = red.script("charge(order=1, note='scarlet')", **grants)["waiting"]
    assert waiting["earlier"]["family"] == first["id"]
    reader = member(server, "red", "reader", "read")
    assert waiting["earlier"]["arguments"] == reader.calls(first)[0]["arguments"]
    assert "navy" not in json.dumps(waiting)
