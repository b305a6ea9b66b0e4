"""The tables of docs/reference/runs/durability.md, under ordinary code and ordinary faults."""

import pytest

from tests.support.durability import TOOLS, Gate, answer, charged, events, failure, keys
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


def test_same_holds_for_the_retry_of_code_that_stopped_waiting(server, model, tools):
    retry = """
import concurrent.futures as f, threading
late = threading.Event()
try: f.ThreadPoolExecutor().submit(lambda: (charge(5, 'again'), late.wait())).result(0.3)
except f.TimeoutError: receipt = charge(5, 'again')['receipt']
late.set()
final_answer(receipt)
"""
    run = server.run(task=steps(model, "charge(5)\nimport os; os._exit(1)", retry), agent=AGENT)
    assert (answer(server.decide(run, "same")), charged(tools)) == (1, [5])
    assert events(server, run, "call.abandoned")


def test_a_warning_is_repeated_if_its_step_was_killed(server, model, tools):
    killed = "import os\ntry: charge(5, 'b')\nfinally: os._exit(1)"
    task = steps(model, "charge(5, 'a')\ntypo", killed, "charge(5, 'c')", "final_answer(1)")
    run = server.run(task=task, agent=AGENT)
    assert [call["status"] for call in server.calls(run)] == ["succeeded", "denied", "denied"]
    assert (answer(run), charged(tools)) == (1, [5])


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

        # Words that were decided `same` have their near matches too.
        site.requests.clear()
        killed = f"{FETCH}fetch(url, b'a')\nos._exit(1)"
        reworded = [f"{FETCH}fetch(url, b'b', dict(Shop='{shop}'))\ntypo" for shop in "ab"]
        run = server.run(
            task=steps(model, killed, *reworded), agent=agent, variables={"url": site.url}
        )
        assert (cause(server.decide(run, "same")), len(site.requests)) == ("near_match", 1)


def test_another_write_waits_for_the_doubt_unless_an_identity_tells_them_apart(serve, tools):
    refund = tools.config("refund", identity=["order"])
    server = serve(tools={"charge": tools.config("charge"), "refund": refund})
    twice = "try: {0}(order=1, why='a')\nexcept ToolError: final_answer({0}({1}))"

    def start(name, arguments):
        tools.requests.clear()
        tools.handlers[name] = in_turn(500)
        return server.script(twice.format(name, arguments), tools=[name])

    for decisions, sent, distinct_keys in (
        (["did_not_happen"], "ab", 2),
        (["happened", "approve"], "ab", 2),
        (["retry", "same"], "aa", 1),
    ):
        run = start("charge", "order=1, why='b'")
        for decision, expected in zip(decisions, ("other_unknown", "reworded"), strict=False):
            assert cause(run) == expected
            run = server.decide(run, decision)
        assert answer(run) == "late"
        assert "".join(request.json["why"] for request in tools.requests) == sent
        assert len(set(keys(tools, "charge"))) == distinct_keys
    assert answer(start("refund", "order=2, why='a'")) == "late"
    assert cause(start("refund", "order=1, why='b'")) == "unknown_outcome"
    assert cause(start("refund", "why='b'")) == "other_unknown"


def test_a_resend_is_the_first_request_under_the_codes_first_key(serve):
    with Site() as site:
        server = serve(policy_ceiling={"allow_hosts": [{"host": site.host, "idempotent": True}]})
        site.pages["/"] = in_turn(503, None)
        code = """
            for body in (b'a=1&b=2', b'b=2&a=1'):
                headers = {'Idempotency-Key': str(uuid.uuid4()), 'Date': str(time.time())}
                status = fetch(url, body, headers)[0]
            status"""
        run = run_code(server, "import time, uuid", code, hosts=[site.host], url=site.url)
        first, *resends = [(sent.body, sent.headers.items()) for sent in site.requests]
        assert (answer(run), resends) == (200, [first] * 2)


def test_a_follow_up_takes_the_free_records_of_a_turn_that_failed(server, model, tools):
    pay = "final_answer(charge(5)['receipt'])"
    run = server.run(task=steps(model, "charge(5)\ntypo", pay, pay), agent=AGENT | {"max_steps": 1})
    assert failure(run) == "max_steps"
    mended = follow_up(server, run)
    assert (answer(mended), answer(follow_up(server, mended))) == (1, 2)


def test_a_failed_sub_agents_write_in_other_strings_ends_the_step_once(server, model, tools):
    attempt = f"try: clerk({steps(model, 'charge(5, str(1))')!r})\nexcept ToolError: charge(6, '2')"
    task = steps(model, attempt, *["final_answer(charge(5, '2')['receipt'])"] * 2)
    run = server.run(task=task, agent=MANAGER)
    assert (answer(run), charged(tools)) == (3, [5, 6, 5])
    assert server.steps(run)[1]["error"]["code"] == "may_repeat"


def test_a_rejection_holds_for_its_step_and_its_write_alone(server, tools):
    script = RETRY.format("charge(5)") + "\n" + RETRY.format("charge(6)"), "charge(5)"
    run = server.script(*script, **AGENT, policy={"approval": "writes"})
    for asked in ((1, 5), (1, 6), (2, 5)):
        assert (run["waiting"]["step"], run["waiting"]["arguments"]["cents"]) == asked
        run = server.decide(run, "reject")
    assert (failure(run), charged(tools)) == ("exception", [])


def test_deny_binds_follow_ups_and_sub_agents(server, model, tools):
    pay = "try: charge(5)\nexcept ToolError as error: final_answer(error.code)"
    delegate = f"final_answer(clerk({steps(model, pay)!r}))"
    run = server.run(task=steps(model, "final_answer(0)", delegate), agent=MANAGER)
    denied = server.fork(run, writes="deny", code="final_answer(0)")
    turn = follow_up(server, denied)
    child = server.get(f"/v1/runs/{server.calls(turn)[0]['child']}")
    forks = [server.fork(source, code=pay, writes="live") for source in (turn, child)]
    assert [answer(each) for each in (turn, *forks)] == ["write_denied"] * 3
    assert charged(tools) == []


def test_a_callers_tool_goes_by_the_same_tables(server):
    pay = RETRY.format("pay(cents=5)")
    run = server.script(pay, caller_tools=[{"name": "pay"}])
    run = server.decide(server.decide(run, "raise", error="Declined"), "answer", answer=1)
    assert (answer(run), run["write_counts"]) == (1, {"done": 1, "refused": 1, "unknown": 0})

    run = server.script(pay, caller_tools=[{"name": "pay", "errors_in_doubt": True}])
    run = server.decide(run, "raise", error="Timed out")
    assert cause(run) == "unknown_outcome"
    assert answer(server.decide(run, "happened", result=2)) == 2

    run = server.run(interactive=True, agent={"caller_tools": [{"name": "pay"}]})
    run = server.decide(server.decide(run, "run", code="pay(cents=5); typo"), "answer", answer=3)
    run = server.decide(run, "run", code="pay(cents=5)")
    assert REUSED in run["waiting"]["message"] and server.steps(run)[1]["result"] == 3
    server.cancel(run)
