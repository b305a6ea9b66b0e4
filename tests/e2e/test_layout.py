"""The source keeps to the layout of docs/contributing/architecture.md."""

import re
from collections import Counter
from pathlib import PurePath

import pytest

from tests.support.server import ROOT

# A file may include from its own folder, and from those after it.
ORDER = """
    cli
    server/service
    server
    api web
    server/http
    server/archive server/notify
    server/jobs
    server/runner
    server/cluster
    server/views
    server/request
    server/model server/tools server/egress server/sandbox
    storage base/io
    server/machine
    server/journal
    server/agent server/policy
    server/schema base
""".split()  # noqa: SIM905
NO_IO = ORDER[ORDER.index("server/machine") :]
IO_LIBRARIES = re.compile(r"<(event2/|curl/|sqlite3)")
SOURCES = [
    path.relative_to(ROOT)
    for top in ("api", "base", "cli", "packaging", "scripts", "server", "storage", "web")
    for path in (ROOT / top).rglob("*")
    if path.suffix in (".c", ".h", ".py")
]


def library(path):
    """A new folder under server/ must take a place in ORDER, and not pass for the top."""
    parts = PurePath(path).parts
    two = "/".join(parts[:2])
    return two if two in ORDER or (parts[0] == "server" and len(parts) > 2) else parts[0]


def faults(path, text):
    own = library(path)
    for included in re.findall(r'^\s*#\s*include\s+([<"].+?[>"])', text, re.MULTILINE):
        if included.startswith('"'):
            allowed = library(included.strip('"')) in ORDER[ORDER.index(own) :]
        elif "sqlite3" in included:
            allowed = own == "storage"
        else:
            allowed = own not in NO_IO or not IO_LIBRARIES.match(included)
        if not allowed:
            yield f"{path} includes {included}"


def test_no_include_points_up():
    c_files = [path for path in SOURCES if path.suffix != ".py"]
    assert len(c_files) > 300
    assert [fault for path in c_files for fault in faults(path, (ROOT / path).read_text())] == []


@pytest.mark.parametrize(
    ("path", "included"),
    [
        ("server/machine/steps.c", '"server/runner/runner.h"'),
        ("server/sandbox/docker/api.c", '"server/tools/tools.h"'),
        ("server/runner/driver.c", '"server/config.h"'),
        ("base/json/json.c", '"base/io/offload.h"'),
        ("base/buf.c", '"../cli/args.h"'),
        ("server/policy/hosts.c", "<curl/curl.h>"),
        ("server/views/view.c", "<sqlite3.h>"),
    ],
)
def test_an_include_that_points_up_is_found(path, included):
    assert list(faults(path, f"#include {included}\n")) == [f"{path} includes {included}"]


def test_no_folder_has_more_than_30_source_files():
    counts = Counter(str(path.parent) for path in SOURCES)
    assert {folder: count for folder, count in counts.items() if count > 30} == {}
