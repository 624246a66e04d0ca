"""Which of a row's keys are its id, its prompt and its settings. All the others are data."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from moe_client.apis.base import Json
from moe_client.batch.header import folded
from moe_client.batch.rows import Row
from moe_client.errors import ClientError
from moe_client.wire import CHAT_OPTIONS

SAMPLING = (
    *("max_tokens", "fit_max_tokens", "min_tokens", "ignore_eos", "stop", "stop_token_ids"),
    *("temperature", "top_p", "top_k", "min_p", "seed", "n", "logit_bias", "cache_salt"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "repeat_last_n"),
    *("thinking_token_budget", "reasoning_budget_message"),
    *("logprobs", "prompt_logprobs", "skip_special_tokens", "include_stop_str_in_output"),
    *("structured_outputs", "response_format", "guided_json", "guided_regex", "guided_choice"),
)
ALIASES = {"schema": "guided_json", "max_completion_tokens": "max_tokens"}
SETTINGS = frozenset({"system", *SAMPLING, *CHAT_OPTIONS, *ALIASES})
DEFAULTS = {"max_tokens": None, "temperature": 0.0}  # where no option says
PLACE = re.compile(r"\{(\w[^{}\"':\n]*)\}")  # other braces, such as JSON's, are text


@dataclass(frozen=True)
class Recipe:
    """How the command line says to make a request of a row."""

    options: Json  # the sampling parameters that it gives
    system: str | None = None
    raw: bool = False
    instruction: str | None = None
    column: str | None = None
    template: str | None = None
    settings: tuple[str, ...] | None = None  # by default none of a table's, and all of JSON's

    def __post_init__(self) -> None:
        for name in self.settings or ():
            if folded(name) not in SETTINGS:
                known = ", ".join(sorted(SETTINGS))
                raise ClientError(f"--settings: {name!r} is none of {known}")

    @property
    def columns(self) -> list[str]:
        """Those that it makes the prompt from."""
        return [self.column] if self.column else PLACE.findall(self.template or "")

    @property
    def headings(self) -> list[str]:
        """A table's header has one of these."""
        return self.columns or ["id", "prompt", "messages"]


class Fields:
    """A row, as a recipe reads it."""

    def __init__(self, row: Row, recipe: Recipe) -> None:
        self._row, self._recipe = row, recipe
        self.values: Json = row.value if isinstance(row.value, dict) else {"prompt": row.value}

    def matches(self, name: str) -> list[str]:
        """The key that is spelled so or, failing that, all that differ only in case or spacing."""
        if name in self.values:
            return [name]
        return [key for key in self.values if folded(key) == folded(name)]

    def key(self, name: str) -> str:
        match self.matches(name):
            case [key]:
                return key
            case []:
                keys = ", ".join(self.values)
                raise ClientError(f"no `{name}` among {keys:.200}; see --column and --template")
            case several:
                raise ClientError(f"`{name}` may be {' or '.join(several)}; spell it as one is")

    @property
    def id_key(self) -> str | None:
        return found[0] if len(found := self.matches("id")) == 1 else None

    def prompt_key(self) -> str | None:
        """None with a template."""
        if self._recipe.template:
            return None
        if self._recipe.column:
            return self.key(self._recipe.column)
        if self.matches("messages") and self.values[key := self.key("messages")]:
            return key
        others = self.values.keys() - {self.id_key, *self.settings().values()}
        return others.pop() if self._row.is_cells and len(others) == 1 else self.key("prompt")

    def settings(self) -> dict[str, str]:
        """The key of each setting that this row has a place for."""
        names: Collection[str] | None = self._recipe.settings
        if names is None:
            in_prompt = {key for name in self._recipe.columns for key in self.matches(name)}
            names = () if self._row.is_cells else self.values.keys() & SETTINGS - in_prompt
        return {folded(x): self.key(x) for x in names if self._row.is_cells or self.matches(x)}

    def look_alikes(self) -> set[str]:
        """Keys that are data, though the user may expect them to be settings."""
        if self._recipe.settings is not None:
            return set()
        used = {key for name in self._recipe.columns for key in self.matches(name)}
        used |= set(self.settings().values())
        return {key for key in self.values if folded(key) in SETTINGS} - used
