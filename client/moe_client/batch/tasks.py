"""What each row asks for, and the record that answers it."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Collection, Sequence
from typing import Any, Protocol

from pydantic import ValidationError

from moe_client.apis.base import ApiError, Body, Json
from moe_client.apis.openai import ChatBody, CompletionBody
from moe_client.apis.responses import ResponsesBody
from moe_client.batch.header import folded
from moe_client.batch.recipe import ALIASES, DEFAULTS, PLACE, SAMPLING, Fields, Recipe
from moe_client.batch.rows import Row
from moe_client.batch.writers import as_text
from moe_client.errors import ClientError
from moe_client.results import Completion, by_text, join
from moe_client.structure import hint
from moe_client.wire import Prompt

RESULTS = {"id", "row", "error", "text", "finish_reason", "prompt_tokens", "completion_tokens"}
RESULTS |= {"reasoning", "tool_calls", "choices", "logprobs", "prompt_logprobs"}
RESULTS |= {"token_logprobs", "prompt_token_logprobs"}
_FRACTIONS = {"temperature", "top_p", "min_p", *(x for x in SAMPLING if x.endswith("_penalty"))}
_TEXTS = "system", "guided_regex", "cache_salt", "reasoning_budget_message"
_ROUTES: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesBody,
}


class Task(Protocol):
    """`mark` tells which row of which input a record answers."""

    def request(self) -> tuple[list[Prompt], Json, bool]:
        """Prompts, parameters, and whether to stream. Raises for a bad row."""

    def record(self, mark: str, chunks: Sequence[Completion]) -> Json: ...

    def failure(self, mark: str, error: ApiError) -> Json: ...


def _carried(values: Json, used: Collection[str | None], taken: Collection[str]) -> Json:
    """A row's data, for its record. A name that is `taken` gets one that no other key has."""
    carried = {}
    for key, value in values.items():
        name = key
        while name in taken or (name != key and name in values):
            name = f"input_{name}"
        if key not in used:
            carried[name] = value
    return carried


class PlainTask:
    def __init__(self, row: Row, number: int, recipe: Recipe) -> None:
        self._row, self._number, self._recipe = row, number, recipe
        self._fields = Fields(row, recipe)

    def request(self) -> tuple[list[Prompt], Json, bool]:
        if self._row.error:
            raise ClientError(self._row.error)
        fields, recipe = self._fields, self._recipe
        own = {
            ALIASES.get(name, name): self._value(name, fields.values[key])
            for name, key in fields.settings().items()
            if fields.values[key] not in ("", None)
        }
        system, key = own.pop("system", recipe.system), fields.prompt_key()
        form = (
            None
            if recipe.raw or own.keys() & {"guided_json", "guided_choice"}
            else hint(recipe.options)
        )
        instruction = "\n".join(filter(None, [recipe.instruction, form]))
        if key and not recipe.column and folded(key) == "messages":
            prompt = self._chat(self._value("messages", fields.values[key]), system, instruction)
        else:
            prompt = self._prompt(self._text(key), system, instruction)
        return [prompt], DEFAULTS | recipe.options | own, False

    def _chat(self, messages: Any, system: str | None, instruction: str) -> Prompt:
        is_list = isinstance(messages, list) and messages
        if not is_list or not all(isinstance(x, dict) for x in messages):
            raise ClientError("`messages` must be a list of objects")
        if system and messages[0].get("role") not in ("system", "developer"):
            messages = [{"role": "system", "content": system}, *messages]
        return [*messages, *[{"role": "user", "content": instruction}] * bool(instruction)]

    def _prompt(self, text: str, system: str | None, instruction: str) -> Prompt:
        if not text:
            raise ClientError("the prompt is empty")
        if instruction:  # first, so that all rows share its computation
            text = f"{instruction}\n\n{text}"
        if self._recipe.raw and system:
            raise ClientError("a raw prompt has no place for a system message")
        chat = [] if system is None else [{"role": "system", "content": system}]
        return text if self._recipe.raw else [*chat, {"role": "user", "content": text}]

    def _text(self, key: str | None) -> str:
        fields, template = self._fields, self._recipe.template or ""
        if key is None:
            return PLACE.sub(lambda x: as_text(fields.values[fields.key(x[1])]), template)
        if folded(key) == "prompt" and not isinstance(fields.values[key], str):
            raise ClientError("expected a string, or an object with `prompt` or `messages`")
        return as_text(fields.values[key])

    def _value(self, name: str, value: Any) -> Any:
        """A table's cells are all text, which the server reads as numbers too."""
        if not self._row.is_cells or name in _TEXTS:
            return value
        if value.startswith(("[", "{")):
            try:
                return json.loads(value)
            except ValueError as error:
                raise ClientError(f"the cell for {name} is not JSON ({error})") from None
        if name in _FRACTIONS:
            return value.replace(",", ".")
        if name != "stop" and re.fullmatch(r"\d+\.\d{3}", value):
            raise ClientError(f"{name} {value} would be read as a fraction; leave out the point")
        return value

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
        fields = self._fields
        own = fields.values[fields.id_key] if fields.id_key else None
        used = {fields.id_key}
        with contextlib.suppress(ClientError):  # the record says so
            used.add(fields.prompt_key())
        data = _carried(fields.values, used, RESULTS)
        return {"id": self._number if own in (None, "") else own, "row": mark} | results | data


def _choice(part: Completion) -> Json:
    """Each step of logprobs starts with the token that stands there."""
    answer, prompt = part.logprobs or [], (part.prompt_logprobs or [])[1:]
    extras = {
        "reasoning": part.reasoning,
        "tool_calls": list(map(dataclasses.asdict, part.tool_calls)),
        "logprobs": list(map(by_text, answer)),
        "token_logprobs": [step[0].logprob for step in answer],
        "prompt_logprobs": list(map(by_text, prompt)),
        "prompt_token_logprobs": [step[0].logprob for step in prompt],
    }
    said = {"text": part.text, "finish_reason": part.finish_reason}
    return said | {key: value for key, value in extras.items() if value}


class OpenAiTask:
    """A row in OpenAI's batch format. Its body is taken as the gateway would take it."""

    def __init__(self, row: Row, options: Json) -> None:
        self._row, self._options = row, options
        self._fields = row.value if isinstance(row.value, dict) else {}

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

    def options_used(self) -> Json:
        """Those of the command line that the body leaves open."""
        own = self._body().parameters()
        return {name: value for name, value in self._options.items() if own.get(name) is None}

    def request(self) -> tuple[list[Prompt], Json, bool]:
        body = self._body()
        parameters = {"checkpoint_defaults": True} | body.parameters() | self.options_used()
        return body.prompts(), parameters, body.needs_pieces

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
        return own | _carried(self._fields, ("custom_id", "method", "url", "body"), {*own})
