"""Work that no request drives, when its project changes hands or the database misbehaves."""

import base64
import signal
import uuid

import pytest
from e2b_code_interpreter import Sandbox

from tests.e2e.api.e2b.conftest import point  # noqa: F401
from tests.e2e.server.tools.test_mcp import CURRENT
from tests.e2e.server.tools.test_mcp import Shop as McpShop
from tests.postgres.holders import holder_first
from tests.postgres.test_leases import CHARGE, await_holder, proxy, start, states, terminate  # noqa: F401
from tests.support import stores
from tests.support.backends import BACKENDS, sandbox_config
from tests.support.clock import DAY
from tests.support.database_proxy import DatabaseProxy
from tests.support.durability import UNRECORDED, Gate, answer, charged, events, reason
from tests.support.pages import Visitor
from tests.support.postgres import Postgres, query
from tests.support.server import PATIENCE, eventually
from tests.support.shop import OUTAGE, Shop, counts, settled
from tests.support.waiting import parked

pytestmark = pytest.mark.long
ENDINGS = pytest.mark.parametrize("ending", ["stop", "kill"])


def conflict(database, table, when):
    """Has changes of the table fail as a deadlock does. `n` counts them."""
    query(
        database,
        f"""CREATE SEQUENCE tries;
        CREATE FUNCTION conflict() RETURNS trigger LANGUAGE plpgsql AS $$
        DECLARE n bigint := nextval('tries');
        BEGIN
            IF {when} THEN RAISE 'deadlock detected' USING ERRCODE = '40P01'; END IF;
            RETURN NULL;
        END $$;
        CREATE TRIGGER conflict AFTER UPDATE OR DELETE ON {table}
        FOR EACH ROW EXECUTE FUNCTION conflict()""",
    )


def test_a_doubt_shows_when_its_sender_has_stopped(servers, database, tools):
    gate = tools.handlers["charge"] = Gate()
    first, second = servers(2)
    run = start(first, CHARGE)
    gate.wait()
    first.kill()
    await_holder(database, second)
    parked(second, run, "effect_in_doubt")
    visitor = Visitor(second).sign_in()

    def check(has_stopped, words):
        shown = [second.get(f"/v1/runs/{run['id']}"), *second.items("/v1/runs")]
        for each in shown + second.items("/v1/runs?all_projects=true"):
            earlier = each["waiting"]["earlier"]
            assert (earlier["may_arrive_from"], earlier["sender_stopped"]) == (1, has_stopped)
        assert f"server 1 {words}" in second.cli("show", run["id"]).stdout
        assert f"Server 1 {words}" in visitor.show(run).text

    check(False, "is not known to have stopped")
    first.start()
    check(True, "has stopped")
    assert second.cli("verify", run["id"]).returncode == 0


@ENDINGS
def test_a_retry_batch_goes_on_and_retries_each_run_once(servers, database, model, tools, ending):
    shop = Shop(model, tools)
    first, second = servers(2, **shop.settings())
    for run in [first.submit(**shop.refund_and_mail(number)) for number in range(3)]:
        first.wait(run)
    shop.down = False
    gate = tools.handlers["mail"] = Gate(shop.mail)
    body = {"filter": {"cause": OUTAGE}, "rate": 1000, "stop_after": 1}
    batch = first.post("/v1/retries", body, 201)
    gate.wait()
    if ending == "stop":
        process = terminate(first)
        eventually(lambda: query(database, "SELECT 1 FROM leases WHERE leaving"))
        gate.open()
        assert process.wait(PATIENCE) == 0
    else:
        first.kill()
    await_holder(database, second)
    assert counts(settled(second, batch)) == {"succeeded": 3}
    assert len(second.items("/v1/runs")) == 6
    assert shop.refunds == shop.mails == [f"order {number}" for number in range(3)]


def expired_run(server, database):
    run = server.script("1")
    query(database, "UPDATE events SET at = at - %s WHERE run = %s", 8 * DAY * 1000, run["id"])
    return run


@ENDINGS
def test_the_next_holder_deletes_what_has_expired(servers, database, ending):
    (first,), (second,) = servers(1), servers(1, retention_days=7)
    fresh = first.script("1")
    expired_run(first, database)
    getattr(first, ending)()
    eventually(lambda: "retention_days" in second.log)
    assert query(database, "SELECT id FROM runs") == [(fresh["id"],)]


def test_a_deletion_that_meets_a_deadlock_is_soon_tried_again(servers, database):
    (first,), (second,) = servers(1), servers(1, retention_days=7)
    expired_run(first, database)
    conflict(database, "runs", "TG_OP = 'DELETE' AND n <= 2")
    first.stop()
    eventually(lambda: "retention_days" in second.log)
    assert query(database, "SELECT id FROM runs") == []


@ENDINGS
def test_the_next_holder_ends_an_e2b_sandbox_on_time(servers, database, clock, point, ending):  # noqa: F811
    first, second = servers(2, env=clock.env)
    point(first)
    sooner, later = (Sandbox.create(timeout=hours * 3600).sandbox_id for hours in (1, 3))
    getattr(first, ending)()
    await_holder(database, second)

    def status(run):
        return second.get(f"/v1/runs/{run}")["status"]

    clock.advance(2 * 3600)
    eventually(lambda: status(sooner) == "succeeded")
    assert status(later) == "waiting"
    clock.advance(2 * 3600)
    eventually(lambda: status(later) == "succeeded")


@pytest.fixture
def mcp_shop(tmp_path):
    shop = McpShop(tmp_path / "ledger")
    with shop.socket:
        yield shop


def test_a_write_over_stdio_is_in_doubt_once_its_server_is_frozen(servers, database, mcp_shop):
    first, second = servers(2, mcp_servers={"shop": mcp_shop.start("stdio", CURRENT)})
    first, second = holder_first([first, second])
    steps = ["card_charge(1)", "card_charge(2, hang=True)", "final_answer(card_charge(3)['cents'])"]
    run = first.submit(script=steps, agent={"tools": ["card_charge"]})
    eventually(lambda: mcp_shop.charged == [1, 2])
    first.process.send_signal(signal.SIGSTOP)
    try:
        await_holder(database, second)
        run = parked(second, run, "effect_in_doubt")
        assert run["waiting"]["earlier"]["sender_stopped"] is False
    finally:
        first.process.send_signal(signal.SIGCONT)
    eventually(lambda: states(database)[-1] == "live" and len(states(database)) >= 3)
    assert answer(second.decide(run, "happened", result={})) == 3
    assert mcp_shop.charged == [1, 2, 3]


def test_writes_over_stdio_go_on_through_a_handover(servers, database, mcp_shop):
    pair = servers(2, mcp_servers={"shop": mcp_shop.start("stdio", CURRENT)})
    first, second = holder_first(pair)
    code = "import time\nfor n in range(20):\n    card_charge(n)\n    time.sleep(0.05)"
    run = first.submit(script=[code, "final_answer(1)"], agent={"tools": ["card_charge"]})
    eventually(lambda: mcp_shop.charged)
    first.stop()
    assert answer(second.wait(run)) == 1
    assert mcp_shop.charged == list(range(20))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_server_that_starts_leaves_the_sandboxes_of_others_alone(servers, tools, backend):
    gate = tools.handlers["lookup"] = Gate()
    (first,) = servers(1, sandbox=sandbox_config(backend))
    run = start(first, f"x = {UNRECORDED}\nlookup(key=x)", "final_answer(x)")
    gate.wait()
    (second,) = servers(1, sandbox=sandbox_config(backend))
    second.kill()
    second.start()
    gate.open()
    assert answer(first.wait(run)) == tools.received("lookup")[0].json["key"]
    assert len(events(first, run, "run.started")) == len(tools.received("lookup")) == 1


def test_restored_is_not_said_again_by_a_server_that_joins_again(servers, database):
    (server,) = servers(1, args=["--restored"])
    server.script("1")
    # As after a restart of PostgreSQL, when the flag would count anew.
    query(database, "UPDATE meta SET value = '' WHERE name = 'restored'")
    query(database, "SELECT depose(1, true)")
    eventually(lambda: states(database) == ["stopped", "live"])
    await_holder(database, server)
    assert server.get("/v1/restored") == {"runs": 0, "unfinished": 0}


def test_a_write_that_a_failover_has_lost_is_not_repeated(servers, tools):
    with Postgres() as primary, DatabaseProxy(primary.port) as link:
        direct = primary.new_database()
        (server,) = servers(1, env={stores.VARIABLE: link.url(direct)})
        gate = tools.handlers["lookup"] = Gate()
        run = start(server, "lookup(key='k')", CHARGE)
        gate.wait()
        behind = Postgres(standby_of=primary)
        try:
            gate.open()
            assert server.wait(run)["status"] == "succeeded"
            link.cut()
            primary.stop()
            behind.start().promote()
            link.target_port = behind.port
            link.restore()
            moved = direct.replace(f":{primary.port}/", f":{behind.port}/")
            eventually(lambda: states(moved) == ["stopped", "live"])
            run = server.wait(run)
            assert charged(tools) == [1]
            assert (reason(run), run["waiting"]["cause"]) == ("effect_in_doubt", "restored")
            server.stop()
        finally:
            behind.close()


def test_a_server_leaves_its_epoch_alone_once_another_has_it(proxy, servers, database):  # noqa: F811
    (server,) = servers(1, env=proxy.env)
    proxy.cut()
    eventually(lambda: "runs stand still" in server.log)
    query(
        database,
        "UPDATE servers SET node = 'other', url = 'http://127.0.0.1:1', "
        "expires_at = now() + interval '1 hour'",
    )
    proxy.restore()
    eventually(lambda: states(database)[1:] == ["live"])
    first = "SELECT state, url, closed FROM servers JOIN fences USING (epoch) WHERE epoch = 1"
    assert query(database, first) == [("live", "http://127.0.0.1:1", False)]


def test_all_happens_once_while_a_third_of_the_commits_deadlock(servers, database, model, tools):
    shop = Shop(model, tools)
    hook = {"url": f"{tools.url}/hook", "secret": f"whsec_{base64.b64encode(bytes(32)).decode()}"}
    first, second = servers(2, **shop.settings(), webhooks={"all": hook})
    conflict(database, "fences", "mod(hashint8(n), 3) = 0")

    def post(path, body, **headers):
        def accepted():
            reply = second.request("POST", path, body, headers)
            assert reply.status in (200, 201, 503), reply.body
            return reply.status != 503 and reply.json

        return eventually(accepted)

    bodies = [shop.refund_and_mail(number) for number in range(4)]
    runs = [post("/v1/runs", body, **{"Idempotency-Key": str(uuid.uuid4())}) for body in bodies]
    for run in runs:
        second.wait(run)
    shop.down = False
    batch = post("/v1/retries", {"filter": {"cause": OUTAGE}, "rate": 1000})
    first.stop()
    assert counts(settled(second, batch)) == {"succeeded": 4}
    assert shop.refunds == shop.mails == [f"order {number}" for number in range(4)]
    eventually(lambda: query(database, "SELECT count(*) FROM outbox") == [(0,)])
    told = sorted(request.json["data"]["id"] for request in tools.received("hook"))
    assert told == sorted(run["id"] for run in second.items("/v1/runs"))
    assert len(told) == 8
    assert query(database, "SELECT last_value > 20 FROM tries") == [(True,)]
