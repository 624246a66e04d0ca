"""One request to the streaming model: its tensors in, and its answers out."""

import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moe_converter.repository import OPTIONAL_OUTPUTS
from moe_infinity.engine.limits import Limits
from moe_infinity.engine.params import SamplingParams
from moe_infinity.engine.request import Completion, Prompt, Request
from moe_infinity.engine.sampling import Logprob
from moe_infinity.errors import RequestError
from moe_infinity.text.conversation import Conversation
from moe_infinity.text.template import ChatTemplate
from moe_infinity.text.tokenizer import Tokenizer, check_length
from moe_server import backend

PADDING = -1  # fills output_ids where one choice has fewer tokens than another
PROMPT_INPUTS = "text_input", "messages", "input_ids"


class Call:
    def __init__(self, request: Any, tokenizer: Tokenizer | None, limits: Limits) -> None:
        self._tokenizer = tokenizer
        self._wanted = {name for name in OPTIONAL_OUTPUTS if _flag(request, f"return_{name}")}
        rows, self._prompt_texts = self._read_prompts(request, limits)
        texts = backend.strings(request, "sampling_parameters") or [request.parameters()] * len(
            rows
        )
        options = [backend.json_object(text, "sampling_parameters") for text in texts]
        # Triton's own /generate examples put `stream` among the parameters.
        asked = [option.pop("stream", False) in (True, "true") for option in options]
        self.streams = _flag(request, "stream", default=any(asked))
        self._echoes = not _flag(request, "exclude_input_in_output", default=self.streams)
        if self.streams and self._echoes:
            raise RequestError("exclude_input_in_output cannot be false when streaming")
        defaults = {"logprobs": 0} if self._wanted & {"logprobs", "cumulative_logprob"} else {}
        self.prompts = [
            Prompt(
                tokens,
                SamplingParams.parse(defaults | _without_null_logprobs(option)),
                decode=tokenizer and tokenizer.decode,
            )
            for tokens, option in zip(rows, options, strict=True)
        ]
        if len({prompt.params.n for prompt in self.prompts}) > 1:
            raise RequestError("all rows of a request must have the same n")
        self._sent: dict[Completion, tuple[int, int]] = {}  # tokens and characters

    @property
    def wants_logits(self) -> bool:
        return "logits" in self._wanted

    def _read_prompts(
        self, request: Any, limits: Limits
    ) -> tuple[list[list[int]], list[str] | None]:
        given = [name for name in PROMPT_INPUTS if backend.tensor(request, name) is not None]
        if len(given) != 1:
            raise RequestError(f"send exactly one of {', '.join(PROMPT_INPUTS)}")
        if (ids := backend.tensor(request, "input_ids")) is not None:
            rows = _unpadded(ids, backend.tensor(request, "attention_mask"))
            limits.check_length(max(map(len, rows)))
            return [row.tolist() for row in rows], None
        if self._tokenizer is None:
            raise RequestError("this checkpoint has no tokenizer; send input_ids")
        texts, is_chat = backend.strings(request, given[0]) or [], given == ["messages"]
        if is_chat:
            check_length(max(map(len, texts)), 6 * limits.max_input_len)  # JSON escapes take six
            texts = [
                ChatTemplate(self._tokenizer).render(
                    Conversation.parse(backend.json_value(text, "messages"))
                )
                for text in texts
            ]
        encode = self._tokenizer.encode_chat if is_chat else self._tokenizer.encode
        return [encode(text, limits.max_input_len) for text in texts], texts

    def has_news(self, request: Request) -> bool:
        return any(s.answered > self._sent.get(s, (0, 0))[0] for s in request.completions)

    def outputs(self, request: Request) -> dict[str, NDArray[Any]]:
        """What is still unsent. Most outputs are [rows, n]; ids and logits, [rows * n, any]."""
        choices = self.prompts[0].params.n
        news = [self._news(s, index // choices) for index, s in enumerate(request.completions)]
        ids = np.full((len(news), max(len(each["ids"]) for each in news)), PADDING, dtype=np.int32)
        for row, each in zip(ids, news, strict=True):
            row[: len(each["ids"])] = each["ids"]
        outputs: dict[str, NDArray[Any]] = {"output_ids": ids}
        types: dict[str, Any] = {"STRING": np.object_, "FP32": np.float32, "UINT32": np.uint32}
        for name in {"text_output"} | self._wanted - {"logits"}:
            column = [e[name].encode() if isinstance(e[name], str) else e[name] for e in news]
            dtype = types[OPTIONAL_OUTPUTS.get(name, "STRING")]
            outputs[name] = np.array(column, dtype=dtype).reshape(-1, choices)
        if self.wants_logits and request.done:
            outputs["logits"] = np.stack([np.asarray(s.last_logits) for s in request.completions])
        return outputs

    def _news(self, completion: Completion, row: int) -> dict[str, Any]:
        tokens, characters = self._sent.get(completion, (0, 0))
        self._sent[completion] = completion.answered, len(completion.text)
        news = {
            "ids": completion.tokens[0 if self._echoes else completion.prompt_length + tokens :],
            "text_output": (self._prompt_text(row) if self._echoes else "")
            + completion.text[characters:],
            "finish_reason": str(completion.finish_reason),  # "None" until the end, as vLLM's is
            "num_input_tokens": completion.prompt_length,
            "num_output_tokens": completion.answered - tokens,
            "cumulative_logprob": completion.cumulative_logprob,
        }
        if "logprobs" in self._wanted:
            news["logprobs"] = json.dumps([self._describe(s) for s in completion.logprobs[tokens:]])
        return news

    def _prompt_text(self, row: int) -> str:
        if self._prompt_texts is not None:
            return self._prompt_texts[row]
        return self._tokenizer.decode(self.prompts[row].tokens) if self._tokenizer else ""

    def _describe(self, step: list[Logprob]) -> dict[int, dict[str, Any]]:
        """The chosen token is first."""
        return {
            entry.token: {
                "logprob": max(entry.logprob, -9999.0),
                "rank": entry.rank,
                "decoded_token": self._tokenizer and self._tokenizer.spell([entry.token]),
            }
            for entry in step
        }


def _flag(request: Any, name: str, default: bool = False) -> bool:
    found = backend.tensor(request, name)
    return default if found is None else bool(found.any())


def _without_null_logprobs(options: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if (key, value) != ("logprobs", None)}


def _unpadded(ids: NDArray[Any], mask: NDArray[Any] | None) -> list[NDArray[Any]]:
    if mask is None:
        return list(ids)
    if mask.shape != ids.shape:
        raise RequestError(
            f"attention_mask is {list(mask.shape)}, but input_ids is {list(ids.shape)}"
        )
    return [row[kept != 0] for row, kept in zip(ids, mask, strict=True)]
