"""Keep the server's batch full of rows."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, replace

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from moe_client.apis.base import ApiError, Json
from moe_client.batch.job import Item, Job, Survey
from moe_client.batch.output import Mark, Output, error_of
from moe_client.batch.session import TRIES, Session, StopError, is_fault, model_digest
from moe_client.batch.spreadsheet import Spreadsheet
from moe_client.clients import AsyncClient
from moe_client.errors import ClientError
from moe_client.terminal import note
from moe_client.wire import pick_model

_SPARE = 4  # requests past a full batch, so that no place waits for a round trip
_MOST_HELD = 1024  # answers that wait for an earlier one to be printed
_RESUME = "Nothing is lost: the same command goes on from here"


@dataclass(frozen=True)
class Server:
    url: str
    model: str | None
    api_key: str | None
    patience: float  # seconds

    def client(self) -> AsyncClient:
        return AsyncClient(self.url, self.model, api_key=self.api_key)

    async def session(self, client: AsyncClient) -> Session:
        return Session(client, pick_model(await client.models(), self.model), self.patience)


@dataclass(frozen=True)
class _Outcome:
    number: int
    record: Json
    tokens: int = 0
    is_fault: bool = False  # the server's, so the row is still to be done


async def to_file(job: Job, server: Server, output: Output) -> None:
    """Raises if a row is left undone or has failed, in this run or an earlier one."""
    await _record(job, server, output, _survey(job, output), None)


async def to_spreadsheet(job: Job, server: Server, sheet: Spreadsheet) -> None:
    """The same. However the run ends, the table then has all that has been answered."""
    sheet.plan(survey := _survey(job, sheet.records))
    try:
        await _record(job, server, sheet.records, survey, sheet)
    finally:
        sheet.write()


async def _record(
    job: Job, server: Server, output: Output, survey: Survey, sheet: Spreadsheet | None
) -> None:
    start, tokens, undone = time.monotonic(), 0, 0
    total = min(survey.rows, job.limit or survey.rows)
    columns = BarColumn(), MofNCompleteColumn(), "rows, {task.description},", TimeRemainingColumn()
    bar = Progress(*columns, console=Console(stderr=True), speed_estimate_period=1800)

    def left(items: Iterator[Item]) -> Iterator[Item]:
        for item in items:
            job.check(item, output)  # the input may have been edited since
            if not output.version(item.number):
                yield item

    def finish(outcome: _Outcome) -> None:
        nonlocal tokens, undone
        if error := error_of(outcome.record):
            note(f"error: {job.name}, {error}")
        if outcome.is_fault:
            undone += 1
            return
        output.write(outcome.record)
        tokens += outcome.tokens
        speed = tokens / (time.monotonic() - start)
        bar.update(shown, advance=1, description=f"{speed:.1f} tokens/s")
        if sheet:
            sheet.write_if_due()

    async with server.client() as client, _resumable():
        session = await server.session(client)
        if output.models - {model_digest(session.model)}:
            raise ClientError(
                f"{output.path} belongs to another model than {session.model.public_name}, or to "
                "another path, revision or quantisation of it. Use that one, or another --output"
            )
        items = await _items(job, session)
        if sheet:
            sheet.begin()
        output.begin(survey.again)
        shown = bar.add_task("0 tokens/s", total=total, completed=survey.done)
        with bar:
            await _run(session, left(items), finish)
    if total < survey.rows:
        note(f"note: without --limit, the same command goes on to all {survey.rows} rows")
    problems = [f"{output.failed} of the rows failed"] * bool(output.failed)
    problems += [f"the server failed {TRIES} times on {undone} of them. {_RESUME}"] * bool(undone)
    if problems:
        raise ClientError("; ".join(problems))


@contextlib.asynccontextmanager
async def _resumable() -> AsyncIterator[None]:
    try:
        yield
    except StopError as error:
        raise ClientError(f"{error}. {_RESUME}") from None


async def to_terminal(job: Job, server: Server) -> None:
    """Print the answers in the rows' order. Raises if a row has failed."""
    _survey(job, None)
    held, printed, failed = dict[int, Json](), 0, 0

    def finish(outcome: _Outcome) -> None:
        nonlocal printed, failed
        held[outcome.number] = outcome.record
        while ready := held.pop(printed + 1, None):
            printed += 1
            if error := error_of(ready):
                failed += 1
                note(f"error: {job.name}, {error}")
            is_text = not job.is_openai and not ready.get("tool_calls")
            print(ready.get("text", "") if is_text else json.dumps(ready), flush=True)

    async with server.client() as client:
        session = await server.session(client)
        await _run(session, await _items(job, session), finish, lambda: len(held) > _MOST_HELD)
    if failed:
        raise ClientError(f"{failed} of the rows failed")


def _survey(job: Job, output: Output | None) -> Survey:
    survey = job.survey(output)
    if names := ",".join(sorted(survey.look_alikes - {survey.only_column})):
        note(f"note: these columns are data unless --settings names them: {names}")
    if survey.only_column:
        note(f"note: no column is named prompt, so {survey.only_column} is the prompt")
    return survey


async def _items(job: Job, session: Session) -> Iterator[Item]:
    if schema := job.recipe.options.get("guided_json"):
        await session.check_schema(schema)
    if job.recipe.raw or await session.has_chat_template():
        return job.items(most=job.limit)
    if job.recipe.system is not None:
        raise ClientError("--system needs a chat template, and this checkpoint has none")
    return job.items(replace(job.recipe, raw=True), job.limit)


async def _run(
    session: Session,
    items: Iterator[Item],
    finish: Callable[[_Outcome], None],
    must_wait: Callable[[], bool] = lambda: False,
) -> None:
    async def work() -> None:
        for item in items:
            finish(await _outcome(session, item))
            while must_wait():
                await asyncio.sleep(0.1)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(session.model.max_batch_size + _SPARE):
                group.create_task(work())
    except* ClientError as errors:
        raise errors.exceptions[0] from None


async def _outcome(session: Session, item: Item) -> _Outcome:
    task, mark = item.task, str(Mark(item.number, item.digest, model_digest(session.model)))
    try:
        request = task.request()
    except (ClientError, ApiError) as error:
        return _Outcome(item.number, task.failure(mark, ApiError.of(error)))
    try:
        chunks = await session.answer(*request)
    except StopError:
        raise
    except ClientError as error:
        return _Outcome(item.number, task.failure(mark, ApiError.of(error)), 0, is_fault(error))
    tokens = sum(len(chunk.token_ids) for chunk in chunks)
    return _Outcome(item.number, task.record(mark, chunks), tokens)
