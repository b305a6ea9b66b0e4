"""The real stripe, boto3 and openai packages, unmodified and with their own retries on."""

from textwrap import dedent

import pytest

from tests.support.durability import Gate, answer, crash, reason
from tests.support.runtimes import with_runtime
from tests.support.sdk_services import AWS_SECRET, S3, OpenAI, Stripe
from tests.support.services import block
from tests.support.site import make_certificate

API_KEY = "sk_test_0123456789"
CONTENT = bytes(range(256)) * 40

STRIPE = """
import os, stripe
stripe.api_key, stripe.api_base = os.environ["API_KEY"], url
"""
BOTO3 = f"""
import boto3, io
s3 = boto3.client("s3", "eu-west-1", endpoint_url=url, aws_access_key_id="stand-in",
                  aws_secret_access_key={AWS_SECRET!r})
content = bytes(range(256)) * 40
"""
OPENAI = """
import openai, os
client = openai.OpenAI(api_key=os.environ["API_KEY"], base_url=url)
def upload():
    return client.files.create(file=("a.bin", bytes(range(256)) * 40), purpose="batch").id
"""


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return make_certificate(tmp_path_factory.mktemp("tls"))


@pytest.fixture
def stripe(certificate):
    with Stripe(certificate, API_KEY) as service:
        yield service


@pytest.fixture
def s3(certificate):
    with S3(certificate) as service:
        yield service


@pytest.fixture
def openai(certificate):
    with OpenAI(certificate) as service:
        yield service


@pytest.fixture
def start(serve, certificate):
    """Gives a server whose ceiling has these settings for the service, and a run's fields."""

    def start(service, **settings):
        server = serve(
            env={"SSL_CERT_FILE": str(certificate[0])},
            policy_ceiling={"allow_hosts": [{"host": service.host, **settings}]},
            secrets={"API_KEY": {"value": API_KEY, "hosts": [service.host]}},
        )
        policy = {"allow_hosts": [service.host], "step_wall_seconds": 120, "step_cpu_seconds": 120}
        agent = {"runtime": "sdks", "secrets": ["API_KEY"], "policy": policy}
        return with_runtime(server, "sdks"), {"agent": agent, "variables": {"url": service.url}}

    return start


def refuse(status):
    return lambda visit: visit.respond(b"{}", status, {"Retry-After-Ms": 1})


def test_stripe_charges_with_each_of_its_clients(start, stripe):
    server, fields = start(stripe)
    code = """
        first = stripe.Charge.create(amount=5, currency="eur")
        client = stripe.StripeClient(stripe.api_key, base_addresses={"api": url})
        second = await client.v1.charges.create_async({"amount": 6}, {"idempotency_key": "mine"})
        stripe.default_http_client = stripe.UrllibClient()
        final_answer([first.id, second.id, stripe.Charge.create(amount=5, currency="eur").id])
    """
    run = server.run(script=[STRIPE + dedent(code)], **fields)
    assert answer(run) == ["ch_1", "ch_2", "ch_3"]
    own_keys = [call["arguments"]["headers"]["Idempotency-Key"] for call in server.calls(run)]
    assert stripe.keys == own_keys and own_keys[1] == "mine"
    assert server.replay(run)["replay"]["verdict"] == "identical"


def test_boto3_puts_and_gets_objects(start, s3):
    server, fields = start(s3)
    code = """
        import gzip
        s3.upload_fileobj(io.BytesIO(content), "bucket", "./a b")
        s3.put_object(Bucket="bucket", Key="z", Body=gzip.compress(b"hi"), ContentEncoding="gzip")
        got = [s3.get_object(Bucket="bucket", Key=key)["Body"].read() for key in ("./a b", "z")]
        final_answer(got == [content, b"hi"])
    """
    run = server.run(script=[BOTO3 + dedent(code)], **fields)
    assert answer(run) is True
    assert s3.objects["/bucket/./a%20b"] == (CONTENT, False)
    assert server.replay(run)["replay"]["verdict"] == "identical"


def test_openai_retries_a_refused_upload(start, openai):
    server, fields = start(openai)
    openai.faults = [refuse(429)]
    run = server.run(script=[OPENAI + "final_answer(upload())"], **fields)
    assert answer(run) == "file-2"
    assert CONTENT in openai.requests[1].body
    assert openai.requests[1].headers["Authorization"] == f"Bearer {API_KEY}"
    assert server.replay(run)["replay"]["verdict"] == "identical"
