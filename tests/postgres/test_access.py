"""Keys, sessions and sign-in links are the same on every server."""

import copy
import hashlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.api.test_streams import Stream
from tests.postgres.holders import holder_first
from tests.support.access import make_key, refusal
from tests.support.pages import Visitor
from tests.support.postgres import query
from tests.support.server import KEY, eventually

UNAUTHORIZED = (401, "unauthorized")
LARGE = bytes(1 << 20)


def through(server, visitor):
    moved = copy.copy(visitor)
    moved.server = server
    return moved


def test_a_key_works_at_once_everywhere_until_it_is_revoked(servers):
    holder, other = holder_first(servers(2))
    for number in range(3):
        key = make_key(holder, f"reader{number}", "read")
        assert other.request("GET", "/v1/runs", key=key).status == 200
        # A server takes no large body without a key that it knows.
        key = make_key(holder, f"writer{number}", "run")
        assert other.request("POST", "/v1/files", LARGE, key=key).status == 201
    assert refusal(other.request("POST", "/v1/files", LARGE, key="wrong")) == UNAUTHORIZED

    stream = Stream(other, holder.script("1", policy={"approval": "every_step"}), key=key)
    assert other.request("DELETE", "/v1/keys/writer2").status == 200
    assert "end" not in [event.type for event in stream.until()]
    for server in (holder, other):
        assert refusal(server.request("GET", "/v1/runs", key=key)) == UNAUTHORIZED

    watcher = make_key(holder, "watcher", "metrics")
    assert other.request("GET", "/metrics", key=watcher).status == 200
    holder.request("DELETE", "/v1/keys/watcher")
    eventually(lambda: other.request("GET", "/metrics", key=watcher).status == 401)

    assert (
        other.request("GET", "/v1/runs", key=(last := make_key(other, "z", "read"))).status == 200
    )
    holder.request("DELETE", "/v1/keys/z")
    holder.stop()
    assert refusal(other.request("GET", "/v1/runs", key=last)) == UNAUTHORIZED


@pytest.mark.long
def test_unknown_keys_share_their_reads(servers):
    (server,) = servers(1)
    scans = "SELECT seq_scan + idx_scan FROM pg_stat_user_tables WHERE relname = 'keys'"
    began = time.monotonic()
    with ThreadPoolExecutor(50) as pool:
        replies = pool.map(lambda n: server.request("GET", "/v1/runs", key=f"k{n}"), range(1000))
        assert {reply.status for reply in replies} == {401}
    seconds = time.monotonic() - began
    server.stop()  # Its backends report as they end.
    ((count,),) = eventually(lambda: (rows := query(server.database, scans))[0][0] > 10 and rows)
    assert count < 20 * seconds + 60


def test_a_link_a_session_and_its_forms_work_on_any_server(servers):
    holder, other = holder_first(servers(2))
    link = holder.post("/v1/sign-in-links", status=201)["path"]
    form = Visitor(other).open(link).form("/sign-in")
    visitors = [Visitor(server) for server in (holder, other) * 3]
    with ThreadPoolExecutor() as pool:
        statuses = list(pool.map(lambda visitor: visitor.send(form).status, visitors))
    assert sorted(statuses) == [303] + [401] * 5
    visitor = visitors[statuses.index(303)]

    stored = str(query(holder.database, "SELECT * FROM tickets"))
    token = visitor.cookie.partition("=")[2]
    assert hashlib.sha256(token.encode()).hexdigest() in stored
    assert token not in stored and hashlib.sha256(KEY.encode()).hexdigest() not in stored

    run = holder.script("final_answer(1)", policy={"approval": "every_step"})
    decision = through(holder, visitor).show(run).form("/decisions")
    visitor = through(other, visitor)
    assert visitor.send(decision, {"Origin": holder.url}, decision="approve").status == 403
    holder.stop()
    assert visitor.send(decision, {"Origin": other.url}, decision="approve").status == 303
    assert other.wait(run)["answer"] == 1

    again = through(holder.start(), visitor)
    assert through(holder, visitor).send(again.open("/runs").form("/sign-out")).status == 303
    again.open("/runs", 401)
    visitor.open("/runs", 401)


@pytest.mark.long
def test_old_sessions_make_room(servers):
    (server,) = servers(1)
    first = Visitor(server).sign_in()
    fill = "INSERT INTO tickets (digest, is_link, key, expires_at) SELECT n, %s, '', %s FROM "
    query(server.database, fill + "generate_series(1, 4095) n", 0, 2**60)
    query(server.database, fill + "generate_series(5000, 5009) n", 1, 1)
    first.open("/runs")
    Visitor(server).sign_in().open("/runs")
    first.open("/runs", 401)
    assert query(server.database, "SELECT count(*) FROM tickets") == [(4096,)]
