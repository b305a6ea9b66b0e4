"""The state that libraries keep for themselves, which code changes by calling them.

A row is a module, a name for people, a function that takes the module and gives its state or None,
and one that takes both.
"""

from __future__ import annotations

import sys

from ..supervisor import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Row = tuple[str, str, Callable[[Any], Any], Callable[[Any, Any], object]]

DIALECT = (
    "delimiter quotechar escapechar doublequote skipinitialspace lineterminator quoting strict"
)


def shared_random() -> Any:
    return sys.modules["_reprise.determinism.entropy"].shared


def get_random(module: Any) -> Any:
    """Unless the code has seeded it, each step does."""
    shared = shared_random()
    return shared.chosen and (shared.chosen, module.Random.getstate(shared.shared))


def set_random(module: Any, state: Any) -> None:
    shared_random().chosen = state[0]
    module.Random.setstate(shared_random().shared, state[1])


def get_filters(module: Any) -> Any:
    def text(pattern: Any) -> Any:
        return (pattern.pattern, pattern.flags) if hasattr(pattern, "flags") else pattern

    def name(kind: type) -> Any:
        return kind.__name__ if kind.__module__ == "builtins" else kind

    return [(a, text(m), name(k), text(where), n) for a, m, k, where, n in module.filters]


def set_filters(module: Any, filters: Any) -> None:
    def pattern(text: Any) -> Any:
        return __import__("re").compile(*text) if isinstance(text, tuple) else text

    def kind(name: Any) -> Any:
        return getattr(sys.modules["builtins"], name) if isinstance(name, str) else name

    module.resetwarnings()
    module.filters += [(a, pattern(m), kind(k), pattern(where), n) for a, m, k, where, n in filters]


def get_handlers(_: Any) -> Any:
    found = {number: signal.getsignal(number) for number in range(1, signal.SIGRTMIN)}
    return {n: f for n, f in found.items() if callable(f) and f is not signal.default_int_handler}


def set_handlers(_: Any, handlers: Any) -> None:
    for number, handler in handlers.items():
        signal.signal(number, handler)


def dialect_options(dialect: Any) -> dict[str, Any]:
    return {name: getattr(dialect, name) for name in DIALECT.split()}


def get_csv(module: Any) -> Any:
    dialects = {name: dialect_options(module.get_dialect(name)) for name in module.list_dialects()}
    return module.field_size_limit(), dialects


def set_csv(module: Any, state: Any) -> None:
    module.field_size_limit(state[0])
    for name, options in state[1].items():
        module.register_dialect(name, **options)


def get_locale(module: Any) -> Any:
    return module.setlocale(module.LC_ALL)


def get_opener(module: Any) -> Any:
    """Not the one that `urlopen` makes for itself, which holds the proxy's address."""
    opener = module._opener
    if opener is None:
        return None
    usual = all(type(h).__module__ == module.__name__ for h in opener.handlers)
    authenticates = any(hasattr(h, "passwd") or hasattr(h, "cookiejar") for h in opener.handlers)
    has_own_headers = opener.addheaders != module.OpenerDirector().addheaders
    return opener if has_own_headers or authenticates or not usual else None


def set_sqlite(module: Any, state: Any) -> None:
    module.adapters.update(state[0])
    module.converters.update(state[1])


def get_logging(module: Any) -> Any:
    loggers = [module.root, *module.root.manager.loggerDict.values()]
    return module.root.manager.disable, [
        (logger, logger.level, logger.propagate, logger.disabled, logger.handlers, logger.filters)
        for logger in loggers
        if isinstance(logger, module.Logger)
        and (logger.level or logger.handlers or logger.filters or not logger.propagate)
    ]


def set_logging(module: Any, state: Any) -> None:
    for logger, *members in state[1]:
        logger.level, logger.propagate, logger.disabled, logger.handlers, logger.filters = members
    module.disable(state[0])  # Which also clears the loggers' caches.


def get_numpy(module: Any) -> Any:
    return module.get_printoptions(), module.geterr()


def set_numpy(module: Any, state: Any) -> None:
    module.set_printoptions(**state[0])
    module.seterr(**state[1])


def get_pandas(module: Any) -> Any:
    config = module._config.config
    found = {}
    for key, option in config._registered_options.items():
        holder, name = config._get_root(key)
        if holder[name] is not option.defval:
            found[key] = holder[name]
    return found


def set_pandas(module: Any, options: Any) -> None:
    for key, value in options.items():
        module.set_option(key, value)


def get_rc(module: Any) -> Any:
    given = dict(dict.items(module.rcParamsOrig))
    return {k: v for k, v in dict.items(module.rcParams) if k != "backend" and v != given.get(k)}


def get_figures(module: Any) -> Any:
    managers = module._pylab_helpers.Gcf.figs
    return [(number, manager.canvas.figure) for number, manager in managers.items()]


def set_figures(module: Any, figures: Any) -> None:
    """A figure that is loaded adds itself, under the next number."""
    managers = module._pylab_helpers.Gcf.figs
    managers.clear()
    for number, figure in figures:
        managers[number] = figure.canvas.manager
        managers[number].num = number
        vars(figure)["_number" if "_number" in vars(figure) else "number"] = number


def set_shown(module: Any, figures: Any) -> None:
    module.last_shown[:] = figures


def get_tools(module: Any) -> Any:
    return module.loaded


def set_tools(module: Any, loaded: Any) -> None:
    module.loaded = loaded


# These are read in the step process, so they must be quick and run none of the code.
LIGHT: list[Row] = [
    ("random", "the state of random", get_random, set_random),
    ("warnings", "warning filters", get_filters, set_filters),
    ("signal", "signal handlers", get_handlers, set_handlers),
    ("csv", "csv settings", get_csv, set_csv),
    ("locale", "the locale", get_locale, lambda m, name: m.setlocale(m.LC_ALL, name)),
    (
        "socket",
        "the socket timeout",
        lambda m: m.getdefaulttimeout(),
        lambda m, s: m.setdefaulttimeout(s),
    ),
    (
        "calendar",
        "the first weekday",
        lambda m: m.firstweekday(),
        lambda m, d: m.setfirstweekday(d),
    ),
    ("urllib.request", "urllib's opener", get_opener, lambda m, o: m.install_opener(o)),
]
HEAVY: list[Row] = [
    ("decimal", "the decimal context", lambda m: m.getcontext(), lambda m, c: m.setcontext(c)),
    ("sqlite3", "sqlite3 adapters", lambda m: (m.adapters, m.converters), set_sqlite),
    ("logging", "logging settings", get_logging, set_logging),
    ("numpy", "numpy settings", get_numpy, set_numpy),
    (
        "numpy.random",
        "the state of numpy.random",
        lambda m: m.get_state(),
        lambda m, s: m.set_state(s),
    ),
    ("pandas", "pandas options", get_pandas, set_pandas),
    ("matplotlib", "matplotlib's rcParams", get_rc, lambda m, rc: m.rcParams.update(rc)),
    ("matplotlib.pyplot", "pyplot's open figures", get_figures, set_figures),
    ("_reprise.notebook.figures", "the figure shown last", lambda m: m.last_shown[:], set_shown),
    ("_reprise.tools.tool_source", "the state of Python tools", get_tools, set_tools),
]


def gather(rows: list[Row]) -> dict[str, Any]:
    found = {}
    for module, name, get, _ in rows:
        try:
            if module in sys.modules and (state := get(sys.modules[module])):
                found[f":{name}"] = state
        except Exception:
            continue  # It is another module of that name, or a version that keeps it elsewhere.
    return found


def restore(key: str, state: Any) -> None:
    module, _, _, put = next(row for row in LIGHT + HEAVY if row[1] == key[1:])
    __import__(module)
    put(sys.modules[module], state)
