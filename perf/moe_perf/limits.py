"""How near a figure is to what the machine could do."""

import time
from dataclasses import dataclass
from typing import Self

import torch

from moe_converter.forecast import operations, per_token
from moe_infinity.kernels import native
from moe_infinity.kernels.encodings import INTEGER_ENCODINGS
from moe_infinity.loading.plan import Plan
from moe_infinity.storage.bandwidth import memory_bandwidth
from moe_perf.workloads import Workload


def float_peak(size: int = 1536) -> float:
    """FLOP/s of torch's float32 matrix product."""
    x, times = torch.ones(size, size), []
    for _ in range(6):
        start = time.perf_counter()
        x @ x
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


def integer_peak(multiplies: int = 1 << 35) -> float:
    """Operations a second of the C core's int8 dot product, with two to a multiply as in FLOP/s."""
    with native.own_threads(True):
        nanoseconds: int = min(native.core().moe_time_dots(multiplies) for _ in range(6))
    return 2e9 * multiplies / nanoseconds


@dataclass(frozen=True)
class Peaks:
    bandwidth: float
    floats: float
    integers: float

    @classmethod
    def measure(cls) -> Self:
        return cls(memory_bandwidth(), float_peak(), integer_peak() if native.available() else 0)


@dataclass(frozen=True)
class Demand:
    """What the weights ask of the machine for each token. Attention comes on top."""

    bytes: float  # to decode
    flops: float  # to prefill, which needs neither the output head nor the last layer's experts
    is_integer: bool  # its experts are

    @classmethod
    def of(cls, plan: Plan) -> Self:
        expert = plan.inventory.expert_layers[-1].units[0]
        encodings = {expert.stored_as, expert.matrices[0].matrix.encoding}
        is_integer = not encodings.isdisjoint(INTEGER_ENCODINGS)
        return cls(
            per_token(plan, plan.size_of, False), per_token(plan, operations, True), is_integer
        )

    def share(self, workload: Workload, rate: float, peaks: Peaks) -> str:
        if not workload.is_prefill:
            share = rate * self.bytes / peaks.bandwidth
            return f"{share:.0%} of the bandwidth" * (workload.streams == 1)
        if self.is_integer and peaks.integers:
            return f"{rate * self.flops / peaks.integers:.0%} of the integer peak"
        return f"{rate * self.flops / peaks.floats:.0%} of float32's peak"
