"""A server and its database's URL: what it refuses, TLS, passwords, and what clients see."""

import re
import subprocess

import pytest

from tests.support import stores
from tests.support.database_proxy import DatabaseProxy
from tests.support.postgres import Postgres, query
from tests.support.server import BINARY, KEY, PATIENCE, Server, clean_environment, eventually

PASSWORD = "tunafish"


def refusal(data, url, command=("serve", "--listen", "127.0.0.1:0"), **env):
    done = subprocess.run(
        [BINARY, *command, "--data", data],
        env=clean_environment(HOME=str(data.parent), REPRISE_DATABASE_URL=url, **env),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        check=False,
    )
    assert done.returncode > 0
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://u:tunafish%zz@127.0.0.1:{port}/d",
        "postgresql://u:tuna/fish@127.0.0.1:{port}/d",
        "postgresql://u:tuna@fish@127.0.0.1:{port}/d",
        "postgresql://u:tunafish@[::1:{port}/d",
        "postgresql://u:tunafish@127.0.0.1:{port}/d?unknown=1",
        "postgresql://127.0.0.1:{port}?password=tuna@fish",
        "postgresql://127.0.0.1:tunafish/d",
        "mysql://u:tunafish@127.0.0.1:{port}/d",
        "host=127.0.0.1 port={port} password=tuna fish",
    ],
)
def test_a_malformed_url_is_not_quoted(tmp_path, url):
    port = re.search(r":(\d+)/", stores.postgres_url())[1]
    said = refusal(tmp_path / "data", url.format(port=port))
    assert "the database's URL" in said
    assert "tuna" not in said and "fish" not in said


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ('"postgresql://u:tunafish@{host}/d"', "begins with a quotation mark"),
        ("jdbc:postgresql://{host}/d?password=tunafish", 'leave out "jdbc:"'),
        ("postgresql+psycopg2://u:tunafish@{host}/d", "names a driver"),
        ("postgres://u:tunafish@{host}/d?sslmode=require&schema=public", "the option schema,"),
        ("postgresql://{host}/d?password=tuna&fish=1", "is malformed"),
    ],
)
def test_a_pasted_url_is_told_its_fault(tmp_path, url, cause):
    host = re.search(r"@(.*?)/", stores.postgres_url())[1]
    said = refusal(tmp_path / "data", url.format(host=host))
    assert cause in said and "tuna" not in said and "fish" not in said


def test_space_around_the_url_is_ignored(servers, database):
    url = database.replace("postgresql:", " postgres:") + "\r\n"
    (server,) = servers(1, env={stores.VARIABLE: url})
    assert server.items("/v1/runs") == [] and "fewer than 16" not in server.log


def test_another_programs_database_is_left_alone(tmp_path, database):
    query(database, "CREATE TABLE invoices (n int)")
    assert "has the table invoices" in refusal(tmp_path / "data", database)
    assert query(database, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'") == [
        ("invoices",)
    ]


def test_a_newer_schema_is_refused(tmp_path, servers, database):
    servers(1)[0].stop()
    query(database, "UPDATE reprise_schema SET version = 999, oldest = 999")
    said = refusal(tmp_path / "data", database, REPRISE_API_KEY=KEY)
    assert "has version 999, from a newer Reprise" in said


def test_runs_in_sqlite_are_not_passed_over(serve, database):
    server = serve(env={stores.VARIABLE: None})
    server.script("final_answer(1)")
    server.stop()
    assert "`reprise migrate`" in refusal(server.data, database)
    assert query(database, "SELECT 1 FROM pg_tables WHERE schemaname = 'public'") == []


def test_a_commands_own_server_does_not_join(tmp_path, database):
    command = ("serve", "--listen", "127.0.0.1:0")
    said = refusal(tmp_path / "data", database, command, REPRISE_TEMPORARY_SERVER="1")
    assert "starts none on a shared database" in said
    assert query(database, "SELECT 1 FROM pg_tables WHERE schemaname = 'public'") == []


@pytest.fixture(scope="module")
def guarded():
    """A PostgreSQL that the user `app` reaches only with TLS and a password."""
    with Postgres() as postgres:
        key, certificate = postgres.data / "server.key", postgres.data / "server.crt"
        request = (
            "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=db"
        )
        files = ["-keyout", key, "-out", certificate, "-addext", "subjectAltName=IP:127.0.0.1"]
        subprocess.run([*request.split(), *files], check=True, capture_output=True)
        postgres.own(key)
        (postgres.data / "pg_hba.conf").write_text(
            "hostssl all app 127.0.0.1/32 scram-sha-256\nhost all reprise 127.0.0.1/32 trust\n"
        )
        query(postgres.url(), f"CREATE USER app PASSWORD '{PASSWORD}'")
        postgres.settings["ssl"] = "on"
        postgres.restart()
        yield postgres


def test_tls_and_libpqs_variables_work_for_an_ordinary_user(tmp_path, guarded):
    url = guarded.new_database("OWNER app")
    env = {
        stores.VARIABLE: "postgresql://",
        "PGHOST": "127.0.0.1",
        "PGPORT": str(guarded.port),
        "PGDATABASE": url.rpartition("/")[2],
        "PGUSER": "app",
        "PGPASSWORD": PASSWORD,
        "PGSSLMODE": "verify-full",
        "PGSSLROOTCERT": str(guarded.data / "server.crt"),
    }
    server = Server(tmp_path, env=env).start()
    try:
        run = server.script("import os; print(os.environ)", "final_answer('é\\0' * 20000)")
        assert run["answer"] == "é\0" * 20000
        guarded.restart()
        eventually(lambda: server.request("GET", f"/v1/runs/{run['id']}").status == 200)
        assert PASSWORD not in str(server.events(run))
    finally:
        server.stop()
    assert PASSWORD not in server.log


def test_a_refused_connection_names_its_cause_and_no_password(tmp_path, guarded):
    url = guarded.new_database("OWNER app").replace("reprise@", f"app:{PASSWORD}2@")
    said = refusal(tmp_path / "data", url)
    assert "password authentication failed" in said and PASSWORD not in said
    said = refusal(tmp_path / "data", f"{url}?sslmode=verify-full&sslrootcert={tmp_path}/none")
    assert "root certificate file" in said and PASSWORD not in said


def test_a_user_who_may_not_make_tables_is_told_the_remedy(tmp_path, guarded):
    url = guarded.new_database()
    query(url, "REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    said = refusal(tmp_path / "data", url.replace("reprise@", f"app:{PASSWORD}@"))
    assert "make it the owner of the database" in said and "schema public" in said


def test_doctor_says_what_tls_protects(tmp_path, guarded):
    (tmp_path / "broken.json").write_text("[")
    verified = f"verify-full&sslrootcert={guarded.data / 'server.crt'}"
    # 0.0.0.0 leads to this machine too, but is not taken for it.
    for host, mode, finding in (
        ("127.0.0.1", verified, "ok +tls +in use, and the host's certificate is verified"),
        ("127.0.0.1", "disable", "ok +tls +not needed"),
        ("0.0.0.0", "require", "warn +tls +in use, but another host could pose"),
        ("0.0.0.0", "disable", "warn +tls +not in use"),
        ("0.0.0.0", verified, "FAIL +database .*does not match host name"),
    ):
        url = f"{guarded.url().replace('127.0.0.1', host)}?sslmode={mode}"
        said = refusal(tmp_path / "data", url, ("doctor", "--config", tmp_path / "broken.json"))
        assert re.search(finding, said), said


def test_only_utf8_will_do(tmp_path, guarded):
    url = guarded.new_database("TEMPLATE template0 ENCODING 'LATIN1' LOCALE 'C'")
    assert "encoding is LATIN1" in refusal(tmp_path / "data", url)


def test_a_client_is_told_what_became_of_a_commit_that_was_cut_off(servers, database):
    with DatabaseProxy(int(re.search(r":(\d+)/", database)[1])) as proxy:
        (server,) = servers(1, env={stores.VARIABLE: proxy.url(database)})
        lost = proxy.lose_commit_reply(after=b"'first'")
        assert server.script("final_answer('first')")["answer"] == "first"
        assert lost.is_set()
        lost = proxy.lose_commit(after=b"'second'")
        reply = server.request("POST", "/v1/runs", {"script": ["final_answer('second')"]})
        assert lost.is_set()
        assert (reply.status, reply.json["code"]) == (503, "database_unavailable")
        assert query(database, "SELECT count(*) FROM runs") == [(1,)]
        server.stop()


def test_text_that_is_not_utf8_is_the_callers_fault(servers):
    (server,) = servers(1)
    for path in ("/v1/runs/%ff", "/v1/runs?agent=%ff", "/v1/agents/%c3", "/v1/runs?cursor=%ff"):
        assert server.request("GET", path).status in (400, 404), path
    assert server.request("GET", "/readyz").status == 200
