"""What a request may ask for. The names and meanings are vLLM's."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from moe_infinity.errors import RequestError, explain

MOST_CHOICES = 128
MOST_STOPS = 64
MOST_STOP_LENGTH = 1024
MOST_LOGPROBS = 20
MOST_BIASES = 4096

Stop = Annotated[str, Field(min_length=1, max_length=MOST_STOP_LENGTH)]
Stops = Annotated[tuple[Stop, ...], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
Bias = Annotated[float, Field(ge=-100, le=100)]


class SamplingParams(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    max_tokens: Annotated[int, Field(ge=1)] | None = 16  # None: as many as the limits allow
    min_tokens: int = Field(0, ge=0)
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1)  # 0 and -1 both mean all
    min_p: float = Field(0.0, ge=0, le=1)
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    stop: Stops = Field((), max_length=MOST_STOPS)
    stop_token_ids: frozenset[int] = Field(frozenset(), max_length=MOST_STOPS)
    ignore_eos: bool = False
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: dict[int, Bias] = Field({}, max_length=MOST_BIASES)
    logprobs: Annotated[int, Field(ge=0, le=MOST_LOGPROBS)] | None = None

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """A null means the default, as clients of OpenAI's API expect; `max_tokens` aside."""
        given = {
            name: value
            for name, value in values.items()
            if value is not None or name == "max_tokens" or name not in cls.model_fields
        }
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise RequestError(explain(error, "sampling parameter", cls.model_fields)) from None
