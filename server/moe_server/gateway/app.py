"""The gateway's routes."""

import asyncio
import contextlib
import secrets
import socket
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Iterator
from typing import Any, TypeVar

import uvicorn
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from moe_client import AsyncClient, ClientError
from moe_client.apis.openai import Body, ChatBody, CompletionBody
from moe_client.wire import pick_model
from moe_server.gateway.answers import Answer, error_body, status_of

MOST_BODY_BYTES = 16 << 20

T = TypeVar("T")


def create_app(url: str, api_key: str | None) -> FastAPI:
    """`url` is Triton's gRPC address."""

    @contextlib.asynccontextmanager
    async def connected(app: FastAPI) -> AsyncIterator[None]:
        async with AsyncClient(url) as app.state.client:
            yield

    async def check_key(request: Request) -> None:
        given = request.headers.get("authorization", "").encode("latin-1")
        if api_key and not secrets.compare_digest(given, f"Bearer {api_key}".encode()):
            raise HTTPException(401, "Incorrect API key provided.")

    app = FastAPI(lifespan=connected, openapi_url=None)
    app.include_router(_routes, prefix="/v1", dependencies=[Depends(check_key)])
    app.add_api_route("/health", _health)
    for kind in (HTTPException, ClientError, ValidationError):
        app.add_exception_handler(kind, _error_response)
    return app


async def _error_response(_: Request, error: Exception) -> Response:
    status, message, param = 500, str(error), None
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, ClientError):
        status = status_of(error)
    elif isinstance(error, ValidationError):
        problem = error.errors()[0]
        status, param = 400, str(problem["loc"][0]) if problem["loc"] else None
        message = f"{param or 'the body'}: {problem['msg']}"
    return JSONResponse(error_body(status, message, param), status)


async def _health(request: Request) -> Response:
    return Response(status_code=200 if await request.app.state.client.models() else 503)


_routes = APIRouter()


def _card(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "moe-infinity-triton"}


@_routes.get("/models")
async def _models(request: Request) -> dict[str, Any]:
    served = await request.app.state.client.models()
    return {"object": "list", "data": [_card(model.public_name) for model in served]}


@_routes.get("/models/{name:path}")
async def _model(request: Request, name: str) -> dict[str, Any]:
    return _card(pick_model(await request.app.state.client.models(), name).public_name)


@_routes.post("/completions")
async def _completions(request: Request) -> Response:
    return await _answer(request, CompletionBody.model_validate_json(await _read(request)))


@_routes.post("/chat/completions")
async def _chat(request: Request) -> Response:
    return await _answer(request, ChatBody.model_validate_json(await _read(request)))


async def _read(request: Request) -> bytearray:
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MOST_BODY_BYTES:
            raise HTTPException(413, f"the body is too large: the limit is {MOST_BODY_BYTES} bytes")
    return body


async def _answer(request: Request, body: Body) -> Response:
    client: AsyncClient = request.app.state.client
    chunks = client._submit(body.prompts(), body.parameters(), bool(body.stream), body.model)
    answer = Answer(body)
    if not body.stream:
        return JSONResponse(await _while_connected(request, answer.whole(chunks)))
    first = await _while_connected(request, anext(chunks))  # so a refusal gets its own status
    return StreamingResponse(answer.events(first, chunks), media_type="text/event-stream")


async def _while_connected(request: Request, work: Awaitable[T]) -> T:
    """Cancel the work, and so the engine's, if the client leaves first."""
    task, gone = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([task, gone], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise HTTPException(499, "the client has left")
        return task.result()
    finally:
        task.cancel()
        gone.cancel()


@contextlib.contextmanager
def serving(listener: socket.socket, url: str, api_key: str | None) -> Iterator[None]:
    """Run the gateway on a thread."""
    config = uvicorn.Config(
        create_app(url, api_key), log_level="warning", timeout_graceful_shutdown=5
    )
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
