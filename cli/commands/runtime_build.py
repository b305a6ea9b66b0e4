"""Builds one runtime, in the layout of server/sandbox/runtime.h. `reprise runtime build` runs this
under the runtime's interpreter, with the order as JSON on standard input.

Nothing here imports, or lets pip run, a package's code."""

from __future__ import annotations

import compileall
import fcntl
import hashlib
import importlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import py_compile
import re
import shutil
import subprocess
import sys
import warnings
from pathlib import Path
from typing import Any

OLDEST_PYTHON = (3, 10)
OTHER_SOURCES = ("PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS", "PIP_NO_INDEX")
# Half of numpy and pandas is their own tests, which still work uncompiled.
NOT_COMPILED = "tests"


class BuildError(Exception):
    pass


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def install(requirements: list[str], index: str | None, target: Path) -> None:
    """Without --no-deps, a wheel could name a dependency by URL, and pip would fetch and run it."""
    if not importlib.util.find_spec("pip"):
        raise BuildError(
            f"{sys.executable} has no pip; on Debian or Ubuntu, run: "
            "sudo apt-get install python3-pip"
        )
    env = os.environ | {"PIP_USER": "0", "PIP_REQUIRE_VIRTUALENV": "0"}
    env["PIP_ROOT_USER_ACTION"] = "ignore"
    if index:
        env = {name: value for name, value in env.items() if name not in OTHER_SOURCES}
        env |= {"PIP_INDEX_URL": index, "PIP_CONFIG_FILE": os.devnull}
    command = [sys.executable, "-I", "-m", "pip", "install", "--target", str(target)]
    command += ["--only-binary", ":all:", "--no-deps", "--no-compile", "--no-input"]
    command += ["--disable-pip-version-check", "--no-warn-script-location", "--", *requirements]
    if subprocess.run(command, env=env, cwd=target, stdout=sys.stderr, check=False).returncode:
        raise BuildError(
            f"pip failed. Each package needs a wheel for Python {platform.python_version()} "
            "on this kind of machine; source packages are never built"
        )


def installed(requirements: list[str], target: Path) -> dict[str, str]:
    """Every package's version, once it is sure that none lacks a dependency."""
    parse = importlib.import_module("pip._vendor.packaging.requirements").Requirement
    found = {
        canonical(package.metadata["Name"]): package
        for package in importlib.metadata.distributions(path=[str(target)])
    }
    pending = [parse(text) for text in requirements]
    seen = set()
    faults = set()
    while pending:
        wanted = pending.pop()
        name = canonical(wanted.name)
        for extra in {"", *wanted.extras}:
            if (name, extra) in seen:
                continue
            seen.add((name, extra))
            for need in map(parse, found[name].requires or []):
                if need.marker and not need.marker.evaluate({"extra": extra}):
                    continue
                package = found.get(canonical(need.name))
                if package and need.specifier.contains(package.version, prereleases=True):
                    pending.append(need)
                else:
                    faults.add(f"\n  {name} needs {need.name}{need.specifier}")
    if faults:
        raise BuildError(
            '"packages" must pin every dependency too, as `pip freeze` does:'
            + "".join(sorted(faults))
        )
    return {name: found[name].version for name in sorted(found)}


def digest_of(manifest: dict[str, Any], packages: Path) -> str:
    """Covers the manifest, and each file's path, content and whether it is a program."""
    whole = hashlib.sha256(json.dumps(manifest, sort_keys=True).encode())
    for path in sorted(packages.rglob("*")):
        if path.is_file():
            content = hashlib.sha256(path.read_bytes()).hexdigest()
            entry = [str(path.relative_to(packages)), is_program(path), content]
            whole.update(json.dumps(entry).encode())
    return whole.hexdigest()


def is_program(path: Path) -> bool:
    return bool(path.stat().st_mode & 0o100)


def compile_modules(packages: Path, mount: str) -> None:
    """A module that does not compile is left to fail if it is ever imported."""
    warnings.simplefilter("ignore")
    compileall.compile_dir(
        packages,
        ddir=mount,
        rx=re.compile(f"^{re.escape(str(packages))}/.*/{NOT_COMPILED}/"),
        force=True,
        quiet=2,
        workers=0,
        invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH,
    )


def seal(tree: Path) -> None:
    """Directories stay writable by their owner, so that a tree can be deleted."""
    for path in tree.rglob("*"):
        path.chmod(0o755 if path.is_dir() else 0o555 if is_program(path) else 0o444)


def flush(path: Path) -> None:
    subprocess.run(["sync", "-f", str(path)], check=True)


def read_manifest(tree: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((tree / "manifest.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def make_tree(order: dict[str, Any], manifest: dict[str, Any], staging: Path, trees: Path) -> str:
    packages = staging / "packages"
    packages.mkdir(parents=True)
    manifest = manifest | {"packages": {}}
    if manifest["requirements"]:
        install(manifest["requirements"], order["index"], packages)
        manifest["packages"] = installed(manifest["requirements"], packages)
    digest = manifest["digest"] = digest_of(manifest, packages)
    if read_manifest(trees / digest) != manifest:
        compile_modules(packages, order["mount"])
        (staging / "manifest.json").write_text(json.dumps(manifest, indent=2) + "\n")
        seal(staging)
        flush(staging)
        shutil.rmtree(trees / digest, ignore_errors=True)  # One whose manifest is damaged.
        staging.rename(trees / digest)
    return digest


def build(order: dict[str, Any], root: Path) -> str:
    """Call with the lock held."""
    link, staging = root / "names" / order["name"], root / "building"
    manifest = {
        "python": platform.python_version(),
        "interpreter": os.path.realpath(getattr(sys, "_base_executable", sys.executable)),
        "requirements": sorted(set(order["packages"])),
    }
    current = read_manifest(link)
    if all(current.get(key) == value for key, value in manifest.items()):
        return f"is up to date: {current['digest']}"
    shutil.rmtree(staging, ignore_errors=True)
    try:
        digest = make_tree(order, manifest, staging, root / "trees")
        staging.mkdir(exist_ok=True)
        (staging / "link").symlink_to(f"../trees/{digest}")
        (staging / "link").rename(link)
        flush(root)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return f"is built: {digest}"


def main() -> None:
    order = json.loads(sys.stdin.buffer.read().decode())
    root = Path(order["data"]).resolve() / "runtimes"
    os.umask(0o022)
    try:
        if sys.version_info < OLDEST_PYTHON:
            raise BuildError(f"it needs Python 3.10 or later, not {platform.python_version()}")
        for folder in ("names", "trees"):
            (root / folder).mkdir(parents=True, exist_ok=True)
        with (root / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            print(f"The runtime {order['name']} {build(order, root)}")
    except (BuildError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"reprise: cannot build the runtime {order['name']}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
