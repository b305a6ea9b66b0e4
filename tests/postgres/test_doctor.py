"""`reprise doctor` on PostgreSQL, and servers behind PgBouncer."""

import contextlib
import re
import shutil
import socket
import subprocess
import threading

import pytest

from tests.support.directory import try_start
from tests.support.durability import answer
from tests.support.postgres import USER, Postgres, free_port, query
from tests.support.server import BINARY, KEY, PATIENCE, Server, clean_environment, eventually
from tests.support.stores import VARIABLE

PASSWORD = "open-sesame-7"


@pytest.fixture(scope="module")
def postgres():
    with Postgres(fsync="on", max_connections=100) as started:
        yield started


@pytest.fixture
def doctor(tmp_path):
    """Gives each finding as "MARK part: text". The configuration is broken, which spares the
    checks of sandboxes and models."""
    (tmp_path / "broken.json").write_text("[")

    def examine(url, whole=False, **env):
        url = url.replace("@", f":{PASSWORD}@")
        done = subprocess.run(
            [BINARY, "doctor", "--data", "data", *["--config", "broken.json"] * (not whole)],
            cwd=tmp_path,
            env=clean_environment(**{VARIABLE: url, "REPRISE_API_KEY": KEY} | env),
            capture_output=True,
            text=True,
            timeout=PATIENCE,
            check=False,
        )
        assert PASSWORD not in done.stdout + done.stderr and not done.stderr
        assert done.returncode == ("\nFAIL" in f"\n{done.stdout}")
        found = re.findall(r"^(\w+) +(\w+) +(.*)", done.stdout, re.MULTILINE)
        return "\n".join(
            f"{m} {part}: {text}" for m, part, text in found if part != "configuration"
        )

    return examine


@pytest.mark.long
def test_a_sound_database_and_its_servers(postgres, doctor, servers, tmp_path):
    url = postgres.new_database()
    found = doctor(url)
    assert "FAIL" not in found and "warn durability" not in found
    assert "ok durability" in found and "ok schema: none yet" in found
    assert query(url, "SELECT count(*) FROM pg_tables WHERE schemaname = 'public'") == [(0,)]

    [server] = servers(1, env={VARIABLE: url})
    answer(server.script("final_answer(1)"))
    found = doctor(url, whole=True)
    assert "FAIL" not in found and "ok keys" in found and "ok schema: version 1" in found
    assert f"at {server.url} is live, with schema 1 and format 1, and holds default" in found
    assert "FAIL keys" in doctor(url, REPRISE_API_KEY="another-key-0123456789")
    server.stop()
    query(url, "UPDATE formats SET in_use = 9")
    assert "FAIL schema: the database is a newer Reprise's: it holds format 9" in doctor(url)


def test_what_keeps_a_server_from_starting(postgres, doctor):
    assert "FAIL database: cannot connect" in doctor(postgres.url("absent"))
    assert "FAIL database: the database's URL" in doctor(postgres.url() + "?colour=red")
    latin = postgres.new_database("ENCODING 'LATIN1' LOCALE 'C' TEMPLATE template0")
    assert "FAIL schema: the database's encoding is LATIN1" in doctor(latin)
    url = postgres.new_database()
    query(url, "CREATE TABLE orders ()")
    assert "FAIL schema: the database was not made by Reprise" in doctor(url)

    url = postgres.new_database()
    query(url, "CREATE USER guest CONNECTION LIMIT 5; REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    query(url, "REVOKE EXECUTE ON FUNCTION pg_terminate_backend FROM PUBLIC")
    assert "FAIL database" in doctor(url.replace(USER, "guest", 1))
    query(url, "GRANT EXECUTE ON FUNCTION pg_terminate_backend TO guest")
    found = doctor(url.replace(USER, "guest", 1))
    assert "FAIL rights: guest may not create tables" in found and "FAIL connections" in found


def test_settings_that_can_lose_a_commit(postgres, doctor):
    for value in ("off", "local"):
        url = postgres.new_database()
        found = doctor(url, PGOPTIONS=f"-c synchronous_commit={value}")
        assert f"warn durability: synchronous_commit is {value} in the connection's" in found
        query(url, f"ALTER DATABASE {url.rpartition('/')[2]} SET synchronous_commit = {value}")
        assert f"warn durability: synchronous_commit is {value} by default" in doctor(url)


@pytest.mark.long
def test_replicas_and_unsafe_disks(doctor):
    with Postgres(full_page_writes="off") as primary:
        found = doctor(primary.url())
        assert "warn durability: fsync is off" in found and "ok durability" not in found
        assert "warn durability: full_page_writes is off" in found and "note replicas" in found
        with Postgres(standby_of=primary) as standby:
            states = "SELECT sync_state FROM pg_stat_replication"
            eventually(lambda: query(primary.url(), states) == [("async",)])
            assert "warn replicas: walreceiver is asynchronous" in doctor(primary.url())
            assert "FAIL database" in doctor(standby.url())
            assert "FAIL standby" in doctor(standby.url() + "?target_session_attrs=any")
            primary.configure(synchronous_standby_names="walreceiver")
            eventually(lambda: query(primary.url(), states) == [("sync",)])
            found = doctor(primary.url())
            assert "ok replicas: walreceiver is synchronous" in found and "warn repl" not in found
        eventually(lambda: not query(primary.url(), states))
        assert "so commits wait" in doctor(primary.url())


@contextlib.contextmanager
def pgbouncer(postgres, **settings):
    """Gives its port."""
    program = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
    assert program, "PgBouncer is not installed"
    port = free_port()
    users, config = postgres.directory / "users.txt", postgres.directory / "pgbouncer.ini"
    users.write_text(f'"{USER}" ""\n')
    settings = {"listen_addr": "127.0.0.1", "listen_port": port, "unix_socket_dir": ""} | settings
    settings |= {"auth_type": "trust", "auth_file": users}
    lines = ["[databases]", f"* = host=127.0.0.1 port={postgres.port}", "[pgbouncer]"]
    config.write_text("\n".join(lines + [f"{name} = {value}" for name, value in settings.items()]))

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([program, "-q", config], **postgres.owner) as process:
        try:
            eventually(listens)
            yield port
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("mode", "round_robin"), [("transaction", 0), ("transaction", 1), ("statement", 0)]
)
def test_a_pooler_that_shares_sessions_is_refused(postgres, doctor, tmp_path, mode, round_robin):
    direct = postgres.new_database()
    with pgbouncer(postgres, pool_mode=mode, server_round_robin=round_robin) as port:
        url = direct.replace(str(postgres.port), str(port), 1)
        # So that its pool has several backends.
        busy = [
            threading.Thread(target=query, args=(url, "SELECT pg_sleep(0.2)")) for _ in range(3)
        ]
        for act in (threading.Thread.start, threading.Thread.join):
            for thread in busy:
                act(thread)
        assert "FAIL database: the database is behind a pooler in transaction" in doctor(url)
        assert "behind a pooler" in try_start(Server(tmp_path / "node", {}, {VARIABLE: url}))
        assert query(url, "SHOW enable_seqscan") == [("on",)]
    assert query(direct, "SELECT to_regclass('runs')") == [(None,)]


@pytest.mark.long
def test_a_pooler_in_session_mode_works(postgres, doctor, servers):
    direct = postgres.new_database()
    with pgbouncer(postgres, pool_mode="session", default_pool_size=40) as port:
        url = direct.replace(str(postgres.port), str(port), 1)
        found = doctor(url)
        assert "ok pooler" in found and "FAIL" not in found
        [server] = servers(1, env={VARIABLE: url})
        assert answer(server.script("x = 1", "final_answer(x)")) == 1
        # Whoever deposes it can still find its backends.
        backends = "SELECT pid FROM pg_stat_activity WHERE application_name = 'reprise 1'"
        before = set(query(direct, backends))
        query(direct, "SELECT depose(1, true)")
        eventually(lambda: before and not before & set(query(direct, backends)))
        server.stop()


@pytest.mark.long
def test_a_pool_that_is_too_small(postgres, doctor):
    with pgbouncer(postgres, pool_mode="session", default_pool_size=5) as port:
        assert "FAIL pooler: it gives fewer than" in doctor(postgres.url(port=port))
