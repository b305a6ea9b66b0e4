"""Real OpenAPI documents, taken from packages, load quickly and leave the prompt short."""

import json
import os
import re
import subprocess
import sys
import tarfile
import time
import zipfile
from pathlib import Path

import pytest

from tests.support.calling import final
from tests.support.server import ROOT, Server
from tests.support.services import Model, Recorder, block

DOWNLOADS = Path(os.environ.get("REPRISE_DOWNLOADS", ROOT / "build/apis"))
PIP = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--disable-pip-version-check"]


def package(pattern, command):
    DOWNLOADS.mkdir(parents=True, exist_ok=True)
    if not any(DOWNLOADS.glob(pattern)):
        subprocess.run(command, cwd=DOWNLOADS, check=True)
    return next(DOWNLOADS.glob(pattern))


def airflow():
    with zipfile.ZipFile(package("apache_*.whl", [*PIP, "apache-airflow-core==3.0.2"])) as wheel:
        return wheel.read("airflow/api_fastapi/core_api/openapi/v1-rest-api-generated.yaml")


def ceph():
    deb = package("ceph-*.deb", ["apt-get", "download", "-qq", "ceph-mgr-dashboard"])
    unpack = ["dpkg-deb", "--fsys-tarfile", deb]
    with (
        subprocess.Popen(unpack, stdout=subprocess.PIPE) as process,
        tarfile.open(fileobj=process.stdout, mode="r|") as files,
    ):
        return [
            files.extractfile(f).read() for f in files if f.name.endswith("/openapi.yaml")
        ].pop()


def datadog():
    name = "datadog-api-client"
    source = package("datadog_*.tar.gz", [*PIP, "--no-binary", name, f"{name}==2.40.0"])
    with tarfile.open(source) as files:
        path = "datadog_api_client-2.40.0/.generator/schemas/v2/openapi.yaml"
        return files.extractfile(path).read()


@pytest.mark.parametrize(
    ("fetch", "fewest", "query", "call", "request_line"),
    [
        (airflow, 90, "get a pool", "get_pool(pool_name='a b')", "GET /api/v2/pools/a%20b"),
        (ceph, 150, "delete pool", "delete_api_pool_by_pool_name('p')", "DELETE /api/pool/p"),
        (
            datadog,
            501,
            "list users",
            "ListUsers(page_size=5)",
            "GET /api/v2/users?page%5Bsize%5D=5",
        ),
    ],
    ids=["airflow", "ceph", "datadog"],
)
def test_a_public_document(tmp_path, fetch, fewest, query, call, request_line):
    document = fetch()
    (tmp_path / "api.yaml").write_bytes(document)
    operations = len(re.findall(rb"(?m)^    (?:get|put|post|delete|patch|head):\s*$", document))
    name = call.partition("(")[0]
    with Model() as model, Recorder() as service:
        entry = {"type": "openapi", "spec": str(tmp_path / "api.yaml"), "base_url": service.url}
        server = Server(tmp_path, {"models": {"default": model.config()}, "tools": {"api": entry}})
        began = time.monotonic()
        server.start()
        elapsed = time.monotonic() - began
        # Time on the processor, so that a busy machine does not fail the test.
        ticks = Path(f"/proc/{server.process.pid}/stat").read_text().split()[13:15]
        seconds = sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
        try:
            added = {}
            for style, reply in (("code", block("final_answer(1)")), ("tool_calling", final(1))):
                sizes = []
                for tools in ([], ["api"]):
                    run = server.run(task=model.task(reply), agent={"tools": tools, "style": style})
                    assert run["status"] == "succeeded"
                    sizes.append(len(model.requests[-1].body))
                added[style] = sizes[1] - sizes[0]
            run = server.script(f"{call}\nfinal_answer(search_tools({query!r}, 3))", tools=["api"])
            pinned = len(json.dumps(server.events(run)[0], separators=(",", ":")))
        finally:
            server.stop()
    offered = int(re.search(r"offers (\d+) of", server.log)[1])
    print(
        f"\n{fetch.__name__}: {len(document)} bytes, {offered} of {operations} operations, started "
        f"in {elapsed:.2f} s ({seconds:.2f} s of CPU), bytes added to the prompt {added}, "
        f"first event {pinned} bytes"
    )
    print(*re.findall(r"tools\.api: (.* is left out[^\"]*)", server.log), sep="\n")
    assert operations >= fewest
    assert 0.95 * operations <= offered <= operations
    assert seconds < 2
    assert max(added.values()) < 3000  # No token is shorter than a byte.
    assert f"{name}(" in run["answer"]
    assert [f"{r.method} {r.path}" for r in service.requests] == [request_line]
