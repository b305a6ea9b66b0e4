"""The keywords of requests, under the API's own names."""

from datetime import datetime
from typing import Any, Literal

from typing_extensions import TypedDict

from .shapes import Object, Outcome

Time = datetime | str
Writes = Literal["live", "ask", "deny"]


class Replay(TypedDict, total=False):
    priority: int
    start_at: Time | None
    metadata: Object


class Retry(Replay, total=False):
    agent: Object | str
    credentials: dict[str, str]


class Fork(Retry, total=False):
    concurrency_key: str | None
    from_step: int
    code: str
    message: str
    writes: Writes
    trial: bool


class FollowUp(Retry, total=False):
    concurrency_key: str | None
    variables: Object
    inputs: list[Object]
    images: list[str]


class NewRun(FollowUp, total=False):
    script: list[str]
    interactive: bool
    subject: str
    writes: Writes
    webhook: dict[str, str]


class Decision(TypedDict, total=False):
    comment: str
    code: str
    result: Any
    answer: Any
    error: str
    claim: str
    credentials: dict[str, str]


class FailureFilter(TypedDict, total=False):
    cause: str
    agent: str
    created_after: Time
    created_before: Time
    metadata: Object


class RunFilter(FailureFilter, total=False):
    status: str
    waiting_for: str
    kind: str
    family: str
    search: str
    tool: str
    write_outcome: Outcome
    all_projects: bool
    limit: int
    cursor: str


class NewBatch(TypedDict, total=False):
    runs: list[str]
    filter: FailureFilter
    agent: Object | str
    credentials: dict[str, dict[str, str]]
    priority: int
    rate: float
    stop_after: int


class NewSchedule(TypedDict, total=False):
    time_zone: str
    overlap: Literal["allow", "skip", "queue"]
    missed: Literal["latest", "all", "skip"]
    paused: bool
