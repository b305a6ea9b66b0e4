"""What PostgreSQL, forwarding and the loss of a server cost."""

import contextlib
import itertools
import signal
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests.bench.harness import Figure, median_ms, serving, solve
from tests.bench.model import answer, task
from tests.bench.speed import rate, warm_up
from tests.support import stores
from tests.support.access import holding, make_key
from tests.support.postgres import Postgres, query
from tests.support.server import eventually

# PostgreSQL's user may be unable to reach the build, and /tmp is often in memory.
DISK = "/var/tmp"
PROJECTS = [f"shop{n}" for n in range(9)]
ROUNDS = 7


@contextlib.contextmanager
def sharing(model, count, **config):
    """So many servers on a PostgreSQL of their own, which syncs each commit."""
    with contextlib.ExitStack() as stack:
        postgres = stack.enter_context(Postgres(parent=DISK, fsync="on", shared_buffers="128MB"))
        env = {stores.VARIABLE: postgres.url()}
        yield [stack.enter_context(serving(model, DISK, env, **config)) for _ in range(count)]


def holder_first(servers, project="default"):
    held = "SELECT url FROM leases JOIN servers USING (epoch) WHERE project = %s AND NOT leaving"
    ((url,),) = eventually(lambda: query(servers[0].database, held, project))
    return sorted(servers, key=lambda server: server.url != url)


def step_ms(model, server):
    """The times between a run's requests to the model."""
    time.sleep(0.15)
    model.ask("requests")
    solve(server, 50)
    times = [at for _, at, _ in model.ask("requests")]
    return [(later - earlier) * 1000 for earlier, later in itertools.pairwise(times)]


def postgres_step(model):
    with sharing(model, 1) as (shared,), serving(model, DISK) as alone:
        samples = {shared: [], alone: []}
        for server in samples:
            warm_up(server)
        for _, server in itertools.product(range(ROUNDS), samples):
            samples[server] += step_ms(model, server)
        steps = [statistics.median(each) for each in samples.values()]
        runs = [median_ms(partial(solve, server, 20), 21, pause=0.15) for server in samples]
    for measure, (ours, theirs) in (("A step", steps), ("A 20-step run", runs)):
        yield Figure(
            f"{measure} on a local PostgreSQL, against SQLite",
            f"{ours:.2f} ms against {theirs:.2f} ms: {ours / theirs:.2f} times",
            "2 times",
            ours <= 2 * theirs,
        )


def forwarding(model):
    with sharing(model, 2) as servers:
        run = solve(servers[0], 200)
        for measure, action, times, pause in (
            ("Reading a run", lambda server: server.get(f"/v1/runs/{run['id']}"), 501, 0),
            ("A one-step run", lambda server: solve(server, 1), 31, 0.15),
        ):
            direct, forwarded = (
                median_ms(partial(action, server), times, pause) for server in holder_first(servers)
            )
            yield Figure(
                f"{measure} through another server, against its holder",
                f"{forwarded:.2f} ms against {direct:.2f} ms",
                "Under 2 ms more",
                forwarded - direct < 2,
            )


def shared_rate(model, count):
    """A client for each project, which takes the servers in turn, as a proxy would."""

    def client(key):
        turns = itertools.cycle([holding(server, key) for server in servers])
        return rate(lambda steps: solve(next(turns), steps))

    def are_spread():
        shares = (
            "SELECT count(*) FROM leases WHERE project = ANY(%s) AND NOT leaving GROUP BY epoch"
        )
        found = [held for (held,) in query(servers[0].database, shares, PROJECTS)]
        return len(found) == count and sum(found) == len(PROJECTS) and max(found) - min(found) <= 2

    projects = {name: {"models": ["default"]} for name in PROJECTS}
    with sharing(model, count, projects=projects) as servers:
        keys = [make_key(servers[0], "bench", "run", project=project) for project in PROJECTS]
        for key in keys:
            solve(holding(servers[0], key), 20)
        eventually(lambda: time.sleep(0.2) or are_spread())
        with ThreadPoolExecutor(len(keys)) as clients:
            return sum(clients.map(client, keys))


def three_servers(model):
    one, three = (shared_rate(model, count) for count in (1, 3))
    yield Figure(
        "Three-step runs a second on PostgreSQL, with three servers and with one",
        f"{three:.1f} and {one:.1f}: {three / one:.2f} times",
        "On one machine, 0.8 times",
        three >= 0.8 * one,
    )


def seconds_to_go_on(model, servers, freeze):
    """From the loss of a run's server until another asks the model for that run's next step."""
    run = servers[0].submit(task=task(3, hold=2))
    eventually(lambda: model.ask("waiting"))
    lost, other, _ = holder_first(servers)
    model.ask("requests")
    began = time.monotonic()
    lost.process.send_signal(signal.SIGSTOP if freeze else signal.SIGKILL)
    try:
        ((_, asked_at, _),) = eventually(lambda: time.sleep(0.1) or model.ask("requests"))
    finally:
        lost.kill()
    model.ask("release")
    assert other.wait(run)["answer"] == answer(3)
    lost.start()
    return asked_at - began


def takeover(model):
    with sharing(model, 3) as servers:
        for how, freeze in (("killed", False), ("frozen", True)):
            took = []
            for turn in range(5):
                time.sleep(3 + turn / 5)  # Projects settle, and each loss is at another phase.
                took.append(seconds_to_go_on(model, servers, freeze))
            yield Figure(
                f"A run goes on after its server is {how}",
                f"{statistics.median(took):.1f} s; at most {max(took):.1f} s",
                "Within 10 s",
                max(took) <= 10,
            )
