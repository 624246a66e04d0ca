"""Dense weights as they are encoded: in memory, streamed through the cache, or left on disk."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from moe_infinity.cache.pager import Pager
from moe_infinity.checkpoint.matrices import CheckpointWeight, DiskMatrix
from moe_infinity.distributed.ranks import Ranks
from moe_infinity.distributed.sharding import Cut
from moe_infinity.errors import CheckpointError, ConfigError, RequestError
from moe_infinity.kernels.decode import decode
from moe_infinity.kernels.matrix import WeightBuffer
from moe_infinity.kernels.native import row_decoder
from moe_infinity.kernels.reference import Kernels
from moe_infinity.memory.arena import Arena
from moe_infinity.storage.source import CheckpointSource, LoadUnit, Source


class Projection(Protocol):
    def __call__(self, input: Tensor, bias: Tensor | None = None) -> Tensor:
        """[..., inputs] -> [..., outputs]"""

    def matrix(self) -> Tensor:
        """A float32 copy, [outputs, inputs]."""


def _decoded(weights: WeightBuffer) -> Tensor:
    return torch.cat([decode(p.matrix, p.parts(weights.buffer)) for p in weights.placed])


@dataclass(frozen=True)
class Resident:
    kernels: Kernels
    weights: WeightBuffer

    def __call__(self, input: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.kernels.linear(input, self.weights, bias)

    def matrix(self) -> Tensor:
        return _decoded(self.weights)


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


def load_resident(
    layers: Sequence[Sequence[LoadUnit]], source: Source, device: torch.device
) -> list[WeightBuffer]:
    """Read each layer's pieces into one shared buffer. On the way to a GPU, one at a time."""
    sizes = [source.layout(unit).size for units in layers for unit in units]
    staging = None if device.type == "cpu" else Arena(max(sizes, default=0)).bytes
    buffer = (
        Arena(sum(sizes)).bytes if staging is None else staging.new_empty(sum(sizes), device=device)
    )
    at, loaded = 0, []
    for units in layers:
        placed = []
        for unit in units:
            layout = source.layout(unit)
            target = buffer[at : at + layout.size]
            source.read(unit, target if staging is None else staging[: layout.size])
            if staging is not None:
                target.copy_(staging[: layout.size])
            placed += [replace(p, offsets=tuple(at + o for o in p.offsets)) for p in layout.placed]
            at += layout.size
        loaded.append(WeightBuffer(buffer, tuple(placed)))
    return loaded


@dataclass(frozen=True)
class Streamed:
    """Its pieces pass through the cache like experts that every token is routed to."""

    kernels: Kernels
    pager: Pager
    layer: int
    sensitive: bool  # as a `BufferMatrix` may be

    def __call__(self, input: Tensor, bias: Tensor | None = None) -> Tensor:
        def multiply(piece: WeightBuffer) -> Tensor:
            return self.kernels.linear(input, piece.as_sensitive() if self.sensitive else piece)

        y = torch.cat(self._each_piece(multiply), dim=-1)
        return y if bias is None else y.add_(bias)

    def matrix(self) -> Tensor:
        return torch.cat(self._each_piece(_decoded))

    def _each_piece(self, work: Callable[[WeightBuffer], Tensor]) -> list[Tensor]:
        keys, done = self.pager.directory.keys[self.layer], dict[int, Tensor]()
        self.pager.note(self.layer, dict.fromkeys(keys, 1), 1)
        with self.pager.fetch(keys) as batches:
            if self.pager.wants_guesses:
                self.pager.look_ahead(self.layer)
            for batch in batches:
                done |= {key: work(piece) for key, piece in batch.items()}
        return [done[key] for key in keys]


@dataclass(frozen=True)
class DiskTable:
    """An embedding table. A step needs a few rows of it, so it is never loaded."""

    source: CheckpointSource
    stored: DiskMatrix

    @functools.cached_property
    def _decode(self) -> Callable[[Tensor], Tensor]:
        return row_decoder(self.stored.matrix)

    def lookup(self, ids: Tensor) -> Tensor:
        table, wanted = self.stored.matrix, ids.flatten().tolist()
        index = {row: at for at, row in enumerate(dict.fromkeys(wanted))}
        for row in index:
            if not 0 <= row < table.rows:
                raise RequestError(f"token id {row} is outside the vocabulary of {table.rows}")
        data = torch.empty(len(index), table.row_bytes, dtype=torch.uint8)
        self.source.read_rows(self.stored.parts[0], list(index), data)
        rows = self._decode(data)
        if len(index) < len(wanted):
            rows = rows[[index[row] for row in wanted]]
        return rows.view(*ids.shape, table.cols)

    def embed(self, device: torch.device, dtype: torch.dtype, input: Tensor) -> Tensor:
        return self.lookup(input).to(device, dtype)

    def matrix(self) -> Tensor:
        with self.source.reading():
            return self.stored.read()


@dataclass(frozen=True)
class OnDisk:
    """A weight that text never passes through. If something does, it is read each time."""

    weight: CheckpointWeight
    source: CheckpointSource

    def matrix(self) -> Tensor:
        with self.source.reading():
            return self.weight.read()


Backing = Projection | DiskTable | OnDisk


class HollowWeight(Tensor):
    """Takes a parameter's place, with its shape and no storage.

    Modelling code that reaches past a module to its weight stays right: `F.linear` and
    `F.embedding` go to the kernels and the disk, and anything else gets a decoded copy.
    """

    backing: Backing | None  # None for experts, which nothing may read whole
    flipped: bool  # the parameter is [inputs, outputs]

    @staticmethod
    def __new__(
        cls: Any,
        like: Tensor,
        device: torch.device,
        backing: Backing | None,
        flipped: bool,
    ) -> "HollowWeight":
        self: HollowWeight = Tensor._make_wrapper_subclass(
            cls, like.shape, dtype=like.dtype, device=device
        )
        self.backing, self.flipped = backing, flipped
        return self

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"HollowWeight({list(self.shape)})"

    @classmethod
    def __torch_function__(
        cls,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        weight = args[1] if len(args) > 1 else None
        if isinstance(weight, HollowWeight):
            if func is F.embedding and isinstance(weight.backing, DiskTable):
                return weight.backing.embed(weight.device, weight.dtype, args[0])
            if func is F.linear and callable(weight.backing) and not weight.flipped:
                return weight.backing(args[0], *args[2:], **kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        args, kwargs = tree_map_only(HollowWeight, HollowWeight._copy, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _copy(self) -> Tensor:
        if self.backing is None:
            raise CheckpointError("this model reads its experts' weights outside their module")
        matrix = self.backing.matrix().to(self.device, self.dtype)
        return (matrix.T if self.flipped else matrix).contiguous()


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
