"""The server's documents, as plain dicts. A newer server may add members."""

from dataclasses import dataclass
from typing import Any, Literal, TypedDict

Object = dict[str, Any]


class _Waiting(TypedDict):
    id: str
    reason: str
    step: int
    message: str
    expires_at: str | None


class Waiting(_Waiting, total=False):
    code: str
    question: str
    call: int
    target: str
    arguments: Object


class Run(TypedDict):
    id: str
    status: Literal["queued", "running", "waiting", "succeeded", "failed", "cancelled"]
    kind: str
    family: str
    author: str
    task: str | None
    agent: Object
    metadata: Object
    grants: Object
    inputs: list[Object]
    answer: Any
    error: Object | None
    step_count: int
    usage: Object
    waiting: Waiting | None
    sandbox: Object | None
    replay: Object | None
    fork: Object | None
    created_at: str
    finished_at: str | None


class Step(TypedDict):
    number: int
    source: Literal["live", "journal"]
    model_output: str | None
    proposed_code: str | None
    executed_code: str | None
    stdout: str
    stderr: str
    result: Any
    result_text: str | None
    final: bool
    error: Object | None
    killed: bool
    observation: str | None
    calls: list[Object]
    artifacts: list[Object]
    started_at: str | None
    finished_at: str | None


class File(TypedDict):
    digest: str
    size: int


@dataclass(frozen=True)
class Event:
    """Of a stream. Only the journal's events have an `id`; live ones are not sent again."""

    id: str | None
    type: str
    data: Any
