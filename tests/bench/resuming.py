"""What a follow-up to a costly turn takes."""

import statistics
import time

from tests.bench.harness import Figure, serving
from tests.support.runtimes import with_data_runtime
from tests.support.services import Model, block

SECONDS = 20
ROWS = 1_250_000  # Of ten doubles: 100 MB.
COSTLY = f"""
import time, numpy as np, pandas as pd
frame = pd.DataFrame(np.random.default_rng(1).random(({ROWS}, 10)))
while time.process_time() < {SECONDS}:
    total = float(frame.to_numpy().sum())
final_answer(total)
"""
CHEAP = "final_answer([total, len(frame)])"
SAMPLES = 5


def follow_up(_):
    def take_turn():
        nonlocal run
        time.sleep(1)  # As a person would, and for the warm pool.
        start = time.perf_counter()
        run = server.post(f"/v1/runs/{run['id']}/follow_up?wait=120", {"task": "Go on."}, 201)
        took = (time.perf_counter() - start) * 1000
        assert run["answer"] == [total, ROWS], (run["error"], server.steps(run)[0]["error"])
        return took

    def after_restart():
        server.kill()
        server.start()
        took = take_turn()
        assert run["resumed"]["way"] == "restored", run["resumed"]
        return took

    with Model() as model, serving(model) as server:
        with_data_runtime(server)
        limits = dict.fromkeys(("step_cpu_seconds", "step_wall_seconds"), 6 * SECONDS)
        agent = {"runtime": "data", "policy": limits}
        run = server.run(task=model.task(block(COSTLY), block(CHEAP)), agent=agent)
        total = run["answer"]
        kept = statistics.median(take_turn() for _ in range(SAMPLES))
        assert run["resumed"]["way"] == "kept", run
        restored = statistics.median(after_restart() for _ in range(SAMPLES))
        files = (path for path in server.data.glob("**/*") if "runtimes" not in path.parts)
        stored = sum(path.stat().st_size for path in files if path.is_file()) / 1e6
    measure = f"A follow-up to a turn of {SECONDS} s that holds a frame of 100 MB"
    yield Figure(f"{measure}, kept", f"{kept:.0f} ms", "Under 50 ms", kept < 50)
    yield Figure("The same after a kill", f"{restored:,.0f} ms", "Under 2 s", restored < 2000)
    yield Figure(
        f"The data directory after {2 * SAMPLES} such follow-ups",
        f"{stored:.0f} MB",
        "The frame once",
        stored < 150,
    )
