"""Parameters that have a shape and no storage, so that transformers' code runs on our weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from moe_infinity.checkpoint.matrices import CheckpointWeight
from moe_infinity.errors import CheckpointError
from moe_infinity.runtime.embedding import DiskTable
from moe_infinity.runtime.projections import Projection
from moe_infinity.storage.source import CheckpointSource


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

    Modelling code that reaches past a module to its weight stays right: `F.linear`, `@` and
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
        first = args[0] if func in (Tensor.matmul, Tensor.__matmul__) else None
        if isinstance(first, HollowWeight) and callable(first.backing) and not first.flipped:
            return first.backing(args[1].mT).mT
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
