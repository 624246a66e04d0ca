"""What each row asks for, and the record that answers it."""

import dataclasses
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from pydantic import ValidationError

from moe_client.apis.base import ApiError, Body, Json
from moe_client.apis.openai import ChatBody, CompletionBody
from moe_client.apis.responses import ResponsesBody
from moe_client.batch.rows import Row
from moe_client.errors import ClientError
from moe_client.results import Completion, join
from moe_client.wire import CHAT_OPTIONS, Prompt

SAMPLING = (
    *("max_tokens", "fit_max_tokens", "min_tokens", "ignore_eos", "stop", "stop_token_ids"),
    *("temperature", "top_p", "top_k", "min_p", "seed", "n", "logit_bias"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("logprobs", "prompt_logprobs", "skip_special_tokens", "include_stop_str_in_output"),
    *("structured_outputs", "response_format", "guided_json", "guided_regex", "guided_choice"),
)
_ALIASES = {"schema": "guided_json", "max_completion_tokens": "max_tokens"}
_PARAMETERS = {*SAMPLING, *CHAT_OPTIONS, *_ALIASES}
_KNOWN = {"id", "prompt", "messages", "system", *_PARAMETERS}
_RESULTS = {"text", "finish_reason", "prompt_tokens", "completion_tokens", "error", "row"}
_RESULTS |= {"reasoning", "tool_calls", "logprobs", "prompt_logprobs", "choices"}
_PLACE = re.compile(r"\{(\w[^{}\"':\n]*)\}")  # other braces, such as JSON's, are text
_ROUTES: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesBody,
}


@dataclass(frozen=True)
class Recipe:
    """How the command line says to make a request of a row."""

    options: Json
    system: str | None = None
    raw: bool = False
    instruction: str | None = None
    column: str | None = None
    template: str | None = None

    @property
    def columns(self) -> list[str]:
        """Those that it names."""
        return [self.column] if self.column else _PLACE.findall(self.template or "")

    def prompt(self, text: str, system: str | None = None) -> Prompt:
        if self.instruction:
            text = f"{self.instruction}\n\n{text}"
        system = self.system if system is None else system
        chat = [] if system is None else [{"role": "system", "content": system}]
        return text if self.raw else [*chat, {"role": "user", "content": text}]


class Task(Protocol):
    """`mark` tells which row of which input a record answers."""

    def request(self) -> tuple[list[Prompt], Json, bool]:
        """Prompts, parameters, and whether to stream. Raises for a bad row."""

    def record(self, mark: str, chunks: Sequence[Completion]) -> Json: ...

    def failure(self, mark: str, error: ApiError) -> Json: ...


def _plain(key: str) -> str:
    """`Max Tokens` is `max_tokens`."""
    return re.sub(r"[\s-]+", "_", key.lower())


class PlainTask:
    def __init__(self, row: Row, number: int, recipe: Recipe) -> None:
        self._row, self._recipe = row, recipe
        given = row.value if isinstance(row.value, dict) else {"prompt": row.value}
        named = {_plain(name): name for name in (*_KNOWN, *recipe.columns)}
        self._fields = {named.get(_plain(key), key): value for key, value in given.items()}
        own = self._fields.get("id")
        self._id = number if own in (None, "") else own
        others = [key for key in self._fields if key not in _KNOWN]
        has_prompt = self._fields.keys() & {"prompt", "messages"}
        only = others[0] if row.is_cells and len(others) == 1 and not has_prompt else "prompt"
        self._column = None if recipe.template else recipe.column or only

    def request(self) -> tuple[list[Prompt], Json, bool]:
        if self._row.error:
            raise ClientError(self._row.error)
        fields, recipe = self._fields, self._recipe
        own = {
            _ALIASES.get(key, key): self._value(value)
            for key, value in fields.items()
            if key in _PARAMETERS and key not in recipe.columns and value not in ("", None)
        }
        system = fields.get("system") or None
        if self._column == "prompt" and (messages := self._value(fields.get("messages"))):
            prompt = self._chat(messages, system or recipe.system)
        elif text := self._text():
            prompt = recipe.prompt(text, system)
        else:
            raise ClientError("the prompt is empty")
        return [prompt], recipe.options | own, False

    def _chat(self, messages: Any, system: str | None) -> Prompt:
        if not isinstance(messages, list) or not all(isinstance(x, dict) for x in messages):
            raise ClientError("`messages` must be a list of objects")
        if system and messages[0].get("role") not in ("system", "developer"):
            messages = [{"role": "system", "content": system}, *messages]
        instruction = self._recipe.instruction
        return [*messages, *[{"role": "user", "content": instruction}] * bool(instruction)]

    def _text(self) -> str:
        if self._column == "prompt" and not isinstance(self._fields.get("prompt", ""), str):
            raise ClientError("expected a string, or an object with `prompt` or `messages`")
        if self._column:
            return self._cell(self._column)
        return _PLACE.sub(lambda match: self._cell(match[1]), self._recipe.template or "")

    def _cell(self, name: str) -> str:
        if name not in self._fields:
            keys = ", ".join(self._fields)
            raise ClientError(f"no `{name}` among {keys:.200}; see --column and --template")
        value = self._fields[name]
        if value is None or isinstance(value, str):
            return value or ""
        return json.dumps(value, ensure_ascii=False)

    def _value(self, value: Any) -> Any:
        """A table's cells are all text, which the server reads as numbers too."""
        if not self._row.is_cells or not value:
            return value
        if value.startswith(("[", "{")):
            try:
                return json.loads(value)
            except ValueError as error:
                raise ClientError(f"a cell is not JSON ({error})") from None
        return value.replace(",", ".") if re.fullmatch(r"-?\d+,\d\d?", value) else value

    def record(self, mark: str, chunks: Sequence[Completion]) -> Json:
        parts = join(chunks)
        counts = {
            "prompt_tokens": parts[0].prompt_tokens,
            "completion_tokens": sum(len(part.token_ids) for part in parts),
        }
        several = {"choices": list(map(_choice, parts))} if len(parts) > 1 else {}
        return self._with_own(mark, _choice(parts[0]) | counts | several)

    def failure(self, mark: str, error: ApiError) -> Json:
        return self._with_own(mark, {"error": f"line {self._row.line}: {error.message}"})

    def _with_own(self, mark: str, results: Json) -> Json:
        record = {"id": self._id, **results, "row": mark}
        for key, value in self._fields.items():
            is_used = key in _KNOWN and key not in self._recipe.columns
            if not is_used and key not in (self._column, "id"):
                while key in _RESULTS or key in record:
                    key = f"input_{key}"
                record[key] = value
        return record


def _choice(part: Completion) -> Json:
    extras = {
        "reasoning": part.reasoning,
        "tool_calls": list(map(dataclasses.asdict, part.tool_calls)),
        "logprobs": [{x.text: x.logprob for x in step} for step in part.logprobs or ()],
        "prompt_logprobs": [
            {x.text: x.logprob for x in s} for s in (part.prompt_logprobs or [])[1:]
        ],
    }
    said = {"text": part.text, "finish_reason": part.finish_reason}
    return said | {key: value for key, value in extras.items() if value}


class OpenAiTask:
    """A row in OpenAI's batch format. Its body is taken as the gateway would take it."""

    def __init__(self, row: Row) -> None:
        self._row, self._fields = row, row.value if isinstance(row.value, dict) else {}

    @staticmethod
    def fits(row: Row) -> bool:
        return isinstance(row.value, dict) and {"custom_id", "body"} <= row.value.keys()

    def _body(self) -> Body:
        url, body = self._fields.get("url"), self._fields.get("body")
        if self._row.error or not isinstance(body, dict):
            raise ApiError(400, self._row.error or "expected `custom_id`, `url` and `body`")
        if str(url) not in _ROUTES:
            raise ApiError(404, f"the route {url!r:.80} is not served", "unknown_url")
        try:
            return _ROUTES[str(url)].read({"model": ""} | body | {"stream": False})
        except ValidationError as error:
            raise ApiError.of(error) from None

    def request(self) -> tuple[list[Prompt], Json, bool]:
        body = self._body()
        return body.prompts(), {"checkpoint_defaults": True} | body.parameters(), body.needs_pieces

    def record(self, mark: str, chunks: Sequence[Completion]) -> Json:
        response = {"status_code": 200, "request_id": mark, "body": self._body().whole(chunks)}
        return self._with_own(mark, response, None)

    def failure(self, mark: str, error: ApiError) -> Json:
        message = f"line {self._row.line}: {error.message}"
        return self._with_own(
            mark, None, {"code": error.code or "invalid_request", "message": message}
        )

    def _with_own(self, mark: str, response: Json | None, error: Json | None) -> Json:
        own = {"id": f"batch_req_{mark}", "custom_id": self._fields.get("custom_id")}
        own |= {"response": response, "error": error}
        rest = {
            k: v for k, v in self._fields.items() if k not in ("custom_id", "method", "url", "body")
        }
        return own | {f"input_{key}" if key in own else key: x for key, x in rest.items()}
