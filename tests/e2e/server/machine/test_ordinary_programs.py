"""With no fault, no generated program waits for a person, and each makes just the writes that it
states. REPRISE_PROGRAMS says how many there are, and REPRISE_SEED chooses them."""

import os
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from textwrap import indent

from tests.support.bank import EGRESS, Bank, Write
from tests.support.durability import answer
from tests.support.rows import stored_events
from tests.support.server import eventually
from tests.support.services import block

PROGRAMS = int(os.environ.get("REPRISE_PROGRAMS", "10"))
SEED = int(os.environ.get("REPRISE_SEED", "1"))

OPENING = f"""{EGRESS}
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed, wait
pool = ThreadPoolExecutor(2)
"""
# Each makes the call that many times.
SHAPES = {
    "once": ("{call}", 1),
    "loop": ("for _ in range(3):\n    {call}", 3),
    "after a read": ("if lookup(paid=False) == dict(paid=False):\n    {call}", 1),
    "retry loop": (
        "for _ in range(3):\n    try:\n        {call}\n        break\n"
        "    except Exception:\n        pass",
        1,
    ),
    "handled error": ("try:\n    {call}\n    1 / 0\nexcept ZeroDivisionError:\n    {call}", 2),
    "threads": (
        "threads = [threading.Thread(target=lambda: {call}) for _ in range(3)]\n"
        "[t.start() for t in threads]\n[t.join() for t in threads]",
        3,
    ),
    "thread left running": ("threading.Thread(target=lambda: [{call}, {call}]).start()", 2),
    "map": ("list(pool.map(lambda _: {call}, range(4)))", 4),
    "as_completed": (
        "[f.result() for f in as_completed([pool.submit(lambda: {call}) for _ in 'ab'])]",
        2,
    ),
    "ample timeout": ("pool.submit(lambda: {call}).result(100)\n{call}", 2),
    "polling": (
        "futures = [pool.submit(lambda: {call}) for _ in range(3)]\n"
        "while wait(futures, 0.005).not_done:\n    pass\n{call}",
        4,
    ),
    "work left running": ("for _ in range(3):\n    pool.submit(lambda: {call})", 3),
    "gather": (
        "import asyncio\n"
        "await asyncio.gather(*(asyncio.to_thread(lambda: {call}) for _ in range(3)))",
        3,
    ),
    "wait_for": (
        "import asyncio\nfor _ in range(2):\n"
        "    await asyncio.wait_for(asyncio.to_thread(lambda: {call}), 100)",
        2,
    ),
}
# Each hands the same task to that many sub-agents.
DELEGATIONS = {
    "sub-agent": ("{call}", 1),
    "sub-agents in turn": ("for _ in range(2):\n    {call}", 2),
    "sub-agents at once": ("list(pool.map(lambda _: {call}, range(2)))", 2),
}
REFUSAL = "try:\n{}\n    assert False\nexcept (ToolError, OSError):\n    {}"


class StrictBank(Bank):
    """Takes a negative amount for the status to refuse with, and answers the first request of an
    order that is `busy` with 429."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def serve(self, exchange, write):
        is_first = write.order not in self.seen
        self.seen.add(write.order)
        if write.cents < 0:
            exchange.respond({}, -write.cents)
        elif "busy" in write.order and is_first:
            exchange.respond({}, 429)
        else:
            super().serve(exchange, write)


class Program:
    """`turns` has the request of a run, and those of its follow-ups."""

    def __init__(self, number, model, bank):
        self.number, self.model, self.bank = number, model, bank
        self.chance = random.Random(f"{SEED} {number}")
        self.kinds = Counter()
        self.writes = []
        # Few, so that the same write recurs in other steps, turns and sub-agents.
        self.functions = self.chance.sample(["charge", "upsert", "post", "put"], 2)
        first = {
            "agent": bank.agent(agents=[bank.agent(name="clerk")]),
            "variables": {"bank": bank.url},
        }
        if self.chance.random() < 0.4:
            self.turns = [first | {"script": self.steps(OPENING, self.writes)}]
            return
        self.turns = [first | {"task": self.task(self.steps(OPENING, self.writes))}]
        replies = model.scripts[self.turns[0]["task"]]
        for _ in range(self.chance.choice([0, 1, 1, 2])):
            replies += map(block, self.steps("", self.writes))
            self.turns.append({"task": "Go on."})
            self.kinds["follow-up"] += 1

    def task(self, steps):
        task = self.model.task()
        self.model.scripts[task] = [block(step) for step in steps]
        return task

    def steps(self, opening, writes, is_clerk=False):
        """Adds to `writes` what they are to make."""
        steps = [
            "\n".join(self.part(writes, is_clerk) for _ in range(self.chance.randint(1, 2)))
            for _ in range(self.chance.randint(1, 1 if is_clerk else 3))
        ]
        steps[0] = opening + steps[0]
        steps[-1] += "\nfinal_answer('done')"
        return steps

    def part(self, writes, is_clerk):
        chance = self.chance
        kinds = [*SHAPES, "declined", *([] if is_clerk else [*DELEGATIONS, "busy"])]
        kind = chance.choice(kinds)
        self.kinds[kind] += 1
        order = f"{self.number}-{chance.choice('aab')}"
        write = Write(chance.choice(self.functions), order, chance.choice([5, 5, 7]))
        if kind in DELEGATIONS:
            (code, count), theirs = DELEGATIONS[kind], []
            task = self.task(self.steps(OPENING, theirs, is_clerk=True))
            writes += theirs * count
            return code.format(call=f"clerk('{task}', variables=dict(bank=bank))")
        if kind == "declined":
            refused = write._replace(cents=-chance.choice([400, 402, 404, 409, 422]))
        elif kind == "busy":
            refused = write = write._replace(order=f"{order}-busy-{self.kinds[kind]}")
        else:
            code, count = SHAPES[kind]
            writes += [write] * count
            return code.format(call=call_of(write))
        writes.append(write)
        return REFUSAL.format(indent(call_of(refused), "    "), call_of(write))


def call_of(write):
    return f"{write.function}('{write.order}', {write.cents})"


def finish(server, run):
    def ended():
        # A sub-agent's wait does not show on its parent.
        assert not server.items("/v1/runs?status=waiting")
        found = server.get(f"/v1/runs/{run['id']}?wait=1")
        return found["finished_at"] and found

    return eventually(ended)


def play(server, program):
    path = "/v1/runs"
    for turn in program.turns:
        run = finish(server, server.post(path, turn, 201))
        assert answer(run) == "done" and not run.get("work_cut_off"), program.number
        path = f"/v1/runs/{run['id']}/follow_up"


def test_ordinary_programs_never_wait(serve, model, tools):
    with StrictBank() as bank:
        server, started = serve(**bank.settings(tools)), time.monotonic()
        programs = [Program(number, model, bank) for number in range(PROGRAMS)]
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda program: play(server, program), programs))

    intended = [write for program in programs for write in program.writes]
    assert bank.differences(intended) == {"repeated": {}, "lost": {}}
    assert len(bank.receipts) == len(intended), "two writes shared a key"
    runs = server.items("/v1/runs")
    assert {run["status"] for run in runs} == {"succeeded"}
    # A step that raised would be passed over by the scripted model.
    assert [data for data in stored_events(server, "step.finished") if data.get("error")] == []
    assert stored_events(server, "run.waiting") == []
    print(
        f"\n{PROGRAMS} programs in {time.monotonic() - started:.0f} s: {len(runs)} runs, "
        f"{len(intended)} writes, {len(bank.requests) - len(intended)} refusals, no wait\n"
        f"{dict(sum((program.kinds for program in programs), Counter()))}"
    )
