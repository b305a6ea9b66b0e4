"""Which failed requests are tried again, and when. No I/O."""

import json
import random

import httpx

from .errors import APIError, ConnectionFailed

Failure = APIError | httpx.TransportError
FAILURES = (APIError, httpx.TransportError)
PASSING_STATUSES = (408, 429, 502, 503, 504)
LONGEST_PAUSE = 120


def error_of(reply: httpx.Response) -> APIError:
    header = reply.headers.get("Retry-After", "")
    after = float(header) if header.isdecimal() else None
    status = reply.status_code
    no_effect = reply.headers.get("X-Should-Retry") == "true"
    try:
        problem = json.loads(reply.content)
        code, detail = problem["code"], problem["detail"]
        return APIError(status, code, detail, problem.get("field"), after, no_effect)
    except (ValueError, KeyError, TypeError):  # It came from a proxy.
        return APIError(status, "http_error", reply.reason_phrase, None, after)


def had_no_effect(failure: Failure) -> bool:
    if isinstance(failure, APIError):
        return failure.had_no_effect or failure.status in (408, 429)
    return isinstance(failure, httpx.ConnectError | httpx.ConnectTimeout)


class Attempts:
    """Of one request. Unless it is `repeatable`, only one that had no effect is followed."""

    def __init__(self, url: str, retries: int, repeatable: bool = True) -> None:
        self._url = url
        self._retries = retries
        self._repeatable = repeatable
        self._failures = 0

    def reset(self) -> None:
        self._failures = 0

    def pause_after(self, failure: Failure) -> float:
        """The seconds until the next. Raises if there is to be none."""
        pause: float = min(0.25 * 2 ** min(self._failures, 5), 8) * random.uniform(0.75, 1)
        self._failures += 1
        last = self._failures > self._retries or not (self._repeatable or had_no_effect(failure))
        if isinstance(failure, APIError):
            pause = max(pause, failure.retry_after or 0)
            if last or failure.status not in PASSING_STATUSES or pause > LONGEST_PAUSE:
                raise failure
        elif last:
            cause = str(failure) or type(failure).__name__
            raise ConnectionFailed(f"no reply from {self._url}: {cause}") from failure
        return pause
