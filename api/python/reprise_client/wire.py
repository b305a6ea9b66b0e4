"""JSON and HTTP, with retries."""

import http.client
import json
import random
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from typing import Any

from .errors import APIError, ConnectionFailed
from .shapes import Event

BROKEN = (OSError, http.client.HTTPException)
PASSING_STATUSES = (408, 429, 502, 503, 504)
LONGEST_PAUSE = 120


def dumps(value: object) -> str:
    """As `json.dumps`, but for numbers of any length: `Decimal` has no limit on digits."""
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            raise TypeError("the keys of a JSON object must be strings")
        return "{" + ",".join(f"{json.dumps(k)}:{dumps(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(dumps, value)) + "]"
    if isinstance(value, int | Decimal) and not isinstance(value, bool):
        if not (number := Decimal(value)).is_finite():
            raise ValueError(f"JSON has no {number}")
        return str(number)
    return json.dumps(value, allow_nan=False)


def loads(text: bytes) -> Any:
    return json.loads(text, parse_int=lambda n: int(n) if len(n) < 600 else int(Decimal(n)))


def read_events(lines: Iterable[bytes]) -> Iterator[Event]:
    """An event that was cut short is dropped."""
    fields: dict[bytes, bytes] = {}
    for line in lines:
        if line not in (b"\n", b"\r\n"):
            name, _, value = line.rstrip(b"\r\n").partition(b":")
            fields[name] = value.removeprefix(b" ")
            continue
        if b"data" in fields:
            kind = fields.get(b"event", b"message").decode()
            yield Event(fields.get(b"id", b"").decode() or None, kind, loads(fields[b"data"]))
        fields = {}


def refusal(reply: urllib.error.HTTPError) -> APIError:
    header = reply.headers.get("Retry-After", "")
    after = float(header) if header.isdecimal() else None
    try:
        with reply:
            problem = json.load(reply)
        return APIError(reply.code, problem["code"], problem["detail"], problem.get("field"), after)
    except (ValueError, KeyError, TypeError, *BROKEN):  # It came from a proxy.
        return APIError(reply.code, "http_error", str(reply.reason), None, after)


class NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect would take the key along, and turn a POST into a GET."""

    def redirect_request(self, *args: object, **named: object) -> None:
        return None


class Wire:
    def __init__(self, url: str, key: str, timeout: float, retries: int) -> None:
        if not url.startswith(("http://", "https://")):
            raise ValueError(f"expected a URL that starts with http:// or https://, not {url!r}")
        if not (key.isascii() and key.isprintable()):
            raise ValueError("the API key holds a character that is not printable ASCII")
        self.url = url.rstrip("/")
        self.timeout = timeout
        self.retries = retries
        self._key = key
        self._opener = urllib.request.build_opener(NoRedirects)

    def open(
        self,
        method: str,
        path: str,
        query: Mapping[str, object] | None = None,
        body: object = None,
        headers: Mapping[str, str] | None = None,
        wait: float = 0,
    ) -> http.client.HTTPResponse:
        """One attempt. `body` is sent as it is if it is bytes, and otherwise as JSON."""
        given = {name: value for name, value in (query or {}).items() if value is not None}
        if wait:
            given["wait"] = f"{wait:.3f}"
        request = urllib.request.Request(
            f"{self.url}{path}?{urllib.parse.urlencode(given)}".removesuffix("?"),
            headers={"Authorization": f"Bearer {self._key}", **(headers or {})},
            method=method,
        )
        if isinstance(body, bytes):
            request.data = body
            request.add_header("Content-Type", "application/octet-stream")
        elif body is not None:
            request.data = dumps(body).encode()
            request.add_header("Content-Type", "application/json")
        try:
            reply: http.client.HTTPResponse = self._opener.open(request, None, self.timeout + wait)
        except urllib.error.HTTPError as refused:
            raise refusal(refused) from None
        return reply

    def pause_or_raise(self, error: Exception, failures: int) -> None:
        """Returns when it is time to try again. `failures` counts this one."""
        pause = min(0.25 * 2 ** min(failures - 1, 5), 8) * random.uniform(0.75, 1)
        if isinstance(error, APIError):
            pause = max(pause, error.retry_after or 0)
            lasting = error.status not in PASSING_STATUSES or pause > LONGEST_PAUSE
            if lasting or failures > self.retries:
                raise error
        elif failures > self.retries:
            raise ConnectionFailed(f"no reply from {self.url}: {error}") from error
        time.sleep(pause)

    def fetch(self, method: str, path: str, **options: Any) -> bytes:
        """Retries, so the request must be safe to repeat."""
        failures = 0
        while True:
            try:
                with self.open(method, path, **options) as reply:
                    return reply.read()
            except (APIError, *BROKEN) as error:
                failures += 1
                self.pause_or_raise(error, failures)

    def call(self, method: str, path: str, **options: Any) -> Any:
        return loads(self.fetch(method, path, **options))
