"""Takes a checkpoint, or only the digests of one, in a child."""

from __future__ import annotations

import marshal
import sys

from .. import session
from . import child, files, handles, process, variables
from .parts import Writer, sha256
from .survey import Survey

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Addresses = dict[int, tuple[str, int]]

UNLIMITED = 1 << 60


def run(job: Any, memory_mb: int) -> Any:
    sha256()  # Loads its library once, and not in each child.
    handles.note_threads()
    return child.run(job, memory_mb)


def save(manifest: dict[str, Any], state: dict[str, Any], writer: Writer, memory_mb: int) -> str:
    """The members of the `checkpoint` frame."""

    def job(send: child.Send) -> str:
        writer.send = send
        survey = Survey.of(state | variables.gather_rest(), writer)
        unsaved_files: list[str] = []
        manifest.update(
            order=list(survey.state),
            saved=survey.saved,
            unsaved=survey.unsaved,
            own_modules=list(survey.own_modules),
            submodules=submodules(survey.state),
            has_shim="_reprise.tools.tool_shim" in sys.modules,
            sources={name: writer.put(encoded_source(name)) for name in sorted(survey.sources)},
            files=files.save(writer, unsaved_files),
            unsaved_files=unsaved_files,
        )
        complete = not (survey.unsaved or unsaved_files or manifest["running"])
        return writer.finish(marshal.dumps(manifest), complete)

    return str(run(job, memory_mb))


def submodules(state: dict[str, Any]) -> list[str]:
    """Of the packages that the code's own modules hold, whose import statements are not known."""
    held = (variables.module_name(value) for key, value in state.items() if ":" in key)
    prefixes = tuple(f"{name}." for name in held if name)
    return [name for name in sys.modules if name.startswith(prefixes)] if prefixes else []


def encoded_source(filename: str) -> bytes:
    return session.sources[filename].encode("utf-8", "surrogatepass")


def compare(wanted: set[tuple[str, int]], memory_mb: int) -> tuple[dict[str, bytes], Addresses]:
    """The digest of each value as it is now, and where the `wanted` objects inside them are. Both
    are empty if they cannot be had."""
    state = variables.gather()

    def job(_: child.Send) -> Any:
        survey = Survey.of(state | variables.gather_rest(), Writer(UNLIMITED))
        digests = {key: entry["digest"] for key, entry in (survey.saved | survey.unsaved).items()}
        names = ((address, (saver.key, n)) for address, (saver, n) in survey.owners.items())
        return digests, {address: name for address, name in names if name in wanted}

    try:
        digests, addresses = run(job, memory_mb)
    except (child.Failed, OSError):
        return {}, {}
    finally:
        process.reap()
    return digests, addresses
