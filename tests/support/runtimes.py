"""Runtimes for tests: real ones that are built once and cached, and an index of tiny wheels."""

import functools
import io
import json
import os
import subprocess
import tempfile
import zipfile
import zlib
from pathlib import Path

from tests.support import cluster
from tests.support.server import BINARY, ROOT
from tests.support.services import Service

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "reprise" / "tests"
DATA_PACKAGES = json.loads((ROOT / "server/sandbox/recipes/data.json").read_text())
HTTP_PACKAGES = [
    *("requests==2.32.5", "certifi==2025.10.5", "idna==3.11"),
    *("urllib3==2.5.0", "httpx==0.28.1", "httpcore==1.0.9", "h11==0.16.0", "anyio==4.11.0"),
    *("sniffio==1.3.1", "exceptiongroup==1.3.0"),
]
SDK_PACKAGES = [
    *("stripe==17.2.0", "boto3==1.45.9", "botocore==1.45.9", "s3transfer==0.19.5"),
    *("jmespath==1.1.0", "python-dateutil==4.0.0", "tzdata==2026.6", "openai==3.76.1"),
    *("httpx2==2.18.4", "httpcore2==2.18.4", "truststore==0.10.5", "jiter==0.21.0"),
    *("pydantic==2.14.4", "pydantic-core==2.50.5", "annotated-types==0.8.0"),
    *("typing-inspection==0.4.5", "typing-extensions==4.16.0", "anyio==4.16.0", "sniffio==1.3.1"),
    *("requests==2.32.5", "certifi==2025.10.5", "charset-normalizer==3.4.4", "idna==3.22"),
    *("urllib3==2.5.0", "httpx==0.28.1", "httpcore==1.0.9", "h11==0.16.0"),
]
PACKAGES = {"data": DATA_PACKAGES + HTTP_PACKAGES, "sdks": SDK_PACKAGES}


@functools.cache
def cached_runtime(name):
    """Builds take turns, and one that finds the runtime up to date does nothing."""
    # Apart, so that a server sees only the one, and checkouts with other pins do not replace it.
    cache = CACHE / f"{name}-{zlib.crc32(json.dumps(PACKAGES[name]).encode()):08x}"
    with tempfile.NamedTemporaryFile("w") as config:
        json.dump({"runtimes": {name: {"packages": PACKAGES[name]}}}, config)
        config.flush()
        command = [BINARY, "runtime", "build", name, "--config", config.name, "--data", cache]
        subprocess.run(command, check=True, timeout=900)
    return cache / "runtimes"


def with_runtime(server, name):
    (server.data / "runtimes").symlink_to(cached_runtime(name))
    publish_runtimes(server)
    return server


def with_data_runtime(server):
    """Gives a server the runtime `data`: the shipped packages, requests and httpx."""
    return with_runtime(server, "data")


def publish_runtimes(server):
    """On Kubernetes, it is the operator who makes a runtime's image."""
    if server.config.get("sandbox", {}).get("backend") == "kubernetes":
        for name in (server.data / "runtimes/names").iterdir():
            cluster.publish_runtime(name.resolve())


class Index(Service):
    """A package index, by PEP 503."""

    def __init__(self):
        super().__init__()
        self.files = {}

    def add_wheel(self, name, version, files=None, requires=()):
        """By default the wheel has a module of its name, which has `VERSION`."""
        info = f"{name}-{version}.dist-info"
        metadata = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"]
        members = (files or {f"{name}.py": f"VERSION = {version!r}\n"}) | {
            f"{info}/METADATA": "".join(metadata + [f"Requires-Dist: {r}\n" for r in requires]),
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            f"{info}/RECORD": "",
        }
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w") as wheel:
            for path, text in members.items():
                wheel.writestr(path, text)
        self.files[f"{name}-{version}-py3-none-any.whl"] = content.getvalue()

    def answer(self, exchange):
        name = exchange.path.strip("/")
        if name in self.files:
            exchange.respond(self.files[name], headers={"Content-Type": "application/zip"})
            return
        links = [f'<a href="/{f}">{f}</a>' for f in self.files if f.startswith(f"{name}-")]
        exchange.respond("".join(links).encode(), headers={"Content-Type": "text/html"})
