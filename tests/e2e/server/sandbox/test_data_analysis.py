"""A runtime, inputs, egress, a secret and artifacts in one run, on each back end."""

import ssl
import subprocess

import pytest

from tests.support.durability import answer
from tests.support.files import artifacts, content, upload
from tests.support.services import Service, block

SECRET = "rates-key-5f1c9e7a2b"
SALES = "\ufeffcity,currency,amount\r\nZürich,CHF,10\r\nOslo,NOK,200\r\nZürich,CHF,30\r\n"
RATES = {"CHF": 1.25, "NOK": 0.125}

READ = """
import pandas as pd
sales = pd.read_csv("/inputs/sales.csv")
print(sales)
"""
FETCH = """
import httpx, os, requests
key = {{"Authorization": "Bearer " + os.environ["RATES_KEY"]}}
replies = [requests.get("{url}/CHF", headers=key), httpx.get("{url}/NOK", headers=key)]
print(key, [reply.text for reply in replies])
rates = {{reply.json()["currency"]: reply.json()["rate"] for reply in replies}}
"""
DRAW = """
totals = (sales.amount * sales.currency.map(rates)).groupby(sales.city).sum()
totals.plot.bar().figure.savefig("/outputs/totals.png")
final_answer(totals)
"""


class RatesApi(Service):
    """Serves HTTPS under its own authority, and is careless enough to repeat the key."""

    def __init__(self, directory):
        self.certificate = directory / "cert.pem"
        make = (
            "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -keyout key.pem -out cert.pem"
            " -addext subjectAltName=IP:127.0.0.1"
        )
        subprocess.run(make.split(), cwd=directory, check=True, capture_output=True)
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.context.load_cert_chain(self.certificate, directory / "key.pem")
        super().__init__()
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"https://{self.host}"

    def get_request(self):
        connection, address = super().get_request()
        return self.context.wrap_socket(connection, server_side=True), address

    def answer(self, exchange):
        currency, key = exchange.path.lstrip("/"), exchange.headers["Authorization"]
        exchange.respond({"currency": currency, "rate": RATES[currency], "key": key})


@pytest.mark.slow
@pytest.mark.long
def test_a_csv_an_api_and_a_chart_replay_with_the_api_off(serve_data, backend, model, tmp_path):
    with RatesApi(tmp_path) as api:
        server = serve_data(
            sandbox=backend,
            env={"SSL_CERT_FILE": str(api.certificate), "RATES": SECRET},
            secrets={"RATES_KEY": {"value": {"env": "RATES"}, "hosts": [api.host]}},
            policy_ceiling={"allow_hosts": [api.host]},
        )
        task = model.task(block(READ), block(FETCH.format(url=api.url)), block(DRAW))
        policy = {"allow_hosts": [api.host]}
        run = server.run(
            task=task,
            agent={"runtime": "data", "secrets": ["RATES_KEY"], "policy": policy, "max_steps": 3},
            inputs=[upload(server, "sales.csv", SALES.encode())],
        )
    assert [(step["error"], step["stderr"]) for step in server.steps(run)] == [(None, "")] * 3
    assert answer(run) == {"Oslo": 25, "Zürich": 50}
    sent = [
        (r.headers["User-Agent"].split("/")[0], r.headers["Authorization"]) for r in api.requests
    ]
    assert sent == [("python-requests", f"Bearer {SECRET}"), ("python-httpx", f"Bearer {SECRET}")]
    (chart,) = artifacts(server, run)
    assert (chart["path"], chart["status"]) == ("totals.png", "pending")
    assert content(server, chart).startswith(b"\x89PNG\r\n")

    replay = server.replay(run)
    assert replay["replay"]["verdict"] == "identical", replay["replay"]
    assert [call["source"] for call in server.calls(replay)] == ["journal"] * 2
    assert [artifact["digest"] for artifact in artifacts(server, replay)] == [chart["digest"]]
    assert len(model.conversations(task)) == 3

    kept = [path.read_bytes() for path in server.directory.rglob("*") if path.is_file()]
    told = [request.body for request in model.requests]
    assert any(b"RATES_KEY" in data for data in kept)
    assert not any(SECRET.encode() in data for data in kept + told)
