import json
import os
import shlex
import shutil
import subprocess
import time

import pytest

from tests.support.durability import Gate, answer, failure
from tests.support.runtimes import DATA_PACKAGES, Index, publish_runtimes, with_data_runtime
from tests.support.server import BINARY, PATIENCE, clean_environment, eventually
from tests.support.services import block
from tests.support.waiting import signal

VERSION = "import tiny\nfinal_answer(tiny.VERSION)"


@pytest.fixture
def index():
    with Index() as service:
        service.add_wheel("tiny", "1.0")
        service.add_wheel("tiny", "2.0")
        yield service


@pytest.fixture
def runtime(tmp_path):
    """Runs `reprise runtime` with these recipes."""

    def run(*args, data=tmp_path / "data", env=None, **recipes):
        config = tmp_path / "recipes.json"
        config.write_text(json.dumps({"runtimes": recipes}))
        return subprocess.run(
            [BINARY, "runtime", *args, "--config", config, "--data", data],
            env=clean_environment(HOME=str(tmp_path), **env or {}),
            capture_output=True,
            text=True,
            timeout=PATIENCE,
            check=False,
        )

    return run


def recipe(index, *packages):
    return {"packages": packages, "index": index.url}


def built(done):
    """The digest that a build printed."""
    assert done.returncode == 0, done.stderr
    return done.stdout.split()[-1]


def pin(server, run):
    return server.events(run)[0]["data"]["runtime"]


def test_the_error_gives_the_command_and_the_server_finds_the_build(serve, index, model):
    server = serve(runtimes={"small": recipe(index, "tiny==1.0")})
    request = {"script": [VERSION], "agent": {"runtime": "small"}}
    refusal = server.post("/v1/runs", request, 400)
    assert refusal["code"] == "runtime_not_built"
    digest = built(server.cli(*shlex.split(refusal["detail"].split("run: reprise ")[1])))

    task = model.task(block("import scipy"), block(VERSION))
    run = server.run(task=task, agent={"runtime": "small"})
    assert answer(run) == "1.0"
    python = answer(server.script("import platform\nfinal_answer(platform.python_version())"))
    packages = {"tiny": "1.0"}
    assert pin(server, run) == dict(name="small", python=python, digest=digest, packages=packages)
    assert "these packages only: tiny 1.0." in model.conversations(task)[0][0]["content"]
    error = server.steps(run)[0]["error"]
    assert error["code"] == "missing_dependency"
    assert error["message"].endswith("No module named 'scipy' in the runtime \"small\"")
    assert failure(server.script(VERSION)) == "missing_dependency"

    for name, code in [("data", "runtime_not_built"), ("../names/small", "unknown_runtime")]:
        assert server.post("/v1/runs", request | {"agent": {"runtime": name}}, 400)["code"] == code


def test_runs_keep_their_tree(server, runtime, index, model):
    def build(version):
        small = recipe(index, f"tiny=={version}")
        return built(runtime("build", "small", data=server.data, small=small))

    def interrupt():
        gate = Gate.saying(block(VERSION))
        task = model.task(block("import tiny"), gate)
        run = server.submit(task=task, agent={"runtime": "small"})
        gate.wait()
        server.kill()
        gate.open()
        return run

    first = build("1.0")
    old = server.script(VERSION, runtime="small")
    quiet = server.script("import tiny\nfinal_answer(7)", runtime="small")
    waits = {"runtime": "small", "tools": ["wait_for_signal"]}
    waking, stranded = (server.script("wait_for_signal('go')\n" + VERSION, **waits) for _ in "12")
    interrupted = interrupt()
    second = build("2.0")
    server.start()
    assert answer(server.wait(signal(server, waking, "go"))) == "1.0"
    assert answer(server.wait(interrupted)) == "1.0"
    assert answer(server.script(VERSION, runtime="small")) == "2.0"
    assert server.replay(old)["replay"]["verdict"] == "identical"
    assert answer(server.fork(old)) == "1.0"
    assert answer(server.fork(old, agent={"runtime": "small"})) == "2.0"

    shutil.rmtree(server.data / "runtimes/trees" / first)
    stranded = server.wait(signal(server, stranded, "go"))
    assert failure(stranded) == "runtime_missing" and first in stranded["error"]["message"]
    assert answer(server.fork(stranded)) == "2.0"
    again = server.replay(quiet)
    assert (again["replay"]["verdict"], pin(server, again)["digest"]) == ("identical", second)
    assert server.replay(old)["replay"]["verdict"] == "diverged"
    assert answer(server.fork(old)) == "2.0"

    interrupted = interrupt()
    shutil.rmtree(server.data / "runtimes/trees" / second)
    server.start()
    lost = server.wait(interrupted)
    assert failure(lost) == "runtime_missing"
    assert second in lost["error"]["message"]
    replay = server.replay(old)["replay"]
    assert replay["verdict"] == "inconclusive"
    assert f'"small" with the digest {first}' in replay["reason"]


def test_a_build_runs_no_code_and_its_digest_follows_content(runtime, index, tmp_path):
    mark = f"import os; os.mkdir({str(tmp_path / 'ran')!r})\n"
    files = {"trap/__init__.py": mark, "trap.pth": mark, "sitecustomize.py": mark}
    index.add_wheel("trap", "1.0", files, requires=["tiny>=1", "absent; extra == 'more'"])
    small = recipe(index, "trap==1.0", "tiny==1.0")
    digest = built(runtime("build", "small", small=small))
    assert not (tmp_path / "ran").exists()
    tree = tmp_path / "data/runtimes/trees" / digest
    assert list(tree.glob("packages/trap/__pycache__/*.pyc"))
    assert not [path for path in tree.rglob("*") if path.is_file() and path.stat().st_mode & 0o222]

    index.requests.clear()
    assert built(runtime("build", "small", small=small)) == digest
    assert not index.requests
    env = {"PIP_INDEX_URL": index.url, "PIP_CONFIG_FILE": "/dev/null"}
    twin = {"packages": small["packages"]}
    assert built(runtime("build", "twin", env=env, data=tmp_path / "other", twin=twin)) == digest
    index.add_wheel("tiny", "1.0", {"tiny.py": "VERSION = 'other'\n"})
    assert built(runtime("build", "changed", changed=small)) != digest

    listed = json.loads(runtime("list", "--json", small=recipe(index, "tiny==2.0")).stdout)
    statuses = {name: entry["status"] for name, entry in listed.items()}
    assert statuses == {"data": "unbuilt", "small": "outdated", "changed": "built"}
    row = runtime("list", small=small).stdout.splitlines()[2].split()
    assert row[:2] + row[3:] == ["small", "built", digest[:12], "tiny==1.0", "trap==1.0"]


def test_only_wheels_and_only_from_the_index(runtime, index, tmp_path):
    index.files["source-1.0.tar.gz"] = b""
    index.add_wheel("needy", "1.0", requires=["tiny>=2", f"far @ {index.url}/source-1.0.tar.gz"])
    with Index() as other:
        other.add_wheel("source", "1.0")
        env = {"PIP_EXTRA_INDEX_URL": other.url}
        done = runtime("build", "small", env=env, small=recipe(index, "source==1.0"))
        assert done.returncode == 1
        assert "needs a wheel" in done.stderr
        assert not other.requests

    done = runtime("build", "small", small=recipe(index, "needy==1.0", "tiny==1.0"))
    assert done.returncode == 1
    assert done.stderr.endswith("\n  needy needs far\n  needy needs tiny>=2\n")
    assert not [request for request in index.requests if request.path.endswith(".tar.gz")]
    left = {path.name for path in (tmp_path / "data/runtimes").rglob("*")}
    assert left == {"lock", "names", "trees"}


def test_bad_recipes_are_refused(runtime, index, tmp_path):
    loose = ["tiny", "tiny>=1", "tiny==1.*", "tiny===1", "tiny==1.0; os_name=='posix'", "", 7]
    elsewhere = ["./tiny==1", f"tiny @ {index.url}/t.whl", "--pre", "-r==1", "tiny==1 --pre"]
    cases = [({"packages": [entry]}, "packages") for entry in [*loose, *elsewhere, "tiny[==1"]]
    cases += [
        ({"packages": None}, "packages"),
        ({"python": "python3"}, "python"),
        ({"index": f"file://{tmp_path}"}, "index"),
        ({"index": {"env": "UNSET"}}, "index"),
        ({"options": []}, "options"),
    ]
    for change, field in cases:
        done = runtime("build", "small", small=recipe(index) | change)
        assert (done.returncode, f"runtimes.small.{field}" in done.stderr) == (2, True), done.stderr
    assert "runtimes.../up: a name" in runtime("list", **{"../up": recipe(index)}).stderr
    assert "no recipe for 'small'" in runtime("build", "small").stderr
    assert not (tmp_path / "data").exists()
    assert "python3.999" in runtime("build", "s", s={"packages": [], "python": "3.999"}).stderr
    assert not index.requests


def test_a_runtime_is_read_only_and_complete(serve, backend, runtime, index):
    files = {"tiny.py": "VERSION = 1\n", "fractions.py": "raise SystemExit(9)\n"}
    index.add_wheel("tiny", "3.0", files | {"more.pth": "more\n", "more/inner.py": "X = 2\n"})
    server = serve(sandbox=backend)
    built(runtime("build", "default", data=server.data, default=recipe(index, "tiny==3.0")))
    publish_runtimes(server)
    code = """
import errno, fractions, inner, os, subprocess, sys, tiny
refusals = []
for attempt in (lambda: open("/opt/runtime/new", "w"), lambda: os.chmod(tiny.__file__, 0o666)):
    try:
        attempt()
    except OSError as error:
        refusals.append(errno.errorcode[error.errno])
child = subprocess.check_output([sys.executable, "-c", "import tiny; print(tiny.VERSION)"])
final_answer(refusals, inner.X, int(child), [p for p in sys.path if p.endswith("-packages")])
"""
    assert answer(server.script(code)) == [["EROFS", "EROFS"], 2, 1, []]


@pytest.mark.parametrize("preload", ["pandas", [1], [""], [".x"], ["a b"], ["x"] * 101])
def test_preload_is_a_list_of_modules(runtime, preload):
    done = runtime("list", small={"packages": [], "preload": preload})
    assert done.returncode != 0 and "runtimes.small.preload" in done.stderr


def test_a_runtime_in_use_has_a_warm_worker(server, runtime, index):
    def was_started_beforehand():
        now = time.clock_gettime(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK")
        code = "int(open('/proc/1/stat').read().rpartition(')')[2].split()[19])"
        return answer(server.script(code, runtime="empty")) < int(now)

    built(runtime("build", "empty", data=server.data, empty=recipe(index)))
    assert not was_started_beforehand()
    eventually(was_started_beforehand)


def test_a_sandbox_with_another_python_is_refused(server, runtime, index):
    built(runtime("build", "empty", data=server.data, empty=recipe(index)))
    path = server.data / "runtimes/names/empty/manifest.json"
    manifest = json.loads(path.read_text())
    path.unlink()
    path.write_text(json.dumps(manifest | {"python": "3.1.4"}))
    run = server.script("final_answer(1)", runtime="empty")
    assert failure(run) == "sandbox_unavailable"
    assert f"3.1.4, but the sandbox has Python {manifest['python']}" in run["error"]["message"]


def test_data_packages_repeat_themselves_within_small_limits(serve):
    server = with_data_runtime(serve())
    code = """
import hashlib, io, os, matplotlib.pyplot as plt, numpy as np, pandas as pd
from matplotlib.font_manager import fontManager
square = np.random.default_rng().random((300, 300))
plt.plot((square @ square)[0])
image = io.BytesIO()
plt.savefig(image, format="svg")
final_answer(
    drawn=[square[0, 0], np.random.rand(), pd.Series(range(10**6)).sample(1).item()],
    now=str(pd.Timestamp.now()),
    image=hashlib.sha256(image.getvalue()).hexdigest(),
    fonts={font.fname[:13] for font in fontManager.ttflist},
    litter=os.listdir(),
)
"""
    run = server.script(code, runtime="data", policy={"max_processes": 4, "memory_mb": 256})
    result = answer(run)
    assert (result["fonts"], result["litter"]) == (["/opt/runtime/"], [])
    assert server.steps(run)[0]["stderr"] == ""
    installed = {f"{name}=={version}" for name, version in pin(server, run)["packages"].items()}
    assert installed >= set(DATA_PACKAGES)
    assert server.replay(run)["replay"]["verdict"] == "identical"
    draw = "import numpy\nfinal_answer(numpy.random.default_rng().random())"
    assert answer(server.script(draw, runtime="data")) != result["drawn"][0]
