"""Where the servers that tests start keep their runs. With REPRISE_TEST_STORE=postgres, each data
directory stands for a database of its own, on one PostgreSQL for the whole of pytest's run."""

import atexit
import os
import threading
import uuid
from pathlib import Path

from tests.support.postgres import Postgres, query

VARIABLE = "REPRISE_DATABASE_URL"
STORE = os.environ.get("REPRISE_TEST_STORE", "sqlite")
assert STORE in ("sqlite", "postgres"), "REPRISE_TEST_STORE must be sqlite or postgres"

# By which pytest's workers find the PostgreSQL that their parent has started.
ADDRESS = "REPRISE_TEST_POSTGRES"
lock = threading.RLock()
databases = {}  # URLs, by data directory.


def postgres_url(database="postgres"):
    """Starts the common PostgreSQL, if nobody has. A test that stops one must start its own."""
    with lock:
        if ADDRESS not in os.environ:
            postgres = Postgres(full_page_writes="off")
            atexit.register(postgres.close)
            os.environ[ADDRESS] = postgres.start().url("")
    return os.environ[ADDRESS] + database


def database_of(data):
    """The URL of the directory's database, which is empty at first."""
    data = Path(data).resolve()
    with lock:
        if data not in databases:
            name = f"test_{uuid.uuid4().hex}"
            query(postgres_url(), f"CREATE DATABASE {name}")
            databases[data] = postgres_url(name)
        return databases[data]


def store_env(data):
    """The variables that give a server on that data directory the store under test."""
    return {VARIABLE: database_of(data)} if STORE == "postgres" else {}


def drop_databases(directory):
    """Those of the data directories under this one."""
    for data in [data for data in databases if data.is_relative_to(directory.resolve())]:
        name = databases.pop(data).rpartition("/")[2]
        query(postgres_url(), f"DROP DATABASE {name} WITH (FORCE)")
