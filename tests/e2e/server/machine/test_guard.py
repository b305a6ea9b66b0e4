"""The tables of docs/durability.md, under ordinary code and ordinary faults."""

import pytest

from tests.support.durability import TOOLS, Gate, answer, charged, failure, keys
from tests.support.server import eventually
from tests.support.services import block
from tests.support.site import FETCH, Site, run_code

pytestmark = pytest.mark.shared_server

AGENT = {"tools": TOOLS}
MANAGER = AGENT | {"agents": [{"name": "clerk", "max_steps": 1, **AGENT}]}
RETRY = "for _ in range(3):\n    try: final_answer({})\n    except ToolError: pass"
REUSED = "got the recorded result and were not sent again"


def in_turn(*statuses):
    """Answers with these statuses, hanging up for None, and from then on with "late"."""
    left = iter(statuses)

    def reply(exchange):
        status = next(left, 200)
        exchange.respond("late", status) if status else exchange.hang_up()

    return reply


def cause(run):
    assert run["status"] == "waiting", run
    return run["waiting"]["cause"]


def steps(model, *codes):
    return model.task(*map(block, codes))


def follow_up(server, run):
    return server.post(f"/v1/runs/{run['id']}/follow_up?wait=120", {"task": "Go on"}, 201)


def test_a_retry_or_a_fork_after_a_server_error_waits(server, tools):
    for status in (500, 503, 524):
        tools.handlers["charge"] = in_turn(status)
        run = server.script(RETRY.format(f"charge({status})"), **AGENT)
        assert cause(run) == "unknown_outcome"
        fork = server.fork(server.cancel(run), writes="live")
        assert cause(fork) == "unknown_outcome"
        assert answer(server.decide(fork, "happened", result=7)) == 7
    assert charged(tools) == [500, 503, 524]


def test_an_idempotent_retry_keeps_its_key_and_only_a_success_ends_the_doubt(server, tools):
    tools.handlers["upsert"] = in_turn(503, 401)
    run = server.script(RETRY.format("upsert(1)"), **AGENT)
    assert (answer(run), run["write_counts"]) == ("late", {"done": 1, "refused": 0, "unknown": 0})
    assert keys(tools, "upsert") == [server.calls(run)[0]["effect_id"]] * 3


def test_a_refused_resend_leaves_the_doubt_and_none_is_made_past_the_window(serve, tools):
    windows = {"brief": 0.1, "never": 0}
    settings = {"idempotent": True}
    server = serve(
        tools={
            name: tools.config(name, **settings, idempotency_window_seconds=seconds)
            for name, seconds in windows.items()
        }
    )
    tools.handlers.update(brief=in_turn(None, 401), never=in_turn(503, 401))
    for name in windows:
        run = server.script(RETRY.format(f"{name}()"), tools=[name])
        assert (cause(run), len(tools.received(name))) == ("unknown_outcome", 1)
        run = server.decide(run, "retry")
        assert (cause(run), run["write_counts"]["unknown"]) == ("unknown_outcome", 1)
        assert answer(server.decide(run, "retry")) == "late"
        assert keys(tools, name) == [run["waiting"]["earlier"]["key"]] * 3


def test_loops_threads_and_handled_errors_ask_nobody(server, tools):
    pool = "from concurrent.futures import *\nlist(ThreadPoolExecutor(4).map(charge, [5] * 4))"
    assert answer(server.script("for _ in range(3): charge(5)", pool, **AGENT))
    tools.handlers["charge"] = in_turn(429, 200, 500)
    assert answer(server.script(RETRY.format("charge(5)"), **AGENT)) == "late"
    sorry = "try: charge(5)\nexcept ToolError: final_answer('sorry')"
    assert answer(server.script(sorry, **AGENT)) == "sorry"
    assert len(set(keys(tools, "charge"))) == len(charged(tools)) == 10


def test_a_rewritten_step_takes_the_records_and_a_later_turn_does_not(server, model, tools):
    pay = "paid = [charge(5)['receipt'] for _ in range({})]\n"
    task = steps(
        model,
        pay.format(2) + "piad",
        pay.format(3) + "piad",
        pay.format(1),
        "final_answer(paid)",
        pay.format(1) + "final_answer(paid)",
    )
    run = server.run(task=task, agent=AGENT)
    assert (answer(run), charged(tools)) == ([1], [5] * 3)
    told = [REUSED in step["observation"] for step in server.steps(run)[:3]]
    assert told == [False, True, True]
    assert answer(follow_up(server, run)) == [4]


def test_a_sub_agent_is_retried_without_a_repeat_and_asked_twice_with_one(server, model, tools):
    failed = server.script(RETRY.format(f"clerk({steps(model, 'charge(5)')!r})"), **MANAGER)
    assert [call["status"] for call in server.calls(failed)] == ["failed"] * 3
    task = steps(model, "final_answer(charge(6)['receipt'])")
    assert answer(server.script(f"[clerk({task!r}) for _ in 'ab']", **MANAGER)) == [2, 3]
    assert charged(tools) == [5, 6, 6]


def test_same_holds_though_another_call_has_taken_the_record(server, model, tools):
    gate = Gate.saying(block("final_answer(charge(5)['receipt'])"))
    tasks = [steps(model, "final_answer(charge(5, 'again')['receipt'])"), model.task(gate)]
    both = "from concurrent.futures import *\n"
    both += f"final_answer(list(ThreadPoolExecutor().map(clerk, {tasks})))"
    run = server.submit(task=steps(model, "charge(5)\nimport os; os._exit(1)", both), agent=MANAGER)
    [child] = eventually(lambda: server.items("/v1/runs?status=waiting"))
    assert cause(child) == "killed_step"
    gate.open()
    eventually(lambda: server.items("/v1/runs?status=succeeded"))
    server.decide(child, "same")
    assert (answer(server.wait(run)), charged(tools)) == ([1, 1], [5])


def test_a_retry_loop_asks_a_person_once(server, tools):
    run = server.script(RETRY.format("charge(5)"), "1", **AGENT, policy={"approval": "writes"})
    assert (answer(server.decide(run, "reject")), charged(tools)) == (1, [])
    assert [call["status"] for call in server.calls(run)] == ["rejected"] * 3


def test_no_descendant_lifts_deny(server, tools):
    denied = server.run(script=["1"], agent=AGENT, writes="deny")
    fork = server.fork(server.script("1", **AGENT), writes="deny")
    for source in (denied, fork, server.replay(denied), server.replay(fork)):
        run = server.fork(source, code="charge(5)", writes="live")
        assert (failure(run), server.calls(run)[0]["status"]) == ("exception", "denied")
    assert charged(tools) == []


def test_an_identity_spans_a_project_and_outlives_the_run_that_ended_its_doubt(serve, tools):
    charge = tools.config("charge", identity=["order"], identity_scope="project")
    server = serve(tools={"charge": charge})

    def pay(order, why):
        return server.script(f"charge(order={order}, why={why!r})", tools=["charge"])

    runs = pay(1, "late"), pay(1, "came late"), pay(2, "late")
    assert [answer(run)["receipt"] for run in runs] == [1, 1, 2]
    assert [*server.calls(runs[1])[0]["differences"]] == ["why"]

    tools.handlers["charge"] = in_turn(503)
    assert failure(pay(3, "lost")) == "exception"
    second = server.decide(pay(3, "missing"), "retry")
    assert answer(second) == answer(pay(3, "gone")) == "late"
    assert server.request("DELETE", f"/v1/runs/{second['id']}").status == 200
    assert answer(pay(3, "still gone")) is None
    assert [request.json["why"] for request in tools.received("charge")[2:]] == ["lost"] * 2


def test_requests_go_by_the_same_tables(serve, model):
    with Site() as site:
        server = serve(policy_ceiling={"allow_hosts": [site.host]})

        def start(code):
            site.requests.clear()
            return run_code(server, "import time, uuid", code, hosts=[site.host], url=site.url)

        site.pages = {"/down": in_turn(500), "/busy": in_turn(429)}
        run = start("while fetch(url + '/down', b'cents=5')[0] != 200: pass")
        assert (cause(run), len(site.requests)) == ("unknown_outcome", 1)
        run = start("assert fetch(url + '/busy', b'cents=5')[0] == 200")
        assert (server.fork(run)["status"], len(site.requests)) == ("succeeded", 2)

        post = """fetch(url, b'%s', {'Content-Type': 'application/json', 'Shop': '%s',
            'Idempotency-Key': str(uuid.uuid4()), 'X-Stripe-Client-Telemetry': str(time.time())})"""
        body = '{"cents": 5, "to": "a"}'
        run = start(post % (body, "north") + "\ntypo")
        again = "uuid.uuid4()\n" + post % ('{"to":"a","cents":5}', "north")
        assert answer(server.fork(run, code=again))[1] == body
        near = server.fork(run, code=post % (body, "south"), writes="live")
        assert (cause(near), answer(server.decide(near, "same"))[1]) == ("near_match", body)
        # A fork draws its source's uuid4.
        other = server.fork(run, code=post % ("{}", "north"), writes="live")
        assert (cause(other), len(site.requests)) == ("key_reused", 1)

        site.pages["/"] = in_turn(401)
        run = start("for shop in 'abc': fetch(url, b'x', {'Idempotency-Key': 'k', 'Shop': shop})")
        assert cause(run) == "key_reused"
        assert [request.headers["Shop"] for request in site.requests] == ["a", "b"]

        site.requests.clear()
        keyed = "final_answer(fetch(url, b'x', {'Idempotency-Key': str(uuid.uuid4())})[0])"
        task = steps(model, f"{FETCH}import uuid\nfinal_answer(0)", keyed)
        agent = {"policy": {"allow_hosts": [site.host]}}
        run = server.run(task=task, agent=agent, variables={"url": site.url})
        assert [answer(follow_up(server, run)) for _ in "ab"] == [200, 200]
        assert len({request.headers["Idempotency-Key"] for request in site.requests}) == 2
