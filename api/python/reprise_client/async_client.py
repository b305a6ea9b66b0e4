"""The routes, as methods."""

import builtins
import io
import math
import os
import time
import urllib.parse
import uuid
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from http import HTTPStatus
from typing import Any, BinaryIO, cast

from typing_extensions import Unpack

from . import fields as f
from . import shapes as s
from .async_calls import AsyncPendingCall
from .async_transport import AsyncTransport
from .async_uploads import PART_BYTES, upload_in_parts
from .codec import path, with_times_as_text
from .errors import APIError, ConnectionFailed, RepriseError
from .runs import by_name, pending, under_way, with_tools
from .runtime import async_blocking, async_resolve, async_sleep
from .shapes import Object, Run
from .tools import Tool

LONG_POLL_SECONDS = 30
DECISIONS_PER_REQUEST = 1000
BATCH_POLL_SECONDS = 0.25

Source = bytes | str | os.PathLike[str]


def opened(source: Source) -> BinaryIO:
    return io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb")


def batch_body(fields: f.NewBatch) -> Object:
    times = {"filter": with_times_as_text(fields["filter"])} if fields.get("filter") else {}
    return {**fields, **times}


class AsyncClient:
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
        self._http = AsyncTransport(url, key, project, timeout, retries)

    # Starting runs

    async def run(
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
        return await self._post_once("/v1/runs", body, wait, idempotency_key, tools)

    async def plan_run(
        self, task: str | None = None, *, tools: Sequence[Tool] = (), **fields: Unpack[f.NewRun]
    ) -> s.RunPlan:
        """What `run` would grant, and send to the model. Starts nothing."""
        body = with_tools({"task": task, **fields}, tools)
        return cast(s.RunPlan, await self._dry_run("/v1/runs", body))

    async def replay(
        self,
        run: Run | str,
        *,
        wait: bool = True,
        idempotency_key: str | None = None,
        **fields: Unpack[f.Replay],
    ) -> Run:
        """Runs the code again against the record, as a new run."""
        return await self._post_once(path("runs", run, "/replay"), fields, wait, idempotency_key)

    async def fork(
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
        return await self._post_once(where, fields, wait, idempotency_key, tools)

    async def plan_fork(self, run: Run | str, **fields: Unpack[f.Fork]) -> s.ForkPlan:
        """Which writes `fork` would keep or reuse. Starts nothing."""
        return cast(s.ForkPlan, await self._dry_run(path("runs", run, "/fork"), fields))

    async def retry(
        self,
        run: Run | str,
        *,
        tools: Sequence[Tool] = (),
        wait: bool = True,
        **fields: Unpack[f.Retry],
    ) -> Run:
        """A run has one retry, which the same call gives again."""
        return await self._post(path("runs", run, "/retry"), fields, wait, tools)

    async def follow_up(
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
        return await self._post_once(where, body, wait, idempotency_key, tools)

    # Runs that are under way

    async def wait(
        self, run: Run | str, timeout: float = math.inf, *, tools: Sequence[Tool] = ()
    ) -> Run:
        """Raises `TimeoutError` if the run is still under way after `timeout` seconds. A tool that
        has begun is left to finish."""
        deadline = time.monotonic() + timeout
        named = by_name(tools)
        while True:
            left = max(0, min(deadline - time.monotonic(), LONG_POLL_SECONDS))
            found: Run = await self._http.call("GET", path("runs", run), wait=left)
            if not await self._answer(found, named) and not under_way(found):
                return found
            if time.monotonic() >= deadline:
                raise TimeoutError(f"{found['id']} is still {found['status']}")

    def stream(self, run: Run | str, after: str | None = None) -> AsyncIterator[s.Event]:
        """Events from the start, or after the one whose id is `after`. The last is `end`, which
        holds the run. Reconnects with no gap and no repeat in the journal's events."""
        return self._http.stream(path("runs", run, "/events"), after)

    async def decide(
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
            return await self._post(where, body, wait, tools)
        await self._post(where, body, wait=False)
        return await (self.wait(run, tools=tools) if wait else self.get(run))

    async def decide_many(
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
            results += (await self._http.call("POST", "/v1/decisions", body))["data"]
        return results

    async def signal(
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
            await self._post_once(where, body, False, idempotency_key)
            return await (self.wait(run, tools=tools) if wait else self.get(run))
        where = path("runs", run, "/signals")
        return await self._post_once(where, body, wait, idempotency_key, tools)

    async def callback(
        self, url: str, value: Any = True, *, idempotency_key: str | None = None
    ) -> None:
        """Sends the signal that a run's `callback_url()` made this URL for. It goes to this
        client's server, whatever host the URL names."""
        token = urllib.parse.urlsplit(url).path.rpartition("/")[2]
        key = idempotency_key or str(uuid.uuid4())
        await self._http.fetch("POST", path("callbacks", token), value, key=key)

    async def message(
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
        return await self._post_once(where, body, wait, idempotency_key, tools)

    async def cancel(self, run: Run | str, *, wait: bool = True) -> Run:
        """A write in flight settles first."""
        return await self._post(path("runs", run, "/cancel"), {}, wait)

    # Reading runs

    async def get(self, run: Run | str) -> Run:
        return cast(Run, await self._http.call("GET", path("runs", run)))

    def list(self, **filters: Unpack[f.RunFilter]) -> AsyncIterator[Run]:
        """Every run that matches, newest first. `limit` is the size of a page."""
        return self._http.items("/v1/runs", filters)

    async def steps(self, run: Run | str, after: int = 0) -> builtins.list[s.Step]:
        found = self._http.items(path("runs", run, "/steps"), {"cursor": after or None})
        return [step async for step in found]

    def calls(self, run: Run | str) -> AsyncIterator[s.Call]:
        return self._http.items(path("runs", run, "/calls"), {})

    def events(self, run: Run | str, after: int = 0) -> AsyncIterator[s.JournalEvent]:
        """The journal as it stands. `stream` follows it."""
        return self._http.items(path("runs", run, "/events"), {"cursor": after or None})

    async def compare_trial(self, trial: Run | str) -> s.Trial:
        """Where the writes of a `fork(run, trial=True)` that has ended differ from the run's."""
        return cast(s.Trial, await self._http.call("GET", path("runs", trial, "/trial")))

    def findings(
        self, run: Run | str | None = None, *, search: str | None = None
    ) -> AsyncIterator[s.Finding]:
        """Those of a run, or else those of the project that match `search`."""
        where = "/v1/findings" if run is None else path("runs", run, "/findings")
        return self._http.items(where, {"search": search})

    async def add_finding(self, run: Run | str, text: str, step: int | None = None) -> s.Finding:
        where, body = path("runs", run, "/findings"), {"text": text, "step": step}
        return cast(s.Finding, await self._http.call("POST", where, body, repeatable=False))

    async def verify(self, run: Run | str, *, all_projects: bool = False) -> s.Verification:
        """Whether the run's record is intact."""
        where, query = path("runs", run, "/verification"), {"all_projects": all_projects or None}
        return cast(s.Verification, await self._http.call("GET", where, query=query))

    async def export(self, run: Run | str) -> bytes:
        """The run and its files, as `import_run` takes them."""
        return await self._http.fetch("GET", path("runs", run, "/export"))

    async def import_run(self, source: Source) -> Run:
        """Takes an export's bytes, or its path."""
        with opened(source) as file:
            whole = await async_blocking(file.read, PART_BYTES + 1)
        if len(whole) <= PART_BYTES:
            return cast(Run, await self._http.call("POST", "/v1/imports", whole))
        query = {"file": (await self.upload(source))["digest"]}
        return cast(Run, await self._http.call("POST", "/v1/imports", query=query))

    async def delete(self, run: Run | str, *, family: bool = False) -> builtins.list[str]:
        """Deletes a run that has ended, or its whole family, and returns the ids that went."""
        reply = await self._delete(path("runs", run), {"family": family or None})
        return cast(builtins.list[str], reply["deleted"])

    # Incidents

    async def failures(
        self, metadata: Object | None = None, **filters: f.Time
    ) -> builtins.list[s.FailureGroup]:
        """The open failures that match, grouped by first cause. The largest group comes first."""
        found = self._http.items("/v1/failures", {**filters, "metadata": metadata})
        return [group async for group in found]

    async def dismiss(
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
            reply = await self._http.call("POST", "/v1/dismissals", body)
            dismissed += int(reply["dismissed"])
            if not reply["remaining"]:
                return dismissed

    async def forecast(self, **fields: Unpack[f.NewBatch]) -> s.Forecast:
        """What `retry_all` would reuse, send and ask. Starts nothing."""
        return cast(s.Forecast, await self._dry_run("/v1/retries", batch_body(fields)))

    async def retry_all(
        self,
        *,
        wait: bool = True,
        progress: Callable[[s.Batch], object] | None = None,
        **fields: Unpack[f.NewBatch],
    ) -> s.Batch:
        """Retries `runs`, a list of ids, or the failures that match `filter`, as one batch."""
        batch: s.Batch = await self._http.call("POST", "/v1/retries", batch_body(fields))
        return await self.batch(batch, wait=True, progress=progress) if wait else batch

    async def batch(
        self,
        batch: s.Batch | str,
        *,
        wait: bool = False,
        progress: Callable[[s.Batch], object] | None = None,
    ) -> s.Batch:
        """With `wait`, returns once the batch has ended and none of its retries is running.
        `progress` gets the batch each time it is read."""
        while True:
            found: s.Batch = await self._http.call("GET", path("retries", batch))
            if progress:
                await async_resolve(progress(found))
            if not wait or (found["status"] != "running" and not found["counts"]["running"]):
                return found
            await async_sleep(BATCH_POLL_SECONDS)

    def batches(self) -> AsyncIterator[s.Batch]:
        return self._http.items("/v1/retries", {})

    def batch_runs(
        self, batch: s.Batch | str, status: str | None = None
    ) -> AsyncIterator[s.BatchRun]:
        return self._http.items(path("retries", batch, "/runs"), {"status": status})

    async def cancel_batch(self, batch: s.Batch | str) -> s.Batch:
        """Starts no more of its retries. Those that have started go on."""
        return cast(s.Batch, await self._http.call("POST", path("retries", batch, "/cancel")))

    # Files

    async def upload(self, source: Source) -> s.File:
        """Stores these bytes, or the file at this path, for a run's `inputs`."""
        with opened(source) as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(0)
            if size > PART_BYTES:
                return await upload_in_parts(self._http, file, size)
            whole = await async_blocking(file.read)
        return cast(s.File, await self._http.call("POST", "/v1/files", whole))

    def artifacts(self, run: Run | str) -> AsyncIterator[s.Artifact]:
        """The files that the run made."""
        return self._http.items(path("runs", run, "/artifacts"), {})

    async def artifact(self, artifact: s.Artifact | str) -> s.Artifact:
        return cast(s.Artifact, await self._http.call("GET", path("artifacts", artifact)))

    async def download(self, artifact: s.Artifact | str) -> bytes:
        return await self._http.fetch("GET", path("artifacts", artifact, "/content"))

    async def promote(self, artifact: s.Artifact | str) -> s.Artifact:
        """Allows it as another run's input."""
        where = path("artifacts", artifact, "/promote")
        return cast(s.Artifact, await self._http.call("POST", where))

    # Stored agents

    async def put_agent(self, name: str, agent: Object) -> s.StoredAgent:
        """Stores the next version, unless nothing has changed."""
        return cast(s.StoredAgent, await self._http.call("PUT", path("agents", name), agent))

    async def agent(self, name: str) -> s.StoredAgent:
        """Takes NAME or NAME@VERSION."""
        return cast(s.StoredAgent, await self._http.call("GET", path("agents", name)))

    def agents(self) -> AsyncIterator[s.StoredAgent]:
        return self._http.items("/v1/agents", {})

    async def delete_agent(self, name: str) -> s.StoredAgent:
        """Every version. Runs keep their own copy."""
        return cast(s.StoredAgent, await self._delete(path("agents", name)))

    # Schedules

    async def put_schedule(
        self, name: str, cron: str, run: Object, **fields: Unpack[f.NewSchedule]
    ) -> s.Schedule:
        """Adds or replaces a schedule. `run` is the body of a new run."""
        body = {"cron": cron, "run": run, **fields}
        return cast(s.Schedule, await self._http.call("PUT", path("schedules", name), body))

    async def schedule(
        self, name: str, *, after: f.Time | None = None, limit: int | None = None
    ) -> s.Schedule:
        """`after` and `limit` choose its `next_times`."""
        where, query = path("schedules", name), {"after": after, "limit": limit}
        return cast(s.Schedule, await self._http.call("GET", where, query=query))

    def schedules(self) -> AsyncIterator[s.Schedule]:
        return self._http.items("/v1/schedules", {})

    async def pause_schedule(self, name: str) -> s.Schedule:
        return cast(s.Schedule, await self._http.call("POST", path("schedules", name, "/pause")))

    async def resume_schedule(self, name: str) -> s.Schedule:
        """The times that passed while it was paused get no runs."""
        return cast(s.Schedule, await self._http.call("POST", path("schedules", name, "/resume")))

    async def delete_schedule(self, name: str) -> s.Schedule:
        """The runs that it has made go on."""
        return cast(s.Schedule, await self._delete(path("schedules", name)))

    async def run_schedule(
        self,
        name: str,
        *,
        tools: Sequence[Tool] = (),
        wait: bool = True,
        idempotency_key: str | None = None,
    ) -> Run:
        """Makes one of its runs now."""
        where = path("schedules", name, "/run")
        return await self._post_once(where, {}, wait, idempotency_key, tools)

    # Access

    async def create_key(
        self, name: str, scopes: Sequence[str], *, project: str | None = None
    ) -> s.NewKey:
        """Its `key` is never shown again."""
        body = {"name": name, "scopes": scopes, "project": project}
        return cast(s.NewKey, await self._http.call("POST", "/v1/keys", body, repeatable=False))

    def keys(self) -> AsyncIterator[s.Key]:
        return self._http.items("/v1/keys", {})

    async def revoke_key(self, name: str) -> s.Key:
        return cast(s.Key, await self._delete(path("keys", name)))

    async def sign_in_link(self, run: Run | str | None = None) -> str:
        """A URL that signs one browser in, once, and opens the run if one is given."""
        link = self._http.url + str((await self._http.call("POST", "/v1/sign-in-links"))["path"])
        if run is None:
            return link
        return f"{link}&next={urllib.parse.quote(path('runs', run).removeprefix('/v1'))}"

    # The server

    async def test_rules(
        self, rules: Sequence[Object] | None = None, runs: int | None = None
    ) -> s.RulesReport:
        """What these rules, or else the server's, would have done to the latest runs."""
        body = {"rules": rules, "runs": runs}
        return cast(s.RulesReport, await self._http.call("POST", "/v1/rules/test", body))

    async def reload(self) -> builtins.list[str]:
        """Has the server read its configuration again. Returns the changes that need a restart."""
        reply = await self._http.call("POST", "/v1/reload")
        return cast(builtins.list[str], reply["needs_restart"])

    async def restored(self) -> s.Restored:
        """Counts the runs that are marked as restored from a backup."""
        return cast(s.Restored, await self._http.call("GET", "/v1/restored"))

    async def clear_restored(self) -> s.Restored:
        """Clears that mark, so that they write unasked."""
        return cast(s.Restored, await self._http.call("DELETE", "/v1/restored"))

    async def alive(self) -> bool:
        """Asks once, with no retries."""
        return await self._probe("/healthz")

    async def ready(self) -> bool:
        """Whether the server takes new runs. Asks once, with no retries."""
        return await self._probe("/readyz")

    async def metrics(self) -> str:
        """In Prometheus's text format."""
        return (await self._http.fetch("GET", "/metrics")).decode()

    async def openapi(self) -> Object:
        return cast(Object, await self._http.call("GET", "/openapi.json"))

    async def _probe(self, where: str) -> bool:
        try:
            await self._http.fetch("GET", where, retries=0)
        except ConnectionFailed:
            return False
        except APIError as error:
            if error.status < HTTPStatus.INTERNAL_SERVER_ERROR:
                raise
            return False
        return True

    async def _dry_run(self, where: str, body: Mapping[str, object]) -> Any:
        return await self._http.call("POST", where, body, query={"dry_run": True})

    async def _delete(self, where: str, query: Object | None = None) -> Any:
        return await self._http.call("DELETE", where, query=query, repeatable=False)

    async def _post_once(
        self,
        where: str,
        body: Mapping[str, object],
        wait: bool,
        key: str | None,
        tools: Sequence[Tool] = (),
    ) -> Run:
        return await self._post(where, body, wait, tools, key or str(uuid.uuid4()))

    async def _post(
        self,
        where: str,
        body: Mapping[str, object],
        wait: bool,
        tools: Sequence[Tool] = (),
        key: str | None = None,
    ) -> Run:
        named = by_name(tools)
        seconds = LONG_POLL_SECONDS if wait else 0
        run: Run = await self._http.call("POST", where, body, key=key, wait=seconds)
        if wait and (await self._answer(run, named) or under_way(run)):
            return await self.wait(run, tools=tools)
        return run

    async def _answer(self, run: Run, tools: Mapping[str, Tool]) -> bool:
        """Returns whether the run, or its sub-agent, was waiting for one of the tools."""
        waiter, waiting = pending(run)
        if not waiting or waiting["reason"] != "call" or waiting["target"] not in tools:
            return False
        await AsyncPendingCall(self._http, waiter, waiting, tools[waiting["target"]]).answer()
        return True
