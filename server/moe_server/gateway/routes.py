"""The gateway's routes."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict

from moe_client import AsyncClient
from moe_client.apis.anthropic import MessagesBody
from moe_client.apis.base import ApiError, Body, Json, unsupported
from moe_client.apis.openai import ChatBody, CompletionBody
from moe_client.apis.responses import ResponsesBody
from moe_client.wire import CHAT_OPTIONS, ServedModel, pick_model
from moe_server.gateway.events import EventStream
from moe_server.gateway.openapi import taking

MOST_BODY_BYTES = 16 << 20
MOST_BODY_VALUES = 300_000  # as its commas and brackets tell; each takes time and memory to parse
MOST_UPLOADING_BYTES = 64 << 20  # of all the bodies that are arriving
_UPLOAD_SECONDS = 60
CLIENT_LEFT = 499  # a status, as nginx has it

T = TypeVar("T")

routes = APIRouter()


def _client(request: Request) -> AsyncClient:
    client: AsyncClient = request.app.state.client
    return client


async def _card(request: Request, model: ServedModel) -> Json:
    longest = (await _client(request)._tokenize([0], {}, model.name)).max_model_len
    name = model.public_name
    openai = {"id": name, "object": "model", "created": 0, "owned_by": "moe-infinity-triton"}
    anthropic = {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
    return openai | anthropic | dict.fromkeys(("max_model_len", "context_length"), longest)


@routes.get("/v1/models", summary="The models that are served, with their contexts")
async def _models(request: Request) -> Json:
    cards = [await _card(request, model) for model in await _client(request).models()]
    return {"object": "list", "data": cards, "has_more": False}


@routes.get("/v1/models/{name:path}", summary="One of them")
async def _model(request: Request, name: str) -> Json:
    return await _card(request, pick_model(await _client(request).models(), name))


def _answering(kind: type[Body]) -> Callable[[Request], Awaitable[Response]]:
    async def answer(request: Request) -> Response:
        body = kind.read(await _read(request))
        parameters = {"checkpoint_defaults": request.app.state.checkpoint_defaults}
        in_pieces = body.stream or body.needs_pieces
        chunks = _client(request)._submit(
            body.prompts(), parameters | body.parameters(), in_pieces, body.model
        )
        if not body.stream:
            return JSONResponse(body.whole(await _while_connected(request, _all_of(chunks))))
        events = EventStream(chunks, body.writer(), (body.stream_interval_ms or 0) / 1000)
        await _while_connected(request, events.begun())
        return events

    return answer


_APIS: dict[str, tuple[type[Body], str]] = {
    "/v1/chat/completions": (ChatBody, "OpenAI's chat completions"),
    "/v1/completions": (CompletionBody, "OpenAI's completions"),
    "/v1/responses": (ResponsesBody, "OpenAI's Responses, without stored state"),
    "/v1/messages": (MessagesBody, "Anthropic's Messages"),
}
for _path, (_kind, _summary) in _APIS.items():
    routes.post(_path, summary=_summary, openapi_extra=taking(_kind))(_answering(_kind))


@routes.post(
    "/v1/messages/count_tokens",
    summary="Anthropic's count of a prompt's tokens",
    openapi_extra=taking(MessagesBody),
)
async def _count_tokens(request: Request) -> Json:
    body = MessagesBody.read(await _read(request))
    found = await _client(request)._tokenize(body.prompts()[0], body.parameters(), body.model)
    return {"input_tokens": len(found.token_ids)}


class _TokenizeBody(BaseModel):
    """vLLM's. Other fields are a chat's options, or `add_special_tokens`."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    prompt: str = ""
    messages: list[Json] | None = None


class _DetokenizeBody(BaseModel):
    model: str | None = None
    tokens: list[int]


@routes.post("/tokenize", summary="vLLM's: a prompt's tokens", openapi_extra=taking(_TokenizeBody))
async def _tokenize(request: Request) -> Json:
    body = _TokenizeBody.model_validate_json(await _read(request))
    if body.messages and body.prompt:
        raise ApiError(400, "give prompt or messages, not both", param="prompt")
    prompt, options = body.messages or body.prompt, body.model_extra or {}
    for name, value in options.items():
        if value and name not in (*CHAT_OPTIONS, "add_special_tokens"):
            raise unsupported(name, name)
    found = await _client(request)._tokenize(prompt, options, body.model)
    tokens = found.token_ids
    return {"count": len(tokens), "max_model_len": found.max_model_len, "tokens": tokens}


@routes.post(
    "/detokenize", summary="vLLM's: the text of tokens", openapi_extra=taking(_DetokenizeBody)
)
async def _detokenize(request: Request) -> Json:
    body = _DetokenizeBody.model_validate_json(await _read(request))
    return {"prompt": (await _client(request)._tokenize(body.tokens, {}, body.model)).text}


@routes.get(
    "/engine", summary="What the page shows of the engine: its cache, memory, time and queue"
)
async def _engine(request: Request, model: str | None = None) -> Response:
    return JSONResponse(
        await _client(request)._status(model), headers={"cache-control": "no-store"}
    )


async def _read(request: Request) -> bytearray:
    """A body that is refused is still read to its end, or its sender would see only a reset."""
    body, values, state, refusal = bytearray(), 0, request.app.state, None
    try:
        async with asyncio.timeout(_UPLOAD_SECONDS):
            async for piece in request.stream():
                if refusal is None:
                    body += piece
                    state.uploading += len(piece)
                    values += sum(map(piece.count, (b",", b"[", b"{")))
                    refusal = _too_large(len(body), values, state.uploading)
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within {_UPLOAD_SECONDS} seconds") from None
    finally:
        state.uploading -= len(body)
    if refusal is not None:
        raise refusal
    return body


def _too_large(size: int, values: int, uploading: int) -> ApiError | None:
    if size > MOST_BODY_BYTES:
        return ApiError(413, f"the body is too large: the limit is {MOST_BODY_BYTES} bytes")
    if values > MOST_BODY_VALUES:
        return ApiError(
            413, f"the body is too large: the limit is {MOST_BODY_VALUES} commas and brackets"
        )
    if size > MOST_BODY_BYTES // 16 and uploading > MOST_UPLOADING_BYTES:
        return ApiError(429, "too many large bodies are arriving; try again later", "overloaded")
    return None


async def _all_of(chunks: AsyncIterator[T]) -> list[T]:
    return [chunk async for chunk in chunks]


async def _while_connected(request: Request, work: Awaitable[T]) -> T:
    """Cancel the work, and so the engine's, if the client leaves first."""
    task, gone = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([task, gone], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ApiError(CLIENT_LEFT, "the client has left")
        return task.result()
    finally:
        task.cancel()
        gone.cancel()
