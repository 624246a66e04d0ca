"""Ops' weights as fields of the C core's structs. The core trusts shapes, so they are checked."""

from typing import Any

import torch
from torch import Tensor

from moe_infinity.kernels.abi import Structs
from moe_infinity.kernels.matrix import WeightBuffer
from moe_infinity.kernels.native import require
from moe_infinity.model import ops
from moe_infinity.runtime.program import Weights
from moe_infinity.runtime.projections import Grouped, Resident

Fields = dict[str, Any]


def own(op: object, *names: str) -> Fields:
    return {name: getattr(op, name) for name in names}


class WeightFields:
    """It keeps alive all that they point to."""

    def __init__(self, weights: Weights) -> None:
        self.weights, self.structs = weights, Structs()
        self.kept: list[object] = []

    def pointer(self, x: Tensor | None, count: int, dtype: torch.dtype = torch.float32) -> Any:
        is_right = x is None or (x.numel() == count and x.dtype is dtype and x.is_contiguous())
        require(is_right, f"a weight of {count} contiguous {dtype}")
        return self.structs.pointer(x)

    def floats(self, weight: ops.WeightId | None, count: int) -> Any:
        return self.pointer(self.weights[weight] if weight else None, count)

    def matrix(self, weight: ops.WeightId, inputs: int) -> Fields:
        """Of a float32 tensor."""
        x = self.weights[weight]
        self.pointer(x, len(x) * inputs)
        return WeightBuffer.of(x).placed[0].describe(x.data_ptr())

    def norm(self, op: ops.Norm | None, width: int) -> Fields:
        return {"weight": self.floats(op.weight, width), "eps": op.eps} if op else {}

    def linear(self, op: ops.Linear, inputs: int) -> Fields:
        matrices, keys, outputs = list[Fields](), list[int](), 0
        require(not inputs % op.groups and (op.groups == 1 or len(op.weights) == 1), "equal groups")
        inputs //= op.groups
        for each in map(self.weights.__getitem__, op.weights):
            projection = each.stored if isinstance(each, Grouped) else each
            if isinstance(projection, Resident):
                placed, start = projection.weights.placed, projection.weights.buffer.data_ptr()
                matrices += [x.describe(start) for x in placed]
                keys += [-1] * len(placed)
            else:
                paged = projection.pager.directory.keys[projection.layer]
                placed = tuple(projection.pager.cache.layouts[key].placed[0] for key in paged)
                matrices += [x.describe(0) | {"sensitive": projection.sensitive} for x in placed]
                keys += paged
            require(
                all(x.matrix.inputs == inputs for x in placed), "as many inputs as a matrix has"
            )
            outputs += sum(x.matrix.outputs for x in placed)
        require(op.first_output + outputs <= op.outputs, "room for a layer's outputs")
        fields = {"matrices": self.structs.new("matrix[]", matrices), "count": len(matrices)}
        if max(keys) >= 0:
            fields["keys"] = self.structs.new("int64_t[]", keys)
        return fields | {
            "outputs": outputs,
            "groups": op.groups,
            "bias": self.floats(op.bias, outputs),
        }

    def rope(self, rope: ops.Rope | None, features: int) -> Fields:
        if rope is None:
            return {}
        pairs = len(self.weights[rope.frequencies])
        require(2 * pairs <= features, "no more frequencies than pairs")
        frequencies = self.floats(rope.frequencies, pairs)
        return own(rope, "pairing", "scale") | {
            "frequencies": frequencies,
            "pairs": pairs,
            "first": (features - 2 * pairs) * rope.trailing,
        }
