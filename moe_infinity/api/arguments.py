"""Arguments as transformers and vLLM spell them."""

import operator
from typing import Any

import torch
from torch import Tensor

from moe_infinity.errors import ConfigError, RequestError
from moe_infinity.text.frontend import Source

_VLLM_NAMES = {"max_num_seqs": "max_batch_size", "gpu_memory_utilization": "device_memory_ratio"}


def shape_of(input_ids: Tensor | None, embeddings: Tensor | None) -> tuple[int, int]:
    if input_ids is None:  # without embeddings either, the prompt is the first token alone
        return (1, 1) if embeddings is None else (len(embeddings), embeddings.shape[1])
    if not torch.is_tensor(input_ids) or input_ids.ndim != 2 or input_ids.is_floating_point():
        raise RequestError("input_ids must be a tensor of integers, [rows, tokens]")
    if not input_ids.numel():
        raise RequestError("the prompt is empty")
    return len(input_ids), input_ids.shape[1]


def one_of(error: type[Exception], **synonyms: Any) -> Any:
    given = {name: value for name, value in synonyms.items() if value is not None}
    if len(given) > 1:
        raise error(f"{' and '.join(given)} are the same argument; give one")
    return next(iter(given.values()), None)


def config_keys(keys: dict[str, Any]) -> dict[str, Any]:
    """With vLLM's arguments translated."""
    if not keys.pop("disable_log_stats", True):
        raise ConfigError("disable_log_stats=False is not supported; call stats()")
    for theirs, ours in _VLLM_NAMES.items():
        synonyms = {name: keys.pop(name, None) for name in (theirs, ours)}
        if (value := one_of(ConfigError, **synonyms)) is not None:
            keys[ours] = value
    return keys | {"dtype": None} if keys.get("dtype") == "auto" else keys


def text_sources(given: Any) -> list[Source] | None:
    """Texts, or vLLM's dicts of `prompt` or `prompt_token_ids`. None for anything else."""
    items = [given] if isinstance(given, str | dict) else given
    if not isinstance(items, list | tuple) or not all(isinstance(x, str | dict) for x in items):
        return None
    return [_source(item) for item in items]


def _source(item: str | dict[str, Any]) -> Source:
    if isinstance(item, str):
        return item
    match item:
        case {"prompt_token_ids": ids, **rest} if rest.keys() <= {"prompt"}:
            return [_token_id(token) for token in ids]
        case {"prompt": str(text), **rest} if not rest:
            return text
    raise RequestError("a prompt is text, or a dict of `prompt` or `prompt_token_ids` alone")


def _token_id(token: Any) -> int:
    try:
        return operator.index(token)
    except TypeError:
        raise RequestError(f"prompt_token_ids must be integers; got {token!r:.40}") from None
