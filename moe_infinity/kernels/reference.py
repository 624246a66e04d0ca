"""The kernels in plain torch: the oracle for the C core, and the fallback without it.

Shapes, here and throughout: T tokens, H hidden size, I expert width, E experts, K experts per
token, D head size, S sequences, V vocabulary.
"""

from collections.abc import Mapping, Sequence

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

    def grouped(self, x: Tensor, weights: Sequence[WeightBuffer], counts: Sequence[int]) -> Tensor:
        """[T, inputs] -> [T, outputs]: so many rows by the first weights, and so on."""
        parts = [self.linear(*pair) for pair in zip(x.split(list(counts)), weights, strict=True)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def experts(
        self,
        x: Tensor,  # [T, H]
        routes: Tensor,  # [T, K]
        ready: Mapping[int, WeightBuffer],
        outputs: Tensor,  # [T, K, H]
        shares: Tensor | None = None,  # [T, K]
    ) -> Tensor | None:
        """Fill `outputs` wherever `routes` names a ready SwiGLU expert.

        Pass `shares` with the last experts of a layer, to get the weighted sum, [T, H].
        """
        for expert, weights in ready.items():
            token, choice = torch.where(routes == expert)
            gate_up, down = weights.split_expert()
            outputs[token, choice] = self.linear(swiglu(self.linear(x[token], gate_up)), down)
        return None if shares is None else mix(outputs, shares)

    def rank(self, x: Tensor, router: Tensor, top_k: int, stride: int) -> list[list[int]]:
        """For every `stride`th row of [T, H], the best rows of an [E, H] router, best first."""
        return F.linear(x[::stride].to(router), router).topk(top_k).indices.tolist()


def swiglu(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, dim=-1)
    return F.silu(gate) * up


def mix(outputs: Tensor, shares: Tensor) -> Tensor:
    """[T, K, H] weighted by [T, K] -> [T, H]"""
    return torch.bmm(shares[:, None].to(outputs.dtype), outputs)[:, 0]
