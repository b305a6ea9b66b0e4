"""The caller's own checks of a final answer."""

from __future__ import annotations


class AnswerRefused(Exception):
    __module__ = "builtins"


def check(answer: object, sources: list[str]) -> None:
    for number, source in enumerate(sources, 1):
        names: dict[str, object] = {"__name__": "answer_check", "answer": answer}
        try:
            exec(compile(source, f"<answer check {number}>", "exec", optimize=0), names)
            function = names.get("check")
            verdict = function(answer) if callable(function) else None
            passed = verdict is None or bool(verdict)
        except Exception as error:
            reason = str(error) or type(error).__name__
            raise AnswerRefused(f"the answer failed check {number}: {reason}") from None
        if not passed:
            raise AnswerRefused(f"the answer failed check {number}")
