"""Metrics, as promtool checks them, and traces, as the official protocol classes parse them."""

import base64
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from tests.support.access import member
from tests.support.server import PATIENCE, eventually
from tests.support.services import block

TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
PROMTOOL = shutil.which("promtool", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")


def scrape(server):
    lines = server.request("GET", "/metrics").body.decode().splitlines()
    samples = (line.rpartition(" ") for line in lines if not line.startswith("#"))
    return {name: float(value) for name, _, value in samples}


def test_metrics_count_what_happened_once(serve, model):
    models = {"default": model.config(price={"input": 2, "output": 10})}
    server = serve(models=models, keep={"idle_seconds": 0})
    task = model.task(block("charge(cents=1); lookup(); 1 / 0"), block("final_answer(1)"))
    run = server.run(task=task, agent={"tools": ["charge", "lookup"]})
    server.replay(run)
    server.script("1 / 0")
    server.script("1", policy={"approval": "every_step"})
    server.request("GET", "/v1/runs/run_unknown")
    server.request("GET", "/a-stranger's-path")
    eventually(lambda: scrape(server)["reprise_sandboxes"] == 0)

    found = scrape(server)
    expected = {
        'reprise_runs_created_total{kind="run"}': 3,
        'reprise_runs_created_total{kind="replay"}': 1,
        'reprise_runs_finished_total{status="succeeded"}': 2,
        'reprise_runs_finished_total{status="failed"}': 1,
        'reprise_runs_finished_total{status="cancelled"}': 0,
        'reprise_runs{status="waiting"}': 1,
        'reprise_runs{status="running"}': 0,
        'reprise_steps_total{outcome="ok"}': 2,
        'reprise_steps_total{outcome="error"}': 3,
        "reprise_step_duration_seconds_count": 5,
        'reprise_calls_total{effect="write",status="succeeded"}': 1,
        'reprise_calls_total{effect="read",status="succeeded"}': 1,
        'reprise_model_requests_total{model="default",outcome="ok"}': 2,
        'reprise_model_duration_seconds_bucket{model="default",le="300"}': 2,
        'reprise_model_tokens_total{model="default",type="input"}': 200,
        'reprise_model_tokens_total{model="default",type="output"}': 20,
        'reprise_model_cost_usd_total{model="default"}': pytest.approx(0.0006),
        'reprise_http_requests_total{route="POST /v1/runs",code="201"}': 3,
        'reprise_http_requests_total{route="GET /v1/runs/{id}",code="404"}': 1,
        'reprise_http_requests_total{route="none",code="404"}': 1,
        "reprise_commit_failures_total": 0,
    }
    assert {name: found.get(name) for name in expected} == expected
    for name in ("reprise_commit_duration_seconds_count", "process_resident_memory_bytes"):
        assert found[name] > 0
    assert 3 < found["process_open_fds"] < found["process_max_fds"]
    assert server.request("GET", "/metrics", key=None).status == 401


def test_promtool_accepts_the_metrics(serve, model):
    if not PROMTOOL and os.environ.get("CI") != "true":
        pytest.skip("promtool is not installed")
    server = serve(models={"default": model.config()})
    server.run(task=model.task(block("final_answer(lookup())")), agent={"tools": ["lookup"]})
    text = server.request("GET", "/metrics").body
    done = subprocess.run(
        [PROMTOOL, "check", "metrics"], input=text, capture_output=True, check=False
    )
    assert (done.returncode, done.stdout + done.stderr) == (0, b"")


def parsed(request):
    """OTLP's JSON differs from Protobuf's only in giving ids in hexadecimal."""
    if request.headers["Content-Type"] == "application/x-protobuf":
        return ExportTraceServiceRequest.FromString(request.body).resource_spans[0]
    body = request.json
    for span in body["resourceSpans"][0]["scopeSpans"][0]["spans"]:
        for key in ("traceId", "spanId", "parentSpanId"):
            span[key] = base64.b64encode(bytes.fromhex(span[key])).decode()
    return ParseDict(body, ExportTraceServiceRequest()).resource_spans[0]


def spans_of(request):
    return parsed(request).scope_spans[0].spans


def accept(exchange):
    exchange.respond(b"")


def exported(server, tools, runs):
    eventually(lambda: scrape(server).get('reprise_traced_runs_total{outcome="sent"}') == runs)
    return [span for request in tools.received("v1/traces") for span in spans_of(request)]


def attributes(span):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in span.attributes}


def test_a_trace_continues_the_caller_s_across_a_restart_and_into_sub_agents(serve, model, tools):
    tools.handlers["v1/traces"] = accept
    server = serve(otlp={"endpoint": tools.url, "headers": {"X-Team": "blue"}})
    inner = model.task(block("final_answer('PRIVATE')"))
    task = model.task(
        block("raise ValueError('PRIVATE')"),
        block(f"charge(cents=1, note='PRIVATE')\nfinal_answer(clerk('{inner}'))"),
    )
    agent = {"tools": ["charge"], "agents": [{"name": "clerk"}], "policy": {"approval": "writes"}}
    run = server.request(
        "POST",
        f"/v1/runs?wait={PATIENCE}",
        {"task": task, "agent": agent},
        {"traceparent": f"00-{TRACE}-{CALLER}-01"},
    ).json
    server.kill()
    assert server.start().decide(run, "approve")["answer"] == "PRIVATE"

    spans = exported(server, tools, 2)
    by_id = {span.span_id: span for span in spans}

    def path(span):
        if span.parent_span_id.hex() == CALLER:
            return span.name
        return f"{path(by_id[span.parent_span_id])} > {span.name}"

    step = "invoke_agent > execute_step"
    child = f"{step} > execute_tool clerk > invoke_agent clerk"
    assert sorted(map(path, spans)) == sorted(
        [
            "invoke_agent",
            *["invoke_agent > chat scripted", step] * 2,
            f"{step} > execute_tool charge",
            f"{step} > execute_tool clerk",
            child,
            f"{child} > chat scripted",
            f"{child} > execute_step",
        ]
    )
    assert len(by_id) == len(spans) and {span.trace_id.hex() for span in spans} == {TRACE}
    assert all(1e18 < span.start_time_unix_nano <= span.end_time_unix_nano for span in spans)
    chat = next(span for span in spans if span.kind == Span.SPAN_KIND_CLIENT)
    assert {key: value for key, value in attributes(chat).items() if "gen_ai" in key} == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "scripted",
        "gen_ai.usage.input_tokens": 100,
        "gen_ai.usage.output_tokens": 10,
    }
    (failed,) = (span for span in spans if span.status.code == Status.STATUS_CODE_ERROR)
    assert attributes(failed)["error.type"] == "exception"
    for request in tools.received("v1/traces"):
        assert request.headers["X-Team"] == "blue"
        assert b"PRIVATE" not in request.body and b"Scripted task" not in request.body


def test_the_standard_variables_sampling_and_a_busy_collector(serve, tools):
    tools.handlers["v1/traces"] = lambda e: e.respond({}, 503 if len(tools.requests) == 1 else 200)
    server = serve(
        env={
            "OTEL_EXPORTER_OTLP_ENDPOINT": tools.url,
            "OTEL_EXPORTER_OTLP_HEADERS": "authorization=Bearer%20a=b, x-team=blue",
            "OTEL_SERVICE_NAME": "agents",
            "OTEL_RESOURCE_ATTRIBUTES": "service.name=x, team = blu%C3%A9%2C ,service.version=7",
        }
    )
    for header in (f"00-{TRACE}-{CALLER}-00", f"00-{'0' * 32}-{CALLER}-01"):
        server.request(
            "POST", f"/v1/runs?wait={PATIENCE}", {"script": ["1"]}, {"traceparent": header}
        )
    spans = exported(server, tools, 2)
    refused, accepted = tools.requests
    assert refused.body == accepted.body
    assert [span.name for span in spans_of(accepted)] == ["execute_step", "invoke_agent"]
    assert spans[-1].parent_span_id == b"" and spans[-1].trace_id.hex() not in (TRACE, "0" * 32)
    assert (accepted.headers["Authorization"], accepted.headers["X-Team"]) == ("Bearer a=b", "blue")
    resource = {"service.name": "agents", "team": "blué,", "service.version": "7"}
    assert attributes(parsed(accepted).resource) == resource


def test_a_collector_that_refuses_protobuf_gets_the_same_in_json(serve, model, tools):
    tools.handlers["v1/traces"] = lambda e: e.respond(
        b"", 200 if "json" in e.headers["Content-Type"] else 415
    )
    server = serve(
        otlp={"endpoint": tools.url}, models={"default": model.config(provider="gemini")}
    )
    server.run(task=model.task(block("1 / 0"), block("final_answer(1)")), agent={"name": "a"})
    eventually(lambda: len(tools.requests) == 2)
    binary, text = tools.requests
    assert binary.body != text.body and parsed(binary) == parsed(text)
    assert attributes(spans_of(text)[-1])["gen_ai.provider.name"] == "gcp.gemini"


@pytest.mark.parametrize(
    ("sampler", "kept"),
    [("always_on", "17f"), ("traceidratio", "17"), ("parentbased_always_off", "1f"), ("x", "1f")],
)
def test_samplers(serve, tools, sampler, kept):
    env = {"OTEL_TRACES_SAMPLER": sampler, "OTEL_TRACES_SAMPLER_ARG": "0.5"}
    env["OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"] = "http/json"
    server = serve(otlp={"endpoint": tools.url}, env=env)
    for digit, flags in ("11", "70", "f1"):
        header = {"traceparent": f"00-{digit * 32}-{CALLER}-0{flags}"}
        server.request("POST", f"/v1/runs?wait={PATIENCE}", {"script": ["1"]}, header)
    assert {span.trace_id.hex()[0] for span in exported(server, tools, 3)} == set(kept)
    assert tools.requests[0].headers["Content-Type"] == "application/json"
    assert ("OTEL_TRACES_SAMPLER is ignored" in server.log) == (sampler == "x")


def test_projects_take_turns_at_a_slow_collector(serve, tools):
    release = threading.Event()
    tools.handlers["v1/traces"] = lambda e: (release.wait(PATIENCE), e.respond({}))
    server = serve(otlp={"endpoint": tools.url}, projects={"blue": {}})
    blue = member(server, "blue")
    for _ in range(70):
        server.cancel(server.run(interactive=True))
    last = blue.cancel(blue.run(interactive=True))
    release.set()
    order = [attributes(span)["reprise.run.id"] for span in exported(server, tools, 71)]
    assert len(set(order)) == 71 and order.index(last["id"]) <= 2
