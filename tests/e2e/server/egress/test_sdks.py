"""The real stripe, boto3 and openai packages, unmodified and with their own retries on."""

import hashlib
from textwrap import dedent

import pytest

from tests.support.durability import Gate, answer, crash, events, reason
from tests.support.runtimes import with_runtime
from tests.support.sdk_services import AWS_SECRET, S3, OpenAI, Stripe
from tests.support.services import block
from tests.support.site import make_certificate

pytestmark = [pytest.mark.slow, pytest.mark.long]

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


def test_boto3_puts_and_gets_objects_and_retries(start, s3):
    server, fields = start(s3, idempotent=True)
    s3.faults = [refuse(503)]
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
    # The package numbers and signs each attempt, but it is the first that goes out again.
    assert len(server.calls(run)) == len(s3.requests) == 5
    assert str(s3.requests[1].headers) == str(s3.requests[0].headers)
    assert server.replay(run)["replay"]["verdict"] == "identical"


def test_openai_retries_a_refused_upload_and_gets_its_bytes_back(start, openai):
    server, fields = start(openai)
    openai.faults = [refuse(429)]
    code = "name = upload()\nfinal_answer([name, client.files.content(name).content.hex()])"
    run = server.run(script=[OPENAI + code], **fields)
    assert answer(run) == ["file-2", CONTENT.hex()]
    assert openai.requests[1].headers["Authorization"] == f"Bearer {API_KEY}"
    assert server.replay(run)["replay"]["verdict"] == "identical"


def survive_everything(server, fields, service, model, setup, write):
    """A write's reply is lost. The server is killed while it resends. The step then has a typo,
    which the model mends. Last, the run is forked. Returns the answers of the run and the fork."""
    resend = Gate(lambda visit: visit.hang_up())
    service.faults = [lambda visit: visit.hang_up(), resend]
    mended = f"made = {write}\nfinal_answer(made)"
    task = model.task(block(f"{setup}made = {write}\nfinal_answer(mode)"), block(mended))
    run = server.submit(task=task, **fields)
    resend.wait()
    crash(server)
    resend.open()
    run = server.wait(run)
    first = answer(run)
    assert server.steps(run)[0]["error"]["type"] == "NameError"
    fork = server.fork(run, from_step=1, code=setup + mended)
    for each in (run, fork):
        assert events(server, each, "run.waiting") == []
    assert len(service.requests) == 3
    assert len({(sent.body, str(sent.headers)) for sent in service.requests}) == 1
    assert server.replay(run)["replay"]["verdict"] == "identical"
    return first, answer(fork)


def test_one_charge_despite_a_lost_reply_a_kill_a_typo_and_a_fork(start, stripe, model):
    server, fields = start(stripe, idempotent=True)
    write = "stripe.Charge.create(amount=5, currency='eur').id"
    assert survive_everything(server, fields, stripe, model, STRIPE, write) == ("ch_1", "ch_1")
    assert stripe.charges == [{"amount": "5", "currency": "eur"}]


def test_one_upload_despite_a_lost_reply_a_kill_a_typo_and_a_fork(start, s3, model):
    server, fields = start(s3, idempotent=True)
    write = "s3.put_object(Bucket='bucket', Key='a', Body=content)['ETag']"
    tag = hashlib.sha256(CONTENT).hexdigest()
    assert survive_everything(server, fields, s3, model, BOTO3, write) == (tag, tag)
    assert (s3.changes, s3.objects) == (1, {"/bucket/a": (CONTENT, False)})


def test_stripes_own_retries_charge_once(start, stripe):
    """After a 500 it is the package that retries. After it has given up, the code does. A 409 or a
    429 to a resend says nothing of the first send, so the key is kept."""
    server, fields = start(stripe, idempotent=True)
    stripe.faults = [refuse(status) for status in (500, 500, 500, 409, 429)]
    code = """
        stripe.HTTPClient.INITIAL_DELAY = 0.001
        made = []
        while len(made) < 2:
            try:
                made.append(stripe.Charge.create(amount=5, currency="eur").id)
            except stripe.StripeError:
                pass
        final_answer(made)
    """
    assert answer(server.run(script=[STRIPE + dedent(code)], **fields)) == ["ch_1", "ch_2"]
    assert stripe.keys[:6] == [stripe.keys[0]] * 6 and len(stripe.keys) == 7


def test_an_upload_in_doubt_is_known_again_under_another_boundary(start, openai):
    server, fields = start(openai)
    openai.faults = [refuse(500)]
    run = server.run(script=[OPENAI + "final_answer(upload())"], **fields)
    assert (reason(run), run["waiting"]["cause"]) == ("effect_in_doubt", "unknown_outcome")
    assert answer(server.decide(run, "happened", result={"id": "file-1"})) == "file-1"
    assert len(openai.requests) == 1
