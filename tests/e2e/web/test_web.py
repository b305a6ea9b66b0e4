"""The run browser's pages and forms, over HTTP."""

import json
import threading

import pytest

from tests.conftest import KEYED
from tests.support.pages import CHART, Visitor
from tests.support.rows import sql
from tests.support.server import eventually
from tests.support.services import block


@pytest.fixture
def visitor(server):
    return Visitor(server).sign_in()


def listed(page):
    return [link["href"].removeprefix("/runs/") for link in page.find("a", **{"class": "title"})]


def test_lists_filter_search_and_page(server, visitor, model):
    assert "There are no runs yet" in visitor.open("/runs").text
    found = server.run(task=model.task(block("final_answer('a walrus')")))
    task = model.task(block("1"))
    waiting = server.run(task=task, agent={"policy": {"approval": "every_step"}})
    fork = server.fork(found, code="final_answer(2)")
    assert listed(visitor.open("/runs?search=&status=&kind=")) == [
        run["id"] for run in (fork, waiting, found)
    ]
    assert listed(visitor.open("/runs?search=walrus")) == [found["id"]]
    assert listed(visitor.open("/runs?kind=fork")) == [fork["id"]]
    assert listed(visitor.open(f"/runs?family={found['id']}")) == [fork["id"], found["id"]]
    assert listed(visitor.open("/inbox")) == [waiting["id"]]

    # A run whose model refuses it needs no sandbox.
    refused = model.task(lambda exchange: exchange.respond({}, 400))
    failed = [server.run(task=refused)["id"] for _ in range(51)]
    first = visitor.open("/runs?status=failed")
    second = visitor.open(first.find("a", rel="next")[0]["href"])
    assert listed(first) + listed(second) == failed[::-1]
    assert not second.find("a", rel="next")


def test_new_run(server, visitor, model):
    form = visitor.open("/runs/new").form("/runs/new")
    script = "\ntext = '''a\nb'''\nfinal_answer([text, lookup(key=n)['echo']])\n#" + "x" * 70_000
    typed = {"script": script, "tools": "lookup", "approval": "writes", "max_steps": "3"}
    for wrong, words in (
        ({"variables": "{n: 1}"}, "variables: "),
        ({"max_steps": "many"}, "agent.max_steps: "),
        ({"agent": '{"policy": {"memory": 1}}'}, "agent.policy.memory: "),
    ):
        again = visitor.send(form, **typed | wrong)
        assert again.status == 400
        assert words in again.text
        assert (typed | wrong).items() <= again.form("/runs/new").fields.items()
        marked = [attrs["name"] for _, attrs in again.elements if "aria-invalid" in attrs]
        assert next(iter(wrong)) in marked

    typed |= {"variables": '{"n": 12345678901234567890}', "agent": '{"policy": {"output_kb": 9}}'}
    run = visitor.submit(form, **typed)
    assert run["answer"] == ["a\nb", {"key": 12345678901234567890}]
    policy = run["agent"]["policy"]
    assert (policy["approval"], policy["output_kb"], run["agent"]["max_steps"]) == ("writes", 9, 3)
    assert visitor.submit(form, **typed)["id"] == run["id"]
    assert visitor.submit(form, task=model.task(block("final_answer(5)")))["answer"] == 5


def test_approve_edit_and_reject(server, visitor, model, tools):
    code = "import os\ncharge(cents=5, note='a\u202eb')  # \u200b"
    task = model.task(f"I will bill them.\n```python\n{code}\n```", block("1"), block("2"))
    agent = {"tools": ["charge"], "policy": {"approval": "every_step"}}
    run = server.run(task=task, agent=agent)
    page = visitor.show(run)
    shown = page.text.split("Approve")[0]
    assert "note='aU+202Eb')  # U+200B" in shown
    assert "\u202e" not in page.text
    for words in ("I will bill them.", "Importsos", "Toolscharge write", "/workspace"):
        assert words in shown
    assert not page.refreshes
    first = page.form("/decisions")
    run = visitor.submit(first, decision="approve")
    assert server.steps(run)[0]["repairs"] == []

    page = visitor.show(run)
    assert '{"cents": 5, "note": "aU+202Eb"}' in page.text
    stale = visitor.send(first, decision="approve", comment="too late")
    assert stale.status == 409
    assert "too late" in stale.text
    assert stale.form("/decisions").fields["comment"] == ""
    run = visitor.submit(page.form("/decisions"), decision="reject", comment="Not\nthis one")
    assert "Not\nthis one" in server.steps(run)[0]["observation"]
    assert not tools.requests

    form = visitor.show(run).form("/decisions")
    run = visitor.submit(form, decision="approve", code="import socket\nfinal_answer(7)")
    assert run["answer"] == 7
    text = visitor.show(run).text
    assert "I will bill them." in text
    assert "+import socket" in text
    assert "The change adds capabilities.Importssocket" in text


def test_a_write_in_doubt(server, visitor, tools):
    tools.handlers["charge"] = lambda exchange: exchange.hang_up()
    run = server.script("final_answer(charge(cents=5))", tools=["charge"])
    form = visitor.show(run).form("/decisions")
    run = visitor.submit(form, decision="retry")
    assert len(tools.requests) == 2
    again = visitor.send(visitor.show(run).form("/decisions"), decision="happened", result="{oops")
    form = again.form("/decisions")
    assert (again.status, form.fields["result"]) == (400, "{oops")
    assert visitor.submit(form, decision="happened", result='{"id": 3}')["answer"] == {"id": 3}

    run = server.script("charge(cents=6)", tools=["charge"])
    run = visitor.submit(visitor.show(run).form("/decisions"), decision="fail")
    assert "1 write in doubt" in visitor.show(run).text


def test_fork_replay_and_compare(server, visitor, model, tools):
    run = server.script("n = 1", "charge(cents=5)\nprint(1 / 0)", tools=["charge"])
    text = visitor.show(run).text
    assert text.index("ZeroDivisionError") < text.index("1 write made") < text.index("n = 1")
    page = visitor.show(run, "/fork")
    assert 'charge {"cents": 5}' in page.text.split("Reusable")[1]
    assert "Reusable" in visitor.show(run, "/fork?from_step=3").text  # Its step raised.
    form = page.forms[-1]
    assert form.fields["code"] == "charge(cents=5)\nprint(1 / 0)"
    fixed = "charge(cents=5)\nfinal_answer(n)"
    again = visitor.send(form, code=fixed, agent='{"model": 1}', writes="deny")
    assert again.status == 400
    fork = visitor.submit(again.forms[-1], agent="")
    assert (fork["answer"], fork["fork"]["writes"], len(tools.requests)) == (1, "deny", 1)
    assert "1 write reused, not sent again" in visitor.show(fork).text

    compared = visitor.show(fork, f"/compare?with={run['id']}")
    assert "The first difference is at step 2: the code differs" in compared.text
    assert len(compared.find("span", **{"class": "changed"})) == 2
    replay = visitor.submit(visitor.show(fork).form("/replay"))
    assert "Replay identical" in visitor.show(replay).text
    assert "Every step has the same" in visitor.show(replay, f"/compare?with={fork['id']}").text
    assert "there is no run" in visitor.open(f"/runs/{run['id']}/compare?with=x", 404).text

    asked = server.run(task=model.task(block("final_answer(1)")))
    fork = visitor.submit(visitor.show(asked, "/fork").forms[-1], use="model", message="Again")
    assert server.steps(fork)[0]["message"] == "Again"
    assert len(model.requests) == 2


def test_a_running_run_refreshes_unless_there_is_a_field(server, visitor, model):
    release = threading.Event()
    run = server.submit(task=model.task(lambda exchange: release.wait()))
    eventually(lambda: model.requests)
    page = visitor.show(run)
    assert page.refreshes
    assert not page.find("textarea")
    paused = visitor.show(run, "?paused=1")
    assert not paused.refreshes
    again = visitor.send(paused.form("/findings"), text="Slow\nmodel", step="9")
    assert (again.status, again.refreshes) == (400, False)
    visitor.send(again.form("/findings"), step="")
    assert "Slow\nmodel" in visitor.open("/findings?search=slow").text
    assert "No finding matches" in visitor.open("/findings?search=fast").text
    assert visitor.submit(page.form("/cancel"))["status"] == "cancelled"
    release.set()
    assert not visitor.show(run).refreshes


def test_only_raster_images_are_shown(server, visitor):
    code = (
        f"totals = [1, 2, 3]\n{CHART}open('/outputs/fake.png', 'w').write('<svg onload=1></svg>')"
    )
    run, other = server.script(code), server.script("1")
    files = {a["path"]: a["id"] for a in server.items(f"/v1/runs/{run['id']}/artifacts")}
    page = visitor.show(run)
    _, image = page.find("img")
    assert image["alt"] == "chart.png"
    assert visitor.fetch("GET", image["src"]).headers["Content-Type"] == "image/png"
    fake = f"/runs/{run['id']}/artifacts/{files['fake.png']}"
    visitor.open(f"{fake}/image", 404)
    saved = visitor.fetch("GET", fake)
    assert saved.body == b"<svg onload=1></svg>"
    assert saved.headers["Content-Disposition"].startswith("attachment")
    visitor.open(fake.replace(run["id"], other["id"]), 404)

    visitor.submit(page.form(f"{files['chart.png']}/promote"))
    statuses = {a["path"]: a["status"] for a in server.items(f"/v1/runs/{run['id']}/artifacts")}
    assert statuses == {"chart.png": "promoted", "fake.png": "pending"}
    export = f"/runs/{run['id']}/export"
    assert visitor.fetch("GET", export).body == server.request("GET", f"/v1{export}").body


def test_long_runs_and_huge_output_give_bounded_pages(server, visitor):
    run = server.script(*["n = 1"] * 499, "print('head' + '<' * 100_000 + 'tail')", max_steps=500)
    page = visitor.show(run)
    assert len(page.find("details", **{"class": "card step"})) == 50
    assert len(page.source) < 500_000
    assert "bytes left out" in page.text
    assert f"head{'<' * 100_000}tail" in visitor.show(run, "/steps/500").text
    step = visitor.fetch("GET", f"/runs/{run['id']}/steps/500/json").json
    assert len(step["stdout"]) == 100_009
    visitor.open(f"/runs/{run['id']}/steps/501", 404)

    run = server.script(*["print('\"' * 8000)"] * 50, max_steps=50)
    first = visitor.show(run)
    rest = visitor.open(first.find("a", rel="next")[0]["href"].partition("#")[0])
    assert len(first.source) < 2_500_000
    assert sum(len(p.find("details", **{"class": "card step"})) for p in (first, rest)) == 50


def test_requests_inputs_and_imported_runs(serve, tools):
    hosts = {"allow_hosts": [tools.url.removeprefix("http://")]}
    server, elsewhere = serve(policy_ceiling=hosts), serve()
    visitor = Visitor(server).sign_in()
    code = f"import urllib.request\nurllib.request.urlopen('{tools.url}/pay', b'[42]').status"
    digest = server.post("/v1/files", b"a,b", 201)["digest"]
    run = server.run(
        script=[code],
        inputs=[{"path": "<i>.csv", "file": digest}],
        agent={"policy": hosts | {"approval": "writes"}},
    )
    page = visitor.show(run)
    asked = page.text.split("The code that makes the call")[0]
    for words in ('"method": "POST"', f'"url": "{tools.url}/pay"', '"body": "[42]"'):
        assert words in asked
    assert "<i>.csv 3 bytes" in page.text
    assert visitor.submit(page.form("/decisions"), decision="approve")["answer"] == 200

    elsewhere.post("/v1/imports", visitor.fetch("GET", f"/runs/{run['id']}/export").body, 201)
    text = Visitor(elsewhere).sign_in().show(run).text
    assert "Importedjust now by admin" in text
    assert "1 write made" in text


def test_a_changed_journal_is_reported(server, visitor):
    run = server.script("final_answer(1)")
    assert "verified" in visitor.show(run).text
    sql(server, "DELETE FROM seals")
    assert "not valid" in visitor.show(run).text
    sql(server, "UPDATE events SET at = at + 1 WHERE seq = 3")
    assert "Its journal is damaged" in visitor.show(run).text


def test_a_long_run_is_paged_and_its_failed_step_comes_first(server, visitor):
    run = server.script(*["1"] * 51, "1 / 0")

    def steps(page):
        cards = page.find("details", **{"class": "card step"})
        return [int(card["id"].removeprefix("step-")) for card in cards]

    def follow(page, rel):
        return visitor.open(page.find("a", rel=rel)[0]["href"].partition("#")[0])

    last = visitor.show(run)
    assert steps(last) == [52, *range(3, 52)] and "Steps 3 to 52 of 52" in last.text
    first = follow(last, "prev")
    assert steps(first) + steps(follow(first, "next")) == [*range(1, 53)]


def markup(name):
    return f"""</textarea></title>'"><x-{name} x-{name}=1>&lt;"""


def test_markup_stays_text(serve, model, tools):
    described = tools.config("charge", parameters=KEYED, description=markup("description"))
    server = serve(tools={"charge": described})
    visitor = Visitor(server).sign_in()
    tools.handlers["charge"] = lambda exchange: (
        exchange.respond({"error": markup("refusal")}, 400)
        if exchange.received.json["key"] == 0
        else exchange.respond({markup("key"): markup("result")})
    )
    code = f"""import sys
print({markup("stdout")!r}); print({markup("stderr")!r}, file=sys.stderr)
open('/outputs/' + {markup("file")!r}.replace('/', ''), 'w').write('x')
charge(key={markup("argument")!r})
try: charge(key=0)
except Exception: raise ValueError({markup("error")!r})
open('/tmp/' + {markup("path")!r})"""
    answer = f"final_answer({markup('answer')!r})"
    replies = f"<think>{markup('thought')}</think>{markup('intent')}\n{block(code)}"
    run = server.run(
        task=model.task(replies, markup("reply"), block(answer)) + markup("task"),
        variables={"v": markup("variable")},
        metadata={markup("name"): markup("metadata")},
        agent={
            "tools": ["charge"],
            "instructions": markup("instructions"),
            "policy": {"approval": "every_step"},
        },
    )
    pages = [visitor.open("/runs/new")]
    while run["waiting"]:
        pages += [visitor.open("/inbox"), visitor.show(run)]
        form = pages[-1].form("/decisions")
        if "code" in form.fields:
            form.fields["code"] += f"\n# {markup('edit')}"
        run = visitor.submit(form, decision="approve", comment=markup("comment"))
    assert run["answer"] == markup("answer")
    visitor.send(visitor.show(run).form("/findings"), text=markup("finding"))
    fork = server.cancel(server.fork(run, from_step=1, message=markup("message")))
    complaint = {"error": {"message": markup("provider")}}
    refused = server.run(task=model.task(lambda exchange: exchange.respond(complaint, 400)))
    typed = json.dumps({markup("field"): 1})
    pages += [
        visitor.send(pages[0].form("/runs/new"), task=markup("typed"), agent=typed),
        visitor.open("/runs"),
        visitor.open("/findings"),
        visitor.open("/runs?search=%22%3E%3Cx-search%3E"),
        visitor.open("/runs/%3Cx-id%3E", 404),
        Visitor(server).open("/runs/%22%3E%3Cx-next%3E", 401),
        *(visitor.show(each) for each in (run, fork, refused)),
        *(visitor.show(run, rest) for rest in ("/steps/1", "/steps/2", "/fork?from_step=1")),
        visitor.show(fork, f"/compare?with={run['id']}"),
    ]
    for page in pages:
        for tag, attrs in page.elements:
            assert not tag.startswith(("x-", "script", "style"))
            assert not [name for name in attrs if name.startswith(("x-", "on", "style"))]
    text = "".join(page.text for page in pages)
    names = """description refusal key result stdout stderr file argument error path answer thought
        intent reply task variable name metadata instructions edit comment finding message field"""
    assert [name for name in names.split() if f"<x-{name} x-{name}=1>&lt;" not in text] == []
