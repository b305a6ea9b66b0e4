"""Secrets that the broker adds to a sandbox's requests, and takes out of the replies."""

import base64
import gzip
import json
import urllib.parse

import pytest

from tests.support.rows import all_stored
from tests.support.services import block
from tests.support.site import Site, answer_of, run_code

CORE = "Zq7vXk29wLp4"  # Stays as it is when the value is escaped.
VALUE = f'sk/{CORE}+"&'


@pytest.fixture
def site():
    with Site() as service:
        yield service


@pytest.fixture
def other():
    with Site() as service:
        yield service


@pytest.fixture
def start(serve, site, other):
    def start(**config):
        secrets = {
            "TOKEN": {"value": {"env": "THE_TOKEN"}, "hosts": [site.host]},
            "SPARE": {"value": "another-value", "hosts": [site.host]},
        }
        ceiling = {"allow_hosts": [site.host, other.host, "*.localhost"]}
        return serve(env={"THE_TOKEN": VALUE}, secrets=secrets, policy_ceiling=ceiling, **config)

    return start


def reflect(visit):
    value = visit.headers["X-Key"]
    encoded = [base64.b64encode(f"{'u' * n}:{value}".encode()).decode() for n in range(3)]
    text = " ".join([value, json.dumps(value), urllib.parse.quote_plus(value), *encoded])
    headers = {"Content-Encoding": "gzip", "X-Seen": value}
    visit.respond(gzip.compress(text.encode()), 401, headers)


def test_the_value_reaches_its_host_and_nothing_else(start, backend, site):
    site.pages["/reflect"] = reflect
    code = """
        import base64, glob
        key = os.environ["TOKEN"]
        basic = base64.b64encode(f"me:{key}".encode()).decode()
        fetch(f"{url}/?key={key}", headers={"Authorization": "Basic " + basic})
        echo = fetch(url + "/reflect", headers={"X-Key": key, "Range": "bytes=0-3"})[1]
        print(os.environ, [open(path).read() for path in glob.glob("/proc/self/environ")])
        final_answer([key, echo, "SPARE" in os.environ])
    """
    server = start(sandbox=backend)
    run = run_code(server, code, hosts=[site.host], secrets=["TOKEN"], url=site.url)
    key, echo, has_spare = answer_of(run)
    first, second = site.requests
    assert urllib.parse.parse_qs(first.path[2:]) == {"key": [VALUE]}
    assert base64.b64decode(first.headers["Authorization"][6:]).decode() == f"me:{VALUE}"
    assert (second.headers["X-Key"], second.headers["Range"]) == (VALUE, None)
    assert (echo.count(key), has_spare) == (6, False)
    assert server.calls(run)[1]["result"]["headers"]["X-Seen"] == key
    assert server.replay(run)["replay"]["verdict"] == "identical"

    # All that entered the sandbox is in the journal, and so in these.
    shown = json.dumps([run, server.steps(run), server.calls(run), server.events(run)])
    stored = all_stored(server)
    assert key in shown
    assert key.encode() in stored
    assert CORE not in shown + server.log + stored.decode("latin-1")


def test_a_placeholder_anywhere_else_is_denied(start, site, other):
    server = start()
    spare = answer_of(run_code(server, "final_answer(os.environ['SPARE'])", secrets=["SPARE"]))
    code = """
        key = os.environ["TOKEN"]
        final_answer([reply[2] for reply in (
            fetch(other, headers={"X-Key": key}), fetch(f"{other}/?{key}"), fetch(f"{url}/{key}"),
            fetch(url, key.encode()), fetch(url, headers={"X-Key": spare}))])
    """
    variables = {"url": site.url, "other": other.url, "spare": spare}
    run = run_code(server, code, hosts=[site.host, other.host], secrets=["TOKEN"], **variables)
    assert answer_of(run) == ["secret_not_allowed"] * 5
    assert {call["status"] for call in server.calls(run)} == {"denied"}
    assert (site.requests, other.requests) == ([], [])


def test_a_reply_that_cannot_be_decoded_is_withheld(start, site):
    site.pages["/odd"] = lambda visit: visit.respond(b"unread", 200, {"Content-Encoding": "odd"})
    run = run_code(start(), "final_answer(fetch(url))", hosts=[site.host], url=f"{site.url}/odd")
    assert answer_of(run)[::2] == [502, "http_failed"]


def test_a_fork_without_the_secret_rebuilds_but_cannot_use_it(start, site):
    steps = "print(os.environ['TOKEN'])", "final_answer(fetch(url + os.environ['TOKEN'])[2])"
    server = start()
    run = run_code(server, *steps, hosts=[site.host], secrets=["TOKEN"], url=f"{site.url}/?")
    assert answer_of(run) is None
    assert answer_of(server.fork(run, from_step=2, agent={"secrets": []})) == "secret_not_allowed"
    assert len(site.requests) == 1


def test_secrets_are_granted_by_name(start, model):
    server = start()
    refusal = server.request("POST", "/v1/runs", {"script": ["1"], "agent": {"secrets": ["NO"]}})
    assert (refusal.json["code"], refusal.json["field"]) == ("unknown_secret", "agent.secrets")
    task = model.task(block("final_answer(1)"))
    answer_of(server.run(task=task, agent={"secrets": ["TOKEN"]}))
    prompt = model.conversations(task)[0][0]["content"]
    assert "TOKEN" in prompt
    assert "SPARE" not in prompt
