"""Send an answer as server-sent events, to a client that may be slow or gone."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Iterable
from dataclasses import asdict

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from moe_client import ClientError, Completion
from moe_client.apis.base import ApiError, Json, Writer

MOST_SILENT_SECONDS = 5.0
MOST_UNSENT_BYTES = 2 << 20
MOST_STALLED_SECONDS = 60.0


class EventStream(Response):
    """It reads the engine's answer as fast as that comes, since Triton would queue it without
    bound. A client that falls too far behind is cut off, which frees its request."""

    media_type = "text/event-stream"

    def __init__(
        self, chunks: AsyncGenerator[Completion, None], writer: Writer, interval: float = 0
    ) -> None:
        """Once a token has been sent, it writes only every `interval` seconds, and at the end."""
        self._interval, self._has_tokens = interval, False
        self.status_code, self.background = 200, None
        self.init_headers({"cache-control": "no-cache", "x-accel-buffering": "no"})
        self._writer, self._unsent, self._news = writer, bytearray(), asyncio.Event()
        self._refusal: ClientError | None = None
        self._reader = asyncio.ensure_future(self._read(chunks))
        self._reader.add_done_callback(lambda _: self._news.set())

    async def begun(self) -> None:
        """Raise a prompt refusal, so that it gets its own status."""
        try:
            await self._wait()
        except asyncio.CancelledError:
            self._reader.cancel()
            raise
        if self._refusal:
            raise self._refusal

    async def _wait(self) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._news.wait(), MOST_SILENT_SECONDS)

    async def _read(self, chunks: AsyncGenerator[Completion, None]) -> None:
        async with contextlib.aclosing(chunks):
            try:
                async for chunk in chunks:
                    if len(self._unsent) > MOST_UNSENT_BYTES:
                        self._unsent.clear()
                        reason = f"the client fell {MOST_UNSENT_BYTES} bytes behind its stream"
                        self._post(self._writer.failure(ApiError(408, reason)))
                        return
                    self._post(self._events_of(chunk))
                self._post(self._writer.finish())
            except ClientError as error:
                self._refusal = error if not self._unsent else None
                self._post(self._writer.failure(ApiError.of(error)))

    def _events_of(self, chunk: Completion) -> Iterable[Json]:
        if progress := chunk.prompt_progress:
            return self._writer.progress(chunk.index, {"prompt_progress": asdict(progress)})
        self._has_tokens = True
        return self._writer.feed(chunk)

    def _post(self, events: Iterable[Json]) -> None:
        self._unsent += "".join(map(self._writer.frame, events)).encode()
        self._news.set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        tasks = [asyncio.ensure_future(self._write(send)), asyncio.ensure_future(receive())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in (*tasks, self._reader):
                task.cancel()

    async def _write(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        with contextlib.suppress(TimeoutError, OSError):
            while True:
                self._news.clear()
                body, more = bytes(self._unsent), not self._reader.done()
                self._unsent.clear()
                pause = self._interval * self._has_tokens
                body = body or (self._writer.keep_alive().encode() if more else b"")
                message = {"type": "http.response.body", "body": body, "more_body": more}
                await asyncio.wait_for(send(message), MOST_STALLED_SECONDS)
                if not more:
                    return
                if pause:
                    await asyncio.wait([self._reader], timeout=pause)
                await self._wait()
