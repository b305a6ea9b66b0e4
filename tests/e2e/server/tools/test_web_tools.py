"""visit_webpage and web_search, against stand-ins on loopback."""

import json
from urllib.parse import parse_qs, urlsplit

import pytest

from tests.support.durability import answer, crash

PAGE = """<html><head><meta charset="iso-8859-1"><title>Café</title><style>p {}</style></head>
<body><script>hidden()</script><h2> Menu </h2><p>Fish &amp;
  <b>chips</b>, see <a href="more?x=1">more</a>.<ul><li>one<li>two</ul><pre>a  b
c</pre></body></html>"""


def hosts_of(service):
    return {"allow_hosts": [service.url.removeprefix("http://")]}


def test_visit_webpage(serve, tools, model):
    tools.handlers = {
        "start": lambda e: e.respond(b"", 302, {"Location": "/menu/today"}),
        "menu/today": lambda e: e.respond(
            PAGE.encode("latin-1"), 200, {"Content-Type": "text/html"}
        ),
        "away": lambda e: e.respond(b"", 302, {"Location": model.url}),
        "l%C3%B6ng": lambda e: e.respond(b"x" * 50000, 200, {"Content-Type": "text/plain"}),
        "image": lambda e: e.respond(b"\0", 200, {"Content-Type": "image/png"}),
    }
    server = serve(policy_ceiling=hosts_of(tools))

    def visit(path):
        code = f"final_answer(visit_webpage('{tools.url}/{path}'))"
        return server.script(code, tools=["visit_webpage"], policy=hosts_of(tools))

    run = visit("start")
    assert answer(run) == (
        f"Café\n\n## Menu\n\nFish & **chips**, see [more]({tools.url}/menu/more?x=1).\n\n"
        "- one\n- two\n\n```\na  b\nc\n```"
    )
    assert [call["effect"] for call in server.calls(run)] == ["read", "read"]
    assert server.replay(run)["replay"]["verdict"] == "identical"
    assert len(tools.received("start")) == 1
    assert "HTTP 403" in visit("away")["error"]["message"]
    assert not model.requests
    assert answer(visit("löng")) == "x" * 40000 + "\n\n[Cut after 40000 of 50000 characters.]"
    assert "image/png, not text" in visit("image")["error"]["message"]


def test_a_search_engines_secret_url_is_scrubbed(serve, tools):
    tools.answer = lambda exchange: exchange.respond(exchange.path.encode(), 404)
    config = {"web_search": {"type": "web_search", "provider": "searxng", "url": {"env": "URL"}}}
    env = {"URL": f"{tools.url}/0123456789abcdef"}
    server = serve(tools=config, policy_ceiling=hosts_of(tools), env=env)
    run = server.script("web_search('a')", tools=["web_search"], policy=hosts_of(tools))
    assert "HTTP 404: /[secret]/search" in run["error"]["message"]


@pytest.mark.parametrize("provider", ["searxng", "brave"])
def test_web_search(serve, tools, provider):
    def search(exchange):
        key = exchange.headers.get("X-Subscription-Token", "none")
        hits = [{"title": "A", "url": "u", "content": key, "description": key}] * 3
        exchange.respond({"web": {"results": hits}} if provider == "brave" else {"results": hits})

    tools.answer = search
    config = {"type": "web_search", "provider": provider, "url": tools.url, "max_results": 2}
    config |= {"api_key": "the-search-key"} if provider == "brave" else {}
    server = serve(tools={"web_search": config}, policy_ceiling=hosts_of(tools))
    steps = ["hits = web_search('fish & chips')", "ask_user('Go on?')", "final_answer(hits)"]
    run = server.script(*steps, tools=["web_search", "ask_user"], policy=hosts_of(tools))
    crash(server)
    run = server.decide(server.wait(run), "answer", answer="yes")
    snippet = "[secret]" if provider == "brave" else "none"
    assert answer(run) == [{"title": "A", "url": "u", "snippet": snippet}] * 2
    assert "the-search-key" not in json.dumps(server.events(run))
    assert server.calls(run)[0]["effect"] == "read"
    assert server.replay(run)["replay"]["verdict"] == "identical"
    assert answer(server.fork(run, from_step=3, code="final_answer(len(hits))")) == 2

    denied = server.script("web_search('a')", tools=["web_search"])
    assert server.calls(denied)[0]["error"]["code"] == "host_not_allowed"
    (request,) = tools.requests
    url = urlsplit(request.path)
    assert url.path == ("/res/v1/web/search" if provider == "brave" else "/search")
    assert parse_qs(url.query)["q"] == ["fish & chips"]
