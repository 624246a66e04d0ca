"""The torch executor: the oracle for the C core, the path without it, and the GPU's."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_infinity.kernels.experts import activate
from moe_infinity.kernels.router import route
from moe_infinity.model import ops
from moe_infinity.model.spec import ModelSpec
from moe_infinity.runtime.attention import Scoring, attend
from moe_infinity.runtime.program import Inputs, Runtime
from moe_infinity.runtime.torch_experts import run_experts
from moe_infinity.runtime.torch_scan import run_scan
from moe_infinity.state.batch import Batch


@dataclass
class _Routing:
    routes: Tensor  # [T, K]
    on_host: Tensor  # the same
    weights: Tensor  # with one more column for a shared expert


@dataclass
class _Step:
    inputs: Inputs
    residual: Tensor = field(default_factory=Tensor)
    routing: _Routing | None = None
    angles: dict[ops.Rope, tuple[Tensor, Tensor]] = field(default_factory=dict)

    @property
    def batch(self) -> Batch:
        assert self.inputs.batch is not None
        return self.inputs.batch


class TorchProgram:
    executor = "torch"

    def __init__(self, spec: ModelSpec, runtime: Runtime) -> None:
        self.spec, self._runtime, self._weights = spec, runtime, runtime.weights

    def run(self, inputs: Inputs) -> Tensor:
        step = _Step(inputs) if inputs.hidden is None else _Step(inputs, inputs.hidden)
        x = step.residual
        for op in self.spec.ops:
            x = self._apply(op, x, step)
            if not len(x):
                return x.new_empty(0, self.spec.widths()[-1])
        return x

    def _apply(self, op: ops.Op, x: Tensor, step: _Step) -> Tensor:
        match op:
            case ops.Embed():
                rows: Tensor = self._weights[op.table].lookup(step.batch.tokens)
                step.residual = rows.to(step.batch.memory.device) * op.scale
                return step.residual
            case ops.Norm():
                return self._norm(op, x)
            case ops.Linear():
                return self._linear(op, x)
            case ops.Activation():
                return activate(op, x)
            case ops.Attention():
                return self._attention(op, x, step)
            case ops.LatentAttention():
                return self._latent_attention(op, x, step)
            case ops.Scan():
                return run_scan(op, self._weights, x, step.batch)
            case ops.Route():
                step.routing = self._route(op, x, step.inputs)
                return x
            case ops.Experts():
                return self._experts(op, x, step)
            case ops.Add():
                step.residual = torch.add(step.residual, x, alpha=op.scale)
                return step.residual
            case ops.Divide():
                return x / op.divisor
            case ops.SelectRows():
                return self._select(x, step)
            case ops.AllReduce():
                return self._runtime.ranks.add_up(x.contiguous())

    def _norm(self, op: ops.Norm | None, x: Tensor) -> Tensor:
        """Of each run of as many features as its weight has."""
        if op is None:
            return x
        weight = self._weights[op.weight]
        return F.rms_norm(x.unflatten(-1, (-1, len(weight))), weight.shape, weight, op.eps).flatten(
            -2
        )

    def _linear(self, op: ops.Linear, x: Tensor) -> Tensor:
        parts = [self._weights[each](x) for each in op.weights]
        y: Tensor = parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)
        if op.bias:
            y = y + self._weights[op.bias]
        missing = op.outputs - y.shape[-1]
        return F.pad(y, (op.first_output, missing - op.first_output)) if missing else y

    def _rotate(self, rope: ops.Rope | None, x: Tensor, step: _Step) -> Tensor:
        """[T, heads, D]"""
        if rope is None:
            return x
        if rope not in step.angles:
            angles = (
                step.batch.position_ids.view(-1, 1, 1).float() * self._weights[rope.frequencies]
            )
            step.angles[rope] = angles.cos() * rope.scale, angles.sin() * rope.scale
        cos, sin = step.angles[rope]
        own, rest = x[..., : 2 * cos.shape[-1]], x[..., 2 * cos.shape[-1] :]
        is_halved = rope.pairing is ops.Pairing.HALVES
        first, second = own.chunk(2, dim=-1) if is_halved else (own[..., ::2], own[..., 1::2])
        turned = [first * cos - second * sin, second * cos + first * sin]
        if rope.pairing is ops.Pairing.NEIGHBOURS:
            turned = [torch.stack(turned, dim=-1).flatten(-2)]
        return torch.cat([*turned, rest], dim=-1)

    def _attention(self, op: ops.Attention, x: Tensor, step: _Step) -> Tensor:
        size, kv_size = op.head_size, op.kv_heads * op.head_size
        first, keys, values = x.split([x.shape[1] - 2 * kv_size, kv_size, kv_size], dim=1)
        queries, *gates = (x.flatten(1) for x in first.unflatten(1, (op.heads, -1)).split(size, 2))
        queries, keys = (
            self._rotate(op.rope, self._norm(norm, each).unflatten(1, (-1, size)), step)
            for norm, each in ((op.q_norm, queries), (op.k_norm, keys))
        )
        step.batch.store(
            op.layer, _heads_first(keys), _heads_first(values.unflatten(1, (-1, size)))
        )
        how = Scoring(op.scale, self._weights[op.sinks] if op.sinks else None)
        y = attend(step.batch, op.layer, _heads_first(queries), how)[0].flatten(1)
        return y * gates[0].sigmoid() if gates else y

    def _latent_attention(self, op: ops.LatentAttention, x: Tensor, step: _Step) -> Tensor:
        def expand(latents: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor]:
            both = self._weights[op.expansion](latents[0, 0]).unflatten(1, (op.heads, -1))
            keys, values = _heads_first(both).split([op.key_size, op.value_size], dim=-1)
            return torch.cat([keys, rotary.expand(-1, op.heads, -1, -1)], dim=-1), values

        sizes = [len(self._weights[op.latent_norm.weight]), op.rotary_size]
        queries, latents, rotary = x.split([x.shape[1] - sum(sizes), *sizes], dim=1)
        if op.query:
            queries = self._linear(op.query, self._norm(op.q_norm, queries))
        plain, turned = queries.unflatten(1, (op.heads, -1)).split([op.key_size, sizes[1]], dim=-1)
        queries = torch.cat([plain, self._rotate(op.rope, turned, step)], dim=-1)
        rotary = _heads_first(self._rotate(op.rope, rotary[:, None], step))
        step.batch.store(op.layer, self._norm(op.latent_norm, latents)[None, None], rotary)
        y = attend(step.batch, op.layer, _heads_first(queries), Scoring(op.scale), expand)
        return y[0].flatten(1)

    def _route(self, op: ops.Route, x: Tensor, inputs: Inputs) -> _Routing:
        given = inputs.routes, inputs.routing_weights
        routes, weights = route(op.router, self._weights, x) if op.router else given
        assert routes is not None and weights is not None and self._runtime.paged
        on_host = routes.cpu()
        self._runtime.paged.recorder.note(op.layer, on_host.numpy())
        self._runtime.paged.pager.observe(op.layer, on_host)
        return _Routing(routes, on_host, weights)

    def _experts(self, op: ops.Experts, x: Tensor, step: _Step) -> Tensor:
        assert step.routing
        weights, top_k = step.routing.weights.to(x.dtype), step.routing.routes.shape[1]
        outputs = run_experts(op, self._runtime, x, step.routing.routes, step.routing.on_host)
        y = torch.bmm(weights[:, None, :top_k], outputs)[:, 0]
        if mlp := op.shared:
            inner = activate(mlp.activation, self._linear(mlp.up, x))
            y = y.addcmul_(self._linear(mlp.down, inner), weights[:, top_k:])
        return y

    def _select(self, x: Tensor, step: _Step) -> Tensor:
        if len(step.inputs.wanted) == len(x):
            return x
        on_host = torch.tensor(step.inputs.wanted, dtype=torch.int64)
        rows, routing = on_host.to(x.device), step.routing
        step.residual = step.residual[rows]
        if routing:
            parts = routing.routes[rows], routing.on_host[on_host], routing.weights[rows]
            step.routing = _Routing(*parts)
        return x[rows]


def _heads_first(x: Tensor) -> Tensor:
    """[T, heads, D] -> [1, heads, T, D]"""
    return x.transpose(0, 1)[None]
