"""The kernels in plain torch: the oracle for the C core, and the fallback without it.

Shapes, here and throughout: T tokens, H hidden size, I expert width, E experts, K experts per
token, D head size, S sequences, V vocabulary.
"""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_infinity.kernels.decode import decode
from moe_infinity.kernels.experts import ExpertSpec, SharedExpert
from moe_infinity.kernels.matrix import WeightBuffer
from moe_infinity.kernels.router import Router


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
        spec: ExpertSpec,
        x: Tensor,  # [T, H]
        routes: Tensor,  # [T, K]
        ready: Mapping[int, WeightBuffer],
        outputs: Tensor,  # [T, K, H]
        shares: Tensor | None = None,  # [T, K]
        shared: SharedExpert | None = None,
    ) -> Tensor | None:
        """Fill `outputs` wherever `routes` names a ready expert.

        Pass `shares` with the last experts of a layer, to get the weighted sum, [T, H]. If the
        layer has a shared expert, both have one more column, which passing `shared` fills.
        """
        if shared is not None:
            outputs[:, -1] = self.linear(spec.activate(self.linear(x, shared.up)), shared.down)
        for expert, weights in ready.items():
            token, choice = torch.where(routes == expert)
            experts = routes[token, choice]
            outputs[token, choice] = self.apply(spec, x[token], experts, [weights], [len(token)])
        return None if shares is None else mix(outputs, shares)

    def apply(
        self,
        spec: ExpertSpec,
        x: Tensor,
        experts: Tensor,
        weights: Sequence[WeightBuffer],
        counts: Sequence[int],
    ) -> Tensor:
        """[T, H] -> [T, H], through experts as in `grouped`. `experts` has each row's number."""
        ups, downs = zip(*(each.halves for each in weights), strict=True)
        inner = _biased(self.grouped(x, ups, counts), spec.up_bias, experts)
        y = _biased(self.grouped(spec.activate(inner), downs, counts), spec.down_bias, experts)
        return spec.finish(y, experts) if spec.finish else y

    def route(self, router: Router, x: Tensor) -> tuple[Tensor, Tensor]:
        return router.route(x)


def _biased(y: Tensor, bias: Tensor | None, experts: Tensor) -> Tensor:
    return y if bias is None else y.add_(bias[experts])


def mix(outputs: Tensor, shares: Tensor) -> Tensor:
    """[T, K, H] weighted by [T, K] -> [T, H]"""
    return torch.bmm(shares[:, None].to(outputs.dtype), outputs)[:, 0]
