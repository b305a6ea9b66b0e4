"""Pickles the code's own functions and classes by value, where `pickle` would save only a name.

Each is made empty and then filled, so that it may refer to itself. None of its code runs for that.
"""

from __future__ import annotations

import functools
import gc
import marshal
import sys
import types
from abc import ABCMeta

from .. import session
from . import loading, variables

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .survey import Survey

HEAP_TYPE = 1 << 9
STABLE_MARSHAL = 2  # Later versions show reference counts, so equal code would differ.
FUNCTION_MEMBERS = (
    *("__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__"),
    *("__annotations__", "__dict__", "__type_params__"),
)
MADE_EARLY = ("__doc__", "__abstractmethods__")
MADE_ANEW = ("__dict__", "__weakref__", "__slotnames__", "_abc_impl")
LAYOUT = (types.GetSetDescriptorType, types.MemberDescriptorType)
NATIVE_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType)
BUILT_IN_TYPES = {kind: name for name, kind in vars(types).items() if isinstance(kind, type)}
_abc = __import__("_abc")
Cached: Any = type(functools.lru_cache(len))


def is_importable(value: Any, survey: Survey) -> bool:
    module = getattr(value, "__module__", None)
    if not isinstance(module, str) or module == "__main__" or module in survey.own_modules:
        return False
    found = sys.modules.get(module)
    for name in getattr(value, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found is value


def set_attributes(target: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(target, name, value)


def built_in_type(name: str) -> Any:
    return getattr(types, name)


def reduce_function(function: Any, survey: Survey) -> Any:
    code, name = function.__code__, function.__name__
    is_tool = code.co_filename == "<_reprise.tools>" and code.co_name in ("tool", "local")
    if is_tool or variables.provided.get(name) is function:
        return loading.tool, (name,)
    if code.co_filename in session.sources:
        survey.sources.add(code.co_filename)
    elif is_importable(function, survey) and function.__globals__ is not variables.main:
        return NotImplemented
    members = {key: getattr(function, key) for key in FUNCTION_MEMBERS if hasattr(function, key)}
    arguments = (code, function.__globals__, name, None, function.__closure__)
    return types.FunctionType, arguments, members, None, None, set_attributes


def reduce_cell(cell: Any, _: Survey) -> Any:
    try:
        members = {"cell_contents": cell.cell_contents}
    except ValueError:
        return types.CellType, ()
    return types.CellType, (), members, None, None, set_attributes


def reduce_method(method: Any, survey: Survey) -> Any:
    function = method.__func__
    if is_importable(function, survey) and getattr(method.__self__, function.__name__, 0) == method:
        return getattr, (method.__self__, function.__name__)
    return types.MethodType, (function, method.__self__)


def empty_class(meta: Any, name: str, bases: tuple[type, ...], members: dict[str, Any]) -> Any:
    hooks = {
        base: vars(base)["__init_subclass__"]
        for parent in bases
        for base in parent.__mro__
        if base.__flags__ & HEAP_TYPE and "__init_subclass__" in vars(base)
    }
    try:
        for base in hooks:
            type.__setattr__(base, "__init_subclass__", classmethod(lambda _: None))
        kind: Any = type.__new__(meta, name, bases, dict(members))
    finally:
        for base, hook in hooks.items():
            type.__setattr__(base, "__init_subclass__", hook)
    if issubclass(meta, ABCMeta):
        _abc._abc_init(kind)
    return kind


def fill_class(kind: Any, state: tuple[dict[str, Any], list[type]]) -> None:
    for name, value in state[0].items():
        type.__setattr__(kind, name, value)
    for virtual in state[1]:
        _abc._abc_register(kind, virtual)


def reduce_class(kind: Any, survey: Survey) -> Any:
    if is_importable(kind, survey):
        return NotImplemented
    if kind in BUILT_IN_TYPES:
        return built_in_type, (BUILT_IN_TYPES[kind],)
    first, members = {"__qualname__": kind.__qualname__}, {}
    # An empty class has these already, and their place must not change its pickle.
    for name, value in sorted(
        vars(kind).items(), key=lambda item: item[0] * (item[0] in MADE_EARLY)
    ):
        made_here = type(value) in LAYOUT + NATIVE_METHODS and value.__objclass__ is kind
        if not kind.__flags__ & HEAP_TYPE or (made_here and type(value) in NATIVE_METHODS):
            raise TypeError(f"{kind.__name__} is written in C, and has no name to import")
        if name in ("__module__", "__slots__"):
            first[name] = value
        elif not made_here and name not in MADE_ANEW:
            members[name] = value
    registered = _abc._get_dump(kind)[0] if "_abc_impl" in vars(kind) else ()
    state = (members, [virtual for reference in registered if (virtual := reference())])
    arguments = (type(kind), kind.__name__, kind.__bases__, first)
    return empty_class, arguments, state, None, None, fill_class


def cached_calls(wrapper: Any) -> list[tuple[Any, Any, Any]]:
    """The arguments and results that an `lru_cache` holds, oldest first."""
    held = gc.get_referents(wrapper)
    cache = next(x for x in reversed(held) if type(x) is dict and x is not vars(wrapper))
    mark = next((x for x in reversed(held) if type(x) is object), held)
    places = {id(x): at for at, x in reversed(list(enumerate(held)))}
    calls = []
    for key in sorted(cache, key=lambda key: places.get(id(key), 0)):
        items = key if type(key) is tuple else (key,)
        split = next((at for at, item in enumerate(items) if item is mark), None)
        if wrapper.cache_parameters()["typed"] and split is None:
            items = items[: len(items) // 2]
        elif wrapper.cache_parameters()["typed"]:
            items = items[: -(split + (len(items) - 2 * split - 1) // 3)]  # type: ignore[operator]
        named = () if split is None else items[split + 1 :]
        options = dict(zip(named[::2], named[1::2], strict=True))
        calls.append((items[:split], options, wrapper(*items[:split], **options)))
    return calls


def empty_cache(parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(functools.partial(len))


def fill_cache(wrapper: Any, state: Any) -> None:
    """A call that was cached must not be made again: it may have called a tool."""
    members, calls = state
    target = wrapper.__wrapped__
    if type(target).__name__ != "partial":
        return  # It refers to itself, and so comes here twice.
    for arguments, options, result in calls:
        target.__setstate__((lambda *_, _result=result, **__: _result, (), None, None))
        wrapper(*arguments, **options)
    target.__setstate__((members["__wrapped__"], (), None, None))
    vars(wrapper).update(members)


def reduce_cached(wrapper: Any, survey: Survey) -> Any:
    if is_importable(wrapper, survey):
        return wrapper.__qualname__
    state = (dict(vars(wrapper)), cached_calls(wrapper))
    return empty_cache, (wrapper.cache_parameters(),), state, None, None, fill_cache


def type_variable(name: str, constraints: Any, options: dict[str, Any]) -> Any:
    return loading.import_module("typing").TypeVar(name, *constraints, **options)


def reduce_named(value: Any) -> Any:
    """For what asks to be saved as a global of the code."""
    kind = type(value)
    if kind.__name__ == "TypeVar":
        names = ("bound", "covariant", "contravariant")
        options = {name: getattr(value, f"__{name}__") for name in names}
        return type_variable, (value.__name__, value.__constraints__, options)
    return object.__new__, (kind,), dict(vars(value))


REDUCERS: dict[type, Any] = {
    types.FunctionType: reduce_function,
    types.CellType: reduce_cell,
    types.MethodType: reduce_method,
    types.CodeType: lambda code, _: (marshal.loads, (marshal.dumps(code, STABLE_MARSHAL),)),
    types.MappingProxyType: lambda proxy, _: (types.MappingProxyType, (*gc.get_referents(proxy),)),
    property: lambda p, _: (property, (p.fget, p.fset, p.fdel, p.__doc__)),
    classmethod: lambda method, _: (classmethod, (method.__func__,)),
    staticmethod: lambda method, _: (staticmethod, (method.__func__,)),
    Cached: reduce_cached,
}
