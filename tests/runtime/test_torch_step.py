"""The arithmetic that the torch executor's ops share."""

import torch

from harness import assert_close
from moe_infinity.kernels.matrix import WeightBuffer
from moe_infinity.kernels.reference import Kernels
from moe_infinity.model import ops
from moe_infinity.runtime.program import Inputs
from moe_infinity.runtime.projections import Resident
from moe_infinity.runtime.torch_step import TorchStep


def test_layers_side_by_side_may_lie_in_different_buffers():
    x, a, b = torch.randn(3, 4, 8, generator=torch.Generator().manual_seed(0))
    weights = {name: Resident(Kernels(), WeightBuffer.of(w)) for name, w in (("a", a), ("b", b))}
    y = TorchStep(Inputs(), weights).linear(ops.Linear(("a", "b"), 8), x)
    assert_close(y, x @ torch.cat([a, b]).T)
