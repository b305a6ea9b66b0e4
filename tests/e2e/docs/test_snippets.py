"""The README, the tutorial and the guides are followed as they are written."""

import contextlib
import re

import pytest

from tests.support.manual import Reader, shows
from tests.support.server import ROOT
from tests.support.services import block

GUIDES = {page.stem: page.read_text() for page in sorted(ROOT.glob("docs/guides/*.md"))}
TUTORIAL = (ROOT / "docs/tutorial.md").read_text()
SECTIONS = {part.split("\n")[0].lower().replace(" ", "-"): part for part in TUTORIAL.split("\n## ")}


@pytest.fixture
def reader(tmp_path):
    with contextlib.closing(Reader(tmp_path)) as reader:
        yield reader


@pytest.mark.normal_build
def test_the_readme(reader, model):
    opening, rest = (ROOT / "README.md").read_text().split("\n## With a model\n")
    reader.follow(opening)
    model.scripts = {"": [block("final_answer(21)")]}
    reader.run(f"OPENAI_BASE_URL={model.url}/v1 scripts/start --model NAME")
    reader.follow(rest)


@pytest.mark.normal_build
def test_the_tutorial(reader):
    reader.follow(TUTORIAL)


def follow_guide(reader, page):
    """After the sections of the tutorial that it sends its reader to."""
    before = [SECTIONS[anchor] for anchor in re.findall(r"tutorial\.md#([\w-]+)", page)]
    reader.follow("\n".join([*before, page, SECTIONS["clean-up"]]))


@pytest.mark.normal_build
@pytest.mark.parametrize("name", GUIDES)
def test_a_guide(reader, name):
    follow_guide(reader, GUIDES[name])


@pytest.mark.long
def test_the_tutorial_with_the_systems_python(tmp_path):
    with contextlib.closing(Reader(tmp_path, fresh=True)) as reader:
        reader.follow(TUTORIAL)


@pytest.mark.long
@pytest.mark.parametrize("name", [name for name in GUIDES if "pip install" in GUIDES[name]])
def test_a_guide_that_installs_packages(tmp_path, name):
    with contextlib.closing(Reader(tmp_path, fresh=True)) as reader:
        follow_guide(reader, GUIDES[name])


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
