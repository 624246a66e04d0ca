"""The activations of a step on a GPU. torch allocates them, so this is a bound and no plan."""

from collections.abc import Sequence

from moe_infinity.kernels.device.interface import splits_for
from moe_infinity.memory.footprint import Extent
from moe_infinity.model import ops
from moe_infinity.model.spec import ModelSpec
from moe_infinity.runtime.program import Weights

MOST_VISITS = 8192  # of tokens to experts in a launch, which bounds what lies between projections
_SLACK = 1.25  # the allocator rounds sizes up, and cannot use every gap


class StepBytes:
    """All that a step takes, but for its result. It is for a whole model. Sizes count floats."""

    def __init__(self, spec: ModelSpec, weights: Weights) -> None:
        self._token = self._visit = self._split = self._top_k = 0
        self._residual, widths = 3 * spec.hidden, spec.widths()
        head = next((op for op in reversed(spec.ops) if isinstance(op, ops.Linear)), None)
        for op, inputs, outputs in zip(spec.ops, [spec.hidden, *widths], widths, strict=False):
            own = 2 * (inputs + outputs)
            match op:
                case ops.Linear() if op is head:
                    break
                case ops.Route(router=ops.Router(top_k=top_k)):
                    self._top_k = max(self._top_k, top_k)
                case ops.Experts():
                    own = (self._top_k + 3) * inputs + (
                        2 * op.shared.up.outputs if op.shared else 0
                    )
                    self._visit = max(self._visit, 3 * inputs + 5 * op.width)
                case ops.Attention():
                    self._split = max(self._split, outputs + op.heads)
                case ops.LatentAttention():
                    absorbed = op.heads * (len(weights[op.latent_norm.weight]) + op.rotary_size)
                    own, self._split = own + 3 * absorbed, max(self._split, absorbed)
                case ops.Scan() | ops.HyperConnection() | ops.GatedResidual():
                    own *= 2
            self._token = max(self._token, own)

    def __call__(self, extents: Sequence[Extent]) -> int:
        tokens, singles = sum(x.tokens for x in extents), sum(x.tokens == 1 for x in extents)
        visits = min(tokens * self._top_k, MOST_VISITS) * self._visit
        splits = singles and singles * splits_for(singles) * self._split
        return int(4 * _SLACK * (tokens * (self._residual + self._token) + max(visits, splits)))
