"""The server's documents, as plain dicts. A newer server may add members."""

from dataclasses import dataclass
from typing import Any, Literal, TypedDict

Object = dict[str, Any]
Outcome = Literal["done", "refused", "unknown"]


class _Earlier(TypedDict):
    effect_id: str
    family: str
    run: str
    call: int
    key: str
    sent_at: str | None
    sends: int
    outcome: Outcome
    error: Object | None
    target: str
    arguments: Object


class Earlier(_Earlier, total=False):
    """The write that a waiting call may repeat. A `result` past 64 KiB is left out."""

    result: Any


class _Waiting(TypedDict):
    id: str
    reason: str
    step: int
    message: str
    expires_at: str | None
    decisions: list[str]


class Waiting(_Waiting, total=False):
    code: str
    question: str
    call: int
    target: str
    arguments: Object
    effect_id: str | None
    cause: str
    needs: Literal["decision", "signal", "nothing"]
    signals: list[str]
    credentials: list[str]
    rules: list[str]
    earlier: Earlier
    differences: dict[str, Object]


class SubAgentWaiting(TypedDict):
    run: str
    agent: str
    waiting: Waiting


class _Run(TypedDict):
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
    corpora: list[Object]
    interactive: bool
    follows: str | None
    parent: str | None
    answer: Any
    error: Object | None
    step_count: int
    usage: Object
    write_counts: dict[Outcome, int]
    waiting: Waiting | None
    sandbox: Object | None
    replay: Object | None
    fork: Object | None
    cause: str | None
    resolved_by: str | None
    dismissed: Object | None
    created_at: str
    finished_at: str | None


class Run(_Run, total=False):
    project: str
    earlier_steps: int
    work_cut_off: bool
    sandbox_delay: str
    resumed: Object
    imported: Object
    subject: str
    priority: int
    start_at: str | None
    concurrency_key: str | None
    blocked_by: str
    sub_agent_waiting: SubAgentWaiting
    trial: Object
    unread_messages: list[Object]
    unread_signals: list[str]


class Decided(TypedDict):
    id: str
    run: str
    status: Literal["decided", "stale", "error"]
    code: str | None
    message: str | None


class Call(TypedDict):
    number: int
    step: int
    target: str
    arguments: Object
    effect: Literal["read", "write"]
    effect_id: str | None
    status: str
    outcome: Outcome | None
    source: Literal["live", "journal"]
    earlier: Object | None
    differences: dict[str, Object] | None
    child: str | None
    result: Any
    error: Object | None
    started_at: str | None
    finished_at: str | None


class Artifact(TypedDict):
    id: str
    run: str
    step: int
    path: str
    digest: str
    size: int
    status: str
    promoted_by: str | None
    promoted_at: str | None


class Step(TypedDict):
    number: int
    source: Literal["live", "journal"]
    message: str | None
    plan: str | None
    model: str | None
    model_output: str | None
    model_ms: float | None
    reasoning: str | None
    tool_calls: list[Object] | None
    usage: Object | None
    preview: Object | None
    repairs: list[Object]
    diff: str | None
    used: Object
    images: list[str]
    skipped_outputs: list[Object]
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
    calls: list[Call]
    artifacts: list[Artifact]
    started_at: str | None
    finished_at: str | None


class FailureGroup(TypedDict):
    cause: str
    count: int
    first_at: str
    last_at: str
    runs: list[str]


class _Forecast(TypedDict):
    total: int
    skipped: int
    remaining: int
    reused: int
    sent: int
    asked: int
    denied: int
    targets: list[Object]


class Forecast(_Forecast):
    runs: list[Object]


class Batch(TypedDict):
    id: str
    status: Literal["running", "finished", "stopped", "cancelled"]
    author: str
    created_at: str
    ended_at: str | None
    cancelled_by: str | None
    total: int
    counts: dict[str, int]
    failed_as_before: int
    departed: int
    filter: Object | None
    agent: Object | str | None
    rate: float
    stop_after: int
    forecast: _Forecast


class ScheduleEntry(TypedDict):
    time: str
    through: str | None
    outcome: Literal["started", "skipped", "missed", "failed"]
    run: str | None
    asked_by: str | None
    error: Object | None


class Schedule(TypedDict):
    name: str
    cron: str
    time_zone: str
    overlap: Literal["allow", "skip", "queue"]
    missed: Literal["latest", "all", "skip"]
    run: Object
    credentials: list[str]
    author: str
    created_at: str
    updated_at: str
    paused: bool
    paused_by: str | None
    error: Object | None
    next_times: list[str]
    history: list[ScheduleEntry]


class BatchRun(TypedDict):
    run: str
    retry: str | None
    status: str
    failed_as_before: bool
    departed: bool
    error: Object | None


class RunPlan(TypedDict):
    agent: Object
    grants: Object
    runtime: Object
    inputs: list[Object]
    prompt: Object | None


class ForkPlan(TypedDict):
    from_step: int
    writes: str | None
    kept: list[Object]
    reusable: list[Object]
    in_doubt: list[Object]


class Trial(TypedDict):
    of: str
    writes: Object
    reads: Object
    differences: list[Object]


class RulesReport(TypedDict):
    data: list[Object]
    runs: int
    calls: int
    stopped_runs: int
    asked: int
    denied: int


class JournalEvent(TypedDict):
    seq: int
    type: str
    at: str
    hash: str
    data: Any


class Finding(TypedDict):
    id: str
    run: str
    step: int | None
    author: str
    created_at: str
    text: str


class Verification(TypedDict):
    valid: bool
    events: int
    head: str | None
    sealed: bool
    signers: list[str]
    first_bad_event: int | None
    problem: str | None


class StoredAgent(TypedDict):
    name: str
    version: int
    author: str
    created_at: str
    agent: Object


class Key(TypedDict):
    name: str
    project: str
    scopes: list[str]
    author: str
    created_at: str
    revoked_by: str | None
    revoked_at: str | None


class NewKey(Key):
    key: str


class Restored(TypedDict):
    runs: int
    unfinished: int


class File(TypedDict):
    digest: str
    size: int


@dataclass(frozen=True)
class Event:
    """Of a stream. Only the journal's events have an `id`; live ones are not sent again."""

    id: str | None
    type: str
    data: Any
