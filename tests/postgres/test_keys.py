"""The signing key and the key for credentials, which servers share through the database."""

import functools
import hashlib
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.postgres.test_files import command
from tests.support import stores
from tests.support.directory import try_start
from tests.support.durability import answer
from tests.support.postgres import find_binaries, query
from tests.support.server import KEY, Server
from tests.support.waiting import ended, parked, signal

NEW_KEY = "another-key-9876543210"
SECRET, NEW_SECRET = "a secret of the cluster", "its next secret"
TOKEN = "token-Zq7vXk29wLp4"
ADMIN, PREVIOUS_ADMIN = "REPRISE_API_KEY", "REPRISE_PREVIOUS_API_KEY"
CLUSTER, PREVIOUS_CLUSTER = "REPRISE_CLUSTER_SECRET", "REPRISE_PREVIOUS_CLUSTER_SECRET"


@pytest.fixture
def node(tmp_path, database, tools):
    """Makes a server with an empty data directory, and does not start it."""
    made = []
    headers = {"Authorization": {"credential": "user_token"}}
    known = {"tools": {"whoami": tools.config("whoami", effect="read", headers=headers)}}

    def make(env=None, **config):
        env = {stores.VARIABLE: database} | (env or {})
        made.append(Server(tmp_path / f"node{len(made)}", known | config, env))
        return made[-1]

    yield make
    for server in made:
        server.stop()


def park_with_a_token(server):
    script = ["wait_for_signal('go')", "whoami(); final_answer(1)"]
    run = server.run(
        script=script,
        agent={"tools": ["wait_for_signal", "whoami"]},
        credentials={"user_token": TOKEN},
    )
    parked(server, run, "signal")
    return run


def assert_token_is_read(server, run, tools):
    signal(server, run, "go")
    assert answer(ended(server, run)) == 1
    assert tools.received("whoami")[-1].headers["Authorization"] == TOKEN


def signers(server, run):
    found = server.get(f"/v1/runs/{run['id']}/verification")
    assert found["valid"], found
    return found["signers"]


def envelopes(database):
    return query(database, "SELECT * FROM key_envelopes ORDER BY id")


def restart(server, env):
    server.stop()
    kept = {name: server.env[name] for name in ("HOME", stores.VARIABLE)}
    server.env = kept | {ADMIN: KEY} | env
    server.start()


def test_servers_that_start_at_once_agree_and_the_database_tells_nothing(node, database, tools):
    with ThreadPoolExecutor(3) as pool:
        started = list(pool.map(Server.start, [node() for _ in range(3)]))
    assert len(envelopes(database)) == 1
    sealed = started[0].script("final_answer(1)")
    assert len({signer for server in started for signer in signers(server, sealed)}) == 1
    run = park_with_a_token(started[0])
    for server in started:
        assert not list(server.data.glob("*.key"))
        server.stop()

    dump = subprocess.run([find_binaries() / "pg_dump", database], capture_output=True, check=True)
    for secret in (KEY, hashlib.sha256(KEY.encode()).hexdigest(), TOKEN, "PRIVATE KEY"):
        assert secret.encode() not in dump.stdout
        assert secret.encode().hex().encode() not in dump.stdout
    later = node().start()
    assert_token_is_read(later, run, tools)
    assert signers(later, run) == signers(later, sealed)


@pytest.mark.parametrize(
    "right",
    [{}, pytest.param({CLUSTER: SECRET}, marks=pytest.mark.long)],
    ids=["no secret", "secret"],
)
def test_a_server_with_the_wrong_secret_or_key_is_refused(node, database, right):
    node(right).start().stop()
    before = envelopes(database)
    for wrong, advice in (
        ({ADMIN: NEW_KEY}, PREVIOUS_ADMIN),
        ({CLUSTER: NEW_SECRET}, f"{CLUSTER} does not open"),
        ({ADMIN: NEW_KEY, PREVIOUS_ADMIN: "a guess"}, "Nor do the previous"),
        ({ADMIN: None}, f"set {ADMIN}"),
    ):
        refusal = try_start(node(right | wrong))
        assert advice in refusal
        assert not any(secret in refusal for secret in (KEY, NEW_KEY, SECRET, NEW_SECRET))
    assert envelopes(database) == before


@pytest.mark.long
@pytest.mark.parametrize(
    ("old", "new", "previous"),
    [
        ({}, {ADMIN: NEW_KEY}, {PREVIOUS_ADMIN: KEY}),
        ({CLUSTER: SECRET}, {ADMIN: NEW_KEY, CLUSTER: SECRET}, {PREVIOUS_ADMIN: KEY}),
        ({CLUSTER: SECRET}, {CLUSTER: NEW_SECRET}, {PREVIOUS_CLUSTER: SECRET}),
        ({}, {CLUSTER: SECRET}, {PREVIOUS_CLUSTER: KEY}),
    ],
    ids=["key", "key beside a secret", "secret", "first secret"],
)
def test_a_rolling_restart_changes_the_key_or_the_secret(node, database, tools, old, new, previous):
    first, second = node(old).start(), node(old).start()
    run, sealed = park_with_a_token(first), first.script("final_answer(1)")
    restart(first, new | previous)
    # Midway, clients may keep the old key, and a server may still start as it was.
    restart(second, old)
    for server in (first, second):
        assert server.request("GET", f"/v1/runs/{run['id']}").status == 200
    node(new).start().stop()
    assert len(envelopes(database)) == 2

    restart(second, new | previous)
    # Clients move to the new key here.
    new_key = new.get(ADMIN, KEY)
    for server in (first, second):
        assert server.request("GET", f"/v1/runs/{run['id']}").status == 200
        server.request = functools.partial(server.request, key=new_key)
    for server in (first, second):
        restart(server, new)
    assert len(envelopes(database)) == 1 and try_start(node(old))
    assert first.request("GET", "/v1/runs", key=KEY).status == (200 if new_key == KEY else 401)
    assert_token_is_read(first, run, tools)
    assert signers(second, run) == signers(second, sealed)


@pytest.mark.long
def test_a_configured_key_for_credentials_is_used_and_must_be_the_same(node, tools):
    configured = {"credential_key": "k" * 40}
    first = node(**configured).start()
    run = park_with_a_token(first)
    for other in ({}, {"credential_key": "x" * 40}):
        assert "another credential_key" in try_start(node(**other))
    first.stop()
    second = node(**configured).start()
    assert_token_is_read(second, run, tools)

    run = park_with_a_token(second)
    second.stop()
    third = node().start()
    signal(third, run, "go")
    assert parked(third, run, "credential") and len(tools.received("whoami")) == 1


@pytest.mark.long
def test_the_signing_key_is_replaced(node, database, tools):
    server = node().start()
    sealed, run = server.script("final_answer(1)"), park_with_a_token(server)
    (former,) = signers(server, sealed)
    assert "stop them all first" in server.cli("key", "replace", "signing").stderr
    server.stop()
    refused = command(database, "key", "replace", "signing", **{ADMIN: NEW_KEY})
    assert refused.returncode == 2 and "--accept-loss" in refused.stderr

    replaced = server.cli("key", "replace", "signing")
    assert replaced.returncode == 0 and "sealed again: 1." in replaced.stdout, replaced
    server.start()
    assert_token_is_read(server, run, tools)
    (current,) = signers(server, run)
    assert current != former and set(signers(server, sealed)) == {former, current}
    assert server.cli("check").returncode == 0


@pytest.mark.long
def test_a_lost_secret_or_lost_keys_cost_no_run(node, database):
    server = node({CLUSTER: SECRET}).start()
    sealed = server.script("final_answer(1)")
    server.stop()
    server.env[CLUSTER] = NEW_SECRET
    for problem in ("does not open", "has lost its keys"):
        assert problem in try_start(server) and problem in server.cli("check").stderr
        assert server.cli("key", "replace", "signing", "--accept-loss").returncode == 0
        assert signers(server.start(), sealed)
        server.stop()
        query(database, "DELETE FROM key_envelopes")


@pytest.mark.long
def test_a_lost_administrators_key_is_replaced_with_the_secret(node, database):
    lost = node({ADMIN: NEW_KEY, CLUSTER: SECRET}).start()
    replace = (database, "key", "replace", "admin")
    assert f"needs {CLUSTER}" in command(*replace, **{ADMIN: KEY}).stderr
    assert "does not open" in command(*replace, **{ADMIN: KEY, CLUSTER: NEW_SECRET}).stderr
    assert command(*replace, **{ADMIN: KEY, CLUSTER: SECRET}).returncode == 0
    restart(lost, {CLUSTER: SECRET})
    assert answer(lost.script("final_answer(1)")) == 1
    assert "is not that of this database" in try_start(node({ADMIN: NEW_KEY, CLUSTER: SECRET}))


@pytest.mark.long
@pytest.mark.parametrize(
    ("variable", "name"), [(ADMIN, "the administrator's key"), (CLUSTER, CLUSTER)]
)
def test_a_secret_that_could_be_guessed_is_warned_of(node, variable, name):
    server = node({variable: "hunter2"}).start()
    for said in (server.log, server.cli("doctor").stdout):
        assert f"{name} has fewer than 16 characters" in said and "hunter2" not in said


@pytest.mark.long
def test_a_public_key_that_was_swapped_in_the_database_is_noticed(node, database):
    server = node().start()
    server.stop()
    query(database, "UPDATE meta SET value = reverse(value) WHERE name = 'signing_key'")
    assert "another public key" in try_start(server)
    checked = server.cli("check")
    assert checked.returncode == 1 and "another public key" in checked.stderr
