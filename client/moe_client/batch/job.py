"""A file of rows with its recipe, and all that is checked before the server is asked."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field

from moe_client.apis.base import ApiError
from moe_client.batch import version1
from moe_client.batch.columns import merge_names
from moe_client.batch.output import Output, digest_of
from moe_client.batch.recipe import Fields, Recipe
from moe_client.batch.rows import Row
from moe_client.batch.tasks import OpenAiTask, PlainTask, Task
from moe_client.batch.writers import MOST_COLUMNS
from moe_client.errors import ClientError


@dataclass(frozen=True)
class Item:
    number: int
    digest: int  # of the row and the options
    row: Row
    task: Task

    def mistake(self) -> str | None:
        """Why the row makes no request."""
        try:
            self.task.request()
        except (ClientError, ApiError) as error:
            return f"line {self.row.line}: {ApiError.of(error).message}"
        return None


@dataclass
class Survey:
    rows: int = 0
    done: int = 0  # of those within the limit
    columns: list[str] = field(default_factory=list)
    has_leading_zeros: bool = False
    again: set[int] = field(default_factory=set)  # rows whose record is a server's fault
    look_alikes: set[str] = field(default_factory=set)
    only_column: str | None = None  # that is the prompt, though nothing names it
    _known: set[str] = field(default_factory=set)  # the columns again

    def note(self, item: Item) -> None:
        self.rows, cells = item.number, item.row.cells
        if len(self.columns) <= MOST_COLUMNS and not self._known.issuperset(cells):
            merge_names(self.columns, cells)
            self._known.update(cells)
        texts = (cell for cell in cells.values() if isinstance(cell, str))
        self.has_leading_zeros |= any(x.startswith("0") and x[1:].isdecimal() for x in texts)


@dataclass(frozen=True)
class Job:
    rows: Iterable[Row]  # is read twice
    name: str
    recipe: Recipe
    limit: int | None = None  # rows to answer. All are checked

    @functools.cached_property
    def is_openai(self) -> bool:
        return any(map(OpenAiTask.fits, itertools.islice(self.rows, 20)))

    def items(self, recipe: Recipe | None = None, most: int | None = None) -> Iterator[Item]:
        """Another `recipe` changes what the rows ask, and not their digests."""
        recipe, is_openai = recipe or self.recipe, self.is_openai
        # Only what was given, so that a new option leaves old outputs valid.
        given = {k: v for k, v in asdict(self.recipe).items() if v is not None and v is not False}
        if is_openai and given.keys() != {"options"}:
            raise ClientError(
                f"{self.name} holds whole requests, so only its bodies can add to them"
            )
        options = digest_of(given)
        for number, row in enumerate(itertools.islice(self.rows, most), 1):
            task = OpenAiTask(row, recipe.options) if is_openai else PlainTask(row, number, recipe)
            yield Item(number, digest_of([row.value, row.error, options]), row, task)

    def survey(self, output: Output | None) -> Survey:
        """Refuses a file that cannot be read to its end, has no good row, or is not `output`'s."""
        found, mistake, any_good = Survey(), None, False
        for item in self.items():
            found.note(item)
            if not any_good:
                any_good, mistake = not item.mistake(), mistake or item.mistake()
                if any_good and item.row.is_cells and not self.recipe.columns:
                    key = Fields(item.row, self.recipe).prompt_key() or ""
                    found.only_column = None if key.lower() in self.recipe.headings else key
            if isinstance(item.task, PlainTask):
                found.look_alikes |= Fields(item.row, self.recipe).look_alikes()
            if output:
                self.check(item, output)
                if item.number in output.maybe_faults and not item.mistake():
                    found.again.add(item.number)
                elif output.version(item.number) and item.number <= (self.limit or item.number):
                    found.done += 1
        if not any_good:
            raise ClientError(f"{self.name} holds no prompts" + f"; {mistake}" * bool(mistake))
        if output:
            output.check_end(found.rows)
        return found

    def check(self, item: Item, output: Output) -> None:
        if output.version(item.number) != 1:
            output.check(item.number, item.digest)
            return
        output.check(item.number, version1.digest(item.row, self.recipe))
        if reason := version1.difference(item.row, item.task, self.recipe):
            raise ClientError(
                f"{output.path} was written by an earlier release, which read {self.name} "
                f"otherwise: at line {item.row.line} it {reason}. Choose another --output to "
                "start again"
            )
