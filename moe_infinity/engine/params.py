"""What a request may ask for. The names and meanings are vLLM's."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from moe_infinity.errors import RequestError, explain

MOST_CHOICES = 128
MOST_STOPS = 64
MOST_STOP_LENGTH = 1024
MOST_LOGPROBS = 20
MOST_BIASES = 4096

Stop = Annotated[str, Field(min_length=1, max_length=MOST_STOP_LENGTH)]
Stops = Annotated[tuple[Stop, ...], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
Bias = Annotated[float, Field(ge=-100, le=100)]
Top = Annotated[int, Field(ge=0, le=MOST_LOGPROBS)]
Count = Annotated[
    Annotated[int, Field(ge=0)] | None, BeforeValidator(lambda v: None if v in (-1, "-1") else v)
]
Seed = Annotated[
    Annotated[int, Field(ge=-(2**63), lt=2**64)] | None,
    AfterValidator(lambda v: None if v == -1 else v),
]

# Parameters of other servers that would change the answer, each with the value that does not.
_UNSUPPORTED: dict[str, Any] = {
    "allowed_token_ids": None,
    "bad_words": [],
    "best_of": 1,
    "early_stopping": False,
    "length_penalty": 1,
    "logits_processors": [],
    "lora_name": None,
    "spaces_between_special_tokens": True,
    "truncate_prompt_tokens": None,
    "use_beam_search": False,
}


class StructuredOutputsParams(BaseModel):
    """What the answer must be. Give one."""

    model_config = ConfigDict(frozen=True, extra="forbid", populate_by_name=True)

    json_schema: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _only_one(self) -> Self:
        if sum(value not in (None, False) for _, value in self) != 1:
            raise ValueError("give one of json, json_object, regex and choice")
        return self


class SamplingParams(BaseModel):
    """docs/triton.md describes each. An answer has 16 tokens at most, unless `max_tokens` says."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, validate_assignment=True)

    max_tokens: Count = 16  # None: as many as the limits allow
    fit_max_tokens: bool = False  # lower it to what the limits allow, where it would be refused
    min_tokens: int = Field(0, ge=0)
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1)  # 0 and -1 both mean all
    min_p: float = Field(0.0, ge=0, le=1)
    seed: Seed = None  # None and -1 both mean a fresh draw
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    stop: Stops = Field((), max_length=MOST_STOPS)
    stop_token_ids: frozenset[int] = Field(frozenset(), max_length=MOST_STOPS)
    ignore_eos: bool = False
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    repeat_last_n: Count = None  # tokens that `repetition_penalty` looks back on. None: all
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: dict[int, Bias] = Field({}, max_length=MOST_BIASES)
    logprobs: Top | None = None
    prompt_logprobs: Top | None = None
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    structured_outputs: StructuredOutputsParams | None = None
    thinking_token_budget: Count = None
    reasoning_budget_message: str = Field("", max_length=MOST_STOP_LENGTH)  # ends a cut thought
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            known = type(self).model_fields
            raise RequestError(explain(error, "sampling parameter", known)) from None

    @classmethod
    def parse(cls, values: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> Self:
        """A null means the default, as clients of OpenAI's API expect; `max_tokens` aside."""
        given = dict(defaults or {})
        given |= {k: v for k, v in values.items() if v is not None or k == "max_tokens"}
        for name, neutral in _UNSUPPORTED.items():
            if given.pop(name, neutral) != neutral:
                raise RequestError(f"{name} is not supported")
        if structure := _structure(given):
            given["structured_outputs"] = structure
        return cls(**given)


def _structure(given: dict[str, Any]) -> Any:
    """Take out every way to ask for structure: OpenAI's, and vLLM's old and new ones."""
    kinds = "json", "regex", "choice"
    asked = [{x: given.pop(f"guided_{x}")} for x in kinds if f"guided_{x}" in given]
    asked += [given.pop("structured_outputs")] if "structured_outputs" in given else []
    match given.pop("response_format", {"type": "text"}):
        case {"type": "text"}:
            pass
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            asked.append({"json": schema})
        case {"type": "json_object"}:
            asked.append({"json_object": True})
        case other:
            raise RequestError(
                "response_format must be text, json_object, or json_schema with a schema; "
                f"got {other!r:.80}"
            )
    if len(asked) > 1:
        raise RequestError("give one of response_format, structured_outputs and the guided_ ones")
    return asked[0] if asked else None
