"""Reads from a step's code which variables each statement may use and change."""

from __future__ import annotations

import _ast
import builtins
import types

from . import variables

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

FUNCTIONS = (_ast.FunctionDef, _ast.AsyncFunctionDef)
DEFINITIONS = (*FUNCTIONS, _ast.ClassDef)
IMPORTS = (_ast.Import, _ast.ImportFrom)
COMPREHENSIONS = (_ast.ListComp, _ast.SetComp, _ast.DictComp, _ast.GeneratorExp)
CONSTANT = (type(None), int, float, complex, str, bytes, frozenset, type, types.ModuleType)
CONSUMERS = {"next", "setattr", "delattr"}  # The built-ins that change their arguments.


def children(node: Any) -> Iterator[Any]:
    for field in node._fields:
        value = getattr(node, field, None)
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, _ast.AST):
                yield child


def root_name(node: Any) -> str | None:
    while isinstance(node, _ast.Attribute | _ast.Subscript | _ast.Starred):
        node = node.value
    return node.id if isinstance(node, _ast.Name) else None


def is_mutable(name: str | None) -> bool:
    value = variables.main.get(name or "")
    return not (issubclass(type(value), CONSTANT) or type(value) is types.FunctionType)


def codes_of(value: Any) -> list[types.CodeType]:
    """Of a function of the steps, or of the methods of a class or an instance."""
    kind = value if issubclass(type(value), type) else type(value)
    found = [value]
    for base in kind.__mro__:
        found += vars(base).values() if base.__module__ == "__main__" else ()
    if type(value) in (list, tuple, dict):
        found += value.values() if type(value) is dict else value
    for item in found:
        if type(item) in (classmethod, staticmethod, types.MethodType):
            found.append(item.__func__)
        elif type(item) is property:
            found.append(item.fget)
        elif type(item).__name__ in ("function", "_lru_cache_wrapper") and len(found) < 1 << 20:
            found += [vars(item)["__wrapped__"]] if "__wrapped__" in vars(item) else ()
    own = (f for f in found if type(f) is types.FunctionType and f.__globals__ is variables.main)
    codes = [function.__code__ for function in own]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
    return codes


def stored_globals(code: types.CodeType) -> list[str]:
    instructions = __import__("dis").get_instructions(code)
    return [i.argval for i in instructions if i.opname in ("STORE_GLOBAL", "DELETE_GLOBAL")]


class Statement:
    """One at the top level of a step."""

    def __init__(self, node: Any) -> None:
        self.read: set[str] = set()
        self.written: dict[str, None] = {}
        self.replaced: set[str] = set()  # Set for certain, whatever they held.
        self.mentioned: set[str] = set()  # Names and attributes.
        self.may_vary = False  # It calls something.
        self.visit(node, set(), certain=True)
        if self.may_vary:
            self.follow_calls()

    def bind(self, name: str, certain: bool) -> None:
        self.written[name] = None
        if certain and name not in self.read:
            self.replaced.add(name)

    def visit(self, node: Any, local: set[str], certain: bool) -> None:
        if isinstance(node, IMPORTS):
            for alias in node.names:
                if alias.name != "*":
                    self.bind(alias.asname or alias.name.partition(".")[0], certain)
        elif isinstance(node, (*DEFINITIONS, _ast.Lambda)):
            self.visit_definition(node, local, certain)
        elif isinstance(node, _ast.Name):
            self.visit_name(node, local, certain)
        else:
            self.note_changes(node)
            if isinstance(node, COMPREHENSIONS):
                targets = [generator.target for generator in node.generators]
                for target in targets:
                    targets += children(target)
                local = local | {target.id for target in targets if isinstance(target, _ast.Name)}
            straight = isinstance(
                node, _ast.Assign | _ast.AnnAssign | _ast.With | _ast.withitem | _ast.Tuple
            )
            inner = list(children(node))
            for child in reversed(inner) if isinstance(node, _ast.Assign) else inner:
                self.visit(child, local, certain and straight)

    def visit_name(self, node: Any, local: set[str], certain: bool) -> None:
        self.mentioned.add(node.id)
        if node.id in local:
            return
        if not isinstance(node.ctx, _ast.Load):
            self.bind(node.id, certain)
        elif node.id not in self.replaced:
            self.read.add(node.id)

    def visit_definition(self, node: Any, local: set[str], certain: bool) -> None:
        """Its body counts as reading, since the statements after it may call it."""
        inner = list(children(node))
        for child in inner:
            inner += children(child)
        names = [child for child in inner if isinstance(child, _ast.Name)]
        local = local | {child.arg for child in inner if isinstance(child, _ast.arg)}
        local |= {name.id for name in names if not isinstance(name.ctx, _ast.Load)}
        local -= {name for child in inner if isinstance(child, _ast.Global) for name in child.names}
        self.read |= {name.id for name in names} - local
        if not isinstance(node, _ast.Lambda):
            self.bind(node.name, certain)

    def note_changes(self, node: Any) -> None:
        touched: list[Any] = []
        if isinstance(node, _ast.Attribute):
            self.mentioned.add(node.attr)
        if isinstance(node, _ast.AugAssign):
            self.read.add(root_name(node.target) or "")
        elif isinstance(node, _ast.Attribute | _ast.Subscript):
            touched = [] if isinstance(node.ctx, _ast.Load) else [node]
        elif isinstance(node, _ast.Call):
            self.may_vary = True
            name = node.func.id if isinstance(node.func, _ast.Name) else ""
            if name in CONSUMERS or not hasattr(builtins, name):
                touched = [node.func, *node.args, *(keyword.value for keyword in node.keywords)]
        self.written.update((n, None) for n in map(root_name, touched) if n and is_mutable(n))

    def follow_calls(self) -> None:
        names = sorted(self.read)
        for name in names:
            for code in codes_of(variables.main.get(name)):
                self.written.update(dict.fromkeys(stored_globals(code)))
                self.written.update(dict.fromkeys(filter(is_mutable, code.co_names)))
                names += [found for found in code.co_names if found not in self.read]
                self.read.update(code.co_names)


def statements_of(source: str) -> list[Statement]:
    flags = _ast.PyCF_ALLOW_TOP_LEVEL_AWAIT | _ast.PyCF_ONLY_AST
    try:
        tree: Any = compile(
            source.removeprefix("\ufeff"), "<step>", "exec", flags, dont_inherit=True
        )
        return [Statement(node) for node in tree.body]
    except (SyntaxError, ValueError, RecursionError):
        return []
