"""Python functions as a caller's tools, whose writes happen once."""

import asyncio
import dataclasses
import datetime
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Literal

import pytest
from pydantic import Field
from reprise_client import APIError, Client, ToolError, idempotency_key, tool

from tests.support.access import make_key
from tests.support.backups import back_up, put_back
from tests.support.relay import Awaited, Relay
from tests.support.server import KEY, PATIENCE, ROOT, clean_environment
from tests.support.services import block

pytestmark = pytest.mark.shared_server
both_forms = pytest.mark.parametrize("form", [Client, Awaited])
PAY = ["final_answer(pay(5))"]


@pytest.fixture
def client(server):
    return Client(server.url, KEY)


def paying(payments, **settings):
    @tool(**settings)
    def pay(cents: int) -> int:
        payments.append(idempotency_key())
        return cents

    return pay


@dataclasses.dataclass
class Line:
    product: str
    due: datetime.date


@both_forms
def test_functions_are_described_checked_and_called(server, model, form):
    @tool
    def order(
        lines: list[Line],
        json: Annotated[int, Field(gt=0, description="How many")] = 1,
        *,
        speed: Literal["slow", "fast"] = "slow",
    ) -> Line:
        """Orders the first line."""
        return Line(f"{json} {speed} {lines[0].product}", lines[0].due + datetime.timedelta(1))

    @tool(effect="read", name="stock")
    async def count(product: str) -> int:
        await asyncio.sleep(0)
        return {"mug": 2**70}[product]

    code = """errors = []
mug = {'product': 'mug', 'due': '2030-01-31'}
vague = mug | {'due': 'soon'}
for wrong in (lambda: order([mug], 0), lambda: order([vague]), lambda: stock('pen')):
    try: wrong()
    except ToolError as error: errors.append(str(error))
final_answer([order([mug], 2, speed='fast'), stock('mug'), errors])"""
    run = form(server.url, KEY).run(model.task(block(code)), tools=[order, count])
    ordered, stock, errors = run["answer"]
    assert (ordered, stock) == ({"product": "2 fast mug", "due": "2030-02-01"}, 2**70)
    assert "json" in errors[0] and "lines.0.due" in errors[1] and "KeyError: 'pen'" in errors[2]
    assert run["write_counts"]["done"] == 1 and not run["write_counts"]["unknown"]
    assert "Orders the first line." in str(model.requests[-1].json)
    assert order([Line("pen", datetime.date.min)]).product == "1 slow pen"


def test_a_function_that_cannot_be_a_tool_is_refused(client):
    def spread(*cents: int): ...

    for function, fault in ((lambda cents: 0, "annotation for cents"), (spread, "one named")):
        with pytest.raises(TypeError, match=fault):
            tool(function)
    with pytest.raises(TypeError, match="@tool"):
        client.run("Pay", tools=["charge"])
    with pytest.raises(ValueError, match="two tools"):
        client.run("Pay", tools=[paying([]), paying([])])


@both_forms
def test_a_write_runs_once_though_every_first_reply_is_lost(server, form):
    payments = []
    key = make_key(server, f"runner-{form.__name__.lower()}", "run")
    with Relay(server, *["lose", "pass"] * 4) as relay:
        run = form(relay.url, key).run(script=PAY, tools=[paying(payments)])
    assert (run["answer"], payments) == (5, [server.calls(run)[0]["effect_id"]])


@pytest.mark.parametrize("idempotent", [False, True])
def test_a_program_that_dies_in_a_write_does_not_repeat_it(server, client, idempotent):
    request = {"script": PAY, "idempotency_key": f"order-{idempotent}"}
    program = f"""import os
from reprise_client import Client, idempotency_key, tool
@tool(idempotent={idempotent})
def pay(cents: int) -> int:
    print(idempotency_key(), end="", flush=True)
    os._exit(9)
Client({server.url!r}, {KEY!r}).run(tools=[pay], **{request})"""
    env = clean_environment(PYTHONPATH=str(ROOT / "api/python"))
    died = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert died.returncode == 9, died.stderr

    payments = []
    tools = [paying(payments, idempotent=idempotent)]
    run = client.run(tools=tools, **request)
    if idempotent:
        assert (run["answer"], payments) == (5, [died.stdout])
        return
    assert (run["waiting"]["reason"], payments) == ("effect_in_doubt", [])
    assert run["waiting"]["earlier"]["key"] == died.stdout
    run = client.decide(run, "did_not_happen", tools=tools)
    assert (run["answer"], len(payments)) == (5, 1) and payments != [died.stdout]


def test_a_call_that_was_never_begun_is_answered_later_and_reused_by_a_fork(client):
    payments = []
    tools = [paying(payments)]
    client.put_agent("payer", {"max_steps": 3})
    run = client.run(script=["pay(5); typo"], agent="payer", tools=tools, wait=False)
    assert client.wait(run)["waiting"]["reason"] == "call"
    assert client.wait(run, tools=tools)["status"] == "failed"
    assert client.fork(run, code=PAY[0], tools=tools)["answer"] == 5
    assert client.replay(run)["replay"]["verdict"] == "identical" and len(payments) == 1
    assert client.import_run(client.export(run))["id"] == run["id"]


def test_a_second_program_does_not_join_in_a_write(client):
    begun, may_end, payments = threading.Event(), threading.Event(), []

    @tool
    def pay(cents: int) -> int:
        payments.append(cents)
        begun.set()
        assert may_end.wait(PATIENCE)
        return cents

    run = client.run(script=PAY, tools=[pay], wait=False)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(client.wait, run, tools=[pay])
        assert begun.wait(PATIENCE)
        try:
            assert client.wait(run, tools=[pay])["waiting"]["reason"] == "effect_in_doubt"
        finally:
            may_end.set()
        assert (first.result()["answer"], payments) == (5, [5])


def test_only_a_tool_error_says_that_a_write_did_nothing(client):
    @tool
    def pay(cents: int) -> object:
        if cents == 1:
            raise ToolError("Declined")
        if cents == 2:
            raise TimeoutError("The bank is silent")
        return object()

    assert client.run(script=["pay(1)"], tools=[pay])["write_counts"]["refused"] == 1
    for cents, cause in ((2, "The bank is silent"), (3, "not JSON")):
        run = client.run(script=[f"pay({cents})"], tools=[pay])
        assert run["waiting"]["reason"] == "effect_in_doubt" and cause in run["waiting"]["message"]
        client.cancel(run)


def test_a_sub_agents_call_is_answered_even_inside_an_event_loop(client, model):
    @tool
    async def pay(cents: int) -> str:
        return idempotency_key()

    async def notebook():
        task = model.task(block(f"final_answer(clerk({model.task(block(PAY[0]))!r}))"))
        clerk = {"name": "clerk", "description": "Pays.", "caller_tools": [pay.definition]}
        run = client.run(task, agent={"agents": [clerk]})
        return client.wait(run, tools=[pay])

    assert "eff_" in asyncio.run(notebook())["answer"]


def test_a_claim_outlasts_the_server(serve):
    server = serve()
    run = server.script(PAY[0], caller_tools=[paying([]).definition])
    assert server.decide(run, "claim", claim="first")["waiting"] == run["waiting"]
    server.kill()
    client = Client(server.start().url, KEY)
    assert client.decide(run, "claim", claim="first")["waiting"] == run["waiting"]
    for claim, code in (("second", "already_claimed"), ("x" * 256, "invalid_field")):
        with pytest.raises(APIError, match=code):
            client.decide(run, "claim", claim=claim)
    assert client.decide(run, "answer", answer=5)["answer"] == 5
    assert [event["type"] for event in client.events(run)].count("call.claimed") == 1
    assert server.cli("check", "--data", server.data).returncode == 0


def test_a_write_that_was_made_after_a_backup_is_not_made_again(serve, tmp_path):
    server, payments = serve(), []
    tools = [paying(payments)]
    run = server.script(PAY[0], caller_tools=[tools[0].definition])
    back_up(server, tmp_path / "copy")
    assert Client(server.url, KEY).wait(run, tools=tools)["answer"] == 5
    put_back(server, tmp_path / "copy")
    client = Client(server.start().url, KEY)
    run = client.wait(run, tools=tools)
    assert (run["waiting"]["reason"], len(payments)) == ("effect_in_doubt", 1)
    assert (client.decide(run, "retry", tools=tools)["answer"], len(payments)) == (5, 2)


def test_the_manuals_example_runs(server, model, monkeypatch, capsys):
    manual = next((ROOT / "docs").rglob("clients.md")).read_text()
    (example,) = re.findall(r"(?s)```python\n(from reprise_client import [^`]*@tool.*?)```", manual)
    model.scripts["Refund order 7."] = [block("final_answer(refund(7, order_total(7)))")]
    monkeypatch.setenv("REPRISE_URL", server.url)
    monkeypatch.setenv("REPRISE_API_KEY", KEY)
    exec(example, {})
    assert capsys.readouterr().out == "Refunded 1200 cents\n"
