"""Run transformers' own `forward` and `generate`, inside the memory budget and traced."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_all_only, tree_map_only

from moe_infinity.cache import trace
from moe_infinity.errors import RequestError
from moe_infinity.hf.generate_cache import NarrowLayer, narrow
from moe_infinity.loading.model import LoadedModel


def moved(values: Any, device: torch.device) -> Any:
    """With every tensor in it on `device`; the same object if they all are."""
    if tree_all_only(Tensor, lambda x: x.device == device, values):
        return values
    return tree_map_only(Tensor, lambda x: x.to(device), values)


class TransformersCall:
    """One call. It sees each forward pass coming, and borrows the memory for it."""

    def __init__(self, model: LoadedModel, requests: int) -> None:
        self._model = model
        self._traces = [model.pager.traces.blank() for _ in range(requests)]
        self._phase = trace.PROMPT
        self._source_length = 0  # of an encoder's input
        self._prompt_length = 0  # of a prompt that comes in chunks

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = moved((args, kwargs), self._model.device)
        with self._watching():
            return self._model.module(*args, **kwargs)

    def generate(self, prompt: Tensor | None, **kwargs: Any) -> Any:
        prompt, kwargs = moved((prompt, kwargs), self._model.device)
        if prompt is not None and not self._model.module.config.is_encoder_decoder:
            self._plan_prefill(prompt, kwargs)
        with self._watching():
            return self._model.module.generate(prompt, **kwargs)  # type: ignore[operator]

    def _plan_prefill(self, prompt: Tensor, kwargs: dict[str, Any]) -> None:
        """Refuse a prompt that cannot fit, and cut into chunks one that should not go in whole."""
        footprint, budget = self._model.footprint, self._model.budget
        rows, length = prompt.shape
        self._prompt_length = length
        budget.require(rows * footprint.least_bytes(length), f"{rows} x {length} prompt tokens")
        room = budget.available - rows * (length * footprint.kv_bytes + footprint.state_bytes)
        options = kwargs.get("generation_config") or self._model.module.generation_config

        def option(name: str) -> Any:
            return kwargs.get(name, getattr(options, name, None))

        # Chunks would change what these return, or are not used by the decoding that they select.
        whole = "output_attentions", "output_hidden_states", "assistant_model", "inputs_embeds"
        if footprint.step_bytes(rows * length, rows, length, rows) > room / 4 and not (
            any(option(name) not in (None, False) for name in (*whole, "prefill_chunk_size"))
            or option("use_cache") is False
        ):
            kwargs["prefill_chunk_size"] = max(
                1, footprint.chunk_within(room, length, rows) // rows
            )

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        model = self._model
        module: Any = model.module
        watched = {module: self._decode}
        if module.config.is_encoder_decoder:
            watched[module.get_encoder()] = self._encode
        model.budget.remeasure()
        for each, watcher in watched.items():
            each.forward = functools.wraps(each.forward)(functools.partial(watcher, each.forward))
        try:
            yield
        finally:
            for each in watched:
                del each.forward
            model.pager.take_routes(1)
            for finished in self._traces:
                model.pager.traces.add(finished)
            model.pager.traces.save_if_due()
            model.budget.reserve(0)

    def _encode(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        rows, self._source_length = _shape(_named(forward, args, kwargs))
        tokens, length = rows * self._source_length, self._source_length
        work = self._model.footprint.step_bytes(tokens, 0, length, rows)
        self._model.budget.reserve(work, f"encoding {rows} x {length} tokens")
        with self._model.step(tokens, rows):
            return forward(*args, **kwargs)

    def _decode(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        model, footprint = self._model, self._model.footprint
        named = _named(forward, args, kwargs)
        rows, new = _shape(named, "decoder_" * model.module.config.is_encoder_decoder)
        cache = named.get("cache", named.get("past_key_values"))
        length = new + (int(cache.get_seq_length()) if cache is not None else 0)
        if length == new and model.gpu is None:
            narrow(cache, footprint.kv_dtype)
        model.budget.reserve(*self._needs(rows, new, length, cache, named.get("logits_to_keep", 0)))
        with model.step(rows * new, rows):
            output = forward(*args, **kwargs)
        self._record(prompt_done=length >= self._prompt_length)
        return output

    def _needs(self, rows: int, new: int, length: int, cache: Any, keep: Any) -> tuple[int, str]:
        footprint, context = self._model.footprint, length + self._source_length
        layers = getattr(cache, "layers", None) or [None]
        narrowed = sum(isinstance(layer, NarrowLayer) for layer in layers) / len(layers)
        width = narrowed * footprint.kv_dtype.itemsize + (1 - narrowed) * 4
        kept = rows * (int(context * footprint.kv_values * width) + footprint.state_bytes)
        logits = rows * (min(keep, new) or new if isinstance(keep, int) else keep.numel())
        what = f"{rows} x {length} tokens"
        if logits > rows:
            what += " with the logits of each (see `logits_to_keep`)"
        return kept + footprint.step_bytes(rows * new, logits, context, rows), what

    def _record(self, prompt_done: bool) -> None:
        pager = self._model.pager
        for each, routes in zip(self._traces, pager.take_routes(len(self._traces)), strict=True):
            trace.count(each, self._phase, routes)
        if self._phase == trace.PROMPT and prompt_done and self._prompt_length:
            pager.predict(sum(self._traces[1:], self._traces[0]), 1)
        if prompt_done:
            self._phase = trace.ANSWER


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
