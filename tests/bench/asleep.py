"""What a million sleeping runs cost, and how they wake."""

import os
import statistics
import time
from datetime import datetime
from pathlib import Path

from tests.bench.clone import clone, copy_id
from tests.bench.harness import Figure, elapsed_ms, median_ms, peak_mib, serving
from tests.support.clock import DAY, Clock
from tests.support.server import eventually

ASLEEP = 1_000_000
WHOLE = 10_000  # The first to wake, which alone have journals.
IDLE_SECONDS = 20
NAPS = 200
CROWD_SECONDS = 5


def put_to_sleep(server, seconds):
    script = [f"sleep({seconds})\nfinal_answer('awake')"]
    return server.submit(script=script, agent={"tools": ["sleep"]})


def ended(server, run):
    return eventually(lambda: server.get(f"/v1/runs/{run['id']}")["answer"]) == "awake"


def cpu_seconds(server):
    fields = Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def lateness_ms(server, run):
    assert ended(server, run)
    events = {event["type"]: event for event in server.events(run)}
    woken = datetime.fromisoformat(events["run.decided"]["at"]).timestamp() * 1000
    return woken - events["run.waiting"]["data"]["expires_at"]


def percentile_99(samples):
    return statistics.quantiles(samples, n=100, method="inclusive")[-1]


def still_asleep(server):
    lines = server.request("GET", "/metrics").body.decode().splitlines()
    return next(int(float(each.split()[1])) for each in lines if 'runs{status="waiting"}' in each)


def slowest_page_ms(server):
    def load(path):
        assert server.request("GET", path).status == 200

    paths = ("/inbox", "/overview", "/metrics", "/runs?status=waiting")
    return max(median_ms(lambda path=path: load(path), 5) for path in paths)


def naps(server):
    runs = [time.sleep(0.2) or put_to_sleep(server, 2) for _ in range(NAPS)]
    time.sleep(3)
    return [lateness_ms(server, run) for run in runs]


def crowd(server, sleeper):
    """Makes all of them due, and times reading one meanwhile."""
    clock, samples = Clock(server.directory), []
    server.stop()
    server.env |= clock.env
    server.start()
    clock.advance(2 * DAY)
    until = time.monotonic() + CROWD_SECONDS
    while time.monotonic() < until:
        samples.append(elapsed_ms(lambda: server.get(f"/v1/runs/{copy_id(sleeper, ASLEEP - 1)}")))
        time.sleep(0.01)
    assert ended(server, sleeper) and ended(server, {"id": copy_id(sleeper, 0)})
    assert server.get("/v1/runs?status=failed")["data"] == []
    return samples


def asleep(model):
    # With no sandbox kept, every run is woken from the disk.
    with serving(model, keep={"idle_seconds": 0}) as server:
        sleeper = put_to_sleep(server, DAY)
        eventually(lambda: still_asleep(server))
        server.stop()
        clone(server, sleeper, ASLEEP, journal=WHOLE)
        os.sync()
        restart = elapsed_ms(lambda: server.start().get(f"/v1/runs/{copy_id(sleeper, 0)}"))
        time.sleep(1)
        before = cpu_seconds(server)
        time.sleep(IDLE_SECONDS)
        idle = (cpu_seconds(server) - before) / IDLE_SECONDS
        assert still_asleep(server) == ASLEEP + 1
        page, late, peak = slowest_page_ms(server), percentile_99(naps(server)), peak_mib(server)
        reads = percentile_99(crowd(server, sleeper))
        woken, crowded_peak = ASLEEP + 1 - still_asleep(server), peak_mib(server)
    yield Figure(
        "1,000,000 runs asleep",
        f"Server {peak:.0f} MiB and {idle:.2%} of a core; "
        f"a restart serves in {restart / 1000:.2f} s",
        "Under 100 MiB and 1%; 2 s",
        peak < 100 and idle < 0.01 and restart < 2000,
    )
    yield Figure(
        "How late another run wakes, at the 99th percentile",
        f"{late:.0f} ms",
        "Under 100 ms",
        late < 100,
    )
    yield Figure(
        "The slowest of the inbox, the overview, the list and the metrics meanwhile",
        f"{page:.1f} ms",
        "Under 50 ms",
        page < 50,
    )
    yield Figure(
        "All of them due at once",
        f"Server {crowded_peak:.0f} MiB with {woken:,} woken; a read takes {reads:.0f} ms at the "
        "99th percentile",
        "Under 100 MiB; 50 ms",
        crowded_peak < 100 and reads < 50,
    )
