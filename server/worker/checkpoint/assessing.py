"""Names what resuming has lost or may have changed, and says whether the code ahead uses it.

Up to the last checkpoint this is known. For the steps after it, it is read from their code.
"""

from __future__ import annotations

from .. import session, streams, values
from ..supervisor import RESTORED
from . import files, history, restoring, variables
from .effects import Statement, statements_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MAX_NAMES = 200
MAX_NAME = 70  # Characters, each of which may take four bytes.
CACHES = "/tmp/."  # Libraries' own.
WRITES_FILES = {"open", "write_text", "write_bytes", "to_csv", "to_json", "savefig", "save", "run"}
SEES_EVERY_NAME = {"globals", "locals", "vars", "dir", "eval", "exec"}


def step_statements(number: int) -> list[Statement]:
    return statements_of(session.sources.get(f"<step {number}>", ""))


def suspects(outcome: restoring.Outcome, differed: set[int]) -> list[str]:
    """Those that cannot be compared, and share a statement with what came out differently."""
    used: set[str] = set()
    for number in history.ran if outcome.opaque else ():
        statements = step_statements(number)
        for statement in statements:
            names = {*statement.read, *statement.written}
            shows = "print" in statement.read or statement is statements[-1]
            if names & outcome.corrected or (number in differed and shows):
                used.update(statement.written)
    return [key for key in outcome.opaque if key in used]


def follow_differences(after: int, differed: set[int], changed: dict[str, None]) -> None:
    """Adds what later steps set differently, or from what had changed."""
    for number in history.ran:
        for statement in step_statements(number) if number > after else ():
            if statement.read & changed.keys() or (number in differed and statement.may_vary):
                changed.update(dict.fromkeys(statement.written))
            else:
                for name in statement.replaced:
                    changed.pop(name, None)


def files_written(outcome: restoring.Outcome, differed: set[int]) -> list[str]:
    """By the steps after the checkpoint, from the first that differed."""
    first = min((number for number in differed if number > outcome.step), default=0)
    paths = {path: None for n, written in history.ran.items() if 0 < first <= n for path in written}
    return [path for path in paths if path in history.marks and not path.startswith(CACHES)]


def is_used(names: set[str], ahead: list[str]) -> bool:
    """Whether the code reads one of the names before it sets it."""
    left = set(names)
    for statement in (statement for code in ahead for statement in statements_of(code)):
        if left and statement.read & (left | SEES_EVERY_NAME):
            return True
        left -= statement.replaced
    return False


def listed(keys: list[str], paths: list[str]) -> str:
    names = [*map(variables.shown, keys)]
    names += [f"the file {path.removeprefix(f'{files.WORKSPACE}/')}" for path in paths]
    if len(names) > MAX_NAMES:
        names[MAX_NAMES - 1 :] = [f"{len(names) - MAX_NAMES + 1} more"]
    shortened = (name if len(name) <= MAX_NAME else f"...{name[-MAX_NAME:]}" for name in names)
    return f"[{','.join(map(values.quote, shortened))}]"


def assess(command: dict[str, Any]) -> str:
    outcome, main = restoring.outcome, variables.main
    differed = set(command["differed"])
    lost = dict.fromkeys(key for key in outcome.lost if key not in main)
    changed = dict.fromkeys(outcome.changed + suspects(outcome, differed))
    follow_differences(outcome.step, differed, changed)
    changed = {key: None for key in changed if key in main or ":" in key}
    for statement in (
        statement for code in command["skipped"] for statement in statements_of(code)
    ):
        for name in statement.written:
            (changed if name in main else lost)[name] = None
        if statement.mentioned & WRITES_FILES:
            lost[":any files that those steps wrote"] = None
    changed_files = outcome.changed_files + files_written(outcome, differed)
    keys = {*lost, *changed}
    # No name shows where code depends on a file, a thread or a setting.
    unnamed = outcome.lost_files or changed_files or any(":" in key for key in keys)
    affects = bool(unnamed and command["ahead"]) or is_used(keys, command["ahead"])
    return (
        f'{{"type":"assessed","affects":{"true" if affects else "false"},'
        f'"lost":{listed([*lost], outcome.lost_files)},'
        f'"changed":{listed([*changed], changed_files)}}}'
    )


def answer(command: dict[str, Any]) -> None:
    frame = assess(command)
    streams.flush()  # The parser's warnings.
    session.channel.send(RESTORED, frame)
