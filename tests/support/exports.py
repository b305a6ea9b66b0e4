"""Reads and writes exports (docs/reference/runs/export.md), to make files that are wrong."""

import base64
import hashlib
import json
import secrets
import subprocess
from dataclasses import dataclass

PIECE = 192 * 1024


def dumps(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def digest(content):
    return hashlib.sha256(content).hexdigest()


def event_hash(previous, run, seq, kind, at, data):
    return digest(f"{previous}\n{run}\n{seq}\n{kind}\n{at}\n{data}".encode())


def new_run_id():
    return "run_01" + "".join(secrets.choice("0123456789abcdef") for _ in range(24))


def export_of(server, run):
    response = server.request("GET", f"/v1/runs/{run['id']}/export")
    assert response.status == 200, response.body
    return response.body


class Signer:
    """Another server's key."""

    def __init__(self, directory):
        self.key, self.statement = directory / "other.key", directory / "statement"
        self.openssl("genpkey", "-algorithm", "ed25519", "-out", self.key)
        der = self.openssl("pkey", "-in", self.key, "-pubout", "-outform", "DER")
        self.public_key = der[-32:].hex()

    @staticmethod
    def openssl(*args):
        return subprocess.run(["openssl", *args], capture_output=True, check=True).stdout

    def seal(self, run, head):
        self.statement.write_text(f"reprise-seal-1\n{run}\n{head}")
        signature = self.openssl(
            "pkeyutl", "-sign", "-rawin", "-inkey", self.key, "-in", self.statement
        )
        return {"public_key": self.public_key, "signature": signature.hex()}


@dataclass
class Export:
    run: str
    events: list
    blobs: dict

    @classmethod
    def parse(cls, text):
        header, *lines = (json.loads(line) for line in text.splitlines())
        blobs = {}
        for line in lines:
            if name := line.get("blob"):
                blobs[name] = blobs.get(name, b"") + base64.b64decode(line["base64"])
        return cls(header["run"], [line for line in lines if "seq" in line], blobs)

    def first(self, kind):
        return next(event["data"] for event in self.events if event["type"] == kind)

    def renamed(self):
        """As the first run of a new family."""
        self.run = self.first("run.created")["family"] = new_run_id()
        return self

    def attach(self, kind, key, path, content):
        entry = {"path": path, "digest": digest(content), "size": len(content)}
        self.first(kind).setdefault(key, []).append(entry)
        self.blobs[digest(content)] = content

    def write(self, signer):
        lines, head = [{"format": "reprise-export", "version": 1, "run": self.run}], ""
        for seq, event in enumerate(self.events, 1):
            head = event_hash(head, self.run, seq, event["type"], event["at"], dumps(event["data"]))
            lines.append(event | {"seq": seq, "hash": head})
        events = dumps(self.events)
        for name in sorted((name for name in self.blobs if name in events), key=events.index):
            content = self.blobs[name]
            for at in range(0, len(content) or 1, PIECE):
                piece = base64.b64encode(content[at : at + PIECE]).decode()
                lines.append({"blob": name, "offset": at, "base64": piece})
        seals = [signer.seal(self.run, head)]
        lines.append({"events": len(self.events), "head": head, "seals": seals})
        return "".join(dumps(line) + "\n" for line in lines).encode()
