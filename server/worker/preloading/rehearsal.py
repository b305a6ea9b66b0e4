"""Imports modules before any run, and notes what each import would have done to one.

What cannot be done again for each run ends the worker. The server then starts one that preloads
nothing.
"""

from __future__ import annotations

import _thread
import gc
import posix
import sys
import time

from .. import freezing, patching, streams
from . import Finder, Preloaded, bootstrap, hidden, modules

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

COUNTERS = ("time", "monotonic", "perf_counter", "process_time", "thread_time", "clock_gettime")
CONVERTERS = ("gmtime", "localtime", "ctime", "strftime", "asctime")
CLOCKS = (*(name + unit for name in COUNTERS for unit in ("", "_ns")), *CONVERTERS)
# The modules that may draw entropy as they are imported, and how to have them draw it again.
RESEEDERS: dict[str, Callable[[Any], object]] = {
    "numpy.random.mtrand": lambda module: module._rand.__init__(),
}
BLANK_MODULES = 600
CALL = compile("function(*args, **options)", "<_reprise.rehearsal>", "eval")

loading: list[tuple[str, Preloaded]] = []  # The innermost import is last.
known: set[str] = set()
faults: list[str] = []
first_state: dict[str, object] = {}
undo: list[Callable[[], object]] = []


def call_from(module: str, function: Any, args: Any, options: Any) -> Any:
    """Clock readings are recorded by the module that makes them."""
    return eval(CALL, {"__name__": module, "function": function, "args": args, "options": options})


def note(effect: str | Callable[[], object]) -> None:
    effects = loading[-1][1].effects
    if effect not in effects:
        effects.append(effect)


def note_reading(owner: Any, name: str, args: Any, options: Any, result: object) -> None:
    if name in CONVERTERS and args and isinstance(args[-1], (int, float, tuple)):
        return  # It was given the time.
    namespace = sys._getframe(2).f_globals

    def read_again() -> None:
        new = call_from(namespace.get("__name__", ""), getattr(owner, name), args, options)
        namespace.update({key: new for key, value in namespace.items() if value is result})

    note(read_again)


def note_draw(*_: object) -> None:
    name, found = loading[-1]
    if name in RESEEDERS:
        note(lambda: RESEEDERS[name](found.module))
    else:
        faults.append(f"{name} draws random numbers")


def note_start(*_: object) -> None:
    faults.append(f"{loading[-1][0]} starts a thread or a program")


def stand_in(module: Any, name: str, noter: Callable[..., None] | None = None) -> None:
    """A module that keeps this function, as `from time import time` does, gets its patch too."""
    plain = getattr(module, name, None)
    if not plain:
        return

    def function(*args: Any, **options: Any) -> Any:
        result = plain(*args, **options)
        if noter:
            noter(module, name, args, options, result)
        return result

    patching.replace(module, name, function)
    kept = patching.stand_ins[module.__name__, name] = getattr(module, name)
    undo.extend((lambda: kept.__init__(plain), lambda: setattr(module, name, plain)))


def watch_datetime(kind: Any, name: str) -> None:
    members = gc.get_referents(vars(kind))[0]
    plain = members[name]

    def function(cls: Any, *args: Any, **options: Any) -> Any:
        if not loading:  # A module has kept it.
            caller = sys._getframe(1).f_globals.get("__name__", "")
            return call_from(caller, getattr(cls, name), args, options)
        result = plain(cls, *args, **options)
        note_reading(cls, name, args, options, result)
        return result

    members[name] = classmethod(function)
    sys._clear_type_cache()
    undo.extend((lambda: members.update({name: plain}), sys._clear_type_cache))


def note_additions() -> None:
    """Of the entries that a module has made in `sys.modules` for itself, such as `os.path`."""
    if len(sys.modules) != len(known):
        for name in [name for name in sys.modules if name not in known]:
            known.add(name)
            hidden[name] = Preloaded()
            note(name)


def hook(owner: Any, name: str, value: object) -> None:
    plain = vars(owner).get(name)
    setattr(owner, name, value)
    undo.append(lambda: setattr(owner, name, plain) if plain else delattr(owner, name))


def watch_imports() -> None:
    """Hooks below `__import__`, which compiled modules do not call."""
    plain_load, plain_fromlist = bootstrap._load_unlocked, bootstrap._handle_fromlist

    def load(spec: Any) -> Any:
        note_additions()
        found = hidden[spec.name] = Preloaded()
        found.spec = spec
        found.is_attribute = spec.name.rpartition(".")[0] not in dict(loading)
        known.add(spec.name)
        loading.append((spec.name, found))
        try:
            module = plain_load(spec)
        finally:
            note_additions()
            loading.pop()
            if spec.name not in sys.modules:  # It has failed, but what it did stands.
                known.discard(spec.name)
                loading[-1][1].effects += hidden.pop(spec.name).effects
        note(spec.name)
        if spec.name == "random":
            first_state["random"] = module.getstate()
        elif spec.name == "_datetime":
            watch_datetime(module.datetime, "now")
            watch_datetime(module.datetime, "utcnow")
        return module

    def fromlist(module: Any, names: Any, *args: Any, **options: Any) -> Any:
        result = plain_fromlist(module, names, *args, **options)
        for name in names:
            if f"{module.__name__}.{name}" in hidden:
                note(f"{module.__name__}.{name}")
        return result

    def is_initializing(spec: Any) -> Any:
        """Python asks this whenever a module that it already has is imported."""
        if spec.name in hidden:
            note(spec.name)
        return vars(spec).get("_initializing", False)

    def set_initializing(spec: Any, value: bool) -> None:
        vars(spec)["_initializing"] = value

    # Side by side, so that a fork copies few pages to count references to them.
    blanks = [type(sys)("") for _ in range(BLANK_MODULES)]

    def new_module(name: str) -> Any:
        module = blanks.pop() if blanks else type(sys)(name)
        module.__name__ = name
        return module

    hook(bootstrap, "_new_module", new_module)
    hook(bootstrap, "_load_unlocked", load)
    hook(bootstrap, "_handle_fromlist", fromlist)
    hook(bootstrap.ModuleSpec, "_initializing", property(is_initializing, set_initializing))


def watch_functions() -> None:
    """These are all that the worker replaces in the modules which every process has."""
    for name in CLOCKS:
        stand_in(time, name, note_reading)
    for name in ("urandom", "getrandom"):
        stand_in(posix, name, note_draw)
    for name in ("start_new_thread", "start_joinable_thread"):
        stand_in(_thread, name, note_start)
    stand_in(posix, "system", note_start)
    stand_in(posix, "truncate")
    stand_in(time, "sleep")


def possessions() -> dict[str, object]:
    """What a run would miss, find in its way, or share with another."""
    mappings = [line.split() for line in freezing.read("/proc/self/maps").splitlines()]
    return {
        "leaves a thread running": posix.listdir("/proc/self/task"),
        "leaves a file open": posix.listdir("/proc/self/fd"),
        "writes a file": [posix.listdir(folder) for folder in freezing.FOLDERS],
        "maps shared memory": [
            fields
            for fields in mappings
            if fields[1].endswith(b"s") and (b"w" in fields[1] or fields[-1] == b"(deleted)")
        ],
    }


def has_used_random() -> bool:
    random = sys.modules["random"]
    return random.getstate() != first_state["random"] or any(
        issubclass(type(item), random.Random)
        and not issubclass(type(item), random.SystemRandom)
        and item is not random._inst
        for item in gc.get_objects()
    )


def import_all(names: list[str]) -> None:
    path = sys.path[:]
    sys.path.sort(key=lambda entry: entry == patching.RUNTIME)  # Last, as it will be for the code.
    loading.append(("", Preloaded()))
    known.update(sys.modules)
    watch_functions()
    watch_imports()
    for name in names:
        __import__(name)
    while undo:
        undo.pop(0)()
    loading.clear()
    sys.path[:] = path
    if "random" in hidden and has_used_random():
        faults.append("one of them draws random numbers")


def import_silently(names: list[str]) -> None:
    saved = [posix.dup(number) for number in range(3)]
    null = posix.open("/dev/null", posix.O_RDWR)
    printed, sink = posix.pipe2(posix.O_NONBLOCK)
    for number, fd in enumerate((null, sink, sink)):
        posix.dup2(fd, number)
        streams.use_ours(number)  # A module may keep it.
    before = possessions()
    try:
        import_all(names)
        faults.extend(f"one of them {k}" for k, now in possessions().items() if now != before[k])
    except Exception as error:
        faults.append(f"{type(error).__name__}: {error}")
    for number, fd in enumerate(saved):
        posix.dup2(fd, number)
    for fd in (*saved, null, sink):
        posix.close(fd)
    try:
        if text := posix.read(printed, 200):
            faults.append(f"one of them prints {text.decode(errors='replace')!r}")
    except BlockingIOError:
        faults.append("one of them keeps its standard output")
    posix.close(printed)


def hide() -> None:
    for name, found in list(hidden.items()):
        found.module = sys.modules.get(name)
        found.effects = [e for e in found.effects if e != name]
        if found.module is None:
            del hidden[name]
    for name, found in hidden.items():
        package, _, last = name.rpartition(".")
        members = getattr(sys.modules.get(package), "__dict__", {})
        found.is_attribute = found.is_attribute and members.get(last) is found.module
        if found.is_attribute:
            del members[last]
    for name in hidden:
        modules[name] = sys.modules.pop(name)
    sys.meta_path.insert(0, Finder())


def pack() -> list[object]:
    """Makes the records anew, side by side, so that an import in a fork copies few pages for them.
    Returns what is to be kept, since to free an object writes to all that it holds."""
    old = dict(hidden)
    names = {name: name.encode().decode() for name in old}
    hidden.clear()
    modules.clear()
    for name, found in old.items():
        new = hidden[names[name]] = Preloaded()
        new.module, new.spec, new.is_attribute = found.module, found.spec, found.is_attribute
        new.effects = [names.get(e, e) if isinstance(e, str) else e for e in found.effects]
        modules[names[name]] = found.module
    return [old, names, *hidden.values()]


def preload(names: list[str]) -> None:
    before_kb = freezing.private_kb("self")
    import_silently(names)
    if faults:
        posix.write(2, faults[0].encode(errors="replace"))
        posix._exit(1)
    hide()
    gc.collect()
    freezing.preloaded_kb = freezing.private_kb("self") - before_kb
