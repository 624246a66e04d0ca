"""Triton's HTTP ports on loopback, kept from web pages.

Triton reads neither Host nor Origin, and passes no header of `/generate` on to a model. So it
listens on an address that a page cannot guess, and this relay has the one that users know.
"""

import asyncio
import contextlib
import ipaddress
import logging
import secrets
import socket
import threading
from collections.abc import Iterator, Mapping, Sequence

import aiohttp
from aiohttp import web
from yarl import URL

from moe_server.access import Access

log = logging.getLogger(__name__)

_HOP_BY_HOP = {"connection", "keep-alive", "transfer-encoding", "expect"}


def hidden_address() -> str:
    """One of the eight million in 127.128.0.0/9, all of which are loopback on Linux."""
    return str(ipaddress.ip_address("127.128.0.1") + secrets.randbelow(2**23 - 2))


def _end_to_end(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    return [(name, value) for name, value in headers.items() if name.lower() not in _HOP_BY_HOP]


class _Relay:
    def __init__(self, target: str, access: Access, session: aiohttp.ClientSession) -> None:
        self._target, self._access, self._session = target, access, session

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        address, port, *_ = request.get_extra_info("sockname")
        if reason := self._access.refusal(address, request.headers):
            log.info("Triton's port: refused with 403; %s", reason)
            return web.json_response({"error": reason}, status=403)
        if request.headers.get("expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        response = web.StreamResponse()
        try:
            async with self._session.request(
                request.method,
                URL(f"http://{self._target}:{port}").with_path(
                    request.rel_url.raw_path, encoded=True
                ),
                headers=_end_to_end(request.headers),
                data=request.content if request.body_exists else None,
                allow_redirects=False,
            ) as answer:
                response.set_status(answer.status)
                response.headers.extend(_end_to_end(answer.headers))
                await response.prepare(request)
                async for piece in answer.content.iter_any():
                    await response.write(piece)
        except (aiohttp.ClientError, ConnectionError):
            if not response.prepared:
                return web.json_response({"error": "unavailable: Triton is not up"}, status=503)
            raise asyncio.CancelledError from None  # drops the connection, as Triton's was
        return response


async def _serve(
    listeners: Sequence[socket.socket], target: str, access: Access, stop: threading.Event
) -> None:
    async with aiohttp.ClientSession(
        # An idle connection would delay Triton's exit.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(),
        skip_auto_headers=["Accept-Encoding", "Content-Type"],
        auto_decompress=False,
    ) as session:
        relay = _Relay(target, access, session)
        server = web.Server(relay.handle, access_log=None, auto_decompress=False)
        runner = web.ServerRunner(server, shutdown_timeout=1)
        await runner.setup()
        for listener in listeners:
            await web.SockSite(runner, listener).start()
        await asyncio.to_thread(stop.wait)
        await runner.cleanup()


@contextlib.contextmanager
def relaying(listeners: Sequence[socket.socket], target: str, access: Access) -> Iterator[None]:
    """On a thread, pass each listener's requests on to the same port of `target`."""
    stop = threading.Event()
    serving = _serve(listeners, target, access, stop)
    thread = threading.Thread(target=asyncio.run, args=(serving,), name="moe-relay")
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
