"""A batch's hold on one model of one server. It outlasts the server's faults, within bounds."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

from moe_client.apis.base import Json
from moe_client.batch.output import digest_of
from moe_client.clients import AsyncClient
from moe_client.errors import INVALID, NO_CHAT_TEMPLATE, OVERLOADED, UNAUTHORIZED, ClientError
from moe_client.results import Completion
from moe_client.terminal import note
from moe_client.wire import Prompt, ServedModel, pick_model

T = TypeVar("T")

TRIES = 4  # of one request, on a server that answers others
OVERLOAD_SECONDS = 3600  # with no answer at all; a full batch of long answers takes its time
_FIRST_WAIT, _LONGEST_WAIT = 0.1, 5.0  # seconds


class StopError(ClientError):
    """No row can be answered, so the run ends."""


def model_digest(model: ServedModel) -> int:
    return digest_of([model.checkpoint, model.revision, model.quantize])


def is_fault(error: Exception) -> bool:
    """Whether an error from the server is its own. Triton's have no prefix, so all but one are."""
    return not str(error).startswith(INVALID)


def _waits() -> Iterator[float]:
    return (min(_FIRST_WAIT * 2 ** min(at, 10), _LONGEST_WAIT) for at in itertools.count())


class Session:
    """`patience` is how many seconds the server may answer nothing."""

    def __init__(self, client: AsyncClient, model: ServedModel, patience: float) -> None:
        self.model, self._client, self._patience = model, client, patience
        self._answered = time.monotonic()
        self._recovery: asyncio.Task[None] | None = None

    async def has_chat_template(self) -> bool:
        chat = [{"role": "user", "content": "a"}]
        try:
            await self._retrying(lambda: self._client._tokenize(chat, {}, self.model.name))
        except ClientError as error:
            if is_fault(error):
                raise
            return NO_CHAT_TEMPLATE not in str(error)
        return True

    async def check_schema(self, schema: Json) -> None:
        """One that cannot be enforced would fail every row, for good."""
        try:
            await self.answer([[0]], {"guided_json": schema, "max_tokens": 1}, False)
        except ClientError as error:
            raise error if is_fault(error) else ClientError(f"--schema: {error}") from None

    async def answer(
        self, prompts: list[Prompt], parameters: Json, stream: bool
    ) -> list[Completion]:
        """Raises the request's own error, a fault that outlasted every try, or a StopError."""
        return await self._retrying(lambda: self._submit(prompts, parameters, stream))

    async def _retrying(self, call: Callable[[], Awaitable[T]]) -> T:
        attempt, waits = 0, _waits()
        while True:
            if self._recovery:  # until it ends, nobody knows which model would answer
                await self._recovery
            try:
                return await call()
            except ClientError as error:
                _stop_if_lasting(error)
                if not is_fault(error):
                    raise
                if self._recovery is None or self._recovery.done():
                    self._recovery = asyncio.create_task(self._recover())
                await self._recovery
                if (attempt := attempt + 1) == TRIES:
                    raise
            await asyncio.sleep(next(waits))

    async def _submit(
        self, prompts: list[Prompt], parameters: Json, stream: bool
    ) -> list[Completion]:
        waits = _waits()
        while True:
            try:
                pieces = self._client._submit_to(self.model, prompts, parameters, stream)
                chunks = [chunk async for chunk in pieces]
            except ClientError as error:
                if not str(error).startswith(OVERLOADED):
                    raise
                if time.monotonic() > self._answered + OVERLOAD_SECONDS:
                    raise StopError(f"no row was taken for {OVERLOAD_SECONDS} s: {error}") from None
                await asyncio.sleep(next(waits))
            else:
                self._answered = time.monotonic()
                return chunks

    async def _recover(self) -> None:
        """Wait until the same model makes a token. That tells an outage from one row's trouble."""
        deadline = time.monotonic() + self._patience
        for attempt, wait in enumerate(_waits()):
            try:
                await self._check_model()
                await self._submit([[0]], {"max_tokens": 1}, False)
                return
            except ClientError as error:
                _stop_if_lasting(error)
                if time.monotonic() >= deadline:
                    raise StopError(f"no answer for {self._patience:g} s: {error}") from None
                if not attempt:
                    note(f"note: trying again for up to {self._patience:g} s: {error}")
            await asyncio.sleep(min(wait, deadline - time.monotonic()))

    async def _check_model(self) -> None:
        now = pick_model(await self._client.models(), self.model.name)
        if model_digest(now) != model_digest(self.model):
            raise StopError(f"the server now has another model as {now.public_name}")


def _stop_if_lasting(error: ClientError) -> None:
    if isinstance(error, StopError) or str(error).startswith(UNAUTHORIZED):
        raise StopError(error) from None
