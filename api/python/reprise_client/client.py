"""The routes, as methods."""

import http.client
import io
import math
import os
import time
import urllib.parse
import uuid
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from typing import Any, BinaryIO

from .errors import APIError, RepriseError
from .shapes import Batch, Decided, Event, FailureGroup, File, Forecast, Object, Run, Schedule, Step
from .wire import BROKEN, Wire, read_events

PART_BYTES = 8 << 20
LONG_POLL_SECONDS = 30
DECISIONS_PER_REQUEST = 1000
BATCH_POLL_SECONDS = 0.25


def under_way(run: Run) -> bool:
    """Whether the run goes on by itself."""
    waiting = run["waiting"]
    if "sub_agent_waiting" in run:
        return False
    return waiting.get("needs") == "nothing" if waiting else run["status"] in ("queued", "running")


def path_of(run: Run | str) -> str:
    return "/v1/runs/" + urllib.parse.quote(run if isinstance(run, str) else run["id"], safe="")


def batch_path(batch: Batch | str) -> str:
    name = batch if isinstance(batch, str) else batch["id"]
    return "/v1/retries/" + urllib.parse.quote(name, safe="")


def with_start_as_text(body: Object) -> Object:
    start = body.get("start_at")
    if not isinstance(start, datetime):
        return body
    if start.utcoffset() is None:
        raise ValueError("start_at needs a time zone, as in datetime.now(timezone.utc)")
    return body | {"start_at": start.isoformat()}


def schedule_path(name: str) -> str:
    return "/v1/schedules/" + urllib.parse.quote(name, safe="")


class Client:
    """Threads may share one. `url` and `api_key` default to REPRISE_URL and REPRISE_API_KEY.

    A method that takes `wait` returns once the run has ended, or waits for a decision or a signal;
    with `wait=False`, as soon as the server has recorded the request. Other keywords are the fields
    of the request, under the API's own names. `start_at` may be a `datetime` with a time zone.
    """

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        timeout: float = 60,
        retries: int = 6,
    ) -> None:
        key = (api_key or os.environ.get("REPRISE_API_KEY", "")).strip()
        if not key:
            raise RepriseError("there is no API key: pass api_key, or set REPRISE_API_KEY")
        url = url or os.environ.get("REPRISE_URL") or "http://127.0.0.1:7420"
        self._wire = Wire(url, key, timeout, retries)

    def run(
        self,
        task: str | None = None,
        *,
        wait: bool = True,
        idempotency_key: str | None = None,
        **fields: Any,
    ) -> Run:
        return self._make("/v1/runs", {"task": task, **fields}, wait, idempotency_key)

    def replay(
        self,
        run: Run | str,
        *,
        wait: bool = True,
        idempotency_key: str | None = None,
        **fields: Any,
    ) -> Run:
        return self._make(f"{path_of(run)}/replay", fields, wait, idempotency_key)

    def fork(
        self,
        run: Run | str,
        *,
        wait: bool = True,
        idempotency_key: str | None = None,
        **fields: Any,
    ) -> Run:
        return self._make(f"{path_of(run)}/fork", fields, wait, idempotency_key)

    def retry(self, run: Run | str, *, wait: bool = True, **fields: Any) -> Run:
        """A run has one retry, which the same call gives again."""
        return self._post(f"{path_of(run)}/retry", fields, wait)

    def forecast(self, **fields: Any) -> Forecast:
        """What `retry_all` would reuse, send and ask. Starts nothing."""
        forecast: Forecast = self._wire.call(
            "POST", "/v1/retries", query={"dry_run": "true"}, body=fields
        )
        return forecast

    def retry_all(
        self,
        *,
        wait: bool = True,
        progress: Callable[[Batch], object] | None = None,
        **fields: Any,
    ) -> Batch:
        """Retries `runs`, a list of ids, or the failures that match `filter`, as one batch."""
        batch: Batch = self._wire.call("POST", "/v1/retries", body=fields)
        return self.batch(batch, wait=True, progress=progress) if wait else batch

    def batch(
        self,
        batch: Batch | str,
        *,
        wait: bool = False,
        progress: Callable[[Batch], object] | None = None,
    ) -> Batch:
        """With `wait`, returns once the batch has ended and none of its retries is running.
        `progress` gets the batch each time it is read."""
        while True:
            found: Batch = self._wire.call("GET", batch_path(batch))
            if progress:
                progress(found)
            if not wait or (found["status"] != "running" and not found["counts"]["running"]):
                return found
            time.sleep(BATCH_POLL_SECONDS)

    def batch_runs(self, batch: Batch | str, status: str | None = None) -> Iterator[Object]:
        return self._items(f"{batch_path(batch)}/runs", {"status": status})

    def cancel_batch(self, batch: Batch | str) -> Batch:
        """Starts no more of its retries. Those that have started go on."""
        cancelled: Batch = self._wire.call("POST", f"{batch_path(batch)}/cancel", body={})
        return cancelled

    def put_schedule(self, name: str, cron: str, run: Object, **fields: Any) -> Schedule:
        """Adds or replaces a schedule. `run` is the body of a new run."""
        return self._schedule("PUT", schedule_path(name), {"cron": cron, "run": run, **fields})

    def schedule(self, name: str) -> Schedule:
        return self._schedule("GET", schedule_path(name))

    def schedules(self) -> Iterator[Schedule]:
        return self._items("/v1/schedules", {})

    def pause_schedule(self, name: str) -> Schedule:
        return self._schedule("POST", f"{schedule_path(name)}/pause")

    def resume_schedule(self, name: str) -> Schedule:
        """The times that passed while it was paused get no runs."""
        return self._schedule("POST", f"{schedule_path(name)}/resume")

    def delete_schedule(self, name: str) -> Schedule:
        """The runs that it has made go on."""
        return self._schedule("DELETE", schedule_path(name))

    def run_schedule(
        self, name: str, *, wait: bool = True, idempotency_key: str | None = None
    ) -> Run:
        """Makes one of its runs now."""
        return self._make(f"{schedule_path(name)}/run", {}, wait, idempotency_key)

    def follow_up(
        self,
        run: Run | str,
        task: str,
        *,
        wait: bool = True,
        idempotency_key: str | None = None,
        **fields: Any,
    ) -> Run:
        body = {"task": task, **fields}
        return self._make(f"{path_of(run)}/follow_up", body, wait, idempotency_key)

    def decide(self, run: Run, decision: str, *, wait: bool = True, **fields: Any) -> Run:
        """Decides what `run` shows as `waiting`, and never a later matter: if the run has moved
        on, even through this decision with its reply lost, the code is `stale_decision`. If it is
        a sub-agent that waits, decides that, and still returns `run` as it then is."""
        if below := run.get("sub_agent_waiting"):
            body = {"id": below["waiting"]["id"], "decision": decision, **fields}
            self._post(f"{path_of(below['run'])}/decisions", body, wait=False)
            return self.wait(run) if wait else self.get(run)
        if not run["waiting"]:
            raise RepriseError(f"{run['id']} is not waiting for a decision: it is {run['status']}")
        body = {"id": run["waiting"]["id"], "decision": decision, **fields}
        return self._post(f"{path_of(run)}/decisions", body, wait)

    def decide_many(self, runs: Iterable[Run], decision: str, **fields: Any) -> list[Decided]:
        """Decides what each run, or its sub-agent, shows as `waiting`, and says what became of
        each wait. One that has ended is `stale`, even if this decision ended it and its reply was
        lost. Does not wait for the runs."""
        ids: dict[str, None] = {}  # A run and its sub-agent may both be given.
        for run in runs:
            below = run.get("sub_agent_waiting")
            waiting = below["waiting"] if below else run["waiting"]
            if not waiting:
                raise RepriseError(f"{run['id']} is not waiting for a decision")
            ids[waiting["id"]] = None
        items = [{"id": wait, "decision": decision, **fields} for wait in ids]
        results: list[Decided] = []
        for start in range(0, len(items), DECISIONS_PER_REQUEST):
            body = {"decisions": items[start : start + DECISIONS_PER_REQUEST]}
            results += self._wire.call("POST", "/v1/decisions", body=body)["data"]
        return results

    def signal(
        self,
        run: Run | str,
        name: str,
        value: Any = None,
        *,
        wait: bool = False,
        idempotency_key: str | None = None,
    ) -> Run:
        """If `run` shows a sub-agent that waits for this signal, sends it there, and still returns
        `run` as it then is."""
        below = None if isinstance(run, str) else run.get("sub_agent_waiting")
        body = {"name": name, "value": value}
        if below and name in below["waiting"].get("signals", ()):
            self._make(f"{path_of(below['run'])}/signals", body, False, idempotency_key)
            return self.wait(run) if wait else self.get(run)
        return self._make(f"{path_of(run)}/signals", body, wait, idempotency_key)

    def message(
        self,
        run: Run | str,
        text: str,
        *,
        interrupt: bool = False,
        wait: bool = False,
        idempotency_key: str | None = None,
    ) -> Run:
        body = {"text": text, "interrupt": interrupt}
        return self._make(f"{path_of(run)}/messages", body, wait, idempotency_key)

    def compare_trial(self, trial: Run | str) -> Object:
        """Where the writes of a `fork(run, trial=True)` that has ended differ from the run's."""
        comparison: Object = self._wire.call("GET", f"{path_of(trial)}/trial")
        return comparison

    def cancel(self, run: Run | str, *, wait: bool = True) -> Run:
        return self._post(f"{path_of(run)}/cancel", {}, wait)

    def get(self, run: Run | str) -> Run:
        found: Run = self._wire.call("GET", path_of(run))
        return found

    def wait(self, run: Run | str, timeout: float = math.inf) -> Run:
        """Raises `TimeoutError` if the run is still under way after `timeout` seconds."""
        deadline = time.monotonic() + timeout
        while True:
            left = max(0, min(deadline - time.monotonic(), LONG_POLL_SECONDS))
            found: Run = self._wire.call("GET", path_of(run), wait=left)
            if not under_way(found):
                return found
            if time.monotonic() >= deadline:
                raise TimeoutError(f"{found['id']} is still {found['status']}")

    def stream(self, run: Run | str, after: str | None = None) -> Iterator[Event]:
        """Events from the start, or after the one whose id is `after`. The last is `end`, which
        holds the run. Reconnects with no gap and no repeat in the journal's events."""
        failures = 0
        while True:
            headers = {"Accept": "text/event-stream"} | ({"Last-Event-ID": after} if after else {})
            try:
                with self._wire.open("GET", f"{path_of(run)}/events", headers=headers) as reply:
                    failures = 0
                    for event in read_events(reply):
                        after = event.id or after
                        yield event
                        if event.type == "end":
                            return
                raise ConnectionError("the stream ended before the run")
            except (APIError, *BROKEN) as error:
                failures += 1
                self._wire.pause_or_raise(error, failures)

    def steps(self, run: Run | str, after: int = 0) -> list[Step]:
        return list(self._items(f"{path_of(run)}/steps", {"cursor": after or None}))

    def test_rules(self, rules: list[Object] | None = None, runs: int | None = None) -> Object:
        """What these rules, or else the server's, would have done to the latest runs."""
        report: Object = self._wire.call(
            "POST", "/v1/rules/test", body={"rules": rules, "runs": runs}
        )
        return report

    def failures(self, metadata: Object | None = None, **filters: str) -> list[FailureGroup]:
        """The open failures that match, grouped by first cause. The largest group comes first."""
        labels = {f"metadata.{name}": value for name, value in (metadata or {}).items()}
        return list(self._items("/v1/failures", filters | labels))

    def dismiss(self, group: FailureGroup | str, note: str, **filters: Any) -> int:
        """Closes a group, or a cause, and returns how many runs that was. A group is taken as it
        was shown, without the runs that have failed since. Repeat the filters that it came from."""
        body: Object = {"note": note, "filter": filters | {"cause": group}}
        if not isinstance(group, str):
            body |= {"filter": filters | {"cause": group["cause"]}, "last_at": group["last_at"]}
        dismissed = 0
        while True:
            reply = self._wire.call("POST", "/v1/dismissals", body=body)
            dismissed += int(reply["dismissed"])
            if not reply["remaining"]:
                return dismissed

    def download(self, artifact: Object | str) -> bytes:
        name = artifact if isinstance(artifact, str) else artifact["id"]
        return self._wire.fetch("GET", f"/v1/artifacts/{urllib.parse.quote(name, safe='')}/content")

    def upload(self, source: bytes | str | os.PathLike[str]) -> File:
        """Stores these bytes, or the file at this path, for a run's `inputs`."""
        with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(0)
            if size > PART_BYTES:
                return self._upload_in_parts(file, size)
            stored: File = self._wire.call("POST", "/v1/files", body=file.read())
            return stored

    def _upload_in_parts(self, file: BinaryIO, size: int) -> File:
        upload = self._wire.call("POST", "/v1/uploads", body={"size": size})
        path = f"/v1/uploads/{upload['id']}"
        failures = 0
        while not upload["digest"]:
            offset = file.seek(upload["received"])
            part = file.read(min(PART_BYTES, size - offset))
            if not part and offset < size:
                self._wire.fetch("DELETE", path)
                raise RepriseError("the file shrank while it was being uploaded")
            try:
                upload = self._wire.call("PUT", path, query={"offset": offset}, body=part)
                failures = 0
            except APIError as error:
                if error.status != http.client.CONFLICT:
                    raise
                # The part had arrived, and only its reply was lost.
                failures += 1
                self._wire.pause_or_raise(ConnectionError(error), failures)
                upload = self._wire.call("GET", path)
        return {"digest": upload["digest"], "size": size}

    def _make(self, path: str, body: Object, wait: bool, key: str | None) -> Run:
        return self._post(path, body, wait, {"Idempotency-Key": key or str(uuid.uuid4())})

    def _post(
        self, path: str, body: Object, wait: bool, headers: dict[str, str] | None = None
    ) -> Run:
        seconds = LONG_POLL_SECONDS if wait else 0
        body = with_start_as_text(body)
        run: Run = self._wire.call("POST", path, body=body, headers=headers, wait=seconds)
        return self.wait(run) if wait and under_way(run) else run

    def _schedule(self, method: str, path: str, body: Object | None = None) -> Schedule:
        schedule: Schedule = self._wire.call(method, path, body=body)
        return schedule

    def _items(self, path: str, query: Object) -> Iterator[Any]:
        while True:
            page = self._wire.call("GET", path, query=query)
            yield from page["data"]
            if page["next_cursor"] is None:
                return
            query = query | {"cursor": page["next_cursor"]}

    # Last, because from here on it hides the built-in `list` from annotations.
    def list(self, **filters: str | int) -> Iterator[Run]:
        """Every run that matches, newest first, fetched a page at a time."""
        return self._items("/v1/runs", filters)
