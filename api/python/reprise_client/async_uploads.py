"""Files that are too large for one request."""

import contextlib
from http import HTTPStatus
from typing import BinaryIO

import httpx

from .async_transport import AsyncTransport
from .codec import path
from .errors import APIError, RepriseError
from .runtime import async_blocking, async_sleep
from .shapes import File

PART_BYTES = 8 << 20


async def upload_in_parts(transport: AsyncTransport, file: BinaryIO, size: int) -> File:
    upload = await transport.call("POST", "/v1/uploads", {"size": size})
    where = path("uploads", upload)
    attempts = transport.attempts()
    restarts = transport.attempts()
    while not upload["digest"]:
        offset = file.seek(upload["received"])
        part = await async_blocking(file.read, min(PART_BYTES, size - offset))
        if not part and offset < size:
            with contextlib.suppress(RepriseError):
                await transport.fetch("DELETE", where)
            raise RepriseError("the file shrank while it was being uploaded")
        try:
            upload = await transport.call("PUT", where, part, query={"offset": offset})
            attempts.reset()
        except APIError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                # The server has restarted, or has handed the project over.
                await async_sleep(restarts.pause_after(httpx.ReadError(str(error))))
                upload = await transport.call("POST", "/v1/uploads", {"size": size})
                where = path("uploads", upload)
                continue
            if error.status != HTTPStatus.CONFLICT:
                raise
            # The part had arrived, and only its reply was lost.
            await async_sleep(attempts.pause_after(httpx.ReadError(str(error))))
            upload = await transport.call("GET", where)
    return {"digest": upload["digest"], "size": size}
