"""What the torch executor carries from op to op, and the arithmetic that its ops share."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_infinity.gpu.device import Gpu
from moe_infinity.gpu.recording import OnHost, at_once
from moe_infinity.kernels.router import route
from moe_infinity.model import ops
from moe_infinity.runtime.program import Inputs, Weights
from moe_infinity.runtime.projections import Resident, side_by_side
from moe_infinity.runtime.torch_experts import Routing
from moe_infinity.state.batch import Batch


@dataclass
class TorchStep:
    inputs: Inputs
    weights: Weights
    gpu: Gpu | None = None
    on_host: OnHost = at_once
    residual: Tensor = field(default_factory=Tensor)
    aside: Tensor | None = None  # the other branch
    routing: Routing | None = None
    chosen: list[Tensor] | None = None  # by the last indexer, for each segment
    shares: Tensor | None = None  # for the next `Add`: one for each stream, and any matrix of them
    _angles: dict[ops.Rope, tuple[Tensor, Tensor]] = field(default_factory=dict)

    @property
    def batch(self) -> Batch:
        assert self.inputs.batch is not None
        return self.inputs.batch

    def for_router(self, router: ops.Router | None) -> tuple[Tensor, ...]:
        """What `route` takes beside its input: the residual, and any tokens that it needs."""
        if router and router.table and self.inputs.batch:
            return self.residual, self.inputs.batch.input_ids[0]
        return (self.residual,)

    def route(self, op: ops.Route, x: Tensor) -> tuple[Tensor, Tensor]:
        if op.router is None:
            assert self.inputs.routes is not None and self.inputs.routing_weights is not None
            return self.inputs.routes.long(), self.inputs.routing_weights
        plainly = self.gpu.kernels.choose if self.gpu else None
        return route(op.router, self.weights, x, *self.for_router(op.router), plainly=plainly)

    def norm(self, op: ops.Norm | None, x: Tensor) -> Tensor:
        """Of each run of as many features as its weight has."""
        if op is None:
            return x
        weight = self.weights[op.weight]
        runs = x.unflatten(-1, (-1, len(weight)))
        return F.rms_norm(runs, weight.shape, weight, op.eps).flatten(-2)

    def linear(self, op: ops.Linear, x: Tensor) -> Tensor:
        if op.groups > 1:
            x = x.unflatten(1, (op.groups, -1))
        layers = [self.weights[each] for each in op.weights]
        if len(layers) > 1 and all(
            isinstance(each, Resident) and each.weights.buffer is layers[0].weights.buffer
            for each in layers
        ):
            layers = [Resident(layers[0].kernels, side_by_side([x.weights for x in layers]))]
        parts = [layer(x).flatten(1) for layer in layers]
        y: Tensor = parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)
        if op.bias:
            y = y + self.weights[op.bias]
        missing = op.outputs - y.shape[-1]
        return F.pad(y, (op.first_output, missing - op.first_output)) if missing else y

    def angles(self, rope: ops.Rope, positions: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Cosines and sines, [T, 1, pairs]: of the batch's positions, or of these."""
        if positions is not None:
            angles = positions.view(-1, 1, 1).float() * self.weights[rope.frequencies]
            return angles.cos() * rope.scale, angles.sin() * rope.scale
        if rope not in self._angles:
            self._angles[rope] = self.angles(rope, self.batch.position_ids)
        return self._angles[rope]

    def heads(self, norm: ops.Norm | None, rope: ops.Rope | None, x: Tensor, size: int) -> Tensor:
        """[T, heads * D] -> [T, heads, D], normed and rotated."""
        if self.gpu and rope and norm and len(weight := self.weights[norm.weight]) == size:
            x = x.unflatten(1, (-1, size))
            return self.gpu.kernels.rotate(x, (weight, norm.eps), rope, *self.angles(rope))
        return self.rotate(rope, self.norm(norm, x).unflatten(1, (-1, size)))

    def rotate(
        self, rope: ops.Rope | None, x: Tensor, angles: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """[T, heads, D]"""
        if rope is None:
            return x
        cos, sin = angles or self.angles(rope)
        if self.gpu and angles is None:
            return self.gpu.kernels.rotate(x, None, rope, cos, sin)
        start = (x.shape[-1] - 2 * cos.shape[-1]) * rope.trailing
        before, own, rest = x.tensor_split([start, start + 2 * cos.shape[-1]], dim=-1)
        is_halved = rope.pairing is ops.Pairing.HALVES
        first, second = own.chunk(2, dim=-1) if is_halved else (own[..., ::2], own[..., 1::2])
        turned = [first * cos - second * sin, second * cos + first * sin]
        if rope.pairing is ops.Pairing.NEIGHBOURS:
            turned = [torch.stack(turned, dim=-1).flatten(-2)]
        return torch.cat([before, *turned, rest], dim=-1)
