"""What an expert does around its two projections."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_infinity.model.ops import Activation, Function

FUNCTIONS: dict[Function, Callable[[Tensor], Tensor]] = {
    Function.SOFTMAX: lambda x: x.softmax(dim=-1),
    Function.SILU: F.silu,
    Function.GELU_TANH: lambda x: F.gelu(x, approximate="tanh"),
    Function.GELU: F.gelu,
    Function.RELU: F.relu,
    Function.RELU_SQUARED: lambda x: F.relu(x).square(),
    Function.SIGMOID: torch.sigmoid,
    Function.SQRT_SOFTPLUS: lambda x: F.softplus(x).sqrt(),
    Function.TANH: torch.tanh,
}


def activate(a: Activation, x: Tensor) -> Tensor:
    if not a.gated:
        return _function_of(a, x)
    gate, up = (x[..., ::2], x[..., 1::2]) if a.interleaved else x.chunk(2, dim=-1)
    if a.up_limit < math.inf or a.up_offset:
        up = up.clamp(-a.up_limit, a.up_limit) + a.up_offset
    return _function_of(a, gate) * up


def _function_of(a: Activation, x: Tensor) -> Tensor:
    x = _at_most(x, a.limit_before)
    y = FUNCTIONS[a.function](x) if a.sharpness == 1 else x * torch.sigmoid(a.sharpness * x)
    return _at_most(y, a.limit_after)


def _at_most(x: Tensor, limit: float) -> Tensor:
    return x if limit == math.inf else x.clamp(max=limit)


@dataclass(frozen=True, eq=False)
class ExpertParts:
    """What a layer's experts have in common. The C core runs them if it `is_described`."""

    activation: Activation | Callable[[Tensor], Tensor] = field(default_factory=Activation)
    up_bias: Tensor | None = None  # [E, outputs]
    down_bias: Tensor | None = None  # [E, H]
    finish: Callable[[Tensor, Tensor], Tensor] | None = None  # (outputs, their experts)
    on_host: "ExpertParts | None" = None  # a copy, if these are on a GPU
    weighs_input: bool = False  # a routing weight scales an expert's input, not its output

    @property
    def is_described(self) -> bool:
        return isinstance(self.activation, Activation) and self.finish is None

    @property
    def differs_by_expert(self) -> bool:
        return any(each is not None for each in (self.up_bias, self.down_bias, self.finish))

    def activate(self, x: Tensor) -> Tensor:
        a = self.activation
        return activate(a, x) if isinstance(a, Activation) else a(x)

    def after_up(self, inner: Tensor, down: Callable[[Tensor], Tensor], experts: Tensor) -> Tensor:
        """The rest of each row's way through its expert, whose number `experts` has."""
        y = down(self.activate(_biased(inner, self.up_bias, experts)))
        y = _biased(y, self.down_bias, experts)
        return self.finish(y, experts) if self.finish else y


def _biased(y: Tensor, bias: Tensor | None, experts: Tensor) -> Tensor:
    return y if bias is None else y.add_(bias[experts])
