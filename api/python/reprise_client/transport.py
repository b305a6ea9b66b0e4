# Made by scripts/format from async_transport.py. Edit that file, not this one.
"""Requests, pages and streams over HTTP, with retries."""

from collections.abc import Iterator, Mapping
from typing import Any

import httpx

from .codec import EventParser, dumps, loads, query_of, with_times_as_text
from .connections import authorities_for, header_value, proxy_for
from .retries import FAILURES, Attempts, error_of
from .runtime import sleep
from .shapes import Event


class Transport:
    """Keeps no connection between requests, so it is safe across forks and event loops."""

    def __init__(
        self, url: str, key: str, project: str | None, timeout: float, retries: int
    ) -> None:
        if not url.startswith(("http://", "https://")):
            raise ValueError(f"expected a URL that starts with http:// or https://, not {url!r}")
        headers = {"Authorization": f"Bearer {header_value('the API key', key)}"}
        if project:
            headers["Reprise-Project"] = header_value("the project", project)
        self.url = url.rstrip("/")
        self._timeout = timeout
        self._retries = retries
        self._http = httpx.Client(
            headers=headers | {"Connection": "close"},
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            verify=authorities_for(url),
            proxy=proxy_for(url),
            trust_env=False,
        )

    def attempts(self, repeatable: bool = True, retries: int | None = None) -> Attempts:
        return Attempts(self.url, self._retries if retries is None else retries, repeatable)

    def fetch(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        query: Mapping[str, object] | None = None,
        key: str | None = None,
        wait: float = 0,
        repeatable: bool = True,
        retries: int | None = None,
    ) -> bytes:
        """`body` is sent as it is if it is bytes, and otherwise as JSON. `key` is the
        Idempotency-Key, and `wait` how long the server may hold the reply."""
        headers = {"Idempotency-Key": header_value("an idempotency key", key)} if key else {}
        params = query_of({**(query or {}), "wait": f"{wait:.3f}" if wait else None})
        content = None
        if isinstance(body, bytes):
            content, headers["Content-Type"] = body, "application/octet-stream"
        elif body is not None:
            text = dumps(with_times_as_text(body) if isinstance(body, Mapping) else body)
            content, headers["Content-Type"] = text.encode(), "application/json"
        attempts = self.attempts(repeatable, retries)
        while True:
            try:
                reply = self._http.request(
                    method,
                    self.url + path,
                    params=params,
                    content=content,
                    headers=headers,
                    timeout=self._timeout + wait,
                )
                if not reply.is_success:
                    raise error_of(reply)
                return reply.content
            except FAILURES as failure:
                sleep(attempts.pause_after(failure))

    def call(self, method: str, path: str, body: object = None, **options: Any) -> Any:
        return loads(self.fetch(method, path, body, **options))

    def items(self, path: str, query: Mapping[str, object]) -> Iterator[Any]:
        while True:
            page = self.call("GET", path, query=query)
            yield from page["data"]
            if page["next_cursor"] is None:
                return
            query = {**query, "cursor": page["next_cursor"]}

    def stream(self, path: str, after: str | None) -> Iterator[Event]:
        attempts = self.attempts()
        while True:
            headers = {"Accept": "text/event-stream"} | ({"Last-Event-ID": after} if after else {})
            try:
                with self._http.stream(
                    "GET", self.url + path, headers=headers, timeout=self._timeout
                ) as reply:
                    if not reply.is_success:
                        reply.read()
                        raise error_of(reply)
                    attempts.reset()
                    parser = EventParser()
                    for piece in reply.iter_bytes():
                        for event in parser.feed(piece):
                            after = event.id or after
                            yield event
                            if event.type == "end":
                                return
                raise httpx.ReadError("the stream ended before the run")
            except FAILURES as failure:
                sleep(attempts.pause_after(failure))
