"""The journal says which replies the code did not get, and such steps run again the same way."""

import threading
import time

import pytest

from tests.support.server import eventually
from tests.support.site import Site, answer_of, make_certificate, run_code

IMPORTS = """
import asyncio, signal, socket, threading, time, urllib.request
from concurrent.futures import ThreadPoolExecutor, as_completed, wait
from multiprocessing.pool import ThreadPool
pool = ThreadPoolExecutor(4)
def pay():
    return charge(cents=5)
def ring(*_):
    raise TimeoutError
def task():
    return asyncio.create_task(asyncio.to_thread(pay))
def wrapped():
    return asyncio.wrap_future(pool.submit(pay))
async def pay_and_linger():
    await asyncio.to_thread(pay)
    await asyncio.sleep(60)
"""
# Each gives up on a write, and raises.
WAITS = {
    "result": "pool.submit(pay).result(0.3)",
    "wait": "assert wait([pool.submit(pay)], 0.3).done",
    "as_completed": "list(as_completed([pool.submit(pay)], 0.3))",
    "map": "list(pool.map(lambda _: pay(), [1], timeout=0.3))",
    "join": "t = threading.Thread(target=pay); t.start(); t.join(0.3); assert not t.is_alive()",
    "apply_async": "threads = ThreadPool(1); threads.apply_async(pay).get(0.3)",
    "signal": "signal.signal(signal.SIGALRM, ring); signal.setitimer(0, 0.3); pay()",
    "wait_for": "await asyncio.wait_for(asyncio.to_thread(pay), 0.3)",
    "task": "await asyncio.wait_for(pay_and_linger(), 0.3)",
    "timeout": "async with asyncio.timeout(0.3): await asyncio.to_thread(pay)",
    "asyncio.wait": "assert (await asyncio.wait([task()], timeout=0.3))[0]",
    "wrapped": "assert (await asyncio.wait([wrapped()], timeout=0.3))[0]",
    "shield": "await asyncio.wait_for(asyncio.shield(task()), 0.3)",
}


def retrying(attempt, retry="pay()"):
    return f"""try:
    {attempt}
except Exception as error:
    assert type(error).__name__ in ("TimeoutError", "AssertionError", "URLError"), repr(error)
    print("again")
    {retry}
"""


def story(server, run):
    """The events of calls, but for sends and outcomes."""
    kinds = ("requested", "overdue", "abandoned", "reclaimed")
    return [
        f"{kind} {event['data']['call']}"
        for event in server.events(run)
        if (kind := event["type"].removeprefix("call.")) in kinds
    ]


def verdict(server, run):
    replay = server.replay(run)["replay"]
    return replay["first_difference"] or replay["verdict"]


def slowly(seconds):
    def answer(exchange):
        time.sleep(seconds)
        exchange.respond({})

    return answer


RETRIED = ["requested 1", "overdue 1", "abandoned 1", "requested 2"]


@pytest.mark.shared_server
@pytest.mark.parametrize("attempt", WAITS.values(), ids=WAITS)
def test_a_wait_that_ran_out_is_reported_before_the_retry(server, tools, attempt):
    tools.handlers["charge"] = slowly(0.5)
    run = server.script(IMPORTS, retrying(attempt), tools=["charge"])
    assert run["status"] == "succeeded", run["error"]
    assert story(server, run) == RETRIED
    assert len(tools.received("charge")) == 1
    assert verdict(server, run) == "identical"


@pytest.mark.shared_server
def test_copies_carry_the_events_and_rebuild(server, tools):
    tools.handlers["charge"] = slowly(0.5)
    run = server.script(IMPORTS, retrying(WAITS["result"]), "1", tools=["charge"])
    fork, replay = server.fork(run, code="2"), server.replay(run)
    assert fork["answer"] == 2
    assert sorted(story(server, fork)) == sorted(story(server, replay)) == sorted(RETRIED)
    assert verdict(server, fork) == verdict(server, replay) == "identical"


@pytest.mark.shared_server
def test_polling_frees_nothing(server, tools):
    tools.handlers["charge"] = slowly(0.1)
    code = """
futures = [pool.submit(lambda: [pay(), pay()]) for _ in range(5)]
while wait(futures, 0.001).not_done:
    lookup(1) if futures[0].done() and not futures[0].result() else None
pay()
"""
    run = server.script(IMPORTS, code, tools=["charge", "lookup"])
    assert run["status"] == "succeeded", run["error"]
    assert len(tools.received("charge")) == 11
    assert not [line for line in story(server, run) if line.startswith("abandoned")]
    assert len(story(server, run)) <= 21


@pytest.mark.shared_server
def test_a_task_whose_result_is_taken_in_the_end_frees_nothing(server, tools):
    tools.handlers["charge"] = slowly(0.15)
    endings = (
        "await t",
        "await asyncio.wait([t])",
        "await asyncio.shield(t)",
        "while not t.done(): await asyncio.sleep(0.01)\nt.result()",
    )
    script = [f"t = task()\nawait asyncio.wait([t], timeout=0.05)\n{end}\npay()" for end in endings]
    run = server.script(IMPORTS, *script, tools=["charge"])
    assert (run["error"], len(tools.received("charge"))) == (None, 8)


@pytest.mark.shared_server
def test_a_result_that_is_taken_later_is_reclaimed(server, tools):
    tools.handlers["charge"] = slowly(0.4)
    first = "future = pool.submit(pay)\n" + retrying("future.result(0.2)", "charge(cents=6)")
    run = server.script(IMPORTS, first, "future.result()\npay()", tools=["charge"])
    assert story(server, run) == [*RETRIED, "reclaimed 1", "requested 3"]
    assert len(tools.received("charge")) == 3
    assert "reclaimed 1" not in story(server, server.fork(run, code="1"))
    assert verdict(server, run) == "identical"


def test_a_step_resumes_after_its_retry(server, tools):
    tools.handlers["charge"] = slowly(0.5)
    release = threading.Event()
    tools.handlers["lookup"] = lambda exchange: (release.wait(30), exchange.respond(7))
    script = [IMPORTS, retrying(WAITS["join"]) + "lookup(1)"]
    run = server.submit(script=script, agent={"tools": ["charge", "lookup"]})
    eventually(lambda: tools.received("lookup"))
    server.kill()
    release.set()
    server.start()
    assert answer_of(server.wait(run)) == 7
    assert story(server, run) == [*RETRIED, "requested 3"]
    assert len(tools.received("charge")) == 1


POST = "urllib.request.urlopen(url, b'5', {}).read()"
REQUESTS = {
    "hang-up": POST.format(0.3),
    "future": f"pool.submit(lambda: {POST.format(30)}).result(0.3)",
}


@pytest.mark.parametrize("secure", [False, True], ids=["http", "https"])
def test_a_request_that_was_given_up_is_reported_before_the_retry(serve, tmp_path, secure):
    certificate = make_certificate(tmp_path)
    with Site(certificate if secure else None) as site:
        site.pages["/pay"] = slowly(0.6)
        env = {"SSL_CERT_FILE": str(certificate[0])}
        server = serve(env=env, policy_ceiling={"allow_hosts": [site.host]})
        warm = IMPORTS + "urllib.request.urlopen(url + 'ment').read()"
        for attempt in REQUESTS.values():
            code = retrying(attempt, POST.format(30))
            run = run_code(server, warm, code, hosts=[site.host], url=site.url + "/pay")
            assert story(server, run)[1:] == [
                *("requested 2", "overdue 2", "abandoned 2", "requested 3")
            ]
            assert verdict(server, run) == "identical"


RAW = """
def send():
    client = socket.create_connection(("127.0.0.1", 31280))
    client.sendall(f"POST {url} HTTP/1.0\\r\\n\\r\\n".encode())
    return client
"""
CLIENTS = {
    "c = send(); c.recv(1, socket.MSG_PEEK); c.close()": ["overdue 1", "abandoned 1"],
    "c = send(); c.shutdown(1); c.recv(999)": ["overdue 1", "abandoned 1", "reclaimed 1"],
    "c = send(); c.recv(999); c.close()": [],
}


def test_what_counts_is_whether_the_client_read_its_reply(serve):
    with Site() as site:
        site.pages["/"] = slowly(0.2)
        server = serve(policy_ceiling={"allow_hosts": [site.host]})
        for client, expected in CLIENTS.items():
            code = f"{client}\nsend().recv(999)"
            run = run_code(server, IMPORTS + RAW, code, hosts=[site.host], url=site.url)
            assert story(server, run) == ["requested 1", *expected, "requested 2"], client


@pytest.mark.shared_server
def test_a_worker_cannot_fill_the_journal_with_notices(server):
    code = """
from _reprise import session
charge(cents=5)
for kind in ["overdue", "abandoned", "reclaimed"] * 500:
    for number in (1, 99):
        session.channel.send(b"C", '{"type":"%s","id":%d}' % (kind, number))
"""
    told = story(server, server.script(code, tools=["charge"]))
    assert (len(told), told[-1]) == (17, "abandoned 1")
