"""What an expert does around its two projections."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_infinity.kernels import abi
from moe_infinity.kernels.matrix import WeightBuffer

SHARED = -2  # in place of an expert's number


class Function(IntEnum):
    """The numbers are those of csrc/core.h."""

    SOFTMAX = -1  # only for a router's scores
    SILU = 0
    GELU_TANH = 1
    GELU = 2
    RELU = 3
    RELU_SQUARED = 4
    SIGMOID = 5
    SQRT_SOFTPLUS = 6

    def of(self, x: Tensor) -> Tensor:
        return _FUNCTIONS[self](x)


_FUNCTIONS: dict[Function, Callable[[Tensor], Tensor]] = {
    Function.SOFTMAX: lambda x: x.softmax(dim=-1),
    Function.SILU: F.silu,
    Function.GELU_TANH: lambda x: F.gelu(x, approximate="tanh"),
    Function.GELU: F.gelu,
    Function.RELU: F.relu,
    Function.RELU_SQUARED: lambda x: F.relu(x).square(),
    Function.SIGMOID: torch.sigmoid,
    Function.SQRT_SOFTPLUS: lambda x: F.softplus(x).sqrt(),
}


@dataclass(frozen=True)
class Activation:
    """The default is SwiGLU."""

    function: Function = Function.SILU
    gated: bool = True  # its input is a gate, which the function takes, and an `up` to multiply by
    interleaved: bool = False  # the two alternate, where otherwise all gates come first
    sharpness: float = 1  # SiLU is x * sigmoid(sharpness * x)
    limit_before: float = math.inf  # the most that goes into the function
    limit_after: float = math.inf  # and that comes out
    up_limit: float = math.inf  # on both sides
    up_offset: float = 0

    def __call__(self, x: Tensor) -> Tensor:
        if not self.gated:
            return self._of(x)
        gate, up = (x[..., ::2], x[..., 1::2]) if self.interleaved else x.chunk(2, dim=-1)
        if self.up_limit < math.inf or self.up_offset:
            up = up.clamp(-self.up_limit, self.up_limit) + self.up_offset
        return self._of(gate) * up

    def _of(self, x: Tensor) -> Tensor:
        x = _at_most(x, self.limit_before)
        y = self.function.of(x) if self.sharpness == 1 else x * torch.sigmoid(self.sharpness * x)
        return _at_most(y, self.limit_after)


def _at_most(x: Tensor, limit: float) -> Tensor:
    return x if limit == math.inf else x.clamp(max=limit)


@dataclass(frozen=True, eq=False)
class ExpertSpec:
    """The C core runs it if it `is_described`. Biases are contiguous float32."""

    activate: Callable[[Tensor], Tensor] = dataclasses.field(default_factory=Activation)
    up_bias: Tensor | None = None  # [E, outputs]
    down_bias: Tensor | None = None  # [E, H]
    finish: Callable[[Tensor, Tensor], Tensor] | None = None  # (outputs, their experts)

    @property
    def is_described(self) -> bool:
        return isinstance(self.activate, Activation)

    @cached_property
    def described(self) -> bytes:
        assert isinstance(self.activate, Activation)
        up, down = (None if x is None else x.data_ptr() for x in (self.up_bias, self.down_bias))
        activation = abi.Activation(**dataclasses.asdict(self.activate))
        return bytes(abi.ExpertSpec(activation=activation, up_bias=up, down_bias=down))


@dataclass(frozen=True, eq=False)
class SharedExpert:
    """Every token passes through it. It has the routed experts' activation, and no bias."""

    up: WeightBuffer
    down: WeightBuffer

    @cached_property
    def as_expert(self) -> bytes:
        return self.up.unbiased + self.down.unbiased
