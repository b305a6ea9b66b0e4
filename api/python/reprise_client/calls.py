# Made by scripts/format from async_calls.py. Edit that file, not this one.
"""Answers one call of a caller's tool. A write is claimed at the server before it is begun, so
no later attempt, by this process or another, begins it again."""

import logging
import uuid
from http import HTTPStatus

from pydantic_core import to_jsonable_python

from .codec import dumps, path
from .errors import APIError, ToolError
from .runtime import blocking, resolve
from .shapes import Object, Waiting
from .tools import Tool, effect_id
from .transport import Transport

SETTLE_SECONDS = 30

log = logging.getLogger("reprise_client")


class PendingCall:
    def __init__(self, transport: Transport, run: str, waiting: Waiting, tool: Tool) -> None:
        self._transport = transport
        self._run = run
        self._waiting = waiting
        self._tool = tool
        self._is_write = "claim" in waiting["decisions"]

    def answer(self) -> None:
        if self._is_write and not self._claim():
            return
        outcome = self._carry_out()
        try:
            accepted = self._decide(**outcome)
        except APIError as error:
            if error.status not in (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE):
                raise
            self._decide(**self._failed(f"The tool ran, but its result was refused: {error}"))
            return
        if not accepted and self._is_write and outcome["decision"] == "answer":
            self._end_doubt(outcome["answer"])

    def _claim(self) -> bool:
        try:
            return self._decide(decision="claim", claim=str(uuid.uuid4()))
        except APIError as error:
            if error.code != "already_claimed":
                raise
        cause = "An earlier attempt may have begun this write, and has not said how it ended"
        self._decide(decision="unknown", error=cause)
        return False

    def _carry_out(self) -> Object:
        """Returns the decision to post."""
        token = effect_id.set(self._waiting["effect_id"])
        try:
            called = blocking(self._tool.call, self._waiting["arguments"])
            result = resolve(called)
        except ToolError as error:
            return {"decision": "raise", "error": str(error) or "The tool refused"}
        except Exception as error:
            if self._tool.errors_in_doubt:
                log.exception("The tool %s failed in %s", self._tool.name, self._run)
            return self._failed(f"{type(error).__name__}: {error}")
        finally:
            effect_id.reset(token)
        try:
            answer = to_jsonable_python(result)
            dumps(answer)
        except Exception as error:
            return self._failed(f"The tool ran, but its result is not JSON: {error}")
        return {"decision": "answer", "answer": answer}

    def _failed(self, message: str) -> Object:
        in_doubt = self._is_write and self._tool.errors_in_doubt
        return {"decision": "unknown" if in_doubt else "raise", "error": message}

    def _end_doubt(self, result: object) -> None:
        """Another process may have taken this one for dead. The result settles that doubt, if
        the key may review."""
        run = self._transport.call("GET", path("runs", self._run), wait=SETTLE_SECONDS)
        waiting = run["waiting"]
        if not waiting or waiting.get("cause") != "unknown_outcome":
            return
        if waiting["earlier"]["effect_id"] != self._waiting["effect_id"]:
            return
        try:
            self._decide(id=waiting["id"], decision="happened", result=result)
        except APIError as error:
            if error.status != HTTPStatus.FORBIDDEN:
                raise
            log.warning("%s took place, but %s is left in doubt", self._tool.name, self._run)

    def _decide(self, **fields: object) -> bool:
        """False if the wait has ended, as it has if only this decision's reply was lost."""
        body = {"id": self._waiting["id"], **fields}
        try:
            self._transport.fetch("POST", path("runs", self._run, "/decisions"), body)
        except APIError as error:
            if error.code != "stale_decision":
                raise
            return False
        return True
