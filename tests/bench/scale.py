"""What many runs cost, live and stored."""

import os
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.bench.clone import clone, copy_id, prefix
from tests.bench.harness import (
    Figure,
    elapsed_ms,
    median_ms,
    peak_mib,
    proc_mib,
    serving,
    solve,
)
from tests.bench.model import answer, task
from tests.support.processes import descendants
from tests.support.server import BINARY, KEY, eventually

AT_ONCE = 1000
STORED = 1_000_000
DEFAULT_ACTIVE_RUNS = 256


def await_held(model, count):
    eventually(lambda: time.sleep(0.2) or model.ask("waiting") >= count, 300)


def hold_live(model, count):
    """How many of so many live runs finish, and in MiB the server's peak, a sandbox's share of its
    processes' memory, and its share of the machine's."""
    with serving(model, max_active_runs=count) as server:
        free = proc_mib("", "meminfo", "MemAvailable")
        runs = [server.submit(task=task(3, hold=2)) for _ in range(count)]
        await_held(model, count)
        time.sleep(0.5)
        machine = (free - proc_mib("", "meminfo", "MemAvailable")) / count
        processes = descendants(server.process.pid)
        assert len(processes) >= 2 * count
        each = sum(proc_mib(pid, "smaps_rollup", "Pss") for pid in processes) / count
        model.ask("release")
        right = sum(server.wait(run)["answer"] == answer(3) for run in runs)
        return right, peak_mib(server), each, machine


def thousand(model):
    right, peak, _, _ = hold_live(model, AT_ONCE)
    yield Figure(
        "1,000 runs at once, waiting on a slow model",
        f"{right:,} finish; server {peak:.0f} MiB",
        "All; under 150 MiB",
        right == AT_ONCE and peak < 150,
    )


def five_thousand(model):
    count = int(os.environ.get("REPRISE_BENCH_LIVE_RUNS", 5000))
    right, peak, each, machine = hold_live(model, count)
    yield Figure(
        f"{count:,} runs at once, and the memory of each one's sandbox",
        f"{right:,} finish; {each:.1f} MiB ({machine:.1f} MiB with the kernel's share); "
        f"server {peak:.0f} MiB",
        "All; under 3 MiB",
        right == count and each < 3,
    )


def backlog(model):
    with serving(model, max_active_runs=1) as server:
        parked = server.run(task=task(1), agent={"policy": {"approval": "every_step"}})
        _, queued = (server.submit(task=task(1, hold=1)) for _ in range(2))
        assert (parked["status"], queued["status"]) == ("waiting", "queued")
        server.stop()
        clone(server, parked, 10_000, journal=True)
        clone(server, queued, 100_000 + DEFAULT_ACTIVE_RUNS, journal=True)
        del server.config["max_active_runs"]
        restart = elapsed_ms(lambda: server.start().get(f"/v1/runs/{copy_id(parked, 0)}"))
        await_held(model, DEFAULT_ACTIVE_RUNS)
        time.sleep(1)
        peak = peak_mib(server)
        # The copies are real runs: one of each sort goes on to its answer.
        woken = server.get(f"/v1/runs/{copy_id(parked, 9_999)}")
        decision = {"id": woken["waiting"]["id"], "decision": "approve"}
        server.post(f"/v1/runs/{woken['id']}/decisions", decision)
        model.ask("release")
        assert server.wait(woken)["answer"] == answer(1)
        first = min(copy_id(queued, 0), queued["id"])
        assert server.wait({"id": first})["answer"] == answer(1)
    yield Figure(
        "10,000 parked and 100,000 queued runs",
        f"Server {peak:.0f} MiB; a restart serves in {restart / 1000:.2f} s",
        "Under 100 MiB; 2 s",
        peak < 100 and restart < 2000,
    )


def wrk(url, run, seconds, among=STORED):
    """Requests a second, and their 99th percentile in milliseconds."""
    script = Path(__file__).with_name("random_runs.lua")
    command = ["wrk", "-t1", "-c16", f"-d{seconds}", "-H", f"Authorization: Bearer {KEY}"]
    output = subprocess.check_output([*command, "-s", script, url, "--", prefix(run), str(among)])
    rate, p99, errors = map(float, output.splitlines()[-1].split())
    assert errors == 0, output
    return rate, p99


def bare_rate(body, run):
    with subprocess.Popen([BINARY.with_name("bare_evhttp"), body], stdout=subprocess.PIPE) as bare:
        try:
            return wrk(f"http://127.0.0.1:{int(bare.stdout.readline())}", run, 4)[0]
        finally:
            bare.kill()


def read_into_cache(path):
    """What has only been written may not stay there, and then the row would measure the disk."""
    with path.open("rb", buffering=0) as file:
        while file.read(1 << 20):
            pass


def get_run(model):
    with serving(model) as server:
        run = solve(server, 3)
        server.stop()
        clone(server, run, STORED)
        os.sync()
        last = copy_id(run, STORED - 1)
        reply = server.start().request("GET", f"/v1/runs/{last}")
        assert reply.json == run | {"id": last, "family": last}
        read_into_cache(server.data / "reprise.db")
        wrk(server.url, run, 1)
        ours, floor = wrk(server.url, run, 4)[0], bare_rate(reply.body, run)
        cached = wrk(server.url, run, 2, among=100)[0]
        finished = threading.Event()

        def keep_busy():
            while not finished.is_set():
                solve(server, 3)

        with ThreadPoolExecutor(4) as clients:
            busy = [clients.submit(keep_busy) for _ in range(4)]
            try:
                p99 = wrk(server.url, run, 4)[1]
            finally:
                finished.set()
            for client in busy:
                client.result()
    yield Figure(
        "`GET /v1/runs/{id}` with 1,000,000 runs stored",
        f"{ours:,.0f} a second; bare evhttp {floor:,.0f}: {ours / floor:.0%}",
        "A quarter",
        ours / floor >= 1 / 4,
    )
    yield Figure(
        "The same for 100 of them, again and again",
        f"{cached:,.0f} a second: {cached / floor:.0%}",
        "A quarter",
        cached / floor >= 1 / 4,
    )
    yield Figure("Its 99th percentile while runs execute", f"{p99:.1f} ms", "Under 50 ms", p99 < 50)


def storage(model):
    def bytes_a_step(steps):
        with serving(model) as server:
            server.stop()
            empty = (server.data / "reprise.db").stat().st_size
            server.start()
            for _ in range(1000 // steps):
                solve(server, steps)
            server.stop()
            return ((server.data / "reprise.db").stat().st_size - empty) / 1000

    short, long = bytes_a_step(50), bytes_a_step(500)
    yield Figure(
        "Storage for a step",
        f"{short:,.0f} bytes in runs of 50 steps; {long:,.0f} in runs of 500",
        "Linear: within 10%",
        long <= short * 1.1,
    )


def pages(model):
    def page_ms(path, expected):
        def load():
            reply = server.request("GET", path)
            assert reply.status == 200 and expected in reply.body.decode(), reply.body[:2000]

        return median_ms(load, 11)

    with serving(model) as server:
        run, long = solve(server, 3), solve(server, 500)
        server.stop()
        clone(server, run, 100_000, search=True)
        server.start()
        listed = page_ms("/runs", long["id"])
        searched = max(
            page_ms("/runs?search=bench+task", copy_id(run, 99_999)),
            page_ms("/runs?search=bench+ticket7", copy_id(run, 7)),
        )
        opened = page_ms(f"/runs/{long['id']}", "# turn 499")
    yield Figure(
        "The browser's list and search, with 100,000 runs stored",
        f"{listed:.1f} ms and {searched:.1f} ms",
        "Under 50 ms",
        max(listed, searched) < 50,
    )
    yield Figure("The page of a run of 500 steps", f"{opened:.0f} ms", "Under 200 ms", opened < 200)


def failures(model):
    def page_ms(path, expected):
        def load():
            reply = server.request("GET", path)
            assert reply.status == 200 and expected in reply.body, reply.body[:2000]

        return median_ms(load, 11)

    with serving(model) as server:
        good, bad = solve(server, 1), server.run(script=["1 / 0"], metadata={"shop": "a"})
        parked = server.run(interactive=True)
        server.stop()
        spread = {"agent": "'agent' || (n % 20)", "ended_at": "ended_at - n * 20000"}
        clone(server, good, 49_000, **spread)
        clone(server, bad, 50_000, cause="cause || (n % 100)", **spread)
        clone(server, parked, 1000)
        server.start()
        overview = page_ms("/overview", b"500 runs")
        grouped = page_ms("/v1/failures", b'"count":500')
        filtered = page_ms("/v1/failures?metadata.shop=a", b'"count":500')
    yield Figure(
        "The overview and `GET /v1/failures`, with 100,000 runs stored, half of them open failures",
        f"{overview:.0f} ms and {grouped:.0f} ms; {filtered:.0f} ms by metadata",
        "Under 100 ms",
        max(overview, grouped) < 100,
    )
