"""Runs as much of a tool's source as describing it needs. The sandbox for that has no network, and
not the packages of the runs that will call the tool, so what fails there is passed over."""

from __future__ import annotations
import __future__

import ast
from typing import Any

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


class Failure:
    def __init__(self, statement: ast.stmt, error: Exception) -> None:
        self.words = f"line {statement.lineno} raised {type(error).__name__}: {error}"
        calls = (node.func for node in ast.walk(statement) if isinstance(node, ast.Call))
        self.calls = {called.id for called in calls if isinstance(called, ast.Name)}


def has_value(expression: ast.expr, namespace: dict[str, Any]) -> bool:
    try:
        eval(compile(ast.Expression(expression), "<tool>", "eval"), namespace)
    except Exception:
        return False
    return True


def optional(statement: ast.stmt) -> ast.stmt:
    handler = ast.ExceptHandler(ast.Name("Exception", ast.Load()), None, [ast.Pass()])
    return ast.Try([statement], [handler], [], [])


def pare(definition: Definition, namespace: dict[str, Any]) -> None:
    """Takes out the decorators, defaults and class attributes that have no value here."""

    def default(given: ast.expr) -> ast.expr:
        return given if has_value(given, namespace) else ast.Constant(...)

    definition.decorator_list = [d for d in definition.decorator_list if has_value(d, namespace)]
    if isinstance(definition, ast.ClassDef):
        for member in definition.body:
            if isinstance(member, Definition):
                pare(member, namespace)
        definition.body = [optional(member) for member in definition.body]
    else:
        arguments = definition.args
        arguments.defaults = [default(given) for given in arguments.defaults]
        arguments.kw_defaults = [given and default(given) for given in arguments.kw_defaults]


def may_be_tool(name: str, definition: Definition) -> bool:
    """A class can be told from a Tool, which has `inputs`. Any function may be the tool."""
    if not isinstance(definition, ast.ClassDef) or definition.name == name:
        return True
    return any(
        "inputs" in (getattr(node, "id", None), getattr(node, "attr", None))
        and isinstance(getattr(node, "ctx", None), ast.Store)
        for node in ast.walk(definition)
    )


def run(name: str, tree: ast.Module, filename: str, namespace: dict[str, Any]) -> list[Failure]:
    """Raises if what may be the tool cannot be defined, lest a helper be taken for it."""
    failures: list[Failure] = []

    def attempt(statement: ast.stmt) -> Failure | None:
        module = ast.fix_missing_locations(ast.Module([statement], []))
        code = compile(module, filename, "exec", __future__.annotations.compiler_flag, True)
        try:
            exec(code, namespace)
        except Exception as error:
            return Failure(statement, error)
        return None

    for statement in tree.body:
        if not (failure := attempt(statement)):
            continue
        failures.append(failure)
        if isinstance(statement, Definition):
            pare(statement, namespace)
            if attempt(statement) and may_be_tool(name, statement):
                raise RuntimeError("; ".join(failure.words for failure in failures))
    return failures
