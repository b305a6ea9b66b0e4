"""What a turn of a long conversation costs."""

import secrets
import statistics
import time

from tests.bench.harness import Figure, serving
from tests.bench.model import task
from tests.bench.speed import warm_up

TURNS = 100
NOTE_BYTES = 20_000
SAMPLES = 9


def take_turn(server, before=None):
    """The run, and its milliseconds from request to answer."""
    variables = {"note": secrets.token_hex(NOTE_BYTES // 2)}
    start = time.perf_counter()
    if before:
        body = {"task": "Go on.", "variables": variables}
        run = server.post(f"/v1/runs/{before['id']}/follow_up?wait=120", body, 201)
    else:
        run = server.run(task=task(0), variables=variables | {"total": 0})
    took = (time.perf_counter() - start) * 1000
    number = before["step_count"] + 1 if before else 1
    assert (run["answer"], run["step_count"]) == (number * NOTE_BYTES, number), run
    return run, took


def converse(server, count, before=None):
    turns = []
    for _ in range(count):
        turns.append(take_turn(server, turns[-1][0] if turns else before))
    return turns


def compare(measure, early, late, note=""):
    early, late = statistics.median(early), statistics.median(late)
    measured = f"{late:.1f} ms against {early:.1f} ms: {late / early:.1f} times{note}"
    return Figure(
        f"Turn {TURNS} against turn 2, {measure}", measured, "1.5 times", late <= early * 1.5
    )


def turn_growth(model):
    def after_restart(before):
        server.stop()
        server.start()
        time.sleep(0.5)  # For the warm pool.
        return take_turn(server, before)[1]

    with serving(model) as server:
        warm_up(server)
        conversations = []
        for _ in range(SAMPLES):
            first, _ = take_turn(server)
            time.sleep(0.15)  # The pool refills, which would slow turn 2.
            conversations.append([(first, 0), *converse(server, TURNS - 1, first)])
        sizes = {turn: size for turn, _, size in model.ask("requests")}
        yield compare(
            "in a kept sandbox",
            [turns[1][1] for turns in conversations],
            [turns[-1][1] for turns in conversations],
            f", with {sizes[TURNS] / sizes[2]:.1f} times the model's bytes",
        )
        pairs = [[after_restart(turns[n][0]) for n in (0, -2)] for turns in conversations]
        yield compare("after a restart", *zip(*pairs, strict=True))


def turn_storage(model):
    def bytes_a_turn(count):
        def stored():
            server.stop()
            return sum(path.stat().st_size for path in server.data.rglob("*") if path.is_file())

        with serving(model) as server:
            empty = stored()
            server.start()
            for _ in range(2 * TURNS // count):
                converse(server, count)
            return (stored() - empty) / (2 * TURNS)

    short, long = bytes_a_turn(TURNS // 10), bytes_a_turn(TURNS)
    yield Figure(
        "Storage for a turn",
        f"{short:,.0f} bytes in conversations of {TURNS // 10} turns; "
        f"{long:,.0f} in those of {TURNS}",
        "Linear: within 10%",
        long <= short * 1.1,
    )
