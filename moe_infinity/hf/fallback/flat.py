"""A stock model, made to run flat batches."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from moe_infinity.gpu.device import Gpu
from moe_infinity.hf.fallback.flat_cache import FLAT, Expansion, FlatCache, switch_attention
from moe_infinity.hf.fallback.mixers import PiecewiseMixer, Way
from moe_infinity.hf.fallback.native_scan import NativeScan
from moe_infinity.hf.fallback.survey import Survey
from moe_infinity.state.batch import Batch
from moe_infinity.state.kinds import LayerState, Recurrent
from moe_infinity.state.layout import StateLayout


def narrowed(state: Any, dtype: torch.dtype) -> LayerState:
    """In `dtype`, unless it is recurrent."""
    return state if isinstance(state, Recurrent) else dataclasses.replace(state, dtype=dtype)


def layout_in(dtype: torch.dtype, states: Sequence[LayerState]) -> StateLayout:
    return StateLayout([narrowed(state, dtype) for state in states])


class FlatModel:
    """Building one changes the model's mixers, in ways that its own passes do not notice."""

    def __init__(
        self,
        model: Any,
        survey: Survey,
        ways: Mapping[str, Way],
        piece: int,
        gpu: Gpu | None = None,
    ) -> None:
        """`ways` has each mixer's, by its path. `piece` is the most tokens for a stock mixer."""
        self.survey, self.ways, self._piece, self.gpu = survey, ways, piece, gpu
        self._forward, self._config = model.forward, model.config.get_text_config()
        self.has_stock_mixers = any(way.piecewise for way in ways.values())
        self.batch: Batch | None = None  # while one runs
        self._patches: list[tuple[Any, str]] = []
        for path, way in ways.items():
            module = model.get_submodule(path)
            if way.native:
                self._patch(module, "forward", NativeScan(module, path, survey.mixers[path]))
            elif not way.paged:
                piecewise = PiecewiseMixer(module, survey.mixers[path], way, self._config)
                self._patch(module, "forward", piecewise)
            elif hasattr(module, "expand_kv"):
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
        stock, self.batch = switch_attention(self._config, FLAT), batch
        try:
            output = self._forward(
                input_ids=batch.input_ids,
                position_ids=batch.position_ids,
                cache=FlatCache(batch, self._piece),
                use_cache=False,  # or some models would insist on a cache of their own class
                logits_to_keep=batch.input_ids.new_tensor(list(wanted)),
            )
        finally:
            self.batch = None
            switch_attention(self._config, stock)
        logits: Tensor = output.logits[0].float()
        return logits
