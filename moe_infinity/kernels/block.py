"""The binding to the first half of a Llama-style layer: norm, mixer, residual, norm.

All tensors here are contiguous float32.
"""

import sys
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import torch
from torch import Tensor

from moe_infinity.kernels import abi
from moe_infinity.kernels.heads import HeadMatrices
from moe_infinity.kernels.matrix import WeightBuffer
from moe_infinity.kernels.native import address, allocated, core, floats, require
from moe_infinity.kernels.paged import Pages, Reach
from moe_infinity.kernels.recurrent import Scan, Sequences, slots_of


class Pairing(IntEnum):
    """Which features turn together."""

    HALVES = 0
    NEIGHBOURS = 1
    NEIGHBOURS_TO_HALVES = 2  # neighbours, whose results are put apart


class Rotation:
    """Each token's angles, from transformers' cosines and sines, or its complex numbers."""

    def __init__(self, given: Tensor | tuple[Tensor, Tensor]) -> None:
        parts = (given.real, given.imag) if isinstance(given, Tensor) else given
        self._cos, self._sin = map(floats, parts)
        self.angles = self._cos.shape[-1]
        self.tokens = self._cos.numel() // self.angles
        cos, sin = self._cos.data_ptr(), self._sin.data_ptr()
        turn = abi.Rotation(cos=cos, sin=sin, tokens=self.tokens, angles=self.angles)
        self.described = bytes(turn)


@dataclass(frozen=True, eq=False)
class GroupedHeads:
    """The projections are queries, keys and values."""

    q_norm: Tensor | None  # of each head
    k_norm: Tensor | None
    sinks: Tensor | None
    heads: int
    width: int  # of a head
    gated: bool  # each head's query is followed by a gate for its output
    eps: float
    scale: float
    pairs_per_angle: float  # that are rotated: 1 if a pair's features share their angle

    @cached_property
    def described(self) -> bytes:
        fields = {k: address(x) if isinstance(x, Tensor) else x for k, x in vars(self).items()}
        return bytes(abi.Grouped(**fields))

    def check(self, projected: int, keys: Pages, values: Pages, angles: int) -> None:
        heads = (self.heads << self.gated) + 2 * keys.heads
        require(keys.width == values.width == self.width, "pages of its own")
        require(heads * self.width == projected, "pages of its own")
        require(2 * int(angles * self.pairs_per_angle) <= self.width, "no more angles than pairs")


@dataclass(frozen=True, eq=False)
class LatentHeads:
    """The projections are the queries, or what `query` makes them from; a latent; a rotary key."""

    query: WeightBuffer | None
    q_norm: Tensor | None  # before `query`
    latent_norm: Tensor
    absorb: HeadMatrices  # from a query to the latents' space
    values: HeadMatrices  # and from there to a value
    heads: int
    eps: float
    scale: float
    pairing: Pairing

    @cached_property
    def described(self) -> bytes:
        latent = abi.Latent(
            query=self.query.as_linear() if self.query else abi.Linear(),
            absorb=self.absorb.described,
            values=self.values.described,
            q_norm=address(self.q_norm),
            latent_norm=address(self.latent_norm),
            key_width=self.absorb.inputs,
            **{name: getattr(self, name) for name in ("heads", "pairing", "eps", "scale")},
        )
        return bytes(latent)

    def check(self, projected: int, latents: Pages, rotary: Pages, angles: int) -> None:
        queries = self.heads * (self.absorb.inputs + rotary.width)
        first = projected - latents.width - rotary.width
        sizes = (self.query.inputs, self.query.outputs) if self.query else (queries, first)
        require(sizes == (first, queries), "a query for each head")
        require(latents.width == self.absorb.outputs == len(self.latent_norm), "pages of latents")
        require(latents.heads == rotary.heads == 1, "pages that all heads share")
        require(rotary.width in (angles, 2 * angles), "an angle for each pair")


def paged_memory(pages: tuple[Pages, Pages], places: Tensor, reach: Reach) -> bytes:
    """The C core's struct. The step's keys and values go to `places`."""
    keys, values = pages
    pointer = places.data_ptr().to_bytes(8, sys.byteorder)
    return keys.described + values.described + reach.described + pointer


def slot_memory(each: Sequences, conv: Tensor, state: Tensor) -> bytes:
    return each.described + slots_of(conv) + slots_of(state)


_KINDS = GroupedHeads, LatentHeads, Scan  # in the order of csrc/layer.h


@dataclass(frozen=True, eq=False)
class Block:
    input_norm: Tensor
    input: WeightBuffer  # the mixer's projections, side by side
    input_bias: Tensor | None
    mixer: GroupedHeads | LatentHeads | Scan
    output: WeightBuffer
    output_bias: Tensor | None
    output_norm: Tensor
    eps: float
    residual_scale: float
    input_scale: float  # of x in the sum: 1, or 0 on all ranks but one

    @cached_property
    def described(self) -> bytes:
        block = abi.Block(
            input=self.input.as_linear(self.input_bias),
            output=self.output.as_linear(self.output_bias),
            input_norm=address(self.input_norm),
            output_norm=address(self.output_norm),
            mixer=self.mixer.described,
            kind=_KINDS.index(type(self.mixer)),
            **{name: getattr(self, name) for name in ("eps", "residual_scale", "input_scale")},
        )
        return bytes(block)

    def __call__(self, x: Tensor, rotation: Rotation, memory: bytes) -> tuple[Tensor, Tensor]:
        """[1, T, H] plus its mixer's output, and that sum's norm. The mixer's `check` must have
        passed for memory of this layout."""
        x = floats(x)
        require(x.numel() == rotation.tokens * self.input.inputs, "each token's angles")
        total, normed = torch.empty_like(x), torch.empty_like(x)
        status = core().block(
            block=self.described,
            memory=memory,
            rotation=rotation.described,
            x=x.data_ptr(),
            total=total.data_ptr(),
            normed=normed.data_ptr(),
        )
        allocated(status)
        return total, normed
