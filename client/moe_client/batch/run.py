"""Keep the server's batch full of rows."""

import asyncio
import itertools
import json
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, replace

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from moe_client.apis.base import ApiError, Json
from moe_client.batch.output import Output, digest_of, mark_of
from moe_client.batch.rows import Row
from moe_client.batch.tasks import OpenAiTask, PlainTask, Recipe, Task
from moe_client.clients import AsyncClient
from moe_client.errors import NO_CHAT_TEMPLATE, OVERLOADED, ClientError
from moe_client.results import Completion
from moe_client.terminal import note
from moe_client.wire import ServedModel, pick_model

_SPARE = 4  # requests past a full batch, so that no place waits for a round trip
_FIRST_WAIT, _LONGEST_WAIT = 0.1, 10.0  # seconds
_MOST_HELD = 1024  # answers that wait for an earlier one to be printed


@dataclass(frozen=True)
class Job:
    rows: Iterable[Row]  # is read twice
    name: str
    recipe: Recipe
    url: str
    model: str | None

    def tasks(self, recipe: Recipe) -> Iterator[tuple[int, int, Task]]:
        """Each row's number, its digest, and what it asks."""
        is_openai = any(map(OpenAiTask.fits, itertools.islice(self.rows, 20)))
        if is_openai and (recipe.instruction or recipe.columns or recipe.system):
            raise ClientError(
                f"{self.name} holds whole requests, so only its bodies can add to them"
            )
        settings = digest_of(asdict(self.recipe))
        for number, row in enumerate(self.rows, 1):
            task = OpenAiTask(row) if is_openai else PlainTask(row, number, recipe)
            yield number, digest_of([row.value, row.error, settings]), task

    def survey(self, output: Output | None) -> int:
        """Count the rows. Refuses a file that cannot be read to its end, or has no good row."""
        number, mistake, any_good = 0, None, False
        for number, digest, task in self.tasks(self.recipe):
            if output:
                output.check(number, digest)
            try:
                any_good = any_good or bool(task.request())
            except (ClientError, ApiError) as error:
                mistake = mistake or _error_of(task.failure("", ApiError.of(error)))
        if not any_good:
            raise ClientError(f"{self.name} holds no prompts" + f"; {mistake}" * bool(mistake))
        if output:
            output.check(number + 1, None)
        return number


def _error_of(record: Json) -> str | None:
    error = record.get("error")
    return error["message"] if isinstance(error, dict) else error


def to_file(job: Job, output: Output) -> int:
    """Returns how many rows have failed, in this run or an earlier one."""
    total, start, tokens = job.survey(output), time.monotonic(), 0
    columns = BarColumn(), MofNCompleteColumn(), "rows, {task.description},", TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True), speed_estimate_period=1800) as bar:
        shown = bar.add_task("0 tokens/s", total=total, completed=output.count)

        def finish(_: int, record: Json, new_tokens: int) -> None:
            nonlocal tokens
            output.write(record)
            if error := _error_of(record):
                output.failed += 1
                note(f"error: {job.name}, {error}")
            tokens += new_tokens
            speed = tokens / (time.monotonic() - start)
            bar.update(shown, advance=1, description=f"{speed:.1f} tokens/s")

        asyncio.run(_Runner(job, finish).run(output.has))
    return output.failed


def to_terminal(job: Job) -> int:
    """Print the answers in the rows' order."""
    job.survey(None)
    held, printed, failed = dict[int, Json](), 0, 0

    def finish(number: int, record: Json, _: int) -> None:
        nonlocal printed, failed
        held[number] = record
        while ready := held.pop(printed + 1, None):
            printed += 1
            if error := _error_of(ready):
                failed += 1
                note(f"error: {job.name}, {error}")
            is_text = "row" in ready and not ready.get("tool_calls")
            print(ready.get("text", "") if is_text else json.dumps(ready), flush=True)

    asyncio.run(_Runner(job, finish, lambda: len(held) > _MOST_HELD).run(lambda _: False))
    return failed


class _Runner:
    def __init__(
        self,
        job: Job,
        finish: Callable[[int, Json, int], None],
        must_wait: Callable[[], bool] = lambda: False,
    ) -> None:
        self._job, self._finish, self._must_wait = job, finish, must_wait

    async def run(self, is_done: Callable[[int], bool]) -> None:
        job = self._job
        async with AsyncClient(job.url, job.model) as client:
            model, recipe = pick_model(await client.models(), job.model), job.recipe
            try:
                await client._tokenize([{"role": "user", "content": "a"}], {}, model.name)
            except ClientError as error:
                recipe = replace(recipe, raw=recipe.raw or NO_CHAT_TEMPLATE in str(error))
            left = (each for each in job.tasks(recipe) if not is_done(each[0]))
            try:
                async with asyncio.TaskGroup() as group:
                    for _ in range(model.max_batch_size + _SPARE):
                        group.create_task(self._work(client, model, left))
            except* ClientError as errors:
                raise errors.exceptions[0] from None

    async def _work(
        self, client: AsyncClient, model: ServedModel, tasks: Iterator[tuple[int, int, Task]]
    ) -> None:
        for number, digest, task in tasks:
            mark, chunks = mark_of(number, digest), []
            try:
                chunks = await _answer(client, model, task)
                record = task.record(mark, chunks)
            except (ClientError, ApiError) as error:
                if (problem := ApiError.of(error)).status == 503:
                    raise  # the server's trouble and not the row's, so the row stays undone
                record = task.failure(mark, problem)
            self._finish(number, record, sum(len(chunk.token_ids) for chunk in chunks))
            while self._must_wait():
                await asyncio.sleep(_FIRST_WAIT)


async def _answer(client: AsyncClient, model: ServedModel, task: Task) -> list[Completion]:
    request, wait = task.request(), _FIRST_WAIT
    while True:
        try:
            return [chunk async for chunk in client._submit_to(model, *request)]
        except ClientError as error:
            if not str(error).startswith(OVERLOADED):
                raise
        await asyncio.sleep(wait)
        wait = min(2 * wait, _LONGEST_WAIT)
