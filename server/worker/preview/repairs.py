"""Mechanical repairs of a model's code. Each is made only where there is one thing it can mean."""

from __future__ import annotations

import ast
import re
import textwrap
from collections.abc import Iterator

from .analysis import walk

ANSWER = "final_answer"


def parse(source: str) -> ast.Module:
    flags = ast.PyCF_ONLY_AST | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    source = source.removeprefix("\ufeff")
    tree: ast.Module = compile(source, "<step>", "exec", flags, dont_inherit=True)
    return tree


def reindentations(source: str) -> Iterator[tuple[str, str]]:
    first, newline, rest = source.lstrip("\n").partition("\n")
    yield textwrap.dedent(source), "Removed the indentation that every line shared."
    yield first.lstrip() + newline + rest, "Removed the indentation of the first line."
    yield first + newline + textwrap.dedent(rest), "Lined up the code with its first line."
    spaced = re.sub(r"(?m)^\t+", lambda tabs: "    " * len(tabs[0]), source)
    yield spaced, "Replaced tabs in the indentation with four spaces."


def has_long_string(tree: ast.AST) -> bool:
    """Whether a string spans lines, so that moving lines could change its value."""
    strings = (n for n in ast.walk(tree) if isinstance(n, ast.Constant | ast.JoinedStr))
    return any(node.end_lineno != node.lineno for node in strings)


def reindent(source: str) -> tuple[str, str] | None:
    for attempt, (candidate, note) in enumerate(reindentations(source)):
        try:
            tree = parse(candidate)
        except SyntaxError:
            continue
        # A block that is indented as a whole has its strings indented with it.
        if attempt < 2 or not has_long_string(tree):
            return candidate, note
    return None


def is_future(node: ast.stmt) -> bool:
    return isinstance(node, ast.ImportFrom) and node.module == "__future__"


def hoist_futures(source: str, tree: ast.Module) -> tuple[str, str] | None:
    """A `__future__` import that began a reply's second block is not at the step's beginning."""
    if "__future__" not in source:
        return None
    body = tree.body[ast.get_docstring(tree) is not None :]
    futures = [node for node in body if is_future(node)]
    if futures == body[: len(futures)]:
        return None
    lines = source.encode().splitlines(keepends=True)
    numbers = {n for node in futures for n in range(node.lineno - 1, node.end_lineno or 0)}
    first = [lines[n].rstrip() + b"\n" for n in sorted(numbers)]
    if not all(map(is_future, parse(b"".join(first).decode()).body)):
        return None  # Another statement shares the line.
    rest = [line for n, line in enumerate(lines) if n not in numbers]
    return b"".join(first + rest).decode(), "Moved the __future__ imports to the top."


def is_stand_in(node: ast.AST) -> bool:
    """A `def final_answer(x)` that only returns or prints, as if the real one were missing."""
    if not isinstance(node, ast.FunctionDef) or node.name != ANSWER or len(node.args.args) != 1:
        return False
    allowed = {node.args.args[0].arg, "print"}
    names = (n.id for line in node.body for n in ast.walk(line) if isinstance(n, ast.Name))
    return set(names) <= allowed and all(
        isinstance(line, ast.Pass | ast.Expr)
        or (isinstance(line, ast.Return) and isinstance(line.value, ast.Name | None))
        for line in node.body
    )


def shadows(tree: ast.Module) -> list[tuple[int, int]]:
    """The line and byte offset of each use of the name that is not the function."""
    nodes = walk(tree)
    names = [node for node in nodes if isinstance(node, ast.Name) and node.id == ANSWER]
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    if called.isdisjoint(names):
        return []
    stand_ins = [(node.lineno, node.col_offset + 4) for node in tree.body if is_stand_in(node)]
    if stand_ins or not any(isinstance(name.ctx, ast.Store) for name in names):
        return stand_ins
    # These bind the name too, in ways that renaming the variable alone would break.
    if any(
        (isinstance(node, ast.Global | ast.Nonlocal) and ANSWER in node.names)
        or (isinstance(node, ast.arg) and node.arg == ANSWER)
        for node in nodes
    ):
        return []
    return [(name.lineno, name.col_offset) for name in names if name not in called]


def unshadow(source: str, tree: ast.Module) -> tuple[str, str] | None:
    if ANSWER not in source:
        return None
    places = shadows(tree)
    lines = source.encode().splitlines(keepends=True)
    name = f"{ANSWER}_value"
    # Before Python 3.12, positions inside an f-string can be wrong.
    if not places or not all(lines[n - 1].startswith(ANSWER.encode(), at) for n, at in places):
        return None
    while name in source:
        name += "_"
    for number, at in sorted(places, reverse=True):
        line = lines[number - 1]
        lines[number - 1] = line[:at] + name.encode() + line[at + len(ANSWER) :]
    return b"".join(lines).decode(), f"Renamed what hid final_answer() to {name}."
