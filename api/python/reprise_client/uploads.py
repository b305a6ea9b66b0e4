# Made by scripts/format from async_uploads.py. Edit that file, not this one.
"""Files that are too large for one request."""

import contextlib
from http import HTTPStatus
from typing import BinaryIO

import httpx

from .codec import path
from .errors import APIError, RepriseError
from .runtime import blocking, sleep
from .shapes import File
from .transport import Transport

PART_BYTES = 8 << 20


def upload_in_parts(transport: Transport, file: BinaryIO, size: int) -> File:
    upload = transport.call("POST", "/v1/uploads", {"size": size})
    where = path("uploads", upload)
    attempts = transport.attempts()
    restarts = transport.attempts()
    while not upload["digest"]:
        offset = file.seek(upload["received"])
        part = blocking(file.read, min(PART_BYTES, size - offset))
        if not part and offset < size:
            with contextlib.suppress(RepriseError):
                transport.fetch("DELETE", where)
            raise RepriseError("the file shrank while it was being uploaded")
        try:
            upload = transport.call("PUT", where, part, query={"offset": offset})
            attempts.reset()
        except APIError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                # The server has restarted, or has handed the project over.
                sleep(restarts.pause_after(httpx.ReadError(str(error))))
                upload = transport.call("POST", "/v1/uploads", {"size": size})
                where = path("uploads", upload)
                continue
            if error.status != HTTPStatus.CONFLICT:
                raise
            # The part had arrived, and only its reply was lost.
            sleep(attempts.pause_after(httpx.ReadError(str(error))))
            upload = transport.call("GET", where)
    return {"digest": upload["digest"], "size": size}
