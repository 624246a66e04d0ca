"""Linear layers on weights as they are encoded: in memory, streamed, or divided among ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from moe_infinity.cache.pager import Pager
from moe_infinity.distributed.ranks import Ranks
from moe_infinity.distributed.sharding import Cut
from moe_infinity.errors import ConfigError
from moe_infinity.kernels.decode import decode
from moe_infinity.kernels.matrix import WeightBuffer
from moe_infinity.kernels.reference import Kernels


class Projection(Protocol):
    def __call__(self, input: Tensor, bias: Tensor | None = None) -> Tensor:
        """[..., inputs] -> [..., outputs]"""

    def matrix(self) -> Tensor:
        """A float32 copy, [outputs, inputs]."""


PieceWork = Callable[[WeightBuffer, int, int], Tensor]  # of a piece, its index, and their number


def _decoded(weights: WeightBuffer, *_: int) -> Tensor:
    return torch.cat([decode(p.matrix, p.parts(weights.buffer)) for p in weights.placed])


@dataclass(frozen=True)
class Resident:
    kernels: Kernels
    weights: WeightBuffer

    def __call__(self, input: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.kernels.linear(input, self.weights, bias)

    def matrix(self) -> Tensor:
        return _decoded(self.weights)

    def each_piece(self, work: PieceWork) -> list[Tensor]:
        buffer, placed = self.weights.buffer, self.weights.placed
        return [work(WeightBuffer(buffer, (x,)), at, len(placed)) for at, x in enumerate(placed)]


@dataclass(frozen=True)
class Reordered:
    """A `Projection` whose file has its inputs in another order."""

    stored: Projection
    inputs: Tensor  # the layer's input that each stored one stands for

    def __call__(self, input: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.stored(input.index_select(-1, self.inputs), bias)

    def matrix(self) -> Tensor:
        return self.stored.matrix()[:, self.inputs.argsort()]


def resident_weights(linears: Sequence[Any]) -> WeightBuffer | None:
    """These layers' weights, side by side, if they are all in memory and whole."""
    backings: list[Any] = [getattr(linear.weight, "backing", None) for linear in linears]
    if not all(isinstance(backing, Resident) for backing in backings):
        return None
    return side_by_side([backing.weights for backing in backings])


def side_by_side(layers: Sequence[WeightBuffer]) -> WeightBuffer:
    """Of layers that `load_resident` has read."""
    return WeightBuffer(layers[0].buffer, tuple(p for layer in layers for p in layer.placed))


@dataclass(frozen=True)
class Streamed:
    """Its pieces pass through the cache like experts that every token is routed to."""

    kernels: Kernels
    pager: Pager
    layer: int
    sensitive: bool  # as a `BufferMatrix` may be

    def __call__(self, input: Tensor, bias: Tensor | None = None) -> Tensor:
        def multiply(piece: WeightBuffer, *_: int) -> Tensor:
            return self.kernels.linear(input, piece.as_sensitive() if self.sensitive else piece)

        y = torch.cat(self.each_piece(multiply), dim=-1)
        return y if bias is None else y.add_(bias)

    def matrix(self) -> Tensor:
        return torch.cat(self.each_piece(_decoded))

    def each_piece(self, work: PieceWork) -> list[Tensor]:
        keys, done = self.pager.directory.keys[self.layer], dict[int, Tensor]()
        self.pager.observe(self.layer)
        with self.pager.fetch(keys) as batches:
            if self.pager.cache.wants_prefetch:
                self.pager.prefetch()
            for batch in batches:
                done |= {
                    key: work(piece, key - keys.start, len(keys)) for key, piece in batch.items()
                }
        return [done[key] for key in keys]


@dataclass(frozen=True)
class Grouped:
    """A `Projection` of [..., groups, inputs], whose groups have equal shares of the pieces."""

    stored: Resident | Streamed

    def __call__(self, input: Tensor, bias: Tensor | None = None) -> Tensor:
        def multiply(piece: WeightBuffer, index: int, count: int) -> Tensor:
            return self.stored.kernels.linear(input[..., index * groups // count, :], piece)

        groups = input.shape[-2]
        y = torch.cat(self.stored.each_piece(multiply), dim=-1)
        return y.view(*y.shape[:-1], groups, -1)

    def matrix(self) -> Tensor:
        return self.stored.matrix()


@dataclass(frozen=True)
class Sharded:
    """A `Projection` of which this rank holds a part. It is given the whole bias."""

    part: Projection
    cut: Cut
    ranks: Ranks
    outputs: int  # of the whole

    def own_bias(self, bias: Tensor | None) -> Tensor | None:
        if bias is None or self.cut is Cut.INPUTS:
            return bias if self.ranks.index == 0 else None
        own = self.ranks.share(self.outputs)
        return bias[own.start : own.stop]

    def __call__(self, input: Tensor, bias: Tensor | None = None) -> Tensor:
        y = self.part(input, self.own_bias(bias))
        if self.cut is Cut.GATHERED:
            own = self.ranks.share(self.outputs)
            y = nn.functional.pad(y, (own.start, self.outputs - own.stop))
        return y if self.cut is Cut.OUTPUTS else self.ranks.add_up(y)

    def matrix(self) -> Tensor:
        raise ConfigError("this model reads a weight whole, so tensor_parallel_size must be 1")
