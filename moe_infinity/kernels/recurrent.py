"""The binding to the C core's recurrent mixers: convolution, scan, gate and norm."""

import math
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

from torch import Tensor

from moe_infinity.kernels import abi
from moe_infinity.kernels.native import address, allocated, core, floats, require


class Rule(IntEnum):
    """The numbers are those of csrc/ops/recurrent.h."""

    DELTA = 0  # the channels are queries, keys and values; the norm comes before the gate
    MAMBA_2 = 1  # they are x, B and C; the gate comes first


@dataclass(frozen=True)
class Sequences:
    """All are int64."""

    bounds: Tensor  # [S + 1]: where each one's tokens begin
    own: Tensor  # [S]: its slot
    fresh: Tensor  # [S]: whether it has no state yet
    snapshots: Tensor  # [T]: a slot that also gets the state after this token, or -1

    @cached_property
    def described(self) -> bytes:
        pointers = {x: getattr(self, x).data_ptr() for x in ("bounds", "own", "fresh", "snapshots")}
        return bytes(abi.Sequences(**pointers, sequences=len(self.own)))


def slots_of(states: Tensor) -> bytes:
    return bytes(abi.Slots(data=states.data_ptr(), stride=states.stride(0)))


@dataclass(frozen=True, eq=False)
class Scan:
    """Its tensors are contiguous: columns int64, and the rest float32. Columns are places in a
    token's projections."""

    kind: Rule
    heads: int
    groups: int  # of heads that share their keys and queries, or B and C
    key_width: int
    value_width: int
    run_columns: Tensor  # of each equal run of the convolution's channels
    gate_columns: Tensor  # [heads]
    step_columns: Tensor  # [heads]
    conv_weights: Tensor  # [taps, channels]
    conv_bias: Tensor  # [channels]
    step_bias: Tensor  # [heads]
    rates: Tensor  # [heads]: the state decays by e^(rate * step)
    norm_weights: Tensor  # [heads * value_width]
    norm_width: int
    eps: float
    beta_columns: Tensor | None = None  # [heads], for the delta rule
    skips: Tensor | None = None  # [heads], for Mamba
    least_step: float = 0
    most_step: float = math.inf

    @cached_property
    def described(self) -> bytes:
        (taps, channels), width = self.conv_weights.shape, self.heads * self.value_width
        require(channels == width + 2 * self.groups * self.key_width, "channels for every head")
        require(not (self.heads % self.groups or width % self.norm_width), "whole groups")
        require(len(self.norm_weights) == width, "one norm weight per feature")
        for each_head in (self.step_bias, self.rates, self.gate_columns, self.step_columns):
            require(each_head.shape == (self.heads,), "one number for each head")
        fields = {k: address(x) if isinstance(x, Tensor) else x for k, x in vars(self).items()}
        run = channels // len(self.run_columns)
        return bytes(abi.Mixer(**fields, taps=taps, channels=channels, run=run))

    def check(self, conv: Tensor, state: Tensor) -> None:
        require(conv.shape[1:] == self.conv_weights.shape[::-1], "a slot for the last inputs")
        sizes = (self.key_width, self.value_width)[:: 1 if self.kind is Rule.DELTA else -1]
        require(state.shape[1:] == (self.heads, *sizes), "a slot for the state")

    def __call__(self, projected: Tensor, each: Sequences, conv: Tensor, state: Tensor) -> Tensor:
        """[1, T, any] -> [1, T, heads * value_width]. `conv` and `state` are all the slots."""
        projected, (_, tokens, columns) = floats(projected), projected.shape
        self.check(conv, state)
        require(tokens == len(each.snapshots), "one row for each token")
        out = projected.new_empty(1, tokens, self.heads * self.value_width)
        status = core().scan(
            mixer=self.described,
            sequences=each.described,
            conv=slots_of(conv),
            state=slots_of(state),
            projected=projected.data_ptr(),
            stride=columns,
            out=out.data_ptr(),
        )
        allocated(status)
        return out
