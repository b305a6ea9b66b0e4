"""GSM8K questions, with the programs that the Program of Thoughts study recorded for them.
They are outside data, and so are kept beside the project."""

import json

import pytest

from tests.support.server import ROOT

PATH = ROOT.parent / "shared" / "cases" / "gsm8k-programs.jsonl"


def load():
    if not PATH.exists():
        pytest.skip(f"{PATH} is absent: it is outside data, which the project does not carry")
    return [json.loads(line) for line in PATH.read_bytes().splitlines()]
