"""How Python values become JSON, as docs/reference/agents/python.md states it."""

import json
import random
from decimal import Decimal

import pytest

from tests.support.runtimes import with_data_runtime

pytestmark = pytest.mark.shared_server

PRELUDE = """
import collections, dataclasses, datetime, decimal, enum, fractions, itertools, pathlib, uuid
@dataclasses.dataclass
class Point:
    x: int
    tags: set
class Colour(str, enum.Enum):
    RED = "red"
class Named:
    def __str__(self): return "named"
loop = []
loop.append(loop)
def nest(depth): return [nest(depth - 1)] if depth else 0
"""

FAITHFUL = [
    ("(1, 2.5, None, True, 'é\\0😀')", [1, 2.5, None, True, "é\0😀"]),
    ("-(2**64) - 1", -(2**64) - 1),
    ("{10, 9, -1.5, 'b', 'a', (1,)}", [-1.5, 9, 10, "a", "b", [1]]),
    ("{1: 'a', None: 'b', (1, 2): 'c'}", {"1": "a", "null": "b", "[1,2]": "c"}),
    ("{Colour.RED: Colour.RED}", {"red": "red"}),
    ("'é'.encode()", "é"),
    ("'\\ud83d' + '\\ude00'", "😀"),
    ("datetime.datetime(2020, 1, 2, 3, 4)", "2020-01-02T03:04:00"),
    ("[datetime.date(2020, 1, 2), datetime.timedelta(minutes=1)]", ["2020-01-02", 60]),
    ("[fractions.Fraction(4, 2), fractions.Fraction(1, 4)]", [2, 0.25]),
    ("[pathlib.Path('a/b'), uuid.UUID(int=0)]", ["a/b", "00000000-0000-0000-0000-000000000000"]),
    ("Point(1, {2})", {"x": 1, "tags": [2]}),
    ("[collections.Counter('aab'), {'b': 1, 'a': 2}.keys()]", [{"a": 2, "b": 1}, ["b", "a"]]),
    ("[range(2), (n * n for n in (2, 3))]", [[0, 1], [4, 9]]),
    ("[[1]] * 2", [[1], [1]]),
]
APPROXIMATE = [
    ("float('nan')", None),
    ("[float('inf'), decimal.Decimal('-inf')]", ["Infinity", "-Infinity"]),
    ("fractions.Fraction(1, 3)", 1 / 3),
    ("1 + 2j", {"real": 1, "imag": 2}),
    ("b'\\xff\\x00'", {"base64": "/wA="}),
    ("'a\\ud800'", "a\ufffd"),
    ("Named()", "named"),
]


def listed(cases):
    return f"[{', '.join(code for code, _ in cases)}]"


def test_answers(server):
    cases = FAITHFUL + APPROXIMATE
    run = server.script(PRELUDE, f"final_answer({listed(cases)})")
    assert run["answer"] == [expected for _, expected in cases]


def test_tools_get_only_faithful_values(server, tools):
    refuse = "try: lookup({})\nexcept TypeError: refused += 1"
    run = server.script(
        PRELUDE + "refused = 0",
        *(refuse.format(code) for code, _ in APPROXIMATE),
        f"lookup({listed(FAITHFUL)})\nrefused",
        tools=["lookup"],
    )
    assert run["answer"] == len(APPROXIMATE)
    assert [r.json for r in tools.requests] == [{"key": [expected for _, expected in FAITHFUL]}]


def test_numbers_keep_every_digit(server):
    digits = "0.1000000000000000000000000001"
    code = f"import decimal\nfinal_answer([x + 1, decimal.Decimal('{digits}')])"
    body = f'{{"script": [{json.dumps(code)}], "variables": {{"x": 1{"0" * 5000}}}}}'
    reply = server.request("POST", "/v1/runs?wait=120", body.encode())
    run = json.loads(reply.body, parse_int=Decimal, parse_float=Decimal)
    assert run["answer"] == [Decimal("1" + "0" * 4999 + "1"), Decimal(digits)]


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("loop", "contains itself"),
        ("nest(121)", "nested more than 120 deep"),
        ("'é' * (9 << 20)", "over 16 MiB"),
        ("itertools.repeat('x' * 1000)", "over 16 MiB"),
        ("1 << 10**8", "over 16 MiB"),
        ("{1: 'a', '1': 'b'}", 'would both be "1"'),
    ],
)
def test_an_impossible_answer_raises_and_decides_nothing(server, code, words):
    attempt = f"try: final_answer({code})\nexcept ValueError as error: final_answer(str(error))"
    assert words in server.script(PRELUDE, attempt)["answer"]


def test_the_deepest_answer_arrives(server):
    run = server.script(PRELUDE, "final_answer(nest(120))")
    assert json.dumps(run["answer"]) == "[" * 120 + "0" + "]" * 120


def test_a_result_is_bounded_and_consumes_nothing(server):
    run = server.script(
        PRELUDE + "{'a': (1, 2)}",
        "list(range(10**5))",
        "loop",
        "numbers = iter([1, 2])\n[numbers]",
        "list(numbers)",
    )
    small, large, cyclic, _, rest = server.steps(run)
    assert (small["result"], small["result_text"]) == ({"a": [1, 2]}, "{'a': (1, 2)}")
    assert large["result"].startswith("[0, 1, 2")
    assert large["result"].endswith("99999]")
    assert len(large["result"]) < 17000
    assert cyclic["result"] == "[[...]]"
    assert rest["result"] == [1, 2]


def random_value(rng, depth):
    def text():
        return "".join(rng.choices('a"\\/\0\n\x1f\x7fé\u2028😀', k=rng.randrange(6)))

    makers = [
        text,
        lambda: rng.choice([None, True, False]),
        lambda: rng.randrange(-(10**30), 10**30),
        lambda: rng.uniform(-1, 1) * 10.0 ** rng.randrange(-300, 300),
        lambda: [random_value(rng, depth - 1) for _ in range(rng.randrange(4))],
        lambda: {text(): random_value(rng, depth - 1) for _ in range(rng.randrange(4))},
    ]
    return rng.choice(makers if depth else makers[:4])()


def test_any_json_value_comes_back_unchanged(server):
    rng = random.Random(1)
    values = [random_value(rng, 5) for _ in range(500)]
    run = server.run(script=["final_answer(values)"], variables={"values": values})
    assert json.dumps(run["answer"]) == json.dumps(values)


def test_numpy_and_pandas(server):
    code = """
import numpy as np, pandas as pd
frame = pd.DataFrame({"k": ["x", "y", "x"], "n": [1, None, 3]})
final_answer(np.eye(2, dtype=int), np.float32(1.5), np.datetime64("2020-01-02"), pd.NA,
             frame[:2], frame.n, frame.groupby("k").n.sum(), frame.groupby("k").sum())
"""
    run = with_data_runtime(server).script(code, runtime="data")
    assert run["answer"] == [
        *([[1, 0], [0, 1]], 1.5, "2020-01-02", None),
        [{"k": "x", "n": 1}, {"k": "y", "n": None}],
        *([1, None, 3], {"x": 4, "y": 0}),
        [{"k": "x", "n": 4}, {"k": "y", "n": 0}],
    ]
