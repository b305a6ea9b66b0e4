"""What can be declared about the writes of a tool or a host, and what each reply then comes to."""

import gzip
import json

import pytest

from tests.conftest import CENTS
from tests.e2e.server.tools.test_mcp import over_http
from tests.support.durability import answer, reason
from tests.support.services import block
from tests.support.site import FETCH, Site, run_code

pytestmark = pytest.mark.shared_server

ATTEMPT = """
def attempt(tool, **arguments):
    try:
        return tool(**arguments)
    except ToolError:
        return "raised"
"""
BAD_SETTINGS = [
    ({"identity": "cents"}, "identity: expected an array"),
    ({"identity": [1]}, "identity: expected names"),
    ({"identity": ["cents", "cents"]}, '"cents" twice'),
    ({"identity": [f"n{n}" for n in range(33)]}, "more than 32 names"),
    ({"identity": ["cents"], "identity_scope": "world"}, "identity_scope"),
    ({"identity_scope": "project"}, "needs an identity"),
    ({"refusal_statuses": [200]}, "from 300 to 599"),
    ({"refusal_statuses": ["503"]}, "from 300 to 599"),
    ({"errors_in_doubt": 1}, "errors_in_doubt"),
    ({"idempotent": "yes"}, "idempotent"),
    ({"idempotency_window_seconds": -1}, "idempotency_window_seconds"),
]


@pytest.fixture
def site():
    with Site() as service:
        yield service


def outcomes(server, run):
    return [(call["status"], call["outcome"]) for call in server.calls(run)]


def refusal(server, **agent):
    response = server.request("POST", "/v1/runs", {"script": ["1"], "agent": agent})
    assert (response.status, response.json["code"]) == (400, "invalid_field")
    return response.json["detail"]


def test_a_bad_setting_is_named(server):
    for settings, words in BAD_SETTINGS:
        assert words in refusal(server, caller_tools=[{"name": "pay", **settings}])
        assert words in refusal(server, policy={"allow_hosts": [{"host": "a.test", **settings}]})
    misspelt = {"name": "pay", "parameters": CENTS, "identity": ["cent"]}
    assert "identity.cent: is not an argument" in refusal(server, caller_tools=[misspelt])


def cut_short(status):
    def reply(exchange):
        exchange.respond(b"{", status, {"Content-Length": 99})
        exchange.hang_up()

    return reply


def answering(status):
    return lambda exchange: exchange.respond(b"said", status)


def test_the_outcome_of_each_reply_to_a_tool(serve, tools):
    cases = {
        "a301": (answering(301), {}, "unknown"),
        "a402": (answering(402), {}, "refused"),
        "a501": (answering(501), {}, "refused"),
        "a503": (answering(503), {}, "unknown"),
        "listed503": (answering(503), {"refusal_statuses": [502, 503]}, "refused"),
        "listed502": (answering(502), {"refusal_statuses": [502, 503]}, "refused"),
        "cut402": (cut_short(402), {"errors_in_doubt": True}, "refused"),
        "cut500": (cut_short(500), {}, "unknown"),
    }
    tools.handlers.update({name: case[0] for name, case in cases.items()})
    server = serve(tools={name: tools.config(name, **case[1]) for name, case in cases.items()})
    run = server.script(ATTEMPT + "".join(f"attempt({n})\n" for n in cases), tools=list(cases))
    assert outcomes(server, run) == [("failed", case[2]) for case in cases.values()]


def test_a_tools_compressed_reply_is_read(server, tools):
    body = gzip.compress(b'{"receipt": 1}')
    tools.handlers["charge"] = lambda sent: sent.respond(body, 200, {"Content-Encoding": "gzip"})
    assert answer(server.script("final_answer(charge(5))", tools=["charge"])) == {"receipt": 1}


@pytest.mark.parametrize("errors_in_doubt", [False, True])
def test_the_outcome_of_each_reply_to_an_mcp_tool(serve, tools, errors_in_doubt):
    over_http(tools, lambda given: (given["status"], given["body"]))
    settings = {"errors_in_doubt": errors_in_doubt, "refusal_statuses": [502]}
    server = serve(
        mcp_servers={"shop": {"url": f"{tools.url}/mcp", "overrides": {"act": settings}}}
    )
    own = "unknown" if errors_in_doubt else "refused"
    for status, body, outcome in (
        (200, {"result": {"isError": True}}, own),
        (200, {"error": {"code": -32602}}, own),
        (403, {}, "refused"),
        (502, {}, "refused"),
        (503, {}, "unknown"),
    ):
        run = server.script(f"{ATTEMPT}attempt(act, status={status}, body={body})", tools=["act"])
        assert outcomes(server, run) == [("failed", outcome)]


def test_the_outcome_of_each_reply_from_a_host(serve, site):
    cases = {
        "/201": (answering(201), 201, "succeeded", "done"),
        "/303": (answering(303), 303, "succeeded", "done"),
        "/307": (answering(307), 307, "succeeded", "refused"),
        "/429": (answering(429), 429, "succeeded", "refused"),
        "/500": (answering(500), 500, "succeeded", "unknown"),
        "/502": (answering(502), 502, "succeeded", "refused"),
        "/503": (answering(503), 503, "succeeded", "unknown"),
        "/cut402": (cut_short(402), 502, "failed", "refused"),
    }
    site.pages = {path: case[0] for path, case in cases.items()} | {"/cut200": cut_short(200)}
    server = serve(policy_ceiling={"allow_hosts": [{"host": site.host, "refusal_statuses": [502]}]})
    hosts = [{"host": site.host, "refusal_statuses": [503]}]  # The ceiling's list wins.
    code = "print([fetch(url + path, b'x')[0] for path in paths])", "fetch(url + '/cut200', b'x')"
    run = run_code(server, *code, hosts=hosts, url=site.url, paths=list(cases))
    assert json.loads(server.steps(run)[0]["stdout"]) == [case[1] for case in cases.values()]
    assert reason(run) == "effect_in_doubt"
    assert outcomes(server, run) == [*(case[2:] for case in cases.values()), ("unknown", "unknown")]


def test_a_runs_settings_for_a_host_hold_in_its_sub_agents_and_forks(serve, site, model):
    server = serve(policy_ceiling={"allow_hosts": [site.host]})
    policy = {"allow_hosts": [{"host": site.host, "identity": ["order"]}]}
    post = f"{FETCH}final_answer([fetch({site.url!r}, body)[1] for body in (%r, %r)])"
    task = model.task(block(post % (b"order=1&note=a", b"note=b&order=1")))
    agent = {"policy": policy, "agents": [{"name": "clerk", "policy": policy}]}
    run = server.run(script=[f"final_answer(clerk({task!r}))"], agent=agent)
    assert answer(run) == ["order=1&note=a"] * 2
    fork = server.fork(run, from_step=1, code=post % (b"order=1", b"order=2"), writes="live")
    assert answer(fork) == ["order=1&note=a", "order=2"]
    assert len(site.requests) == 2
    assert "identity" not in model.conversations(task)[0][0]["content"]


def test_a_callers_tool_shares_no_records_with_a_configured_one(serve, tools):
    settings = {"parameters": CENTS, "identity": ["cents"], "identity_scope": "project"}
    server = serve(tools={"pay": tools.config("pay", **settings)})
    own = {"caller_tools": [{"name": "pay", **settings}]}
    paid = answer(server.script("final_answer(pay(1))", tools=["pay"]))
    for cents in (1, 2):
        run = server.script(f"final_answer(pay({cents}))", **own)
        assert reason(run) == "call"
        assert answer(server.decide(run, "answer", answer="by the caller")) == "by the caller"
    assert answer(server.script("final_answer(pay(2, 'again'))", **own)) == "by the caller"
    assert answer(server.script("final_answer(pay(1, 'again'))", tools=["pay"])) == paid
    assert answer(server.script("final_answer(pay(2))", tools=["pay"]))["receipt"] == 2
