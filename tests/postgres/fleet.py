"""Three servers on a PostgreSQL with a synchronous standby, and the faults that they can meet."""

import contextlib
import random
import re
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import NamedTuple

import psycopg

from tests.support import stores
from tests.support.database_proxy import DatabaseProxy
from tests.support.postgres import Postgres, query
from tests.support.server import Server, eventually

SIZE = 3
LEASE_SECONDS = 6
REPLICATED = {
    "cluster_name": "standby",
    "synchronous_standby_names": "standby",
    "wal_keep_size": "256MB",
    "wal_retrieve_retry_interval": "100ms",
}

# Keeps its own record of events that a server committed without the project's lease. It also
# slows the renewal by which a deposed server finds out, so that only the epoch check stops it.
WITNESS = """
CREATE TABLE stale_events (epoch bigint, run text, type text);
CREATE FUNCTION is_deposed() RETURNS boolean LANGUAGE sql
RETURN EXISTS (SELECT FROM servers WHERE epoch = own_epoch() AND state IN ('deposed', 'stopped'));

CREATE FUNCTION witness() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF is_deposed() OR EXISTS (SELECT FROM leases JOIN runs USING (project)
                               WHERE id = new.run AND epoch != own_epoch()) THEN
        INSERT INTO stale_events VALUES (own_epoch(), new.run, new.type);
    END IF;
    RETURN NULL;
END $$;
CREATE CONSTRAINT TRIGGER witness AFTER INSERT ON events INITIALLY DEFERRED
FOR EACH ROW EXECUTE FUNCTION witness();

CREATE TABLE renewal_delay AS SELECT 2 AS seconds;
CREATE FUNCTION delay() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_sleep(seconds) FROM renewal_delay WHERE is_deposed();
    RETURN NULL;
END $$;
CREATE TRIGGER delay BEFORE UPDATE OF expires_at ON servers EXECUTE FUNCTION delay();
"""
NO_EPOCH_CHECK = """
DROP TRIGGER lease_checked ON runs;
CREATE FUNCTION stay_open() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    new.closed = false;
    RETURN new;
END $$;
CREATE TRIGGER stay_open BEFORE UPDATE ON fences FOR EACH ROW EXECUTE FUNCTION stay_open();
"""


class Database:
    """A primary that acknowledges no commit until its standby has it."""

    def __init__(self, stack):
        self.stack = stack
        self.primary = stack.enter_context(Postgres(**REPLICATED))
        self.replication = stack.enter_context(DatabaseProxy(self.primary.port))
        self.proxies = []
        self.add_standby()

    def query(self, sql, *params):
        return query(self.primary.url(), sql, *params)

    def new_proxy(self):
        """A route to whichever is the primary."""
        self.proxies.append(self.stack.enter_context(DatabaseProxy(self.primary.port)))
        return self.proxies[-1]

    def add_standby(self):
        source = SimpleNamespace(url=lambda: self.primary.url(port=self.replication.port))
        self.standby = self.stack.enter_context(Postgres(source, **REPLICATED))
        self.await_standby()

    def await_standby(self):
        ready = (
            "SELECT 1 FROM pg_stat_replication WHERE (sync_state, state) = ('sync', 'streaming')"
        )
        eventually(lambda: time.sleep(0.1) or self.query(ready))

    def restart(self, mode, seconds):
        self.primary.stop(mode)
        time.sleep(seconds)
        self.primary.start()
        self.await_standby()

    def fail_over(self, seconds):
        """For its last `seconds`, the primary commits what the standby never gets."""
        self.replication.blackhole()
        time.sleep(seconds)
        self.replication.cut()
        self.primary.close()
        self.primary = self.standby
        self.primary.promote()
        for proxy in (*self.proxies, self.replication):
            proxy.target_port = self.primary.port
        self.replication.restore()
        self.add_standby()


class Node:
    """A server, its route to the database, and what a supervisor does for it."""

    def __init__(self, directory, database, config, env):
        self.before_waking = lambda server: None
        self.proxy = database.new_proxy()
        url = database.primary.url(port=self.proxy.port)
        self.server = Server(directory, config, env | {stores.VARIABLE: url})

    def start(self):
        """A server that finds no database exits, and is started again."""

        def attempt():
            try:
                return self.server.start()
            except AssertionError:
                process, self.server.process = self.server.process, None
                last_line = self.server.log.splitlines()[-1]
                if process.wait() != 1 or "database" not in last_line:
                    raise
                return time.sleep(0.5)

        eventually(attempt)
        self.server.keep_port()

    def kill(self, seconds):
        self.server.kill()
        time.sleep(seconds)
        self.start()

    def replace(self, seconds):
        """Its machine is lost, with the data directory."""
        self.server.kill()
        self.server.data = self.server.data.with_name(f"data-{time.monotonic_ns()}")
        time.sleep(seconds)
        self.start()

    def terminate(self, seconds):
        self.server.stop()
        self.server.hold_port()
        time.sleep(seconds)
        self.start()

    def freeze(self, seconds):
        self.server.process.send_signal(signal.SIGSTOP)
        try:
            time.sleep(seconds)
            self.before_waking(self.server)
        finally:
            self.server.process.send_signal(signal.SIGCONT)

    def reset(self, seconds):
        self.proxy.cut()
        time.sleep(seconds)
        self.proxy.restore()

    def blackhole(self, seconds):
        self.proxy.blackhole()
        time.sleep(seconds)
        self.proxy.restore()

    def lose(self, set_trap, seconds):
        """Then the route stays cut for `seconds`. False if this server committed nothing."""
        sprung = set_trap(then=self.proxy.cut if seconds > 1 else None)
        if sprung.wait(LEASE_SECONDS):
            time.sleep(seconds)
        self.proxy.trap = None
        self.proxy.restore()
        return sprung.is_set()


class Kind(NamedTuple):
    name: str
    part: str  # Each part meets one fault at a time: the database, or a node's process or route.
    seconds: tuple[float, float]
    apply: object


KINDS = [
    Kind("kill", "process", (0, 9), Node.kill),
    Kind("freeze", "process", (LEASE_SECONDS + 1, LEASE_SECONDS + 4), Node.freeze),
    Kind("failover", "database", (0, 1), Database.fail_over),
    Kind("lost reply", "route", (0, 2), lambda n, s: n.lose(n.proxy.lose_commit_reply, s)),
    Kind("blackhole", "route", (1, 10), Node.blackhole),
    Kind("SIGTERM", "process", (0, 2), Node.terminate),
    Kind("reset", "route", (0, 9), Node.reset),
    Kind("lost machine", "process", (0, 3), Node.replace),
    Kind("database crash", "database", (0, 2), lambda d, s: d.restart("immediate", s)),
    Kind("lost commit", "route", (0, 2), lambda n, s: n.lose(n.proxy.lose_commit, s)),
    Kind("database restart", "database", (0, 7), lambda d, s: d.restart("fast", s)),
]  # fmt: skip


class Fault(NamedTuple):
    kind: Kind
    node: int
    seconds: float
    delay: float


def seeded_faults(seed):
    """Each kind once, in the order above, so that a few faults are varied too. Then any, with
    kills and freezes twice as often."""
    chance = random.Random(seed)
    kinds = iter(KINDS)
    while True:
        kind = next(kinds, None) or chance.choice(KINDS + KINDS[:2])
        seconds = chance.uniform(*kind.seconds)
        yield Fault(kind, chance.randrange(SIZE), seconds, chance.uniform(0, 0.1))


class Fleet:
    def __init__(self, directory, config, clock):
        self.clock = clock
        self.met = Counter()
        self.history = []
        self.lock = threading.Lock()
        with contextlib.ExitStack() as stack:
            self.database = Database(stack.enter_context(contextlib.ExitStack()))
            self.nodes = [
                Node(directory / f"node{n}", self.database, config, clock.env) for n in range(SIZE)
            ]
            self.servers = [node.server for node in self.nodes]
            for node in self.nodes:
                stack.callback(node.server.stop)
                node.start()
            self.database.query(WITNESS)
            self.stack = stack.pop_all()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.stack.close()

    def has_stopped(self, epoch):
        """As an operator would tell: the same log shows a later start."""
        starts = (re.findall(r"joins as server (\d+)", server.log) for server in self.servers)
        return any(str(epoch) in epochs[:-1] for epochs in starts)

    def takeovers(self):
        """Of servers that had joined."""
        logs = "".join(server.log for server in self.servers)
        return len(set(re.findall(r"deposed server (\d+) \(http", logs)))

    def aim(self, fault):
        """Only a server that holds a project has commits to lose."""
        live = "SELECT url FROM leases JOIN servers USING (epoch) WHERE expires_at > now()"
        if fault.kind.name in ("lost reply", "lost commit"):
            with contextlib.suppress(psycopg.OperationalError):
                urls = {url for (url,) in self.database.query(live)}
                if holders := [n for n, server in enumerate(self.servers) if server.url in urls]:
                    return fault._replace(node=holders[fault.node % len(holders)])
        return fault

    def check(self):
        stale = self.database.query("SELECT * FROM stale_events")
        assert not stale, f"a server committed without its lease: {stale}"

    def apply(self, fault):
        on_database = fault.kind.part == "database"
        at, began = self.clock.now(), time.monotonic()
        target = self.database if on_database else self.nodes[fault.node]
        took_place = fault.kind.apply(target, fault.seconds) is not False
        with self.lock:
            self.met[fault.kind.name] += took_place
            where = "the database" if on_database else f"node{fault.node}"
            self.history.append((at, time.monotonic() - began, fault.kind.name, where))

    def suffer(self, faults, count, await_moment):
        """Returns when `count` faults have taken place and are over. They overlap: each begins
        when `await_moment` returns, once the last fault of the same part is over."""
        latest, goal = {}, self.met.total() + count
        with ThreadPoolExecutor(2 * SIZE + 1) as pool:
            while missing := goal - self.met.total():
                for _ in range(missing):
                    fault = self.aim(next(faults))
                    part = fault.kind.part, fault.kind.part == "database" or fault.node
                    for name, future in latest.items():
                        if name == part or future.done():
                            future.result()
                    await_moment()
                    time.sleep(fault.delay)
                    latest[part] = pool.submit(self.apply, fault)
                for future in latest.values():
                    future.result()

    def describe_history(self):
        """With times as in the servers' logs."""
        return "\n".join(
            f"{time.strftime('%T', time.gmtime(at))} {name} of {where}, for {took:.1f} s"
            for at, took, name, where in sorted(self.history)
        )
