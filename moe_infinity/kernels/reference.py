"""The kernels in plain torch: the oracle for the C core, and the fallback without it.

Shapes, here and throughout: T tokens, H hidden size, I expert width, E experts, K experts per
token, D head size, S sequences, V vocabulary.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_infinity.kernels.decode import decode
from moe_infinity.kernels.experts import ExpertParts
from moe_infinity.kernels.matrix import WeightBuffer


class Kernels:
    """What the models need of a set of kernels. Subclasses give the same results faster."""

    name = "torch reference"

    def linear(self, x: Tensor, weights: WeightBuffer, bias: Tensor | None = None) -> Tensor:
        """[..., inputs] -> [..., outputs]"""
        matrices = (decode(p.matrix, p.parts(weights.buffer)) for p in weights.placed)
        y = torch.cat([F.linear(x, matrix.to(x.dtype)) for matrix in matrices], dim=-1)
        return y if bias is None else y + bias

    def grouped(self, x: Tensor, weights: Sequence[WeightBuffer], counts: Sequence[int]) -> Tensor:
        """[T, inputs] -> [T, outputs]: so many rows by the first weights, and so on."""
        parts = [self.linear(*pair) for pair in zip(x.split(list(counts)), weights, strict=True)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def apply(
        self,
        parts: ExpertParts,
        x: Tensor,
        experts: Tensor,
        weights: Sequence[WeightBuffer],
        counts: Sequence[int],
    ) -> Tensor:
        """[T, H] -> [T, H], through experts as in `grouped`. `experts` has each row's number."""
        ups, downs = zip(*(each.halves for each in weights), strict=True)
        inner = _biased(self.grouped(x, ups, counts), parts.up_bias, experts)
        y = _biased(self.grouped(parts.activate(inner), downs, counts), parts.down_bias, experts)
        return parts.finish(y, experts) if parts.finish else y


def _biased(y: Tensor, bias: Tensor | None, experts: Tensor) -> Tensor:
    return y if bias is None else y.add_(bias[experts])
