"""How near a figure is to what the machine could do."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch

from moe_infinity.loading.inventory import ExpertLayer
from moe_infinity.loading.plan import Plan
from moe_infinity.storage.source import LoadUnit
from moe_perf.workloads import Workload


def arithmetic_peak(size: int = 1536) -> float:
    """FLOP/s of torch's float32 matrix product."""
    x, times = torch.ones(size, size), []
    for _ in range(6):
        start = time.perf_counter()
        x @ x
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


@dataclass(frozen=True)
class Demand:
    """What the weights ask of the machine for each token. Attention comes on top."""

    bytes: float  # to decode
    flops: float  # to prefill, which needs no output head

    @classmethod
    def of(cls, plan: Plan) -> Self:
        def active(size: Callable[[LoadUnit], int], with_head: bool) -> float:
            return sum(
                sum(map(size, x.units))
                * (plan.shapes.top_k / x.experts if isinstance(x, ExpertLayer) else 1)
                for x in plan.inventory.layers
                if with_head or not x.path.endswith("lm_head")
            )

        def flops(unit: LoadUnit) -> int:
            return sum(2 * each.matrix.rows * each.matrix.cols for each in unit.matrices)

        return cls(active(plan.size_of, True), active(flops, False))

    def share(self, workload: Workload, rate: float, bandwidth: float, peak: float) -> str:
        if workload.is_prefill:
            return f"{rate * self.flops / peak:.0%} of float32's peak"
        return f"{rate * self.bytes / bandwidth:.0%} of the bandwidth" * (workload.streams == 1)
