"""How fast a plan would run on this CPU, from a few seconds of measuring."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from moe_infinity.kernels import native
from moe_infinity.kernels.encodings import Encoding
from moe_infinity.kernels.matrix import BufferMatrix, MatrixFormat, WeightBuffer
from moe_infinity.loading.inventory import ExpertLayer
from moe_infinity.loading.plan import Plan
from moe_infinity.memory.footprint import Extent, Footprint
from moe_infinity.state.kinds import FullAttention, Latent
from moe_infinity.state.layout import StateLayout
from moe_infinity.storage.source import LoadUnit

# Fitted to Granite and to the whole Qwen3-30B, with their routing.
_LAYER_SECONDS = 0.1e-3  # between products, in a step of decoding
_REUSE = 0.3  # each token's worth of slots leaves e to the minus this of the misses
_COMPUTING_COST = 1.4  # times the operations over their measured rate
SPREAD = 1.4  # either way


@dataclass(frozen=True)
class Machine:
    disk: float  # bytes/s
    memory: float

    def decode_rate(self, plan: Plan) -> float:
        """Tokens/s of one stream."""
        active = sum(
            plan.shapes.top_k if isinstance(layer, ExpertLayer) else len(layer.units)
            for layer in plan.paged
        )
        slots, size = plan.slots(plan.fixed), plan.mean_slot_size
        absent = 1 - slots / max(1, plan.unit_count)
        misses = active * absent * math.exp(-_REUSE * slots / max(1, active))
        seconds = (plan.dense_bytes + active * size) / self.memory
        seconds += plan.shapes.layers * _LAYER_SECONDS + misses * size / self.disk
        return 1 / seconds

    def prefill_seconds(self, plan: Plan, footprint: Footprint, tokens: int) -> float:
        """Each chunk reads the absent experts once, while it computes."""
        last = (plan.inventory.expert_layers or plan.inventory.layers)[-1].units[0]
        matrix = last.shapes[0]
        if plan.stored and last.stored_as is not Encoding.PACKED:
            matrix = MatrixFormat(last.stored_as, matrix.rows, matrix.cols)
        products = tokens * per_token(plan, operations, is_prefill=True) / _product_rate(matrix)
        floats = _product_rate(MatrixFormat(Encoding.BF16, 1024, 1024))
        attention = _attention_operations(plan, tokens) / floats
        room = plan.limit - plan.fixed
        work = footprint.step_bytes([Extent(tokens, tokens)], 1)
        left = max(1, room - footprint.state.sequence_bytes(tokens, tokens))
        absent = (plan.unit_count - plan.slots(plan.fixed)) * plan.mean_slot_size
        reading = math.ceil(work / left) * absent / self.disk
        return max(_COMPUTING_COST * (products + attention), reading)


def operations(unit: LoadUnit) -> int:
    """For one token, with two to a multiply."""
    return sum(2 * each.matrix.rows * each.matrix.cols for each in unit.matrices)


def per_token(plan: Plan, cost: Callable[[LoadUnit], int], is_prefill: bool) -> float:
    """Of the weights that a token meets. Prefill needs neither the head nor the last experts."""
    last = plan.inventory.expert_layers[-1:]
    return sum(
        sum(map(cost, x.units))
        * (plan.shapes.top_k / x.experts if isinstance(x, ExpertLayer) else 1)
        for x in plan.inventory.layers
        if not (is_prefill and (any(x is each for each in last) or x.path.endswith("lm_head")))
    )


def _attention_operations(plan: Plan, tokens: int) -> int:
    layout, total = plan.footprints.flat.state, 0
    for state in layout.states if isinstance(layout, StateLayout) else ():
        if isinstance(state, FullAttention):
            width = state.keys[1] * (1 + isinstance(state, Latent)) + state.values[1]
            seen = (at - state.paging.first_seen(at) for at in range(tokens))
            total += 2 * plan.shapes.heads * width * sum(min(x, plan.shapes.chosen) for x in seen)
    return total


def _product_rate(matrix: MatrixFormat, tokens: int = 128, seconds: float = 0.7) -> float:
    """Operations a second of our kernels, on a matrix of zeros."""
    sizes = matrix.part_sizes()
    placed = BufferMatrix(matrix, (0,) * len(sizes), sizes)
    weights = WeightBuffer(torch.zeros(max(sizes), dtype=torch.uint8), (placed,))
    kernels, x, times = native.best_kernels(), torch.randn(tokens, matrix.inputs), list[float]()
    with native.own_threads(True):
        while sum(times) < seconds:
            start = time.perf_counter()
            kernels.linear(x, weights)
            times.append(time.perf_counter() - start)
    return 2 * tokens * matrix.rows * matrix.cols / min(times)
