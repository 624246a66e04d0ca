"""Watch one of transformers' own forward passes, to learn what each layer remembers.

A mixer is the part of a layer that lets tokens see each other: attention, a scan, a convolution. It
is known by being handed the cache, and its states by what it does with it.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.cache_utils import get_layer_types_and_kwargs

from moe_infinity.hf.fallback.chunk_cache import CONV, ENTRIES, LINEAR, SCAN, TAIL, state_name
from moe_infinity.state.kinds import (
    FullAttention,
    IndexerKeys,
    Latent,
    LayerState,
    Recurrent,
    Window,
)
from moe_infinity.state.paging import Chunked, Paging, Sliding


@dataclass
class Mixer:
    states: list[LayerState] = field(default_factory=list)  # in float32
    calls: set[str] = field(default_factory=set)  # the cache's attributes that it uses
    output: Tensor = field(default_factory=Tensor)  # [1, T, H]


@dataclass(frozen=True)
class Probe:
    mixers: dict[str, Mixer]  # by path, in the order that they ran
    cache_class: type[Cache]
    output_class: type
    logits: Tensor  # [V], of the last token

    @property
    def states(self) -> list[LayerState]:
        return [state for mixer in self.mixers.values() for state in mixer.states]


def probe_model(model: Any, tokens: list[int], device: torch.device) -> Probe:
    mixers: dict[str, Mixer] = {}
    config = model.config.get_text_config(decoder=True)

    def before(path: str, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        def spied(x: Any) -> Any:
            if not isinstance(x, Cache):
                return x
            return _Spy(x, mixers.setdefault(path, Mixer()), config, hasattr(module, "expand_kv"))

        return tuple(map(spied, args)), {name: spied(x) for name, x in kwargs.items()}

    def after(path: str, _: nn.Module, __: Any, output: Any) -> None:
        if path in mixers:
            mixers[path].output = first_output(output).clone()

    with contextlib.ExitStack() as hooks:
        for path, module in _inside_layers(model):
            hook = functools.partial(before, path)
            hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(functools.partial(after, path)))
        # Given a count of logits in place of their indices, some models skip the other tokens.
        ids = torch.tensor([tokens], device=device)
        output = model(ids, use_cache=True, logits_to_keep=ids.new_tensor([len(tokens) - 1]))
    return Probe(mixers, type(output.cache), type(output), output.logits[0, -1])


def first_output(output: Any) -> Tensor:
    first: Tensor = output[0] if isinstance(output, tuple) else output
    return first


def _inside_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for path, module in model.named_modules():
        if any(part.isdecimal() for part in path.split(".")[:-1]):
            yield path, module


class _Spy:
    """Passes everything on to a cache. It is no `Cache`, so a mixer's own parts are not mixers."""

    def __init__(self, cache: Cache, mixer: Mixer, config: Any, latent: bool) -> None:
        self._cache, self._mixer, self._config, self._latent = cache, mixer, config, latent

    def __getattr__(self, name: str) -> Any:
        self._mixer.calls.add(name)
        found = getattr(self._cache, name)
        describe = getattr(type(self), f"_{name}", None)
        return found if describe is None else functools.partial(self._call, found, describe)

    def _call(self, method: Callable[..., Any], describe: Any, *args: Any, **kwargs: Any) -> Any:
        known = inspect.signature(describe).parameters
        self._mixer.states += describe(self, *args, **{k: kwargs[k] for k in kwargs if k in known})
        return method(*args, **kwargs)

    def _update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any) -> list[LayerState]:
        common = layer_idx, _heads_and_width(keys), _heads_and_width(values), torch.float32
        kinds, options = get_layer_types_and_kwargs(self._config)
        size = options[layer_idx].get("sliding_window") if layer_idx < len(options) else None
        if not size:
            return [Latent(*common, Paging()) if self._latent else FullAttention(*common)]
        window = (
            Chunked(size=size) if kinds[layer_idx] == "chunked_attention" else Sliding(size=size)
        )
        return [Latent(*common, window) if self._latent else Window(*common, window)]

    def _update_conv_state(
        self, x: Tensor, layer_idx: int, state_idx: int = 0, conv_kernel_size: int | None = None
    ) -> list[LayerState]:
        shape = *x.shape[1:-1], conv_kernel_size or x.shape[-1]
        return [Recurrent(layer_idx, state_name(CONV, state_idx), shape, x.dtype)]

    def _update_recurrent_state(
        self, x: Tensor, layer_idx: int, state_idx: int = 0
    ) -> list[LayerState]:
        return [Recurrent(layer_idx, state_name(SCAN, state_idx), x.shape[1:], x.dtype)]

    def _set_linear_cache(self, layer_idx: int, x: Tensor) -> list[LayerState]:
        return [Recurrent(layer_idx, state_name(LINEAR, 0), x.shape[1:], x.dtype)]

    def _update_compressed_states(
        self,
        x: Tensor,
        layer_idx: int,
        attention_mask: Tensor,
        query_length: int,
        group_size: int = 1,
        name: str = "indexer",
        tail: Tensor | None = None,
    ) -> list[LayerState]:
        keys = IndexerKeys(layer_idx, state_name(ENTRIES, name), x.shape[2], group_size, x.dtype)
        if tail is None:
            return [keys]
        return [keys, Recurrent(layer_idx, state_name(TAIL, name), tail.shape[1:], tail.dtype)]


def _heads_and_width(x: Tensor) -> tuple[int, int]:
    return x.shape[1], x.shape[3]
