"""Puts `python` and `pip` on the path. Debian has only `python3`, and the root is read-only."""

from __future__ import annotations

import marshal
import posix
import sys
from _thread import allocate_lock

from ..patching import when_imported, wrap
from ..steps import grants

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FOLDER = "/dev/shm/.commands"  # Which is not among the files that a checkpoint saves.

making = allocate_lock()


def pip() -> None:
    """Runs as a program of its own, so it can use nothing outside itself."""
    import re
    import sys
    from importlib import metadata

    def canonical(name: str) -> str:
        return re.sub(r"[-_.]+", "-", name).lower()

    def is_met(requirement: str) -> bool:
        name, _, version = requirement.partition("==")
        found = versions.get(canonical(re.split(r"[\[<>~!=]", name)[0]))
        return found is not None and f"{found}.".startswith(
            version.rstrip("*.") + "." * bool(version)
        )

    versions = {canonical(d.metadata["Name"]): d.version for d in metadata.distributions()}
    action, *wanted = [word for word in sys.argv[1:] if not word.startswith("-")] or [""]
    missing = [requirement for requirement in wanted if not is_met(requirement)]
    if action in ("list", "freeze"):
        print(*(f"{name}=={versions[name]}" for name in sorted(versions)), sep="\n")
    elif action == "show" and wanted and not missing:
        for name in wanted:
            print(f"Name: {name}\nVersion: {versions.get(canonical(name))}")
    elif action == "install" and wanted and not missing:
        print("Requirement already satisfied:", ", ".join(wanted))
    else:
        sys.exit(
            (f"Not installed: {', '.join(missing)}. " if missing else "")
            + "Nothing can be installed during a run; `pip list` shows what is there. To get more, "
            'the operator adds the package to "runtimes" in the configuration, runs '
            '`reprise runtime build NAME`, and gives the agent "runtime": "NAME".'
        )


def write(name: str, text: str) -> None:
    fd = posix.open(f"{FOLDER}/{name}", posix.O_WRONLY | posix.O_CREAT, 0o555)
    try:
        posix.write(fd, text.encode())
    finally:
        posix.close(fd)


def with_folder(variable: bytes) -> str:
    others = posix.environ.get(variable, b"").decode(errors="replace")
    return f"{FOLDER}:{others}" if others else FOLDER


def make_folder() -> None:
    # As a module, it answers `python -m pip` too.
    program = f"#!{sys.executable}\nimport marshal\nif __name__ == '__main__':\n"
    with making:
        try:
            posix.mkdir(FOLDER)
            write("pip.py", f"{program}    exec(marshal.loads({marshal.dumps(pip.__code__)!r}))\n")
            for name in ("python", "python3"):
                posix.symlink(sys.executable, f"{FOLDER}/{name}")
            for name in ("pip", "pip3"):
                posix.symlink("pip.py", f"{FOLDER}/{name}")
        except OSError:
            return  # It is there already, or the code has filled the directory.


def make_before(owner: Any, name: str) -> None:
    @wrap(owner, name)
    def with_commands(plain: Any, *args: Any, **options: Any) -> Any:
        make_folder()
        return plain(*args, **options)


def install() -> None:
    """The folder is made only when code looks for a program. Until then /dev/shm is empty."""
    grants.set_environment({"PATH": with_folder(b"PATH"), "PYTHONPATH": with_folder(b"PYTHONPATH")})
    for name in ("system", "posix_spawnp", "get_exec_path"):
        make_before(sys.modules["os"], name)
        getattr(sys.modules["os"], name).__module__ = "os"  # So that it pickles by name.
    when_imported("shutil", lambda module: make_before(module, "which"))
    when_imported("subprocess", lambda module: make_before(module.Popen, "_execute_child"))
