"""A reference model, made to run flat batches."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from moe_infinity.gpu.device import Gpu
from moe_infinity.hf.fallback.flat_cache import FLAT, Expansion, FlatCache, switch_attention
from moe_infinity.hf.fallback.mixers import Backend, ChunkedMixer
from moe_infinity.hf.fallback.native_scan import NativeScan
from moe_infinity.hf.fallback.probe import Probe
from moe_infinity.state.batch import Batch
from moe_infinity.state.kinds import LayerState, Recurrent
from moe_infinity.state.layout import StateLayout


def narrowed(state: Any, dtype: torch.dtype) -> LayerState:
    """In `dtype`, unless it is recurrent."""
    return state if isinstance(state, Recurrent) else dataclasses.replace(state, dtype=dtype)


def layout_in(dtype: torch.dtype, states: Sequence[LayerState]) -> StateLayout:
    return StateLayout([narrowed(state, dtype) for state in states])


class FlatModel:
    """Building one changes the model's mixers, such that its own passes do not notice."""

    def __init__(
        self,
        model: Any,
        probe: Probe,
        backends: Mapping[str, Backend],
        chunk: int,
        gpu: Gpu | None = None,
    ) -> None:
        """`backends` is by each mixer's path. `chunk` is the most tokens for a reference mixer."""
        self.probe, self.backends, self._chunk, self.gpu = probe, backends, chunk, gpu
        self._forward, self._config = model.forward, model.config.get_text_config()
        self.has_reference_mixers = any(backend.chunked for backend in backends.values())
        self.batch: Batch | None = None  # while one runs
        self._patches: list[tuple[Any, str]] = []
        for path, backend in backends.items():
            module = model.get_submodule(path)
            if backend.native:
                self._patch(module, "forward", NativeScan(module, path, probe.mixers[path], gpu))
            elif not backend.paged:
                chunked = ChunkedMixer(module, probe.mixers[path], backend, self._config)
                self._patch(module, "forward", chunked)
            if (backend.paged or backend.absorbed) and hasattr(module, "expand_kv"):
                self._patch(module, "expand_kv", Expansion(module))

    def _patch(self, module: Any, name: str, replacement: Any) -> None:
        setattr(module, name, replacement)
        self._patches.append((module, name))

    def undo(self) -> None:
        """Give the model its own mixers back."""
        while self._patches:
            delattr(*self._patches.pop())

    def run(self, batch: Batch, wanted: Sequence[int]) -> Tensor:
        """The logits of the tokens at these places in the batch: [len(wanted), V]."""
        reference, self.batch = switch_attention(self._config, FLAT), batch
        try:
            output = self._forward(
                input_ids=batch.input_ids,
                position_ids=batch.position_ids,
                cache=FlatCache(batch, self._chunk),
                use_cache=False,  # or some models would insist on a cache of their own class
                logits_to_keep=batch.input_ids.new_tensor(list(wanted)),
            )
        finally:
            self.batch = None
            switch_attention(self._config, reference)
        logits: Tensor = output.logits[0].float()
        return logits
