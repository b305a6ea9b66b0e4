"""A data directory of each released version opens whole, and its runs go on.

An archive holds a backup, whose signing key signs nothing else, and in shown.json what the API then
gave for each path. Never make one anew: add one for each new version.
"""

import json
import subprocess

import pytest

from tests.support.durability import answer, charged
from tests.support.files import artifacts, content
from tests.support.server import ROOT


def restricted_to(old, new):
    """`new`, without the fields that have been added since."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: restricted_to(old[key], new[key]) for key in old.keys() & new.keys()}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(restricted_to, old, new))
    return new


@pytest.mark.parametrize("version", [1])
def test_it_opens_whole(serve, tools, tmp_path, version):
    archive = ROOT / "tests/e2e/formats" / f"database-{version}.tar.gz"
    directory = tmp_path / "server0"
    directory.mkdir()
    subprocess.run(["tar", "-C", directory, "-xf", archive], check=True)
    server = serve()
    for path, old in json.loads((directory / "shown.json").read_text()).items():
        assert restricted_to(old, server.items(path)) == old, path

    runs = {run["metadata"]["name"]: run for run in server.items("/v1/runs")}
    for run in runs.values():
        assert server.get(f"/v1/runs/{run['id']}/verification")["valid"]
    assert [content(server, artifact) for artifact in artifacts(server, runs["done"])] == [b"paid"]
    assert server.replay(runs["done"])["replay"]["verdict"] == "identical"
    mended = server.fork(runs["failed"], code="final_answer(charge(cents=7)['receipt'])")
    assert answer(mended) == 2
    assert answer(server.decide(runs["waiting"], "answer", answer="yes")) == [3, "yes"]
    assert charged(tools) == []
