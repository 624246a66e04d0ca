"""The kernels in plain torch: the oracle for the C core, and the fallback without it.

Shapes, here and throughout: T tokens, H hidden size, I expert width, E experts, K experts per
token, D head size, S sequences, V vocabulary.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_infinity.kernels.decode import decode
from moe_infinity.kernels.matrix import WeightBuffer


class Kernels:
    """What the models need of a set of kernels. Subclasses give the same results faster."""

    name = "torch reference"

    def linear(self, x: Tensor, weights: WeightBuffer, bias: Tensor | None = None) -> Tensor:
        """[..., inputs] -> [..., outputs]"""
        matrices = (decode(p.matrix, p.parts(weights.buffer)) for p in weights.placed)
        y = torch.cat([F.linear(x, matrix.to(x.dtype)) for matrix in matrices], dim=-1)
        return y if bias is None else y + bias
