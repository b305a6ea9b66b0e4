"""Loads a checkpoint: into a new sandbox, or over steps that have run again, to correct them."""

from __future__ import annotations

import gc
import io
import posix
import sys
from _thread import get_ident

from .. import session, streams
from ..supervisor import RESTORED
from . import failure, files, history, loading, process, saving, sets, variables
from .parts import Reader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container
    from typing import Any

MAX_SEARCHED = 200_000
TOOLS = ":the state of Python tools"


class Outcome:
    """What the last checkpoint that was loaded could not bring back."""

    def __init__(self, step: int = 0) -> None:
        self.step = step
        self.lost: list[str] = []  # Keys, as in `variables`.
        self.changed: list[str] = []
        self.opaque: list[str] = []  # Made again, with a state that cannot be compared.
        self.corrected: set[str] = set()
        self.lost_files: list[str] = []
        self.changed_files: list[str] = []


outcome = Outcome()


def make_modules(manifest: dict[str, Any]) -> None:
    """The code's own come back empty, and are filled like the steps' namespace."""
    own = manifest.get("own_modules", ())
    if manifest.get("has_shim"):
        loading.import_module("_reprise.tools.tool_shim").install()
    for name in own:
        sys.modules.setdefault(name, type(sys)(name))
    for name in own:
        parent, _, last = name.rpartition(".")
        if parent:
            setattr(loading.import_module(parent), last, sys.modules[name])
    for name in (*history.imports, *manifest.get("submodules", ())):
        try:
            loading.import_module(name)
        except Exception:
            continue  # Whatever needs it will be named as lost.


def find_inside(addresses: saving.Addresses, same: set[str]) -> dict[tuple[str, int], Any]:
    """The objects at those addresses, as far as the values that hold them lead to them."""
    found: dict[tuple[str, int], Any] = {}
    fixtures = loading.fixture_names() | loading.namespace_names()
    for key in same & {key for key, _ in addresses.values() if not key.startswith(":")}:
        left = {address for address, name in addresses.items() if name[0] == key}
        level, seen = [variables.get(key)], set(fixtures)
        while level and left and len(seen) < MAX_SEARCHED:
            new = {id(item): item for item in gc.get_referents(*level) if id(item) not in seen}
            found |= {addresses[address]: new[address] for address in left & new.keys()}
            left -= new.keys()
            seen.update(new)
            level = list(new.values())
    return found


def stale_keys(saved: dict[str, Any], differing: set[str], found: Container[Any]) -> set[str]:
    """The values to load. One that came out the same stays: what was made again may hold it."""
    stale = set(differing)
    count = -1
    while count != len(stale):
        count = len(stale)
        for key, entry in saved.items():
            for owner, number in entry["needs"]:
                if owner in stale:
                    stale.add(key)
                elif key in stale and (number or owner[0] == ":") and (owner, number) not in found:
                    stale.add(owner)  # Only loading it gives that object.
    return stale


class Values:
    def __init__(self, reader: Reader, stale: set[str], found: dict[tuple[str, int], Any]) -> None:
        self.reader, self.stale = reader, stale
        self.shared = {name: item for name, item in found.items() if name[0] not in stale}

    def find(self, name: tuple[str, int]) -> Any:
        return self.shared[name] if name[1] or name[0] in self.stale else variables.get(name[0])

    def load(self, key: str) -> None:
        reader = self.reader
        entry = reader.manifest["saved"][key]
        data = io.BytesIO()
        for chunk in reader.chunks(entry["body"] + entry["appendix"]):
            data.write(chunk)
        data.seek(0)
        loader = loading.Loader(data, [reader.read(place) for place in entry["buffers"]], self.find)
        value = loader.load()
        exports, layouts = loader.load() if entry["appendix"] else ({}, [])
        for members, layout in layouts:
            sets.arrange(members, layout)
        self.shared.update(((key, number), x) for number, x in (exports | {0: value}).items())
        variables.put(key, value)

    def load_all(self, keys: list[str]) -> list[str]:
        """Returns those that failed."""
        failed = []
        for key in keys:
            try:
                self.load(key)
            except MemoryError:
                raise
            except (Exception, SystemExit):
                failed.append(key)
        # The code that loads one may need a variable that came later.
        return self.load_all(failed) if 0 < len(failed) < len(keys) else failed


def restore_pickled(reader: Reader, comparison: Any, present: set[str]) -> None:
    manifest, (now, addresses) = reader.manifest, comparison
    for filename, place in manifest["sources"].items():
        session.sources[filename] = reader.read(place).decode("utf-8", "surrogatepass")
    saved = manifest["saved"]
    outcome.corrected = {key for key in saved if now.get(key) != saved[key]["digest"]}
    found = find_inside(addresses, saved.keys() - outcome.corrected)
    stale = stale_keys(saved, outcome.corrected, found)
    for key in Values(reader, stale, found).load_all([key for key in saved if key in stale]):
        (outcome.changed if key in present else outcome.lost).append(key)
    for key, entry in manifest["unsaved"].items():
        if not (history.ran and (key in present or key in now)):
            outcome.lost.append(key)
        elif now.get(key) != entry["digest"] or any(owner in stale for owner, _ in entry["needs"]):
            outcome.changed.append(key)
        elif entry["opaque"]:
            outcome.opaque.append(key)
    if any(key.startswith("tool_") and ":" in key for key in outcome.lost):
        variables.put(TOOLS, {})  # So that their sources run again.
        outcome.lost = [k for k in outcome.lost if not (k.startswith("tool_") and ":" in k)]
        outcome.lost += [] if TOOLS in outcome.lost else [TOOLS]


def restore_plain(manifest: dict[str, Any]) -> None:
    modules = manifest["named_modules"]
    for key, value in manifest["plain"].items():
        variables.put(key, loading.import_module(modules[key]) if key in modules else value)


def tidy_namespace(order: list[str]) -> None:
    """Drops what the checkpoint does not have, and puts the rest in its order."""
    main, wanted = variables.main, set(order)
    for name in variables.named(main).keys() - wanted:
        del main[name]
    for name in () if session.threads else order:
        if name in main:
            main[name] = main.pop(name)


def restore(command: dict[str, Any], memory_mb: int) -> None:
    reader = Reader(command)
    manifest = reader.manifest
    present = set(variables.gather()) if history.ran else set()
    entries = manifest.get("saved", {}).values()
    wanted = {name for entry in entries for name in entry["needs"] if name[1]}
    comparison = saving.compare(wanted, memory_mb) if history.ran and entries else ({}, {})
    unsaved_files = manifest.get("unsaved_files", [])
    files.restore(manifest["files"], unsaved_files, reader)
    for path in unsaved_files:
        exists = history.ran and posix.access(path, posix.F_OK)
        (outcome.changed_files if exists else outcome.lost_files).append(path)
    history.restore(manifest["history"])
    process.restore(manifest["process"])
    make_modules(manifest)
    order = manifest.get("order") or list(manifest["plain"])
    if not history.ran:
        tidy_namespace([])  # The run's `variables` are in the checkpoint, as the code left them.
        variables.main["__name__"] = "__main__"
        outcome.lost += [f":{name}" for name in manifest["running"]]
    if "saved" in manifest:
        session.loader = get_ident()
        try:
            restore_pickled(reader, comparison, present)
        finally:
            session.loader = None
    else:
        restore_plain(manifest)
    tidy_namespace(order)


def answer(command: dict[str, Any], memory_mb: int) -> None:
    global outcome
    outcome = Outcome(command["step"])
    if not history.ran:  # Imports read the clock and draw numbers, which takes a step.
        session.step = session.Step({"step": command["step"], "code": "", "waits": "never"})
        session.step.open = False
    streams.restore()
    more = ""
    try:
        restore(command, memory_mb)
    except BaseException as error:
        more = f",{failure(error)}"
    history.written_files()
    streams.flush()
    session.channel.send(RESTORED, f'{{"type":"restored"{more}}}')
