"""Lets a client that brings its own certificate authorities, as stripe does, reach the proxy."""

from __future__ import annotations

from ..supervisor import TRUSTED_DIRECTORY

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def patch_ssl(ssl: Any) -> None:
    """It is the server that checks a host's certificate. In here, only the proxy's is ever seen."""
    plain_load = ssl.SSLContext.load_verify_locations

    def load_verify_locations(
        self: Any, cafile: Any = None, capath: Any = None, cadata: Any = None
    ) -> None:
        if cafile == TRUSTED_DIRECTORY:  # botocore takes REQUESTS_CA_BUNDLE for a file.
            cafile, capath = None, capath or cafile
        plain_load(self, cafile, capath, cadata)
        plain_load(self, None, TRUSTED_DIRECTORY)

    ssl.SSLContext.load_verify_locations = load_verify_locations
