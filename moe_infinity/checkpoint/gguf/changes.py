"""Ways to undo what llama.cpp's converter does to a tensor.

No large weight is decoded. Rows are put back in order as they are read.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moe_infinity.checkpoint.matrices import CheckpointWeight, Computed, DiskMatrix, Joined

Change = Callable[[CheckpointWeight, Any], CheckpointWeight]  # given the text model's config


def of_values(undo: Callable[[Tensor, Any], Tensor], transposes: bool = False) -> Change:
    """For a small parameter."""

    def change(weight: CheckpointWeight, config: Any) -> CheckpointWeight:
        shape = weight.shape[:: -1 if transposes else 1]
        return Computed(shape, None, None, lambda: undo(weight.read().float(), config))

    return change


one_added = of_values(lambda x, _: x - 1)  # to a norm that transformers adds it to
negated_exponential = of_values(lambda x, _: x.neg().log())


def transposition(rows: int, columns: int, width: int = 1) -> Tensor:
    """For each place in a [rows, columns, width], its place in [columns, rows, width]."""
    return torch.arange(rows * columns * width).view(columns, rows, width).transpose(0, 1).flatten()


def shuffled(stored: DiskMatrix, order: Tensor) -> CheckpointWeight:
    return Joined.side_by_side([replace(stored, shuffle=tuple(order.tolist()))])


def rotates_neighbours(weight: CheckpointWeight, config: Any) -> CheckpointWeight:
    """Of queries or keys, whose halves transformers rotates together."""
    halves = transposition(2, config.head_dim // 2)
    if len(weight.shape) == 2:
        return shuffled(weight.matrix(), halves)
    return of_values(lambda x, _: x.view(-1, len(halves))[:, halves])(weight, config)


def transposed(weight: CheckpointWeight, _: Any) -> CheckpointWeight:
    """Of experts that transformers has as [inputs, outputs]."""
    return replace(weight, plain=None, stack=weight.stack and weight.stack.flipped())


QUERIES_AND_KEYS = r"\.[qk]_proj\.(weight|bias)"
STACKED_EXPERTS = r"experts\.(gate_up|down)_proj"
