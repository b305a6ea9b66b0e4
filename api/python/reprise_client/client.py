# Made by scripts/format from async_client.py. Edit that file, not this one.
"""The routes, as methods."""

import builtins
import io
import math
import os
import time
import urllib.parse
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from http import HTTPStatus
from typing import Any, BinaryIO, cast

from typing_extensions import Unpack

from . import fields as f
from . import shapes as s
from .calls import PendingCall
from .codec import path, with_times_as_text
from .errors import APIError, ConnectionFailed, RepriseError
from .runs import by_name, pending, under_way, with_tools
from .runtime import blocking, resolve, sleep
from .shapes import Object, Run
from .tools import Tool
from .transport import Transport
from .uploads import PART_BYTES, upload_in_parts

LONG_POLL_SECONDS = 30
DECISIONS_PER_REQUEST = 1000
BATCH_POLL_SECONDS = 0.25

Source = bytes | str | os.PathLike[str]


def opened(source: Source) -> BinaryIO:
    return io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb")


def batch_body(fields: f.NewBatch) -> Object:
    times = {"filter": with_times_as_text(fields["filter"])} if fields.get("filter") else {}
    return {**fields, **times}


class Client:
    """`url` and `api_key` default to REPRISE_URL and REPRISE_API_KEY. `project` is for the
    server's administrator. It holds no connection, so it can be shared and needs no closing.

    A method that takes `wait` returns once the run has ended, or waits for a decision or a signal;
    with `wait=False`, as soon as the server has recorded the request. While it waits, it answers
    the run's calls of `tools`. Other keywords are the fields of the request, under the API's own
    names. A time may be a `datetime` with a time zone. Iterators fetch a page at a time.
    """

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        project: str | None = None,
        timeout: float = 60,
        retries: int = 6,
    ) -> None:
        key = (api_key or os.environ.get("REPRISE_API_KEY", "")).strip()
        if not key:
            raise RepriseError("there is no API key: pass api_key, or set REPRISE_API_KEY")
        url = url or os.environ.get("REPRISE_URL") or "http://127.0.0.1:7420"
        self._http = Transport(url, key, project, timeout, retries)

    # Starting runs

    def run(
        self,
        task: str | None = None,
        *,
        tools: Sequence[Tool] = (),
        wait: bool = True,
        idempotency_key: str | None = None,
        **fields: Unpack[f.NewRun],
    ) -> Run:
        """Starts a run, whose agent also has `tools`. The same key gives the same run again."""
        body = with_tools({"task": task, **fields}, tools)
        return self._post_once("/v1/runs", body, wait, idempotency_key, tools)

    def plan_run(
        self, task: str | None = None, *, tools: Sequence[Tool] = (), **fields: Unpack[f.NewRun]
    ) -> s.RunPlan:
        """What `run` would grant, and send to the model. Starts nothing."""
        body = with_tools({"task": task, **fields}, tools)
        return cast(s.RunPlan, self._dry_run("/v1/runs", body))

    def replay(
        self,
        run: Run | str,
        *,
        wait: bool = True,
        idempotency_key: str | None = None,
        **fields: Unpack[f.Replay],
    ) -> Run:
        """Runs the code again against the record, as a new run."""
        return self._post_once(path("runs", run, "/replay"), fields, wait, idempotency_key)

    def fork(
        self,
        run: Run | str,
        *,
        tools: Sequence[Tool] = (),
        wait: bool = True,
        idempotency_key: str | None = None,
        **fields: Unpack[f.Fork],
    ) -> Run:
        """Goes on differently from a step, as a new run."""
        where = path("runs", run, "/fork")
        return self._post_once(where, fields, wait, idempotency_key, tools)

    def plan_fork(self, run: Run | str, **fields: Unpack[f.Fork]) -> s.ForkPlan:
        """Which writes `fork` would keep or reuse. Starts nothing."""
        return cast(s.ForkPlan, self._dry_run(path("runs", run, "/fork"), fields))

    def retry(
        self,
        run: Run | str,
        *,
        tools: Sequence[Tool] = (),
        wait: bool = True,
        **fields: Unpack[f.Retry],
    ) -> Run:
        """A run has one retry, which the same call gives again."""
        return self._post(path("runs", run, "/retry"), fields, wait, tools)

    def follow_up(
        self,
        run: Run | str,
        task: str,
        *,
        tools: Sequence[Tool] = (),
        wait: bool = True,
        idempotency_key: str | None = None,
        **fields: Unpack[f.FollowUp],
    ) -> Run:
        """Gives the run's conversation another task, as a new run."""
        where, body = path("runs", run, "/follow_up"), {"task": task, **fields}
        return self._post_once(where, body, wait, idempotency_key, tools)

    # Runs that are under way

    def wait(self, run: Run | str, timeout: float = math.inf, *, tools: Sequence[Tool] = ()) -> Run:
        """Raises `TimeoutError` if the run is still under way after `timeout` seconds. A tool that
        has begun is left to finish."""
        deadline = time.monotonic() + timeout
        named = by_name(tools)
        while True:
            left = max(0, min(deadline - time.monotonic(), LONG_POLL_SECONDS))
            found: Run = self._http.call("GET", path("runs", run), wait=left)
            if not self._answer(found, named) and not under_way(found):
                return found
            if time.monotonic() >= deadline:
                raise TimeoutError(f"{found['id']} is still {found['status']}")

    def stream(self, run: Run | str, after: str | None = None) -> Iterator[s.Event]:
        """Events from the start, or after the one whose id is `after`. The last is `end`, which
        holds the run. Reconnects with no gap and no repeat in the journal's events."""
        return self._http.stream(path("runs", run, "/events"), after)

    def decide(
        self,
        run: Run,
        decision: str,
        *,
        tools: Sequence[Tool] = (),
        wait: bool = True,
        **fields: Unpack[f.Decision],
    ) -> Run:
        """Decides what `run` shows as `waiting`, and never a later matter: if the run has moved
        on, even through this decision with its reply lost, the code is `stale_decision`. If it is
        a sub-agent that waits, decides that, and still returns `run` as it then is."""
        waiter, waiting = pending(run)
        if not waiting:
            raise RepriseError(f"{run['id']} is not waiting for a decision: it is {run['status']}")
        where = path("runs", waiter, "/decisions")
        body = {"id": waiting["id"], "decision": decision, **fields}
        if waiter == run["id"]:
            return self._post(where, body, wait, tools)
        self._post(where, body, wait=False)
        return self.wait(run, tools=tools) if wait else self.get(run)

    def decide_many(
        self, runs: Iterable[Run], decision: str, **fields: Unpack[f.Decision]
    ) -> builtins.list[s.Decided]:
        """Decides what each run, or its sub-agent, shows as `waiting`, and says what became of
        each wait. One that has ended is `stale`, even if this decision ended it and its reply was
        lost. Does not wait for the runs."""
        ids: dict[str, None] = {}  # A run and its sub-agent may both be given.
        for run in runs:
            _, waiting = pending(run)
            if not waiting:
                raise RepriseError(f"{run['id']} is not waiting for a decision")
            ids[waiting["id"]] = None
        items = [{"id": wait, "decision": decision, **fields} for wait in ids]
        results = []
        for start in range(0, len(items), DECISIONS_PER_REQUEST):
            body = {"decisions": items[start : start + DECISIONS_PER_REQUEST]}
            results += (self._http.call("POST", "/v1/decisions", body))["data"]
        return results

    def signal(
        self,
        run: Run | str,
        name: str,
        value: Any = None,
        *,
        tools: Sequence[Tool] = (),
        wait: bool = False,
        idempotency_key: str | None = None,
    ) -> Run:
        """If `run` shows a sub-agent that waits for this signal, sends it there, and still returns
        `run` as it then is."""
        below = None if isinstance(run, str) else run.get("sub_agent_waiting")
        body = {"name": name, "value": value}
        if below and name in below["waiting"].get("signals", ()):
            where = path("runs", below["run"], "/signals")
            self._post_once(where, body, False, idempotency_key)
            return self.wait(run, tools=tools) if wait else self.get(run)
        where = path("runs", run, "/signals")
        return self._post_once(where, body, wait, idempotency_key, tools)

    def callback(self, url: str, value: Any = True, *, idempotency_key: str | None = None) -> None:
        """Sends the signal that a run's `callback_url()` made this URL for. It goes to this
        client's server, whatever host the URL names."""
        token = urllib.parse.urlsplit(url).path.rpartition("/")[2]
        key = idempotency_key or str(uuid.uuid4())
        self._http.fetch("POST", path("callbacks", token), value, key=key)

    def message(
        self,
        run: Run | str,
        text: str,
        *,
        interrupt: bool = False,
        tools: Sequence[Tool] = (),
        wait: bool = False,
        idempotency_key: str | None = None,
    ) -> Run:
        """Reaches the run's model before its next request."""
        where, body = path("runs", run, "/messages"), {"text": text, "interrupt": interrupt}
        return self._post_once(where, body, wait, idempotency_key, tools)

    def cancel(self, run: Run | str, *, wait: bool = True) -> Run:
        """A write in flight settles first."""
        return self._post(path("runs", run, "/cancel"), {}, wait)

    # Reading runs

    def get(self, run: Run | str) -> Run:
        return cast(Run, self._http.call("GET", path("runs", run)))

    def list(self, **filters: Unpack[f.RunFilter]) -> Iterator[Run]:
        """Every run that matches, newest first. `limit` is the size of a page."""
        return self._http.items("/v1/runs", filters)

    def steps(self, run: Run | str, after: int = 0) -> builtins.list[s.Step]:
        found = self._http.items(path("runs", run, "/steps"), {"cursor": after or None})
        return list(found)

    def calls(self, run: Run | str) -> Iterator[s.Call]:
        return self._http.items(path("runs", run, "/calls"), {})

    def events(self, run: Run | str, after: int = 0) -> Iterator[s.JournalEvent]:
        """The journal as it stands. `stream` follows it."""
        return self._http.items(path("runs", run, "/events"), {"cursor": after or None})

    def compare_trial(self, trial: Run | str) -> s.Trial:
        """Where the writes of a `fork(run, trial=True)` that has ended differ from the run's."""
        return cast(s.Trial, self._http.call("GET", path("runs", trial, "/trial")))

    def findings(
        self, run: Run | str | None = None, *, search: str | None = None
    ) -> Iterator[s.Finding]:
        """Those of a run, or else those of the project that match `search`."""
        where = "/v1/findings" if run is None else path("runs", run, "/findings")
        return self._http.items(where, {"search": search})

    def add_finding(self, run: Run | str, text: str, step: int | None = None) -> s.Finding:
        where, body = path("runs", run, "/findings"), {"text": text, "step": step}
        return cast(s.Finding, self._http.call("POST", where, body, repeatable=False))

    def verify(self, run: Run | str, *, all_projects: bool = False) -> s.Verification:
        """Whether the run's record is intact."""
        where, query = path("runs", run, "/verification"), {"all_projects": all_projects or None}
        return cast(s.Verification, self._http.call("GET", where, query=query))

    def export(self, run: Run | str) -> bytes:
        """The run and its files, as `import_run` takes them."""
        return self._http.fetch("GET", path("runs", run, "/export"))

    def import_run(self, source: Source) -> Run:
        """Takes an export's bytes, or its path."""
        with opened(source) as file:
            whole = blocking(file.read, PART_BYTES + 1)
        if len(whole) <= PART_BYTES:
            return cast(Run, self._http.call("POST", "/v1/imports", whole))
        query = {"file": (self.upload(source))["digest"]}
        return cast(Run, self._http.call("POST", "/v1/imports", query=query))

    def delete(self, run: Run | str, *, family: bool = False) -> builtins.list[str]:
        """Deletes a run that has ended, or its whole family, and returns the ids that went."""
        reply = self._delete(path("runs", run), {"family": family or None})
        return cast(builtins.list[str], reply["deleted"])

    # Incidents

    def failures(
        self, metadata: Object | None = None, **filters: f.Time
    ) -> builtins.list[s.FailureGroup]:
        """The open failures that match, grouped by first cause. The largest group comes first."""
        found = self._http.items("/v1/failures", {**filters, "metadata": metadata})
        return list(found)

    def dismiss(
        self, group: s.FailureGroup | str, note: str, **filters: Unpack[f.FailureFilter]
    ) -> int:
        """Closes a group, or a cause, and returns how many runs that was. A group is taken as it
        was shown, without the runs that have failed since. Repeat the filters that it came from."""
        cause = group if isinstance(group, str) else group["cause"]
        body = {"note": note, "filter": with_times_as_text(filters) | {"cause": cause}}
        if not isinstance(group, str):
            body["last_at"] = group["last_at"]
        dismissed = 0
        while True:
            reply = self._http.call("POST", "/v1/dismissals", body)
            dismissed += int(reply["dismissed"])
            if not reply["remaining"]:
                return dismissed

    def forecast(self, **fields: Unpack[f.NewBatch]) -> s.Forecast:
        """What `retry_all` would reuse, send and ask. Starts nothing."""
        return cast(s.Forecast, self._dry_run("/v1/retries", batch_body(fields)))

    def retry_all(
        self,
        *,
        wait: bool = True,
        progress: Callable[[s.Batch], object] | None = None,
        **fields: Unpack[f.NewBatch],
    ) -> s.Batch:
        """Retries `runs`, a list of ids, or the failures that match `filter`, as one batch."""
        batch: s.Batch = self._http.call("POST", "/v1/retries", batch_body(fields))
        return self.batch(batch, wait=True, progress=progress) if wait else batch

    def batch(
        self,
        batch: s.Batch | str,
        *,
        wait: bool = False,
        progress: Callable[[s.Batch], object] | None = None,
    ) -> s.Batch:
        """With `wait`, returns once the batch has ended and none of its retries is running.
        `progress` gets the batch each time it is read."""
        while True:
            found: s.Batch = self._http.call("GET", path("retries", batch))
            if progress:
                resolve(progress(found))
            if not wait or (found["status"] != "running" and not found["counts"]["running"]):
                return found
            sleep(BATCH_POLL_SECONDS)

    def batches(self) -> Iterator[s.Batch]:
        return self._http.items("/v1/retries", {})

    def batch_runs(self, batch: s.Batch | str, status: str | None = None) -> Iterator[s.BatchRun]:
        return self._http.items(path("retries", batch, "/runs"), {"status": status})

    def cancel_batch(self, batch: s.Batch | str) -> s.Batch:
        """Starts no more of its retries. Those that have started go on."""
        return cast(s.Batch, self._http.call("POST", path("retries", batch, "/cancel")))

    # Files

    def upload(self, source: Source) -> s.File:
        """Stores these bytes, or the file at this path, for a run's `inputs`."""
        with opened(source) as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(0)
            if size > PART_BYTES:
                return upload_in_parts(self._http, file, size)
            whole = blocking(file.read)
        return cast(s.File, self._http.call("POST", "/v1/files", whole))

    def artifacts(self, run: Run | str) -> Iterator[s.Artifact]:
        """The files that the run made."""
        return self._http.items(path("runs", run, "/artifacts"), {})

    def artifact(self, artifact: s.Artifact | str) -> s.Artifact:
        return cast(s.Artifact, self._http.call("GET", path("artifacts", artifact)))

    def download(self, artifact: s.Artifact | str) -> bytes:
        return self._http.fetch("GET", path("artifacts", artifact, "/content"))

    def promote(self, artifact: s.Artifact | str) -> s.Artifact:
        """Allows it as another run's input."""
        where = path("artifacts", artifact, "/promote")
        return cast(s.Artifact, self._http.call("POST", where))

    # Stored agents

    def put_agent(self, name: str, agent: Object) -> s.StoredAgent:
        """Stores the next version, unless nothing has changed."""
        return cast(s.StoredAgent, self._http.call("PUT", path("agents", name), agent))

    def agent(self, name: str) -> s.StoredAgent:
        """Takes NAME or NAME@VERSION."""
        return cast(s.StoredAgent, self._http.call("GET", path("agents", name)))

    def agents(self) -> Iterator[s.StoredAgent]:
        return self._http.items("/v1/agents", {})

    def delete_agent(self, name: str) -> s.StoredAgent:
        """Every version. Runs keep their own copy."""
        return cast(s.StoredAgent, self._delete(path("agents", name)))

    # Schedules

    def put_schedule(
        self, name: str, cron: str, run: Object, **fields: Unpack[f.NewSchedule]
    ) -> s.Schedule:
        """Adds or replaces a schedule. `run` is the body of a new run."""
        body = {"cron": cron, "run": run, **fields}
        return cast(s.Schedule, self._http.call("PUT", path("schedules", name), body))

    def schedule(
        self, name: str, *, after: f.Time | None = None, limit: int | None = None
    ) -> s.Schedule:
        """`after` and `limit` choose its `next_times`."""
        where, query = path("schedules", name), {"after": after, "limit": limit}
        return cast(s.Schedule, self._http.call("GET", where, query=query))

    def schedules(self) -> Iterator[s.Schedule]:
        return self._http.items("/v1/schedules", {})

    def pause_schedule(self, name: str) -> s.Schedule:
        return cast(s.Schedule, self._http.call("POST", path("schedules", name, "/pause")))

    def resume_schedule(self, name: str) -> s.Schedule:
        """The times that passed while it was paused get no runs."""
        return cast(s.Schedule, self._http.call("POST", path("schedules", name, "/resume")))

    def delete_schedule(self, name: str) -> s.Schedule:
        """The runs that it has made go on."""
        return cast(s.Schedule, self._delete(path("schedules", name)))

    def run_schedule(
        self,
        name: str,
        *,
        tools: Sequence[Tool] = (),
        wait: bool = True,
        idempotency_key: str | None = None,
    ) -> Run:
        """Makes one of its runs now."""
        where = path("schedules", name, "/run")
        return self._post_once(where, {}, wait, idempotency_key, tools)

    # Access

    def create_key(
        self, name: str, scopes: Sequence[str], *, project: str | None = None
    ) -> s.NewKey:
        """Its `key` is never shown again."""
        body = {"name": name, "scopes": scopes, "project": project}
        return cast(s.NewKey, self._http.call("POST", "/v1/keys", body, repeatable=False))

    def keys(self) -> Iterator[s.Key]:
        return self._http.items("/v1/keys", {})

    def revoke_key(self, name: str) -> s.Key:
        return cast(s.Key, self._delete(path("keys", name)))

    def sign_in_link(self, run: Run | str | None = None) -> str:
        """A URL that signs one browser in, once, and opens the run if one is given."""
        link = self._http.url + str((self._http.call("POST", "/v1/sign-in-links"))["path"])
        if run is None:
            return link
        return f"{link}&next={urllib.parse.quote(path('runs', run).removeprefix('/v1'))}"

    # The server

    def test_rules(
        self, rules: Sequence[Object] | None = None, runs: int | None = None
    ) -> s.RulesReport:
        """What these rules, or else the server's, would have done to the latest runs."""
        body = {"rules": rules, "runs": runs}
        return cast(s.RulesReport, self._http.call("POST", "/v1/rules/test", body))

    def reload(self) -> builtins.list[str]:
        """Has the server read its configuration again. Returns the changes that need a restart."""
        reply = self._http.call("POST", "/v1/reload")
        return cast(builtins.list[str], reply["needs_restart"])

    def restored(self) -> s.Restored:
        """Counts the runs that are marked as restored from a backup."""
        return cast(s.Restored, self._http.call("GET", "/v1/restored"))

    def clear_restored(self) -> s.Restored:
        """Clears that mark, so that they write unasked."""
        return cast(s.Restored, self._http.call("DELETE", "/v1/restored"))

    def alive(self) -> bool:
        """Asks once, with no retries."""
        return self._probe("/healthz")

    def ready(self) -> bool:
        """Whether the server takes new runs. Asks once, with no retries."""
        return self._probe("/readyz")

    def metrics(self) -> str:
        """In Prometheus's text format."""
        return (self._http.fetch("GET", "/metrics")).decode()

    def openapi(self) -> Object:
        return cast(Object, self._http.call("GET", "/openapi.json"))

    def _probe(self, where: str) -> bool:
        try:
            self._http.fetch("GET", where, retries=0)
        except ConnectionFailed:
            return False
        except APIError as error:
            if error.status < HTTPStatus.INTERNAL_SERVER_ERROR:
                raise
            return False
        return True

    def _dry_run(self, where: str, body: Mapping[str, object]) -> Any:
        return self._http.call("POST", where, body, query={"dry_run": True})

    def _delete(self, where: str, query: Object | None = None) -> Any:
        return self._http.call("DELETE", where, query=query, repeatable=False)

    def _post_once(
        self,
        where: str,
        body: Mapping[str, object],
        wait: bool,
        key: str | None,
        tools: Sequence[Tool] = (),
    ) -> Run:
        return self._post(where, body, wait, tools, key or str(uuid.uuid4()))

    def _post(
        self,
        where: str,
        body: Mapping[str, object],
        wait: bool,
        tools: Sequence[Tool] = (),
        key: str | None = None,
    ) -> Run:
        named = by_name(tools)
        seconds = LONG_POLL_SECONDS if wait else 0
        run: Run = self._http.call("POST", where, body, key=key, wait=seconds)
        if wait and (self._answer(run, named) or under_way(run)):
            return self.wait(run, tools=tools)
        return run

    def _answer(self, run: Run, tools: Mapping[str, Tool]) -> bool:
        """Returns whether the run, or its sub-agent, was waiting for one of the tools."""
        waiter, waiting = pending(run)
        if not waiting or waiting["reason"] != "call" or waiting["target"] not in tools:
            return False
        PendingCall(self._http, waiter, waiting, tools[waiting["target"]]).answer()
        return True
