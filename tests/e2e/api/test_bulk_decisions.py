"""Many waits are decided at once, and only those that were named, in every front."""

from reprise_client import Client

from tests.support.access import member, refusal
from tests.support.durability import charged, events
from tests.support.pages import Visitor
from tests.support.server import KEY

ASKING = {"tools": ["charge"], "policy": {"approval": "writes"}}
MARKUP = "<img src=x>\u202e\nwait_"


def test_the_waits_that_were_seen_are_decided_and_no_others(serve, tools):
    server = serve(projects={"other": {}})
    reviewer = member(server, "default", "ada", "review")
    scripts = ["charge(1)\ncharge(11)", "charge(2)", f"charge(3, {MARKUP!r})", "charge(4)"]
    submitted = [server.submit(script=[code], agent=ASKING) for code in scripts]
    moved, second, third, fourth = runs = [server.wait(run) for run in submitted]

    def item(run, decision="approve", **more):
        return {"id": run["waiting"]["id"], "decision": decision} | more

    def send(client, *items):
        return client.request("POST", "/v1/decisions", {"decisions": items})

    def results(client, *items):
        return [(result["status"], result["code"]) for result in send(client, *items).json["data"]]

    for bad in (
        item(moved),
        item(second, "answer"),
        item(second, code="1"),
        item(second, id="x"),
        7,
    ):
        reply = send(reviewer, item(moved), bad)
        assert reply.status == 400 and reply.json["field"].startswith("decisions[1]")
    assert send(reviewer, *[item(moved)] * 1001).json["field"] == "decisions"
    assert refusal(send(member(server, "default", "bot", "run"), item(moved))) == (403, "forbidden")
    assert results(member(server, "other"), item(moved)) == [("error", "not_found")]
    assert [server.wait(run)["waiting"] for run in runs] == [run["waiting"] for run in runs]

    visitor = Visitor(server).sign_in()
    page = visitor.open("/inbox?select=approvals")
    seen = [box["value"] for box in page.find("input", name="wait") if "checked" in box]
    assert seen == [run["waiting"]["id"] for run in runs[::-1]] and not page.find("img", src="x")
    lines = server.cli("inbox").stdout.splitlines()
    assert [line.split()[0] for line in lines] == seen and 'charge({"cents":4})' in lines[0]

    later = server.decide(moved, "approve")
    assert results(
        reviewer, item(moved), item(second, comment="Fine"), item(third, "happened")
    ) == [
        ("stale", "stale_decision"),
        ("decided", None),
        ("error", "invalid_field"),
    ]
    (decided,) = events(server, server.wait(second), "run.decided")
    assert (decided["author"], decided["comment"]) == ("ada", "Fine")

    done = server.cli("decide", "--waits", "-", "reject", input="\n".join(lines[1:]))
    assert [line.split()[1] for line in done.stdout.splitlines()] == ["decided", "stale:", "stale:"]
    assert (done.returncode, done.stderr) == (1, "Decided 1 of 3.\n")
    assert server.cli("decide", "--waits", "-", "reject", input=moved["id"]).returncode == 2

    tools.handlers["charge"] = lambda exchange: exchange.hang_up()
    form = page.form("/inbox")
    assert "Select at least one" in visitor.send(form, wait="", decision="approve").text
    assert "name" not in page.find("button", hidden=None)[0]  # The one that Enter presses.
    kept = visitor.send(form, wait=seen[0]).find("input", checked=None)
    assert [box["value"] for box in kept] == seen[:1]
    shown = visitor.send(form, wait=[seen[0], seen[3]], decision="approve").text
    assert "Decided 1 of 2 waits" in shown and "no longer waits for that" in shown
    assert server.wait(moved)["waiting"] == later["waiting"]

    doubts = [server.wait(fourth), server.decide(later, "approve")]
    assert doubts[0]["waiting"]["earlier"]["key"] in visitor.open("/inbox").text
    settled = Client(server.url, KEY).decide_many(doubts, "happened", result=0)
    assert [result["status"] for result in settled] == ["decided", "decided"]
    assert [server.wait(run)["status"] for run in doubts] == ["succeeded", "succeeded"]
    assert charged(tools) == [1, 2, 4, 11]
