"""A certificate authority that lasts as long as its sandbox, and is trusted nowhere else.

The standard library cannot make keys, so ECDSA on P-256 is worked out here. It need not resist an
attack: it only satisfies clients in the sandbox, whose requests the proxy reads anyway.
"""

from __future__ import annotations

import hashlib
import os
import socket
import ssl
from binascii import b2a_base64

from ..supervisor import TRUSTED_BUNDLE, TRUSTED_DIRECTORY

Point = tuple[int, int]

PRIME = 2**256 - 2**224 + 2**192 + 2**96 - 1
ORDER = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551
GENERATOR = (
    0x6B17D1F2E12C4247F8BCE6E563A440F277037D812DEB33A0F4A13945D898C296,
    0x4FE342E2FE1A7F9B8EE7EB4A7C0F9E162BCE33576B315ECECBB6406837BF51F5,
)

BOOLEAN, INTEGER, BITS, OCTETS, OID, TEXT = 1, 2, 3, 4, 6, 12
UTC_TIME, LONG_TIME, SEQUENCE, SET, IMPLICIT, EXPLICIT = 0x17, 0x18, 0x30, 0x31, 0x80, 0xA0
KEY_ID, KEY_USAGE, ALTERNATIVE_NAME, CONSTRAINTS, ISSUER_KEY_ID = 14, 15, 17, 19, 35
MAX_CONTEXTS = 64


def der(tag: int, *parts: bytes) -> bytes:
    body = b"".join(parts)
    size = len(body).to_bytes(1 if len(body) < 256 else 2, "big")
    return bytes([tag] if len(body) < 128 else [tag, 0x80 + len(size)]) + size + body


def integer(value: int) -> bytes:
    return der(INTEGER, value.to_bytes(value.bit_length() // 8 + 1, "big"))


def pem(label: str, data: bytes) -> str:
    lines = (b2a_base64(data[at : at + 48]).decode() for at in range(0, len(data), 48))
    return f"-----BEGIN {label}-----\n{''.join(lines)}-----END {label}-----\n"


TRUE = der(BOOLEAN, b"\xff")
CURVE = der(OID, bytes.fromhex("2a8648ce3d030107"))
KEY_TYPE = der(SEQUENCE, der(OID, bytes.fromhex("2a8648ce3d0201")), CURVE)
ECDSA_SHA256 = der(SEQUENCE, der(OID, bytes.fromhex("2a8648ce3d040302")))
ALWAYS = der(SEQUENCE, der(UTC_TIME, b"700101000000Z"), der(LONG_TIME, b"99991231235959Z"))


def common_name(text: bytes) -> bytes:
    return der(SET, der(SEQUENCE, der(OID, b"\x55\x04\x03"), der(TEXT, text)))


def extension(number: int, value: bytes, critical: bool = False) -> bytes:
    kind = der(OID, bytes([0x55, 0x1D, number]))
    return der(SEQUENCE, kind, TRUE if critical else b"", der(OCTETS, value))


# In lower case, because OpenSSL finds a certificate's file by a digest of its name in that form.
ISSUER = common_name(b"reprise sandbox authority")


def add(a: Point, b: Point) -> Point:
    rise, run = (3 * a[0] ** 2 - 3, 2 * a[1]) if a == b else (b[1] - a[1], b[0] - a[0])
    slope = rise * pow(run, -1, PRIME) % PRIME
    x = (slope**2 - a[0] - b[0]) % PRIME
    return x, (slope * (a[0] - x) - a[1]) % PRIME


class Key:
    def __init__(self) -> None:
        self.secret = int.from_bytes(os.urandom(40), "big") % (ORDER - 1) + 1
        self.point = GENERATOR
        for bit in bin(self.secret)[3:]:
            self.point = add(self.point, self.point)
            if bit == "1":
                self.point = add(self.point, GENERATOR)
        self.public = der(BITS, b"\0\4", *(part.to_bytes(32, "big") for part in self.point))
        self.id = hashlib.sha256(self.public).digest()[:20]

    def private(self) -> str:
        secret = der(OCTETS, self.secret.to_bytes(32, "big"))
        fields = integer(1), secret, der(EXPLICIT, CURVE), der(EXPLICIT + 1, self.public)
        return pem("EC PRIVATE KEY", der(SEQUENCE, *fields))

    def sign(self, data: bytes) -> bytes:
        nonce = Key()
        r = nonce.point[0] % ORDER
        digest = int.from_bytes(hashlib.sha256(data).digest(), "big")
        s = pow(nonce.secret, -1, ORDER) * (digest + r * self.secret) % ORDER
        return der(BITS, b"\0", der(SEQUENCE, integer(r), integer(s)))

    def certify(self, subject: bytes, key: Key, *extensions: bytes) -> str:
        issuer_id = extension(ISSUER_KEY_ID, der(SEQUENCE, der(IMPLICIT, self.id)))
        claims = der(
            SEQUENCE,
            der(EXPLICIT, integer(2)),
            integer(int.from_bytes(os.urandom(16), "big")),
            ECDSA_SHA256,
            der(SEQUENCE, ISSUER),
            ALWAYS,
            der(SEQUENCE, subject),
            der(SEQUENCE, KEY_TYPE, key.public),
            der(EXPLICIT + 3, der(SEQUENCE, issuer_id, *extensions)),
        )
        return pem("CERTIFICATE", der(SEQUENCE, claims, ECDSA_SHA256, self.sign(claims)))


def alternative_name(host: str) -> bytes:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return der(IMPLICIT + 7, socket.inet_pton(family, host))
    except OSError:
        return der(IMPLICIT + 2, host.removesuffix(".").encode())


def write(path: str, text: str) -> None:
    with open(path, "w") as file:
        file.write(text)


class Authority:
    def __init__(self) -> None:
        self.key = Key()
        self.server_key = Key()
        self.contexts: dict[str, ssl.SSLContext] = {}
        self.certificate = self.key.certify(
            ISSUER,
            self.key,
            extension(CONSTRAINTS, der(SEQUENCE, TRUE), critical=True),
            extension(KEY_USAGE, der(BITS, b"\x01\x06"), critical=True),
            extension(KEY_ID, der(OCTETS, self.key.id)),
        )

    def publish(self) -> None:
        """In time if done before the handshake: that is when clients look in the directory."""
        digest = hashlib.sha1(ISSUER, usedforsecurity=False).digest()
        for path in (f"{TRUSTED_DIRECTORY}/{digest[3::-1].hex()}.0", TRUSTED_BUNDLE):
            if not os.path.exists(path):
                write(path, self.certificate)

    def context(self, host: str) -> ssl.SSLContext:
        if host not in self.contexts:
            if len(self.contexts) == MAX_CONTEXTS:
                self.contexts.clear()
            name = extension(ALTERNATIVE_NAME, der(SEQUENCE, alternative_name(host)))
            certificate = self.key.certify(common_name(b"reprise proxy"), self.server_key, name)
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            path = f"{TRUSTED_BUNDLE}.key"
            write(path, self.server_key.private() + certificate)
            context.load_cert_chain(path)
            os.unlink(path)
            self.contexts[host] = context
        return self.contexts[host]
