"""The manual holds together: its links, its index, its size and its lists."""

import re
import runpy

import pytest

from tests.support.server import BINARY, ROOT

DOCS = ROOT / "docs"
FOLDERS = ".ci api base cli cmake docker docs examples packaging scripts server storage tests web"
FILES = [
    path
    for path in (*ROOT.iterdir(), *(p for top in FOLDERS.split() for p in (ROOT / top).rglob("*")))
    if path.is_file() and path.suffix not in (".pyc", ".png", ".gz")
]
PAGES = [path for path in FILES if path.suffix == ".md"]
FENCED = re.compile(r"(?ms)^ *```.*?^ *```")


def anchors(page):
    """As GitHub makes them of headings."""
    headings = re.findall(r"(?m)^#+ (.*)", FENCED.sub("", page.read_text()))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(text):
    """Those within the project."""
    prose = re.sub(r"`[^`\n]+`", "", FENCED.sub("", text))
    return [link for link in re.findall(r"\]\(([^()]+)\)", prose) if "://" not in link]


def leads_somewhere(link, origin):
    path, _, anchor = link.partition("#")
    target = origin.parent / path if path else origin
    return target.exists() and (not anchor or anchor in anchors(target))


def test_every_link_leads_somewhere():
    found = [(page, link) for page in PAGES for link in links(page.read_text())]
    assert len(found) > 500
    assert [f"{page}: {link}" for page, link in found if not leads_somewhere(link, page)] == []


@pytest.mark.parametrize("link", ["absent.md", "#absent", "README.md#absent", "docs/absent.png"])
def test_a_broken_link_is_found(link):
    assert not leads_somewhere(*links(f"See [`this`]({link})."), ROOT / "README.md")


def test_every_page_that_the_source_names_exists():
    named = re.compile(r"(?<![\w/])docs/[\w/-]+\.md(?:#[\w-]+)?")
    found = [(path, n) for path in FILES for n in named.findall(path.read_text(errors="replace"))]
    assert len(found) > 50
    assert [f"{path}: {n}" for path, n in found if not leads_somewhere(n, ROOT / "README.md")] == []


def test_every_error_of_a_request_is_listed():
    kinds = "INVALID|UNAUTHORIZED|FORBIDDEN|NOT_FOUND|METHOD|CONFLICT|TOO_LARGE|UNPROCESSABLE|RATE"
    made = re.compile(rf'(?:\bERR_(?:{kinds}|UNAVAILABLE),|error_field\([^,()]+,)\s*"([a-z_]+)"')
    served = [ROOT / top for top in ("api", "server", "storage", "web")]
    sources = [path for top in served for path in top.rglob("*.c")]
    codes = {code for path in sources for code in made.findall(path.read_text())}
    assert len(codes) > 50
    listed = (ROOT / "docs/reference/api/errors.md").read_text() + (
        ROOT / "docs/reference/tools/egress.md"
    ).read_text()
    never_sent = {"data_foreign", "data_locked", "data_too_new", "invalid_address", "not_forked"}
    never_sent |= {"data_damaged", "wrong_secret"}
    assert codes - never_sent - set(re.findall(r"`(\w+)`", listed)) == set()


def test_the_index_lists_every_page():
    index = DOCS / "README.md"
    listed = {DOCS / link.partition("#")[0] for link in links(index.read_text())}
    assert set(DOCS.rglob("*.md")) - listed == {index}


def test_the_pages_that_teach_are_short():
    pages = [DOCS / "tutorial.md", *DOCS.glob("guides/*.md"), *DOCS.glob("concepts/*.md")]
    assert len(pages) > 10
    assert sum(len(page.read_text().split()) for page in pages) < 9000


def test_the_lists_of_routes_and_commands_are_current():
    made = runpy.run_path(str(ROOT / "scripts/make_reference.py"))["pages"](str(BINARY))
    stale = [page.name for page, text in made.items() if page.read_text() != text]
    assert not stale, "run python3 scripts/make_reference.py build/reprise"


def test_every_page_is_in_a_folder():
    assert {page.name for page in DOCS.glob("*.md")} == {"README.md", "tutorial.md"}
