"""Gives up the step process's right to change /inputs. No agent code has run yet."""

from __future__ import annotations

import posix
import sys

from . import patching

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

ROOT = b"/inputs"

# System calls, which have these numbers on every supported architecture.
CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446
QUERY_VERSION = PATH_BENEATH = 1
PR_SET_NO_NEW_PRIVS, PR_SET_SECCOMP, SECCOMP_MODE_FILTER = 38, 22, 2
# Every right to change files that Landlock's versions 1, 2 and 3 know. Only 3 covers truncation.
WRITE_RIGHTS = (0x1FF2, 0x3FF2, 0x7FF2)

# By machine: the number of truncate(), and those of the calls that open a file, each with the
# position of its flags. The sandbox's own filter has already shut out every other ABI.
TRUNCATING_CALLS = {"x86_64": (76, {2: 1, 257: 2}), "aarch64": (45, {56: 2})}
OPENAT2 = 437  # A filter cannot see its flags.
LOAD, AND, IF_EQUAL, RETURN = 0x20, 0x54, 0x15, 0x06
ALLOW, FAIL_EACCES, FAIL_ENOSYS = 0x7FFF0000, 0x50000 | 13, 0x50000 | 38


def call(name: str, *arguments: int | bytes | None) -> int:
    # `ctypes` itself would load much of the library before the worker has patched it.
    native: Any = __import__("_ctypes")
    return int(native.call_function(native.dlsym(native.dlopen(None), name), arguments))


def truncation_filter(truncate: int, opens: dict[int, int]) -> list[tuple[int, int, int, int]]:
    """Seccomp instructions: the operation, how many to skip if true and if false, the operand."""
    program = [(LOAD, 0, 0, 0)]
    for number, verdict in ((truncate, FAIL_EACCES), (OPENAT2, FAIL_ENOSYS)):
        program += [(IF_EQUAL, 0, 1, number), (RETURN, 0, 0, verdict)]
    for number, position in opens.items():
        program += [
            (IF_EQUAL, 0, 6, number),
            (LOAD, 0, 0, 16 + 8 * position),
            (AND, 0, 0, posix.O_TRUNC | posix.O_ACCMODE),
            (IF_EQUAL, 1, 0, posix.O_TRUNC | posix.O_RDONLY),
            (IF_EQUAL, 0, 1, posix.O_TRUNC | posix.O_ACCMODE),  # Neither reading nor writing.
            (RETURN, 0, 0, FAIL_EACCES),
            (RETURN, 0, 0, ALLOW),
        ]
    return [*program, (RETURN, 0, 0, ALLOW)]


def truncate_through_descriptor(path: Any, length: int) -> None:
    if isinstance(path, int):
        posix.ftruncate(path, length)
        return
    fd = posix.open(path, posix.O_WRONLY | posix.O_NONBLOCK)
    try:
        posix.ftruncate(fd, length)
    finally:
        posix.close(fd)


def guard_truncation() -> bool:
    """Lets a file be truncated only by opening it for writing, which Landlock does govern."""
    calls = TRUNCATING_CALLS.get(posix.uname().machine)
    if not calls:
        return False
    words = (op | yes << 16 | no << 24 | k << 32 for op, yes, no, k in truncation_filter(*calls))
    array = __import__("array").array
    program = array("Q", words)
    header = array("Q", (len(program), program.buffer_info()[0])).tobytes()
    if call("prctl", PR_SET_SECCOMP, SECCOMP_MODE_FILTER, header, 0, 0) != 0:
        return False
    for name in sys.modules.keys() & {"posix", "os"}:
        patching.replace(sys.modules[name], "truncate", truncate_through_descriptor)
    return True


def restrict(oldest_version: int = 1, newest_version: int = len(WRITE_RIGHTS)) -> bool:
    """Leaves this process and its children able to write anywhere that they could but /inputs."""
    version = min(call("syscall", CREATE_RULESET, None, 0, QUERY_VERSION), newest_version)
    if version < oldest_version:
        return False
    rights = WRITE_RIGHTS[version - 1].to_bytes(8, sys.byteorder)
    ruleset = call("syscall", CREATE_RULESET, rights, len(rights), 0)
    if ruleset < 0:
        return False
    for entry in posix.scandir(b"/"):
        if entry.path != ROOT and entry.is_dir(follow_symlinks=False):
            fd = posix.open(entry.path, posix.O_PATH)
            rule = rights + fd.to_bytes(4, sys.byteorder)
            call("syscall", ADD_RULE, ruleset, PATH_BENEATH, rule, 0)
            posix.close(fd)
    call("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    restricted = call("syscall", RESTRICT_SELF, ruleset, 0) == 0
    posix.close(ruleset)
    return restricted and (version == len(WRITE_RIGHTS) or guard_truncation())


def protection(oldest_version: int = 1) -> str:
    try:
        return "landlock" if restrict(oldest_version) else "none"
    except (ImportError, AttributeError, OSError):
        return "none"
