"""The two clients. A call is one gRPC stream, so leaving it early cancels the request."""

import contextlib
import math
import os
import re
from collections.abc import AsyncGenerator, Generator, Iterator, Mapping, Sequence
from typing import Any, Self

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from moe_client import wire
from moe_client.errors import CANCELLED, INVALID, UNAUTHORIZED, UNAVAILABLE, ClientError
from moe_client.names import GRPC_KEY_HEADER, KEY_VARIABLE
from moe_client.results import Completion, Tokenized
from moe_client.wire import Prompt, ServedModel

_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.max_reconnect_backoff_ms", 2000)]
_LOOKUP_SECONDS = 10


@contextlib.contextmanager
def _explained(url: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
            raise ClientError(f"{CANCELLED}the server at {url} did not answer in time") from None
        if "protocol is restricted" in (error.details() or ""):  # its status is UNAVAILABLE too
            raise ClientError(
                f"{UNAUTHORIZED}the server at {url} needs its API key; give it with --api-key, "
                f"api_key= or {KEY_VARIABLE}"
            ) from None
        if error.code() is grpc.StatusCode.UNAVAILABLE:
            raise ClientError(
                f"{UNAVAILABLE}cannot reach a server at {url}; is moe-serve running, and is "
                "that its gRPC port?"
            ) from None
        raise ClientError(f"{error.code().name.lower()}: {error.details()}") from None


def _target(url: str) -> str:
    return re.sub(r"^(?:http|grpc)://|/+$", "", url)


def _credentials(api_key: str | None) -> list[tuple[str, str]]:
    key = os.environ.get(KEY_VARIABLE, "") if api_key is None else api_key
    if not (key.isascii() and key.isprintable()):
        raise ClientError(f"{UNAUTHORIZED}an API key is printable ASCII")
    return [(GRPC_KEY_HEADER, key)] if key else []


def _one_choice(parameters: Mapping[str, Any]) -> Mapping[str, Any]:
    if parameters.get("n") not in (None, 1):
        raise ClientError(f"{INVALID}`generate` returns one answer; use `stream` for n > 1")
    return parameters


class Client:
    """A prompt is text, token ids, or chat messages. Keyword arguments are sampling parameters,
    and for a chat also `tools`, `tool_choice`, `reasoning_effort` and the like.

    `model` may be left out if the server has one. `timeout` is in seconds, for each request.
    `api_key` is MOE_API_KEY unless it is given. Safe to share between threads.
    """

    def __init__(
        self,
        url: str = "localhost:8001",
        model: str | None = None,
        *,
        timeout: float | None = None,
        api_key: str | None = None,
    ) -> None:
        self._url, self._model = url, model
        self._call = {"timeout": timeout, "metadata": _credentials(api_key)}
        self._lookup = self._call | {"timeout": min(timeout or math.inf, _LOOKUP_SECONDS)}
        self._channel = grpc.insecure_channel(_target(url), _OPTIONS)
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)

    def models(self) -> list[ServedModel]:
        with _explained(self._url):
            index = self._stub.RepositoryIndex(service_pb2.RepositoryIndexRequest(), **self._lookup)
            asks = (service_pb2.ModelConfigRequest(name=name) for name in wire.stream_models(index))
            return [
                wire.served_model(self._stub.ModelConfig(a, **self._lookup).config) for a in asks
            ]

    def generate(self, prompt: Prompt, **parameters: Any) -> Completion:
        (answer,) = self._submit(prompt, _one_choice(parameters), stream=False)
        return answer

    def stream(self, prompt: Prompt, **parameters: Any) -> Generator[Completion, None, None]:
        return self._submit(prompt, parameters, stream=True)

    def _submit(
        self, prompt: Prompt, parameters: Mapping[str, Any], stream: bool
    ) -> Generator[Completion, None, None]:
        model = wire.pick_model(self.models(), self._model)
        request, reader = wire.build_request(model, [prompt], parameters, stream), wire.Reader()
        call = self._stub.ModelStreamInfer(iter([request]), **self._call)
        try:
            with _explained(self._url):
                for response in call:
                    yield from reader.read(response)
            yield from reader.finish()
        finally:
            call.cancel()

    def _probe(self, model: ServedModel) -> None:
        """Raise unless both of the model's processes answer. Nothing is computed."""
        request = wire.build_request(model, [[0]], {"tokenize_only": True}, stream=False)
        with _explained(self._url):
            wire.read_report(list(self._stub.ModelStreamInfer(iter([request]), **self._call)))
            try:
                self._stub.ModelInfer(wire.empty_unary_request(model), **self._call)
            except grpc.RpcError as error:  # a refusal is an answer
                if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
                    raise

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient:
    """`Client`, for asyncio. Create it inside the event loop that uses it."""

    def __init__(
        self,
        url: str = "localhost:8001",
        model: str | None = None,
        *,
        timeout: float | None = None,
        api_key: str | None = None,
    ) -> None:
        self._url, self._model = url, model
        self._call = {"timeout": timeout, "metadata": _credentials(api_key)}
        self._lookup = self._call | {"timeout": min(timeout or math.inf, _LOOKUP_SECONDS)}
        self._channel = grpc.aio.insecure_channel(_target(url), _OPTIONS)
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)

    async def models(self) -> list[ServedModel]:
        with _explained(self._url):
            ask = service_pb2.RepositoryIndexRequest()
            index = await self._stub.RepositoryIndex(ask, **self._lookup)
            asks = (service_pb2.ModelConfigRequest(name=name) for name in wire.stream_models(index))
            replies = [await self._stub.ModelConfig(ask, **self._lookup) for ask in asks]
        return [wire.served_model(reply.config) for reply in replies]

    async def generate(self, prompt: Prompt, **parameters: Any) -> Completion:
        chunks = self._submit([prompt], _one_choice(parameters), stream=False)
        (answer,) = [chunk async for chunk in chunks]
        return answer

    def stream(self, prompt: Prompt, **parameters: Any) -> AsyncGenerator[Completion, None]:
        return self._submit([prompt], parameters, stream=True)

    async def _submit(
        self,
        prompts: Sequence[Prompt],
        parameters: Mapping[str, Any],
        stream: bool,
        model: str | None = None,
    ) -> AsyncGenerator[Completion, None]:
        """Several prompts' choices are numbered one after another."""
        found = wire.pick_model(await self.models(), self._model if model is None else model)
        async with contextlib.aclosing(
            self._submit_to(found, prompts, parameters, stream)
        ) as chunks:
            async for chunk in chunks:
                yield chunk

    async def _submit_to(
        self,
        model: ServedModel,
        prompts: Sequence[Prompt],
        parameters: Mapping[str, Any],
        stream: bool,
    ) -> AsyncGenerator[Completion, None]:
        request, reader = wire.build_request(model, prompts, parameters, stream), wire.Reader()
        call = self._stub.ModelStreamInfer(iter([request]), **self._call)
        try:
            with _explained(self._url):
                async for response in call:
                    for chunk in reader.read(response):
                        yield chunk
            for chunk in reader.finish():
                yield chunk
        finally:
            call.cancel()

    async def _tokenize(
        self, prompt: Prompt, parameters: Mapping[str, Any], model: str | None
    ) -> Tokenized:
        ids, fields = await self._report(prompt, {**parameters, "tokenize_only": True}, model)
        return Tokenized(ids, **fields)

    async def _status(self, model: str | None) -> dict[str, Any]:
        return (await self._report([0], {"status_only": True}, model))[1]

    async def _report(
        self, prompt: Prompt, parameters: Mapping[str, Any], model: str | None
    ) -> tuple[list[int], dict[str, Any]]:
        found = wire.pick_model(await self.models(), model)
        request = wire.build_request(found, [prompt], parameters, False)
        with _explained(self._url):
            call = self._stub.ModelStreamInfer(iter([request]), **self._call)
            return wire.read_report([response async for response in call])

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
