"""The gateway as a web application: its key, its errors, and who may call it from a page."""

import contextlib
import logging
import socket
import threading
import time
from collections.abc import AsyncIterator, Iterator
from http import HTTPStatus
from urllib.parse import quote

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from moe_client import AsyncClient, ClientError
from moe_client.apis.anthropic import MessagesBody
from moe_client.apis.base import ApiError, Body
from moe_client.errors import ModelError
from moe_server.access import Access
from moe_server.gateway.public import public
from moe_server.gateway.routes import CLIENT_LEFT, routes
from moe_server.health import Health

log = logging.getLogger(__name__)


def create_app(
    url: str, access: Access, checkpoint_defaults: bool = True, metrics_url: str | None = None
) -> FastAPI:
    """`url` is Triton's gRPC address. The gateway's key is also the one that it gives Triton."""

    @contextlib.asynccontextmanager
    async def connected(app: FastAPI) -> AsyncIterator[None]:
        with contextlib.closing(Health(url, access.api_key)) as app.state.health:
            async with AsyncClient(url, api_key=access.api_key) as app.state.client:
                yield

    async def check_caller(request: Request) -> None:
        if reason := access.refusal(request.scope["server"][0], request.headers):
            raise ApiError(403, reason, "forbidden")

    async def check_key(request: Request) -> None:
        if not access.has_key(request.headers):
            raise ApiError(401, "Incorrect API key provided.", "invalid_api_key")

    app = FastAPI(lifespan=connected, openapi_url=None, dependencies=[Depends(check_caller)])
    app.state.checkpoint_defaults, app.state.uploading = checkpoint_defaults, 0
    app.state.metrics_url = metrics_url
    app.include_router(routes, dependencies=[Depends(check_key)])
    app.include_router(public)
    for kind in (ApiError, HTTPException, ClientError, ValidationError):
        app.add_exception_handler(kind, _error_response)
    if allowed := access.allowed_origins:
        app.add_middleware(CORSMiddleware, allowed, allow_methods=["*"], allow_headers=["*"])
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    path = request.url.path
    if isinstance(error, HTTPException):  # only the router raises these
        reason = f"the route {request.method} {path:.100} is not served"
        error = ApiError(error.status_code, reason, "unknown_url")
    problem = ApiError.of(error)
    if not isinstance(error, ModelError) and problem.status != CLIENT_LEFT:
        _log_refusal(request, problem)
    is_anthropic = path.startswith("/v1/messages") or "anthropic-version" in request.headers
    api = MessagesBody if is_anthropic else Body
    return JSONResponse(api.error_body(problem), problem.status)


def _log_refusal(request: Request, problem: ApiError) -> None:
    """The model logs those that reach it. The message is left out, as it may quote the request."""
    size = request.headers.get("content-length", "")
    log.info(
        "gateway: %s %.100s refused with %d (%s)%s",
        request.method,
        quote(request.scope["path"]),
        problem.status,
        problem.code or HTTPStatus(problem.status).phrase.lower(),
        f"; {size} bytes" * size.isdecimal(),
    )


@contextlib.contextmanager
def serving(listener: socket.socket, app: FastAPI) -> Iterator[None]:
    """Run the gateway on a thread."""
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=5)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="moe-gateway")
    thread.start()
    try:
        while thread.is_alive() and not server.started:
            time.sleep(0.02)
        yield
    finally:
        server.should_exit = True
        thread.join()
