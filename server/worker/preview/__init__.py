"""Previews code, for `scan` frames, in the supervisor of a worker that is sent no code to run."""

from __future__ import annotations

import ast
import json
import warnings
from typing import Any

from ..channel import scan
from ..values import lift_digit_limit
from . import analysis, magics, repairs

lift_digit_limit()
warnings.simplefilter("ignore")

# ValueError is a NUL or a lone surrogate; the other two are nesting too deep for the parser.
UNREADABLE = (SyntaxError, ValueError, RecursionError, MemoryError)


def describe(error: Exception) -> str:
    if isinstance(error, SyntaxError):
        return f"{type(error).__name__}: {error.msg} (line {error.lineno})"
    return f"{type(error).__name__}: {error}"


def repair(source: str) -> tuple[str, list[str], ast.Module]:
    notes = []
    try:
        tree = repairs.parse(source)
    except SyntaxError as error:
        fixed = repairs.reindent(source) if isinstance(error, IndentationError) else None
        if not (fixed := fixed or magics.translate(source)):
            raise
        source, tree = fixed[0], repairs.parse(fixed[0])
        notes.append(fixed[1])
    for fix in (repairs.hoist_futures, repairs.unshadow):
        if fixed := fix(source, tree):
            source, tree = fixed[0], repairs.parse(fixed[0])
            notes.append(fixed[1])
    return source, notes, tree


def unified_diff(proposed: str, source: str) -> str:
    import difflib

    before, after = (text.removesuffix("\n").split("\n") for text in (proposed, source))
    lines = difflib.unified_diff(before, after, "proposed", "executed", lineterm="")
    return "".join(f"{line}\n" for line in lines)


def additions(
    proposed: str, found: analysis.Preview, tools: set[str]
) -> dict[str, list[str]] | None:
    try:
        before = analysis.find(repairs.parse(proposed), tools)
    except UNREADABLE:
        before = analysis.spelled_in(proposed, found)
    added = {kind: found[kind] - before[kind] for kind in analysis.KINDS}
    return analysis.listed(added) if any(added.values()) else None


def answer(header: str) -> str:
    request = scan(header, 0)[0]
    source: str = request["code"]
    tools = set(request["tools"])
    reply: dict[str, Any] = {"type": "scanned"}
    problem = None
    try:
        meant = source
        if request.get("cell"):
            from ..e2b.source import to_preview

            meant = to_preview(source)
        source, notes, tree = (
            repair(source) if request["repair"] else (source, [], repairs.parse(meant))
        )
        if notes:
            reply |= {"code": source, "note": " ".join(notes)}
    except UNREADABLE as error:
        problem, tree = describe(error), ast.Module([], [])
    found = analysis.find(tree, tools)
    reply["preview"] = {**analysis.listed(found), "syntax_error": problem}
    proposed = request.get("proposed", request["code"])
    if proposed != source:
        reply["diff"] = unified_diff(proposed, source)
        reply["added"] = additions(proposed, found, tools)
    return json.dumps(reply)
