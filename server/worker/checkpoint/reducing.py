"""Chooses how an object is pickled. A recipe is what `__reduce__` returns."""

from __future__ import annotations

import copyreg
import gc
import sys
import types

from . import definitions, handles, loading, variables

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .survey import Saver, Survey

VIEWS = {type({}.keys()): "keys", type({}.values()): "values", type({}.items()): "items"}

ANY_MODULE = (object, types.MappingProxyType)  # Their types do not say whose constants they are.

constants: dict[str, dict[int, str]] = {}  # The names of libraries' globals, by module and id.


def call_method(owner: Any, name: str) -> Any:
    return getattr(owner, name)()


def constant(module: str, name: str, kind: type) -> Any:
    value = getattr(loading.import_module(module), name)
    if type(value) is not kind:
        raise LookupError(f"{module}.{name} is no longer what it was")
    return value


def reduce_constant(value: Any, survey: Survey) -> Any:
    """A library's one object of its kind, such as `os.environ` or `dataclasses.MISSING`."""
    kind = type(value)
    for module in list(sys.modules) if kind in ANY_MODULE else [kind.__module__]:
        if module not in constants:
            foreign = module not in ("__main__", "builtins", *survey.own_modules)
            members = getattr(sys.modules.get(module), "__dict__", {}) if foreign else {}
            constants[module] = {id(v): name for name, v in list(members.items())}
        name = constants[module].get(id(value))
        if name and f"{module}:{name}" not in survey.state:
            return constant, (module, name, kind)
    return None


def new(kind: Any, base: Any, *arguments: Any) -> Any:
    return base.__new__(kind, *arguments)


def native_base(kind: type) -> type:
    """The nearest class whose `__new__` is written in C."""
    return next(b for b in kind.__mro__ if isinstance(vars(b).get("__new__"), type(len)))


def set_members(target: Any, state: Any) -> None:
    """As pickle does without `__setstate__`, but for asking `__getattr__` or `__setattr__`."""
    members, slots = state if isinstance(state, tuple) else (state, None)
    if members:
        object.__getattribute__(target, "__dict__").update(members)
    for name, value in (slots or {}).items():
        object.__setattr__(target, name, value)


def reduce_exception(error: BaseException) -> Any:
    """Without its `__init__`, which seldom takes `args`."""
    base = native_base(type(error))
    arguments = base.__reduce__(error)[1]  # type: ignore[call-arg]
    return exception, (type(error), base, arguments), vars(error), None, None, set_members


def exception(kind: type, base: Any, arguments: Any) -> Any:
    error = base.__new__(kind, *arguments)
    base.__init__(error, *arguments)
    return error


def reduce_member(member: Any, saver: Saver) -> Any:
    """Of an enumeration that is saved by value. The members are made with their class."""
    kind = type(member)
    if saver.survey.owners.get(id(kind), (saver,))[0] is not saver:
        return kind, (member._value_,)
    base: Any = native_base(kind)
    raw = base.__getnewargs__(member) if hasattr(base, "__getnewargs__") else ()
    if base is not object and not raw:
        raw = base.__reduce__(member)[1]
    return new, (kind, base, *raw), dict(vars(member)), None, None, set_members


def reduce_view(array: Any) -> Any:
    """An array that shares its memory with another goes on doing so."""
    base, pandas = array.base, sys.modules.get("pandas")
    # With copy on write, pandas must know who shares, and its pickles do not say.
    if pandas and (int(pandas.__version__.split(".")[0]) >= 3 or pandas.options.mode.copy_on_write):
        return None
    if (
        type(base) is not type(array)
        or array.dtype.hasobject
        or not (array.size and base.flags.forc)
    ):
        return None
    offset = array.__array_interface__["data"][0] - base.__array_interface__["data"][0]
    return view, (base, array.shape, array.dtype, offset, array.strides, array.flags.writeable)


def view(base: Any, shape: Any, kind: Any, offset: int, strides: Any, writeable: bool) -> Any:
    array = type(base)(shape, kind, base, offset, strides)
    if not writeable:
        array.flags.writeable = False
    return array


def is_a(value: Any, module: str, name: str) -> bool:
    return issubclass(type(value), getattr(sys.modules.get(module), name, ()))


def intercepts_attributes(kind: Any) -> bool:
    intercepts = hasattr(kind, "__getattr__") or kind.__setattr__ is not object.__setattr__
    return intercepts and not hasattr(kind, "__setstate__")


def reduce_alone(value: Any) -> Any:
    """Python 3.10 would ask a `__getattr__` for `__getstate__`, and may get another object's."""
    kind = type(value)
    owner = next((base for base in kind.__mro__ if "__getattr__" in vars(base)), None)
    if not owner or hasattr(kind, "__getstate__"):
        return value.__reduce_ex__(5)
    fallback = vars(owner)["__getattr__"]
    type.__setattr__(owner, "__getattr__", object.__getattribute__)
    try:
        return value.__reduce_ex__(5)
    finally:
        type.__setattr__(owner, "__getattr__", fallback)


def reduce_as_asked(value: Any, survey: Survey) -> Any:
    kind = type(value)
    reducer: Any = copyreg.dispatch_table.get(kind)
    recipe = reducer(value) if reducer else reduce_alone(value)
    if isinstance(recipe, str):
        if getattr(value, "__module__", None) in ("__main__", *survey.own_modules):
            return definitions.reduce_named(value)
    elif 2 < len(recipe) < 6 and recipe[2] is not None and intercepts_attributes(kind):
        return *(*recipe, None, None)[:5], set_members
    return recipe


def reduce(value: Any, saver: Saver) -> Any:
    kind, survey = type(value), saver.survey
    if issubclass(kind, type):
        return definitions.reduce_class(value, survey)
    if recipe := reduce_constant(value, survey):
        return recipe
    if kind in definitions.REDUCERS:
        return definitions.REDUCERS[kind](value, survey)
    if issubclass(kind, types.ModuleType):
        if not (name := variables.module_name(value)):
            raise TypeError("the module cannot be imported")
        return loading.import_module, (name,)
    if kind in VIEWS:
        return call_method, (gc.get_referents(value)[0], VIEWS[kind])
    if is_a(value, "enum", "Enum") and not definitions.is_importable(kind, survey):
        return reduce_member(value, saver)
    if recipe := handles.reduce(value):
        return recipe
    if kind is getattr(sys.modules.get("numpy"), "ndarray", None) and (
        recipe := reduce_view(value)
    ):
        return recipe
    if issubclass(kind, BaseException) and not isinstance(kind.__reduce__, types.FunctionType):
        return reduce_exception(value)
    return reduce_as_asked(value, survey)


def has_identity(value: Any, recipe: Any, survey: Survey) -> bool:
    """Whether a second value that holds it must get the same object, and not an equal one."""
    kind: Any = type(value)
    by_name = (constant, loading.import_module, loading.tool, definitions.built_in_type)
    if isinstance(recipe, str) or recipe[0] in by_name:
        return False
    if is_a(value, "enum", "Enum") or kind in (types.CodeType, types.BuiltinMethodType):
        return False
    by_value = kind.__hash__ is not None and kind.__hash__ is not object.__hash__
    return not (by_value and definitions.is_importable(kind, survey))
