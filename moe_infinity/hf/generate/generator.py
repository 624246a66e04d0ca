"""Run transformers' own `forward` and `generate`, inside the memory budget and traced."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_all_only, tree_map_only
from transformers import GenerationConfig

from moe_infinity.cache import trace
from moe_infinity.cache.history import History
from moe_infinity.distributed.ranks import Ranks
from moe_infinity.errors import RequestError
from moe_infinity.hf.generate.finite import require_finite
from moe_infinity.hf.generate.flat_forward import (
    FlatForward,
    cache_of,
    describe_pass,
    is_left_padded,
)
from moe_infinity.hf.generate.paged_cache import PagedCache, unpaged
from moe_infinity.hf.generate.sampling_memory import USUAL_COPIES, SamplingMemory
from moe_infinity.hf.runner import Runner
from moe_infinity.hf.shapes import Shapes
from moe_infinity.memory.budget import WorkingMemory
from moe_infinity.memory.footprint import LEAST_STEP_TOKENS, Extent, Footprint

# Chunks would change what these return, or are not used by the decoding that they select.
_NEEDS_WHOLE_PROMPT = (
    "output_attentions",
    "output_hidden_states",
    "assistant_model",
    "inputs_embeds",
    "prefill_chunk_size",
)


def moved(values: Any, device: torch.device) -> Any:
    """With every tensor in it on `device`; the same object if they all are."""
    if tree_all_only(Tensor, lambda x: x.device == device, values):
        return values
    return tree_map_only(Tensor, lambda x: x.to(device), values)


@dataclass(frozen=True)
class Generator:
    """Forward passes that ask for logits alone go to `flat`. The rest are transformers' own."""

    module: Any
    device: torch.device
    shapes: Shapes
    flat: FlatForward | None
    runner: Runner
    footprint: Footprint  # of transformers' own passes
    budget: WorkingMemory
    history: History
    ranks: Ranks

    @property
    def end_tokens(self) -> list[int]:
        """All that the generation config and the config name."""
        config = self.module.config
        owners = self.module.generation_config, config, config.get_text_config()
        named = (getattr(owner, "eos_token_id", None) for owner in owners)
        return [x for each in named for x in ([each] if isinstance(each, int) else each or ())]

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """The checkpoint's own."""
        names = "temperature", "top_p", "top_k", "min_p", "repetition_penalty"
        values = {name: getattr(self.module.generation_config, name, None) for name in names}
        return {name: value for name, value in values.items() if value is not None}

    def forward(self, ids: Tensor | None, *args: Any, **kwargs: Any) -> Any:
        ids, args, kwargs = moved((ids, args, kwargs), self.device)
        with _Call(self, ids, prompt_length=0).watching(cache_of(kwargs)):
            return self.module(ids, *args, **kwargs)

    def generate(self, prompt: Tensor | None, kwargs: dict[str, Any], checked: bool = True) -> Any:
        """Unless it is `checked`, the caller sees to logits that are not finite."""
        prompt, kwargs = moved((prompt, kwargs), self.device)
        self.ranks.share_random_state(self.device)
        continues = prompt is not None and not self.shapes.encoder_decoder
        length = prompt.shape[-1] if prompt is not None and continues else 0
        with _Call(self, prompt, length, checked).watching(cache_of(kwargs)):
            if (
                prompt is not None
                and continues
                and (chunk := self._reference_chunk(prompt, kwargs))
            ):
                kwargs["prefill_chunk_size"] = chunk
            return self.module.generate(prompt, **kwargs)

    def least_bytes(self, rows: int, length: int) -> int:
        """For a padded batch of this size, whose prompts may have to go in whole."""
        footprint = self.flat.footprint if self.flat else self.footprint
        in_chunks = self.flat is not None and length <= self.shapes.steady_length
        step = min(length, LEAST_STEP_TOKENS) if in_chunks else length
        stacks = 1 + self.shapes.encoder_decoder
        states = rows * stacks * footprint.state.sequence_bytes(length, step)
        sampling = rows * USUAL_COPIES * 4 * self.shapes.vocabulary
        return states + sampling + footprint.step_bytes([Extent(step, length)] * rows, rows)

    def _reference_chunk(self, prompt: Tensor, kwargs: dict[str, Any]) -> int | None:
        """For a prompt that will not go flat, and should not go in whole."""
        options = kwargs.get("generation_config") or self.module.generation_config

        def option(name: str) -> Any:
            return kwargs.get(name, getattr(options, name, None))

        (rows, length), flat = prompt.shape, self.flat
        if flat is None or not flat.reference_chunks_carry or length > self.shapes.steady_length:
            return None
        if any(option(name) not in (None, False) for name in _NEEDS_WHOLE_PROMPT):
            return None
        goes_flat = flat.takes(cache_of(kwargs)) and is_left_padded(kwargs.get("attention_mask"))
        reference_cache = option("cache_implementation") or option("prompt_lookup_num_tokens")
        if option("use_cache") is False or (goes_flat and not reference_cache):
            return None

        def needs(tokens: int) -> int:
            return self.footprint.step_bytes([Extent(tokens, length)] * rows, rows)

        room = self.budget.available - rows * self.footprint.state.sequence_bytes(length, length)
        chunks = [max(1, chunk // rows) for chunk in self.footprint.chunks()]
        fitting = next((chunk for chunk in chunks if needs(chunk) <= room), chunks[-1])
        return fitting if needs(length) > room / 4 else None


class _Call:
    """One call. It sees each forward pass coming, and reserves the memory for it."""

    def __init__(
        self, generator: Generator, ids: Tensor | None, prompt_length: int, checked: bool = True
    ) -> None:
        self._generator, self._prompt_length, self._checked = generator, prompt_length, checked
        self._sampling, self._options = SamplingMemory(), GenerationConfig()
        self._kept = 0  # bytes of earlier passes' outputs, which the call will return
        self._budget, self._history = generator.budget, generator.history
        self._traces = [self._history.traces.blank() for _ in range(1 if ids is None else len(ids))]
        self._phase = trace.PROMPT
        self._source_length = 0  # of an encoder's input

    @contextlib.contextmanager
    def watching(self, cache: Any) -> Iterator[None]:
        module = self._generator.module
        watched: dict[tuple[Any, str], Callable[..., Any]] = {
            (module, "forward"): self._decode,
            (module, "_get_logits_processor"): self._note_sampling,
        }
        if self._generator.shapes.encoder_decoder:
            watched[module.get_encoder(), "forward"] = self._encode
        self._budget.remeasure(cache.rows.bytes if isinstance(cache, PagedCache) else 0)
        self._budget.available = self._generator.ranks.least(self._budget.available)
        for (owner, name), watcher in watched.items():
            method = getattr(owner, name)
            setattr(owner, name, functools.wraps(method)(functools.partial(watcher, method)))
        try:
            yield
        finally:
            for owner, name in watched:
                delattr(owner, name)
            for finished in self._traces:
                self._history.traces.add(finished)
            self._history.traces.save_if_due()
            self._budget.reserve(0)

    def _note_sampling(self, get: Callable[..., Any], generation_config: Any, **kwargs: Any) -> Any:
        processors, self._options = get(generation_config, **kwargs), generation_config
        vocabulary = self._generator.shapes.vocabulary
        self._sampling = SamplingMemory.of(generation_config, processors, vocabulary)
        self._checked &= not generation_config.remove_invalid_values
        return processors

    def _encode(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        rows, length = _shape(_named(forward, args, kwargs))
        self._source_length = length
        work = self._generator.footprint.step_bytes([Extent(length, length)] * rows, 0)
        self._budget.reserve(work, f"encoding {rows} x {length} tokens")
        return self._run_reference(functools.partial(forward, *args, **kwargs), rows, length)

    def _decode(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        named, flat = _named(forward, args, kwargs), self._generator.flat
        rows, new = _shape(named, "decoder_" * self._generator.shapes.encoder_decoder)
        cache = cache_of(named)
        length = new + (int(cache.get_seq_length()) if cache is not None else 0)
        beside = self._bytes_beside(named, rows, new, length)
        if flat and (call := flat.plain(named)):
            output = flat(call, functools.partial(self._count, rows), beside)
        else:
            unpaged(cache)
            self._reserve_reference(rows, new, length, named.get("logits_to_keep") or 0, beside)
            output = self._run_reference(functools.partial(forward, *args, **kwargs), rows, new)
        if self._checked:
            require_finite(_logits_in(output))
        if self._phase == trace.PROMPT and length >= self._prompt_length:
            self._phase = trace.ANSWER
            if self._prompt_length:
                self._history.predict(sum(self._traces[1:], self._traces[0]), 1)
        return output

    def _bytes_beside(self, named: Mapping[str, Any], rows: int, new: int, length: int) -> int:
        """What the call holds beside this pass's states, activations and logits."""
        shapes, keep = self._generator.shapes, named.get("logits_to_keep")
        sampled = rows * (keep if type(keep) is int and keep else 1)
        outputs = sampled * self._sampling.kept
        if named.get("output_hidden_states"):
            outputs += 4 * rows * new * (shapes.layers + 1) * shapes.hidden
        if named.get("output_attentions") and shapes.scores_in_memory:
            scores = shapes.layers * shapes.heads * (length + self._source_length)
            outputs += 4 * rows * new * scores
        size = self._kept + outputs + sampled * self._sampling.scratch
        if self._options.guidance_scale not in (None, 1):  # it has a second cache
            longest = self._options.max_length
            size += rows * self._generator.footprint.state.sequence_bytes(longest, new)
        if self._options.return_dict_in_generate:
            self._kept += outputs
        return size

    def _reserve_reference(self, rows: int, new: int, length: int, keep: Any, beside: int) -> None:
        footprint, context = self._generator.footprint, length + self._source_length
        logits = rows * (min(keep, new) or new if isinstance(keep, int) else keep.numel())
        what = describe_pass(rows, length, logits > rows, beside)
        kept = beside + rows * footprint.state.sequence_bytes(context, new)
        self._budget.reserve(
            kept + footprint.step_bytes([Extent(new, context)] * rows, logits), what
        )

    def _run_reference(self, forward: Callable[[], Any], rows: int, tokens: int) -> Any:
        output, routes = self._generator.runner.run(forward, rows * tokens, rows)
        for row, places in enumerate(routes.places(rows)):
            self._count(rows, row, places)
        return output

    def _count(self, rows: int, row: int, places: NDArray[np.int64]) -> None:
        """Beams make several rows of one request."""
        trace.count(self._traces[row * len(self._traces) // rows], self._phase, places)


def _logits_in(output: Any) -> Tensor:
    if isinstance(output, tuple):  # perhaps after a loss
        return next(x for x in output if isinstance(x, Tensor) and x.ndim == 3)
    logits: Tensor = output.logits
    return logits


def _named(forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    if not args:
        return kwargs
    return dict(zip(inspect.signature(forward).parameters, args, strict=False)) | kwargs


def _shape(named: dict[str, Any], prefix: str = "") -> tuple[int, int]:
    """Rows, and new tokens in each."""
    for name in (f"{prefix}input_ids", f"{prefix}inputs_embeds", "labels"):
        if (given := named.get(name)) is not None:
            if given.ndim < 2 or not given.numel():
                raise RequestError(
                    f"{name} is empty, or is not [rows, tokens]: {list(given.shape)}"
                )
            return given.shape[0], given.shape[1]
    raise RequestError(f"{prefix}input_ids is missing")
