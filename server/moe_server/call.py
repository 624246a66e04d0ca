"""One request to the streaming model, read from its tensors."""

import re
from dataclasses import dataclass
from typing import Any, Literal, Self

from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from moe_converter.repository import OPTIONAL_OUTPUTS
from moe_infinity.engine.limits import Limits
from moe_infinity.engine.params import SamplingParams
from moe_infinity.errors import RequestError, explain
from moe_infinity.text.conversation import Conversation
from moe_infinity.text.frontend import Frontend, Prepared, Source
from moe_infinity.text.tokenizer import check_length
from moe_server import backend

PROMPT_INPUTS = "text_input", "messages", "input_ids"
_QUICK_BYTES = 16 << 10
_MOST_JSON_VALUES = 100_000  # in `messages`; Python takes up to 100 bytes for each
_STRUCTURE = re.compile("guided_|structured_outputs|response_format")


class Options(BaseModel):
    """The keys of `sampling_parameters` that are not about sampling."""

    stream: bool = False  # Triton's own /generate examples put it there
    output_format: Literal["text", "json"] = "text"
    echo: bool = False
    tokenize_only: bool = False
    status_only: bool = False
    return_progress: bool = False
    checkpoint_defaults: bool = False
    add_special_tokens: bool | None = None  # by default, to a text but not to a chat

    @classmethod
    def take_from(cls, values: dict[str, Any]) -> Self:
        given = {name: values.pop(name, None) for name in cls.model_fields}
        try:
            return cls.model_validate({k: v for k, v in given.items() if v is not None})
        except ValidationError as error:
            raise RequestError(explain(error, "sampling parameter", cls.model_fields)) from None


@dataclass(frozen=True)
class Call:
    """Reading is quick, and copies all that is needed. `prepare` may be slow."""

    rows: list[str] | list[NDArray[Any]]
    is_chat: bool
    parameters: list[dict[str, Any]]  # each row's
    options: Options
    wanted: set[str]  # of the optional outputs
    streams: bool
    echoes: bool  # `text_output` and `output_ids` begin with the prompt
    size: int  # bytes
    is_quick: bool  # to prepare: it is short, and has neither a template nor a grammar

    @property
    def is_long(self) -> bool:
        return self.size >= _QUICK_BYTES

    @classmethod
    def read(cls, request: Any, limits: Limits) -> Self:
        given = [name for name in PROMPT_INPUTS if backend.tensor(request, name) is not None]
        if len(given) != 1:
            raise RequestError(f"send exactly one of {', '.join(PROMPT_INPUTS)}")
        rows, size = _read_rows(request, given[0], limits)
        texts = backend.strings(request, "sampling_parameters") or [request.parameters()]
        parameters = [backend.json_object(text, "sampling_parameters") for text in texts]
        options, *others = [Options.take_from(each) for each in parameters]
        for name, value in options:
            if any(getattr(each, name) != value for each in others):
                raise RequestError(f"all rows of a request must have the same {name}")
        streams = _flag(request, "stream", default=options.stream)
        apart = streams or options.output_format == "json"
        echoes = not _flag(request, "exclude_input_in_output", default=apart)
        if apart and echoes:
            raise RequestError(
                "exclude_input_in_output cannot be false when streaming, or for JSON"
            )
        if options.return_progress and options.output_format != "json":
            raise RequestError('return_progress needs "output_format": "json"')
        size += sum(map(len, texts))
        is_chat = given == ["messages"]
        return cls(
            rows,
            is_chat,
            parameters * (len(rows) // len(parameters)),
            options,
            {name for name in OPTIONAL_OUTPUTS if _flag(request, f"return_{name}")},
            streams,
            echoes,
            size,
            size < _QUICK_BYTES and not is_chat and not any(map(_STRUCTURE.search, texts)),
        )

    def sources(self) -> list[Source]:
        if self.is_chat:
            return [Conversation.parse(backend.json_value(str(x), "messages")) for x in self.rows]
        return [row if isinstance(row, str) else row.tolist() for row in self.rows]

    def prepare(self, frontend: Frontend, checkpoint_defaults: dict[str, Any]) -> list[Prepared]:
        defaults = checkpoint_defaults if self.options.checkpoint_defaults else {}
        if self.wanted & {"logprobs", "cumulative_logprob"}:
            defaults = defaults | {"logprobs": 0}
        params = [SamplingParams.parse(each, defaults) for each in self.parameters]
        if len({each.n for each in params}) > 1:
            raise RequestError("all rows of a request must have the same n")
        parsed, special = self.options.output_format == "json", self.options.add_special_tokens
        if not parsed and any(each.prompt_logprobs is not None for each in params):
            raise RequestError('prompt_logprobs needs "output_format": "json"')
        return [
            frontend.prepare(source, each, parsed=parsed, special=special)
            for source, each in zip(self.sources(), params, strict=True)
        ]


def _read_rows(request: Any, name: str, limits: Limits) -> tuple[Any, int]:
    """And their bytes."""
    found = backend.tensor(request, name)
    assert found is not None
    if name == "input_ids":
        rows = _unpadded(found, backend.tensor(request, "attention_mask"))
        limits.check_length(max(map(len, rows)))
        return [row.copy() for row in rows], found.nbytes
    for row in found.ravel():
        if name == "text_input":
            check_length(len(row) // 4, limits.max_input_len)
            continue
        check_length(len(row) // 6, limits.max_input_len)  # JSON escapes take six
        if row.count(b"{") + row.count(b"[") + row.count(b'",') > _MOST_JSON_VALUES:
            raise RequestError(f"messages is too large: the limit is {_MOST_JSON_VALUES} values")
    return backend.strings(request, name), sum(map(len, found.ravel()))


def _flag(request: Any, name: str, default: bool = False) -> bool:
    found = backend.tensor(request, name)
    return default if found is None else bool(found.any())


def _unpadded(ids: NDArray[Any], mask: NDArray[Any] | None) -> list[NDArray[Any]]:
    if mask is None:
        return list(ids)
    if mask.shape != ids.shape:
        raise RequestError(
            f"attention_mask is {list(mask.shape)}, but input_ids is {list(ids.shape)}"
        )
    return [row[kept != 0] for row, kept in zip(ids, mask, strict=True)]
