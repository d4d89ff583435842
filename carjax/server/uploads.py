"""Reads the photos of a request, within limits that keep the server's memory bounded."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

from fastapi import HTTPException, Request
from starlette.datastructures import UploadFile
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_BYTES = 64_000_000
MAX_QUEUED_BYTES = 8 * MAX_BODY_BYTES
STALLED_SECONDS, LINGER_SECONDS = 30, 5
HOW_TO_SEND = "Send a photo's bytes as the body, or as files in multipart fields called `file`."


class Upload(NamedTuple):
    name: str | None  # Only ever repeated in the answer.
    content: bytes


class UploadQueue:
    """Counts the photos and bytes of the requests that are not yet answered."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.photos, self._bytes = capacity, 0, 0

    @asynccontextmanager
    async def admit(self, request: Request) -> AsyncIterator[list[Upload]]:
        """Yields a request's photos, which keep their places until the block ends."""
        _refuse_if_too_large(int(request.headers.get("content-length", 0)))
        _refuse_if(self.photos >= self.capacity)
        places, received = 1, 0  # A request holds one place while it is being read.

        async def receive() -> Message:
            nonlocal received
            try:
                async with asyncio.timeout(STALLED_SECONDS):
                    message = await request.receive()
            except TimeoutError:
                raise HTTPException(408, f"The upload stalled for {STALLED_SECONDS} s.") from None
            if message["type"] == "http.disconnect":
                raise HTTPException(400, "The upload was broken off.")
            received += len(message["body"])
            self._bytes += len(message["body"])
            _refuse_if_too_large(received)  # A chunked body declares no length.
            _refuse_if(self._bytes > MAX_QUEUED_BYTES)
            return message

        self.photos += places
        try:
            uploads = await _read(Request(request.scope, receive), self.capacity)
            _refuse_if(self.photos > self.capacity and len(uploads) > 1)
            self.photos += len(uploads) - places
            places = len(uploads)
            yield uploads
        finally:
            self.photos -= places
            self._bytes -= received


def with_lingering_close(app: ASGIApp) -> ASGIApp:
    """Middleware that, having sent a refusal, discards the rest of the upload before it ends.

    Many clients read nothing until they have sent everything. If the connection closed first, they
    would see a broken pipe and not the reason.
    """

    async def lingering(scope: Scope, receive: Receive, send: Send) -> None:
        unread = scope.get("method") == "POST"

        async def noting_receive() -> Message:
            nonlocal unread
            message = await receive()
            unread = message.get("more_body", False)
            return message

        async def lingering_send(message: Message) -> None:
            if unread and message["type"] == "http.response.body" and not message.get("more_body"):
                await send({**message, "more_body": True})
                with suppress(TimeoutError):
                    async with asyncio.timeout(LINGER_SECONDS):
                        while unread:
                            await noting_receive()
                message = {"type": "http.response.body"}
            await send(message)

        await app(scope, noting_receive, lingering_send)

    return lingering


async def _read(request: Request, max_files: int) -> list[Upload]:
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        if body := await request.body():
            return [Upload(None, body)]
        raise HTTPException(400, f"The request is empty. {HOW_TO_SEND}")
    async with request.form(max_files=max_files) as form:
        files = [value for value in form.getlist("file") if isinstance(value, UploadFile)]
        # Any other field is refused, or a photo in it would silently go unanswered.
        if not files or len(files) < len(form.multi_items()):
            raise HTTPException(400, f"The form must hold photos and nothing else. {HOW_TO_SEND}")
        return [Upload(file.filename, await file.read()) for file in files]


def _refuse_if_too_large(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPException(413, f"A request may hold at most {MAX_BODY_BYTES / 1e6:g} MB.")


def _refuse_if(is_full: bool) -> None:
    if is_full:
        raise HTTPException(503, "The queue is full. Try again shortly.", {"Retry-After": "1"})
