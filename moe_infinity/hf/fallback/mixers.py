"""The backends that run a mixer of transformers' on a flat batch."""

import inspect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from moe_infinity.hf.fallback.chunk_cache import Chunk, ChunkCache
from moe_infinity.hf.fallback.flat_cache import (
    FLAT,
    FlatCache,
    MaskRequest,
    UnreadChunkCache,
    switch_attention,
)
from moe_infinity.hf.fallback.native_scan import has_known_parts
from moe_infinity.hf.fallback.probe import Mixer, first_output
from moe_infinity.state.batch import Batch
from moe_infinity.state.kinds import FullAttention, Recurrent
from moe_infinity.state.paging import Paging, Sliding


@dataclass(frozen=True)
class Backend:
    paged: bool = False  # it sees the whole batch, and its attention is ours
    native: bool = False  # it sees the whole batch, and its scan is ours
    # Otherwise it sees one chunk of one sequence at a time, and all its code is transformers'.
    stacks: bool = False  # but sequences that add one token come together, as rows
    stepped: bool = False  # its scan goes token by token, as its faster one would restart
    absorbed: bool = False  # but its latent attention is ours, over the tokens that it has chosen

    @property
    def chunked(self) -> bool:
        return not (self.paged or self.native)

    def __str__(self) -> str:
        if self.chunked:
            return "stock" + ", token by token" * self.stepped + ", absorbed" * self.absorbed
        return "native" if self.native else "paged attention"


def backends_for(module: Any, mixer: Mixer, in_c: bool, on_gpu: bool = False) -> list[Backend]:
    """Those that might be right, the fastest first. The trial decides."""
    absorbed = [Backend(absorbed=True)] * (in_c and hasattr(module, "expand_kv"))
    if mixer.calls <= {"update"}:
        return [Backend(paged=True), *absorbed, Backend()]
    if absorbed:
        return [*absorbed, Backend()]
    recurrent = all(isinstance(state, Recurrent) for state in mixer.states)
    stacking = (True, False) if recurrent else (False,)
    reference = [
        Backend(stacks=stacks, stepped=stepped) for stacks in stacking for stepped in (False, True)
    ]
    has_scan = (in_c or on_gpu) and has_known_parts(module)
    return [Backend(native=True), *reference] if has_scan else reference


class _PerPiece(dict[int, Any]):
    """What a mixer returned for a later one to use, such as an indexer's choice, by `Chunk.at`."""


class ChunkedMixer:
    """A mixer's `forward`. In a flat batch it runs the reference code on one chunk after another,
    each with the arguments that it would have had alone."""

    def __init__(self, module: Any, mixer: Mixer, backend: Backend, config: Any) -> None:
        self._reference, self._backend, self._config = module.forward, backend, config
        self._attention = config._attn_implementation
        self._names = list(inspect.signature(module.forward).parameters)
        self._recurrent = [(s.layer, s.name) for s in mixer.states if isinstance(s, Recurrent)]
        self._paging = next((s.paging for s in mixer.states if isinstance(s, FullAttention)), None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        cache = next((x for x in (*args, *kwargs.values()) if isinstance(x, FlatCache)), None)
        if cache is None:
            return self._reference(*args, **kwargs)
        named = dict(zip(self._names, args, strict=False)) | kwargs
        flat = switch_attention(self._config, FLAT if self._backend.absorbed else self._attention)
        try:
            outputs = {g[0].at: self._run(named, cache, g) for g in self._groups(cache.chunks)}
        finally:
            switch_attention(self._config, flat)
        return _joined(outputs)

    def _groups(self, chunks: list[Chunk]) -> list[list[Chunk]]:
        def stacks(chunk: Chunk) -> bool:
            return self._backend.stacks and len(chunk.segment.tokens) == 1 and chunk.begin > 0

        groups = []
        for together, run in itertools.groupby(chunks, stacks):
            alike = list(run)
            groups += [alike] if together else [[chunk] for chunk in alike]
        return groups

    def _run(self, named: dict[str, Any], cache: FlatCache, group: list[Chunk]) -> Any:
        own = (UnreadChunkCache if self._backend.absorbed else ChunkCache)(
            cache.batch, group, self._backend.stepped
        )
        output = self._reference(
            **{
                name: own if value is cache else self._argument(name, value, cache, group)
                for name, value in named.items()
            }
        )
        own.finish()
        self._take_snapshot(cache.batch, group[0])
        hidden = first_output(output).flatten(0, 1)[None]
        # A second output is attention weights or a state, which no layer uses.
        return (hidden, None, *output[2:]) if isinstance(output, tuple) else hidden

    def _take_snapshot(self, batch: Batch, chunk: Chunk) -> None:
        if (target := chunk.segment.snapshots.get(chunk.end)) is not None:
            for key in self._recurrent:
                slots = batch.memory.tensors[key]
                slots[target].copy_(slots[batch.span(chunk.segment, *key).pages[0]])

    def _argument(self, name: str, value: Any, cache: FlatCache, group: Sequence[Chunk]) -> Any:
        chunk = group[0]
        if isinstance(value, Tensor):
            return _tensor_for(name, value, cache.batch.bounds[-1], group)
        if isinstance(value, MaskRequest):
            return self._mask(value, chunk)
        if isinstance(value, _PerPiece):
            return value[chunk.at]
        if name == "shared_kv_states" and value is not None:
            return cache.shared.setdefault(chunk.at, type(value)())
        if isinstance(value, tuple):
            return tuple(self._argument(name, x, cache, group) for x in value)
        if isinstance(value, dict):
            return {key: self._argument(name, x, cache, group) for key, x in value.items()}
        return value

    def _mask(self, request: MaskRequest, chunk: Chunk) -> Any:
        paging = self._paging or (Sliding(size=request.window) if request.window else Paging())
        first = paging.first_seen(chunk.begin)
        sizes = {
            "q_length": chunk.end - chunk.begin,
            "q_offset": chunk.begin,
            "kv_length": chunk.end - first,
            "kv_offset": first,
        }
        return ALL_MASK_ATTENTION_FUNCTIONS[self._attention](**request.arguments | sizes)


def _tensor_for(name: str, x: Tensor, tokens: int, group: Sequence[Chunk]) -> Tensor:
    """A chunk's part of an argument that was made for a flat batch of so many tokens."""
    chunk = group[0]
    if name == "alibi":
        return x[..., : chunk.end]
    if name == "attention_mask" and x.dtype is torch.int64:  # counts of tokens, for an indexer
        return torch.arange(chunk.end + 1, device=x.device)[None]
    dims = [x.ndim - 1] if name == "position_ids" else range(1, x.ndim)
    dim = next((dim for dim in dims if x.shape[dim] == tokens), None)
    if dim is None:
        return x
    if len(group) > 1:
        return x.narrow(dim, chunk.at, len(group)).transpose(dim - 1, dim)
    return x.narrow(dim, chunk.at, chunk.end - chunk.begin)


def _joined(outputs: dict[int, Any]) -> Any:
    parts = [first_output(output) for output in outputs.values()]
    hidden = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
    first = next(iter(outputs.values()))
    if not isinstance(first, tuple):
        return hidden
    return hidden, *(
        None if x is None else _PerPiece({at: output[index] for at, output in outputs.items()})
        for index, x in enumerate(first[1:], 1)
    )
