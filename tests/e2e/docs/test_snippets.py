"""The README, the tutorial and the guides are followed as they are written."""

import contextlib
import re

import pytest

from tests.support.manual import Reader, shows
from tests.support.server import ROOT
from tests.support.services import block

pytestmark = pytest.mark.normal_build
GUIDES = ROOT / "docs/guides"
TUTORIAL = (ROOT / "docs/tutorial.md").read_text()
SECTIONS = {part.split("\n")[0].lower().replace(" ", "-"): part for part in TUTORIAL.split("\n## ")}


@pytest.fixture
def reader(tmp_path):
    with contextlib.closing(Reader(tmp_path)) as reader:
        yield reader


def test_the_readme(reader, model):
    opening, rest = (ROOT / "README.md").read_text().split("\n## With a model\n")
    reader.follow(opening)
    model.scripts = {"": [block("final_answer(21)")]}
    reader.run(f"OPENAI_BASE_URL={model.url}/v1 scripts/start --model NAME")
    reader.follow(rest)


def test_the_tutorial(reader):
    reader.follow(TUTORIAL)


@pytest.mark.parametrize("name", sorted(page.name for page in GUIDES.glob("*.md")))
def test_a_guide(reader, name):
    """After the sections of the tutorial that it sends its reader to."""
    page = (GUIDES / name).read_text()
    before = [SECTIONS[anchor] for anchor in re.findall(r"tutorial\.md#([\w-]+)", page)]
    reader.follow("\n".join([*before, page, SECTIONS["clean-up"]]))


@pytest.mark.parametrize(
    ("page", "complaint"),
    [
        ("```sh\ntrue\nfalse\n```", r"\$ false"),
        ("```console\n$ true # exits with 1\n```", r"\$ true"),
        ("```console\n$ echo 41\n42\n```", "41"),
        ("```python\nimport absent\n```", "No module named 'absent'"),
        ("```json\n{}\n```", "nothing would check this"),
        ("Save `a.json`:\n\n```json\n{}\n```", "no command uses"),
    ],
)
def test_a_page_that_is_wrong_is_found(reader, page, complaint):
    with pytest.raises(AssertionError, match=complaint):
        reader.follow(page)


def test_expected_lines_must_come_in_order():
    assert shows("a 1\nother\nb", ["a …", "b"])
    assert not shows("b\na 1", ["a …", "b"])
