"""HTTP/1.1 messages, to and from the arguments and the result of a call."""

from __future__ import annotations

import json
import re
from binascii import a2b_base64, b2a_base64
from http import HTTPStatus

from .. import masks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MAX_HEAD = 64 << 10
MAX_BODY = 10 << 20
MAX_ESCAPED_BODY = 14 << 20  # So that a body as text fits a frame.

# The server frames each request anew, and asks for a reply that it can read.
NOT_PASSED_ON = {
    *("connection", "keep-alive", "proxy-connection", "proxy-authorization", "te", "trailer"),
    *("transfer-encoding", "upgrade", "content-length", "expect", "accept-encoding"),
}
ERROR_STATUS = {
    "invalid_request": 400,
    "request_too_large": 413,
    "host_unreachable": 502,
    "http_failed": 502,
    "response_too_large": 502,
    "http_timeout": 504,
}
PHRASES = {status.value: status.phrase for status in HTTPStatus}
AUTHORITY = re.compile(r"(?:\[([^\]]{1,45})\]|([^:\[\]]{1,254}))(?::([0-9]{1,5})?)?")
NOT_TEXT = re.compile(rb"[\x00-\x08\x0b\x0c\x0e-\x1f]")


class Refusal(Exception):
    """A request that cannot even be put as a call."""

    def __init__(self, message: str, code: str = "invalid_request") -> None:
        self.error = {"code": code, "message": message}


def decode(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("latin-1")


class Origin:
    def __init__(self, scheme: str, authority: str) -> None:
        self.scheme = scheme.lower()
        user, at, authority = authority.rpartition("@")
        self.userinfo = user + at
        parts = AUTHORITY.fullmatch(authority.lower())
        if not parts or not authority.isascii() or not authority.isprintable():
            raise Refusal("The URL's host is not valid")
        usual = 443 if self.scheme == "https" else 80
        self.host = parts[1] or parts[2]
        self.port = int(parts[3] or usual)
        self.authority = f"[{self.host}]" if parts[1] else self.host
        self.authority += "" if self.port == usual else f":{self.port}"
        self.target = f"{self.scheme}://{self.authority}"


class Request:
    def __init__(self, head: bytes) -> None:
        first, *self.lines = head.strip(b"\r\n").split(b"\r\n")
        words = first.split(b" ")
        if len(words) != 3 or not words[2].startswith(b"HTTP/1."):
            raise Refusal("The request is not HTTP/1.1")
        words[1] = re.sub(rb"[^!-~]", lambda byte: b"%%%02X" % byte[0][0], words[1])
        self.method, self.path, self.version = map(decode, words)
        self.headers: dict[str, tuple[str, list[str]]] = {}
        for line in self.lines:
            name, colon, value = decode(line).partition(":")
            if not colon:
                raise Refusal("A header has no colon")
            self.headers.setdefault(name.lower(), (name, []))[1].append(value.strip(" \t"))
        self.keep_alive = self.version != "HTTP/1.0" and "close" not in self.words("connection")

    def words(self, name: str) -> list[str]:
        values = self.headers.get(name, ("", []))[1]
        return [word.strip().lower() for value in values for word in value.split(",")]

    def locate(self, tunnel: Origin | None) -> Origin:
        """Finds where the request is going, and leaves only the rest of its URL in `path`."""
        parts = re.fullmatch(r"(?i)(https?)://([^/?#]*)/?([^#]*).*", self.path)
        if parts:
            self.path = "/" + parts[3]
            return Origin(parts[1], parts[2])
        if not tunnel or not self.path.startswith("/"):
            raise Refusal("This proxy takes only http:// and https:// URLs")
        return tunnel

    def arguments(self, origin: Origin, body: bytes) -> dict[str, Any]:
        dropped = NOT_PASSED_ON | set(self.words("connection"))
        if all(Origin(origin.scheme, host).target == origin.target for host in self.words("host")):
            dropped.add("host")  # Any other is left for the server to refuse.
        headers = {
            name: masked if len(masked) > 1 else masked[0]
            for key, (name, values) in self.headers.items()
            if key not in dropped
            for masked in [[masks.on_header(name, value) for value in values]]
        }
        url = f"{origin.scheme}://{origin.userinfo}{origin.authority}{self.path}"
        return {"method": self.method, "url": url, "headers": headers} | body_fields(body)


def body_fields(body: bytes) -> dict[str, str]:
    if not NOT_TEXT.search(body) and (
        len(body) + sum(map(body.count, b'"\\\t\r\n')) <= MAX_ESCAPED_BODY
    ):
        try:
            return {"body": body.decode()}
        except UnicodeDecodeError:
            pass
    return {"body_base64": b2a_base64(body, newline=False).decode()}


def as_result(answer: dict[str, Any]) -> dict[str, Any]:
    """The response that stands for a `result` frame."""
    error, value = answer.get("error"), answer.get("value")
    if error:
        return {
            "status": ERROR_STATUS.get(error["code"], 403),
            # Most clients put the reason phrase in their exception.
            "reason": re.sub("[^ -~]", "?", f"{error['message']} ({error['code']})"),
            "headers": {
                "Content-Type": "text/plain; charset=utf-8",
                "Reprise-Error": error["code"],
            },
            "body": error["message"] + "\n",
        }
    if isinstance(value, dict) and isinstance(value.get("status"), int):
        return value
    # A person has said that a write happened, and given something other than a response.
    headers = {"Content-Type": "application/json"}
    return {"status": 200, "headers": headers, "body": json.dumps(value)}


def response(answer: dict[str, Any], method: str, keep_alive: bool) -> bytes:
    result = as_result(answer)
    status, text = result["status"], result.get("body") or ""
    body = (text if isinstance(text, str) else json.dumps(text)).encode(errors="replace")
    body = body or a2b_base64(result.get("body_base64") or "")
    lines = [f"HTTP/1.1 {status} {result.get('reason') or PHRASES.get(status, 'Unknown')}"]
    for name, values in (result.get("headers") or {}).items():
        if method == "HEAD" or name.lower() != "content-length":
            lines += (f"{name}: {v}" for v in (values if isinstance(values, list) else [values]))
    if method == "HEAD" or status in (204, 304):
        body = b""
    else:
        lines.append(f"Content-Length: {len(body)}")
    if not keep_alive:
        lines.append("Connection: close")
    return "\r\n".join([*lines, "", ""]).encode(errors="replace") + body
