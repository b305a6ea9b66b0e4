"""The real server against its OpenAPI document, by schemathesis. The document's paths, methods,
query parameters and scopes are held to the route table by tests/unit/api/openapi_test.c."""

import os

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from tests.support.server import KEY
from tests.support.services import block

EXAMPLES = int(os.environ.get("REPRISE_EXAMPLES", "5"))
CHECKS = [
    not_a_server_error,
    status_code_conformance,
    content_type_conformance,
    response_schema_conformance,
]
HEADERS = {"Authorization": f"Bearer {KEY}"}
CODE = "open('/outputs/a', 'w').close()\nfinal_answer(charge(1))"


@pytest.fixture
def server(serve, model):
    model.scripts[""] = [block(CODE)]  # For any task.
    return serve(policy_ceiling={"allow_hosts": []}, public_url="https://example.com")


@pytest.fixture
def operations(server):
    schema = schemathesis.openapi.from_url(f"{server.url}/openapi.json")
    schema.validate()
    found = (result.ok() for result in schema.get_all_operations())
    return {operation.definition.raw["operationId"]: operation for operation in found}


def test_every_operation_succeeds_as_described(server, operations, model, tools):
    unused = set(operations)

    def call(name, target=None, headers=None, **parts):
        operation = operations[name]
        unused.discard(name)
        path = {parameter.name: target for parameter in operation.path_parameters}
        case = operation.Case(path_parameters=path, **parts)
        reply = case.call_and_validate(headers=HEADERS | (headers or {}), checks=CHECKS)
        assert reply.status_code < 300, reply.text
        if isinstance(parts.get("body"), dict):
            assert operation.body[0].is_valid(parts["body"])
        return reply.json() if reply.headers["content-type"] == ["application/json"] else reply

    wait, plan = {"wait": 100}, {"dry_run": "true"}
    call("storeAgent", "clerk", body={"tools": ["charge"]})
    request = {"task": "Charge", "agent": {"extends": "clerk", "policy": {"approval": "writes"}}}
    call("createRun", query=plan, body=request)
    waiting = call("createRun", query=wait, body=request)
    run = waiting["id"]
    call("listSteps", run)
    call("decide", run, query=wait, body={"id": waiting["waiting"]["id"], "decision": "approve"})
    call("replayRun", run, query=wait)
    call("forkRun", run, query=plan)
    trial = call("forkRun", run, query=wait, body={"trial": True, "code": "charge(2)"})["id"]
    assert call("compareTrial", trial)["differences"] and call("listCalls", trial)["data"]
    call("decideMany", body={"decisions": [{"id": waiting["waiting"]["id"], "decision": "reject"}]})
    call("listSteps", call("forkRun", run, query=wait, body={"code": "charge('x')"})["id"])
    call("cancelRun", call("followUpRun", run, query=wait, body={"task": "More"})["id"])
    call("createFinding", run, body={"text": "Fine", "step": 1})
    for name in ("getRun", "listSteps", "listCalls", "listEvents", "listRunFindings", "verifyRun"):
        call(name, run)
    call("listEvents", run, headers={"Accept": "text/event-stream"})
    artifact = call("listArtifacts", run)["data"][0]["id"]
    for name in ("getArtifact", "downloadArtifact", "promoteArtifact"):
        call(name, artifact)

    file = call("createFile", body=b"ab")["digest"]
    upload = call("createUpload", body={"size": 2})["id"]
    call("addPart", upload, query={"offset": 0}, body=b"a")
    call("getUpload", upload)
    call("deleteUpload", upload)
    failing = {"script": ["1 / 0"], "inputs": [{"path": "a", "file": file}]}
    failed = call("createRun", query=wait, body=failing)["id"]
    call("listSteps", failed)
    group = call("listFailures")["data"][0]
    call("dismissFailures", body={"filter": {"cause": group["cause"]}, "note": "Known"})
    exported = call("exportRun", failed).content
    call("deleteRun", failed)
    call("importRun", body=exported)

    retried = call("createRun", query=wait, body={"script": ["charge(1)\n1 / 0"], "agent": "clerk"})
    again = {"runs": [call("retryRun", retried["id"], query=wait, body={})["id"], run]}
    call("createBatch", query=plan, body=again)
    batch = call("createBatch", body=again)["id"]
    for name in ("getBatch", "listBatchRuns", "cancelBatch"):
        call(name, batch)
    call("listBatches")

    call("createRun", query=wait, body={"interactive": True})
    chat = {"model": "clerk", "messages": [{"role": "user", "content": "Charge"}]}
    call("createChatCompletion", body=chat)
    call("sendMcpMessage", body={"jsonrpc": "2.0", "id": 1, "method": "tools/list"})
    call("getModel", "clerk")
    call("getAgent", "clerk")

    tools.handlers["charge"] = lambda exchange: exchange.respond("busy", 503)
    rewording = "try: charge(1)\nexcept ToolError: charge(2)"
    doubt = call("createRun", query=wait, body={"script": [rewording], "agent": "clerk"})
    for decision in ("happened", "same"):
        body = {"id": doubt["waiting"]["id"], "decision": decision}
        doubt = call("decide", doubt["id"], query=wait, body=body)
    assert call("listCalls", doubt["id"])["data"][1]["differences"]

    call("storeSchedule", "yearly", body={"cron": "@yearly", "run": {"script": ["1"]}})
    call("runSchedule", "yearly", query=wait)
    call("listSchedules")
    for name in ("getSchedule", "pauseSchedule", "resumeSchedule", "deleteSchedule"):
        call(name, "yearly")

    code = "charge(1, callback_url('a'))\nwait_for_signal('b')"
    agent = {"tools": ["charge", "callback_url", "wait_for_signal"]}
    tools.handlers.clear()
    model.scripts[""] = [block(code)]
    listener = call("createRun", query=wait, body={"task": "Listen", "agent": agent})["id"]
    token = tools.requests[-1].json["note"].rpartition("/")[2]
    call("sendCallback", token, body={"paid": True})
    assert call("sendSignal", listener, body={"name": "c", "value": 1})["unread_signals"]
    assert call("sendMessage", listener, body={"text": "Hello"})["unread_messages"]

    rule = {"name": "all", "tool": "charge", "action": "ask"}
    assert call("testRules", body={"rules": [rule]})["data"]
    call("createKey", body={"name": "reader", "scopes": ["read"]})
    call("revokeKey", "reader")
    for name in sorted(unused - {"deleteAgent"}):
        call(name)
    call("deleteAgent", "clerk")


@pytest.mark.parametrize("mode", list(GenerationMode))
def test_generated_requests_get_described_replies(server, operations, mode):
    assert server.request("PUT", "/v1/agents/clerk", {"tools": ["charge"]}).status == 200
    run = server.run(task="Charge", agent="clerk")
    real = {
        "runs": run["id"],
        "artifacts": server.steps(run)[0]["artifacts"][0]["id"],
        "uploads": server.post("/v1/uploads", {"size": 100}, 201)["id"],
        "agents": "clerk",
        "models": "clerk",
    }

    def fuzz(operation):
        @seed(7)
        @settings(
            max_examples=EXAMPLES,
            database=None,
            deadline=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(case=operation.as_strategy(generation_mode=mode))
        def attempt(case):
            case.call_and_validate(headers=HEADERS, checks=CHECKS)
            # A made-up id gets no further than 404.
            if case.path_parameters and (target := real.get(operation.path.split("/")[2])):
                case.path_parameters = dict.fromkeys(case.path_parameters, target)
                case.call_and_validate(headers=HEADERS, checks=CHECKS)

        attempt()

    for operation in sorted(operations.values(), key=lambda o: o.method.upper() == "DELETE"):
        if mode == GenerationMode.POSITIVE or operation.query or operation.body:
            fuzz(operation)
