"""A rule that chooses each token's experts."""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_infinity.kernels import abi
from moe_infinity.kernels.experts import Function
from moe_infinity.kernels.matrix import WeightBuffer


@dataclass(frozen=True, eq=False)
class Router:
    """Its tensors are contiguous float32."""

    weight: Tensor  # [E, H], with one more row if a shared expert has a gate
    experts: int
    top_k: int
    bias: Tensor | None = None  # of the logits
    scoring: Function = Function.SOFTMAX
    correction: Tensor | None = None  # added to the scores for the choice, and not for the shares
    groups: int = 1
    top_groups: int = 1  # that experts are chosen from
    group_best: int = 1  # a group's score is the sum of so many of its best
    normalise: bool = True  # the chosen scores, to a sum of one
    scale: float = 1
    shared: bool = False  # the shares have a last column for a shared expert

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """For [T, H]: each token's experts, best first, and their shares. Both are [T, K]."""
        return self.choose(F.linear(x, self.weight, self.bias))

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        scores = self.scoring.of(logits[:, : self.experts])
        choice = scores if self.correction is None else scores + self.correction
        if self.top_groups < self.groups:
            grouped = choice.unflatten(1, (self.groups, -1))
            best = grouped.topk(self.group_best).values.sum(dim=-1).topk(self.top_groups).indices
            closed = torch.full_like(grouped[..., 0], -torch.inf).scatter_(1, best, 0)
            choice = (grouped + closed[..., None]).flatten(1)
        routes = choice.topk(self.top_k).indices
        shares = scores.gather(1, routes)
        shares *= self.scale / (shares.sum(-1, keepdim=True) + 1e-20 if self.normalise else 1)
        if self.shared:
            gate = logits[:, self.experts :].sigmoid().prod(dim=1, keepdim=True)  # 1 without one
            shares = torch.cat([shares, gate], dim=1)
        return routes, shares

    @cached_property
    def _weights(self) -> WeightBuffer:
        return WeightBuffer.of(self.weight)

    @cached_property
    def described(self) -> bytes:
        size, spare = divmod(self.experts, self.groups)
        if spare or self.group_best > size or self.top_k > self.top_groups * size:
            raise ValueError("a router cannot choose so many experts from such groups")
        numbers = {name: getattr(self, name) for name, _ in abi.Router._fields_[2:]}
        correction = None if self.correction is None else self.correction.data_ptr()
        logits = self._weights.as_linear(self.bias)
        return bytes(abi.Router(logits=logits, correction=correction, **numbers))
