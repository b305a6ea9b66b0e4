"""Each command of examples/README.md, as it is written there, with a scripted model."""

import json
import re
import shlex

import pytest

from tests.support.calling import final
from tests.support.durability import events
from tests.support.server import ROOT
from tests.support.services import block

pytestmark = pytest.mark.normal_build
COMMANDS = re.findall(r"(?m)^reprise (run .*)$", (ROOT / "examples/README.md").read_text())


def run_example(server, model, name, *replies):
    (words,) = (shlex.split(line) for line in COMMANDS if f"examples/{name}/" in line)
    if "--config" in words:  # The test's server has it already.
        at = words.index("--config")
        del words[at : at + 2]
    model.scripts[words[-1]] = replies
    return run_command(server, words)


def run_command(server, words):
    done = server.cli(*words, "--json", cwd=ROOT)
    assert done.returncode == 0, done.stderr
    run = json.loads(done.stdout)
    for each in server.items("/v1/runs"):
        assert not events(server, each, "run.waiting")
    assert server.replay(run)["replay"]["verdict"] == "identical"
    return run


def test_primes(server):
    command = (ROOT / "examples/primes.py").read_text().splitlines()[0].removeprefix("# reprise ")
    assert run_command(server, shlex.split(command))["answer"] == {"count": 25, "largest": 97}


def test_text_to_sql(server, model):
    load = """\
import sqlite3
db = sqlite3.connect(":memory:")
db.executescript(open("/inputs/shop.sql").read())
print(db.execute("SELECT sql FROM sqlite_master").fetchall())"""
    query = (
        "SELECT name FROM orders JOIN products ON id = product GROUP BY id ORDER BY sum({}) DESC"
    )
    wrong, right = (
        block(f"final_answer(db.execute('{query.format(total)}').fetchone()[0])")
        for total in ("price * quantity", "cents * quantity")
    )
    run = run_example(server, model, "text_to_sql", block(load), wrong, right)
    assert run["answer"] == "mug"
    assert "no such column: price" in server.steps(run)[1]["observation"]


def test_retrieval(serve, model):
    corpora = json.loads((ROOT / "examples/retrieval/config.json").read_text())["corpora"]
    server = serve(corpora={name: {"path": str(ROOT / c["path"])} for name, c in corpora.items()})
    search = """\
from pathlib import Path
pages = {str(page): page.read_text() for page in Path("/inputs/handbook").glob("*.md")}
best = max(pages, key=lambda page: pages[page].lower().count("backups"))
print(pages[best])"""
    replies = [
        block(f"final_answer({{'answer': '35 days', 'source': {s}}})") for s in ("'memory'", "best")
    ]
    run = run_example(server, model, "retrieval", block(search), *replies)
    assert run["answer"] == {"answer": "35 days", "source": "/inputs/handbook/backups.md"}
    assert "kept for 35 days" in server.steps(run)[0]["stdout"] and run["step_count"] == 3


def test_manager(server, model):
    analysis = model.task(block("final_answer(round(100 * (sales[-1] / sales[0] - 1)))"))
    wording = model.task(final("Sales grew by 42%."))
    code = f"""\
growth = analyst("{analysis}", variables={{"sales": sales}})
final_answer(writer(f"{wording} Growth was {{growth}}%."))"""
    assert run_example(server, model, "manager", block(code))["answer"] == "Sales grew by 42%."
    assert "Growth was 42%" in model.conversations(wording)[0][1]["content"]


def test_analysis(serve_data, model):
    server = serve_data()
    code = """\
import pandas
totals = pandas.read_csv("/inputs/sales.csv").groupby("region").units.sum()
totals.plot.bar().figure.savefig("/outputs/regions.png")
final_answer(totals.to_dict())"""
    run = run_example(server, model, "analysis", block(code))
    (chart,) = server.items(f"/v1/runs/{run['id']}/artifacts")
    assert run["answer"] == {"north": 425, "south": 265}
    assert server.request("GET", f"/v1/artifacts/{chart['id']}/content").body.startswith(b"\x89PNG")
