"""What both executors are given, and give."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from moe_infinity.cache.pager import Pager
from moe_infinity.cache.routes import RouteRecorder
from moe_infinity.distributed.ranks import Ranks
from moe_infinity.gpu.device import Gpu
from moe_infinity.kernels.reference import Kernels
from moe_infinity.model.ops import WeightId
from moe_infinity.model.spec import ModelSpec
from moe_infinity.state.batch import Batch

# By an op's field: a `Projection` for a linear layer, a `DiskTable` for an embedding, `ExpertParts`
# for experts, and otherwise a contiguous tensor, of float32 or of int64 columns.
Weights = dict[WeightId, Any]


@dataclass(frozen=True)
class Paged:
    """What ops on paged weights need."""

    pager: Pager
    recorder: RouteRecorder


@dataclass(frozen=True)
class Runtime:
    """What all of a model's programs share."""

    kernels: Kernels
    paged: Paged | None = None
    ranks: Ranks = field(default_factory=Ranks)
    weights: Weights = field(default_factory=dict)
    gpu: Gpu | None = None  # whose `kernels` these are
    enforce_eager: bool = False


@dataclass(frozen=True, slots=True)
class Inputs:
    """Those that a program's ops need."""

    batch: Batch | None = None  # to embed, and for mixers
    hidden: Tensor | None = None  # [T, H], unless it embeds
    wanted: Sequence[int] = ()  # for `SelectRows`, in order
    routes: Tensor | None = None  # [T, K], for a `Route` that has no router
    routing_weights: Tensor | None = None


class Program(Protocol):
    spec: ModelSpec
    executor: str  # as `stats()` names it

    def run(self, inputs: Inputs) -> Tensor:
        """The last op's result. Routes go to the recorder."""
