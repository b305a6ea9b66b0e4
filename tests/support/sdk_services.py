"""Stand-ins on loopback, over HTTPS, that keep the rules of Stripe, S3 and OpenAI."""

import base64
import email
import gzip
import hashlib
import hmac
import json
import threading
import zlib
from urllib.parse import parse_qsl

from tests.support.site import Site

AWS_SECRET = "stand-in-secret"


class Faulty(Site):
    """Each of `faults` in turn takes the place of a write's reply, once its work has been done."""

    def __init__(self, certificate):
        super().__init__(certificate)
        self.faults = []
        self.lock = threading.Lock()

    def reply(self, visit, body, status=200, headers=None):
        with self.lock:
            fault = self.faults.pop(0) if self.faults and visit.command != "GET" else None
        if fault:
            fault(visit)
        else:
            visit.respond(body, status, headers)


class Stripe(Faulty):
    """A key gets its first reply again, and may not come back with other parameters."""

    def __init__(self, certificate, api_key):
        super().__init__(certificate)
        self.api_key = api_key
        self.charges = []
        self.by_key = {}

    @property
    def keys(self):
        return [request.headers["Idempotency-Key"] for request in self.requests]

    def answer(self, visit):
        asked = dict(parse_qsl(visit.received.body.decode()))
        key = visit.headers["Idempotency-Key"]
        if visit.headers["Authorization"] != f"Bearer {self.api_key}":
            return visit.respond({"error": {"type": "invalid_request_error"}}, 401)
        with self.lock:
            if key is None or key not in self.by_key:
                self.charges.append(asked)
                self.by_key[key] = asked, f"ch_{len(self.charges)}"
            first, name = self.by_key[key]
        if first != asked:
            return visit.respond({"error": {"type": "idempotency_error"}}, 400)
        charge = {"id": name, "object": "charge", "amount": int(asked["amount"])}
        # The client reports this id, and how long the request took, in its next one.
        return self.reply(visit, charge, headers={"Request-Id": f"req_{len(self.requests)}"})


def is_signed(visit):
    """Signature Version 4, for a request without a query."""
    parts = dict(p.split("=") for p in visit.headers["Authorization"].split(" ", 1)[1].split(", "))
    scope, names = parts["Credential"].split("/")[1:], parts["SignedHeaders"]
    headers = [f"{name}:{visit.headers[name]}" for name in names.split(";")]
    request = [visit.command, visit.path, "", *headers, "", names]
    request.append(visit.headers["X-Amz-Content-SHA256"])
    digest = hashlib.sha256("\n".join(request).encode()).hexdigest()
    text = "\n".join(["AWS4-HMAC-SHA256", visit.headers["X-Amz-Date"], "/".join(scope), digest])
    key = f"AWS4{AWS_SECRET}".encode()
    for piece in (*scope, text):
        key = hmac.digest(key, piece.encode(), "sha256")
    return key.hex() == parts["Signature"]


def joined_chunks(body):
    whole = b""
    while size := int(body.partition(b"\r\n")[0], 16):
        body = body.partition(b"\r\n")[2]
        whole, body = whole + body[:size], body[size + 2 :]
    return whole


class S3(Faulty):
    """A bucket without versions: to put the same bytes again changes nothing."""

    def __init__(self, certificate):
        super().__init__(certificate)
        self.objects = {}
        self.changes = 0

    def answer(self, visit):
        if not is_signed(visit):
            return visit.respond(b"<Error><Code>SignatureDoesNotMatch</Code></Error>", 403)
        if visit.command == "PUT":
            body, encodings = visit.received.body, visit.headers.get("Content-Encoding", "")
            stored = (
                joined_chunks(body) if "aws-chunked" in encodings else body,
                "gzip" in encodings,
            )
            self.changes += self.objects.get(visit.path) != stored
            self.objects[visit.path] = stored
        body, is_compressed = self.objects[visit.path]
        checksum = base64.b64encode(zlib.crc32(body).to_bytes(4, "big")).decode()
        headers = {"ETag": hashlib.sha256(body).hexdigest(), "x-amz-checksum-crc32": checksum}
        if visit.command == "PUT":
            return self.reply(visit, b"", headers=headers)
        encoding = {"Content-Encoding": "gzip"} if is_compressed else {}
        return self.reply(visit, body, headers=headers | encoding)


class OpenAI(Faulty):
    """Takes files and gives them back, and compresses its replies unasked."""

    def __init__(self, certificate):
        super().__init__(certificate)
        self.files = {}

    def answer(self, visit):
        if visit.command == "GET":
            body = self.files[visit.path.split("/")[-2]]
        else:
            head = f"Content-Type: {visit.headers['Content-Type']}\r\n\r\n".encode()
            parts = email.message_from_bytes(head + visit.received.body).get_payload()
            name = f"file-{len(self.files) + 1}"
            (self.files[name],) = (p.get_payload(decode=True) for p in parts if p.get_filename())
            body = json.dumps({"id": name, "object": "file"}).encode()
        self.reply(visit, gzip.compress(body), headers={"Content-Encoding": "gzip"})
