"""The torch executor: the oracle for the C core, the path without it, and the GPU's."""

import torch
from torch import Tensor

from moe_infinity.kernels.experts import activate
from moe_infinity.kernels.router import route
from moe_infinity.model import ops
from moe_infinity.model.spec import ModelSpec
from moe_infinity.runtime import torch_streams as streams
from moe_infinity.runtime.ngrams import ngram_rows
from moe_infinity.runtime.program import Inputs, Runtime
from moe_infinity.runtime.torch_attention import (
    run_attention,
    run_compressed_attention,
    run_latent_attention,
)
from moe_infinity.runtime.torch_experts import Routing, run_experts
from moe_infinity.runtime.torch_scan import run_scan
from moe_infinity.runtime.torch_sparse import run_compress, run_indexer
from moe_infinity.runtime.torch_step import TorchStep


class TorchProgram:
    executor = "torch"

    def __init__(self, spec: ModelSpec, runtime: Runtime) -> None:
        self.spec, self._runtime, self._weights = spec, runtime, runtime.weights

    def run(self, inputs: Inputs) -> Tensor:
        x = Tensor() if inputs.hidden is None else inputs.hidden
        step = TorchStep(inputs, self._weights, residual=x)
        for op in self.spec.ops:
            is_residual = x is step.residual
            x = self._apply(op, x, step)
            if isinstance(op, ops.Embed | ops.Add) or (is_residual and isinstance(op, ops.Divide)):
                step.residual = x
            if not len(x):
                return x.new_empty(0, self.spec.widths()[-1])
        return x

    def _apply(self, op: ops.Op, x: Tensor, step: TorchStep) -> Tensor:
        match op:
            case ops.Embed():
                rows: Tensor = self._weights[op.table].lookup(step.batch.tokens)
                rows = rows.to(step.batch.memory.device) * op.scale
                return rows.repeat(1, self.spec.hidden // rows.shape[1])
            case ops.Norm():
                return step.norm(op, x)
            case ops.Linear():
                return step.linear(op, x)
            case ops.LowRank():
                before, own, after = x.tensor_split([op.first, op.first + op.inputs], dim=1)
                return torch.cat(
                    [before, step.linear(op.linear, step.norm(op.norm, own)), after], 1
                )
            case ops.Reorder():
                return x.index_select(1, self._weights[op.columns])
            case ops.Activation():
                return activate(op, x)
            case ops.Attention():
                return run_attention(op, x, step)
            case ops.LatentAttention():
                return run_latent_attention(op, x, step)
            case ops.CompressedAttention():
                return run_compressed_attention(op, x, step)
            case ops.Compress():
                run_compress(op, x, step)
                return x
            case ops.Indexer():
                step.chosen = run_indexer(op, x, step)
                return x
            case ops.Scan():
                return run_scan(op, self._weights, x, step.batch)
            case ops.Route():
                step.routing = self._route(op, x, step)
                return x
            case ops.Experts():
                return self._experts(op, x, step)
            case ops.Fork():
                step.aside = x
                return x
            case ops.Swap() | ops.Join():
                other, step.aside = step.aside, x if isinstance(op, ops.Swap) else None
                assert other is not None
                return other if isinstance(op, ops.Swap) else other + x
            case ops.HyperConnection():
                return streams.run_hyper_connection(op, step)
            case ops.GatedResidual():
                return streams.run_gated_residual(op, step)
            case ops.EmbedNgrams():
                found: Tensor = self._weights[op.table].lookup(ngram_rows(op, step.batch))
                return found.view(len(x), -1).to(x.device)
            case ops.GateNgrams():
                return streams.gate_ngrams(op, x, step)
            case ops.Add() if x.shape[1] < self.spec.hidden:
                return streams.add_to_streams(op.scale * x, step)
            case ops.Add():
                return torch.add(step.residual, x, alpha=op.scale)
            case ops.Divide():
                return x / op.divisor
            case ops.SelectRows():
                return self._select(x, step)
            case ops.AllReduce():
                return self._runtime.ranks.add_up(x.contiguous())

    def _route(self, op: ops.Route, x: Tensor, step: TorchStep) -> Routing:
        given = step.inputs.routes, step.inputs.routing_weights
        routes, weights = (
            route(op.router, self._weights, x, *step.for_router) if op.router else given
        )
        assert routes is not None and weights is not None and self._runtime.paged
        on_host = routes.cpu()
        self._runtime.paged.recorder.note(op.layer, on_host.numpy())
        self._runtime.paged.pager.observe(op.layer, on_host)
        return Routing(routes, on_host, weights)

    def _experts(self, op: ops.Experts, x: Tensor, step: TorchStep) -> Tensor:
        assert step.routing
        y = run_experts(op, self._runtime, x, step.routing, *step.for_router)
        if mlp := op.shared:
            inner = activate(mlp.activation, step.linear(mlp.up, x))
            y = y.addcmul_(step.linear(mlp.down, inner), step.routing.weights[:, -1:])
        return y

    def _select(self, x: Tensor, step: TorchStep) -> Tensor:
        if len(step.inputs.wanted) == len(x):
            return x
        on_host = torch.tensor(step.inputs.wanted, dtype=torch.int64)
        rows, routing = on_host.to(x.device), step.routing
        step.residual = step.residual[rows]
        step.aside, step.shares = (
            each if each is None else each[rows] for each in (step.aside, step.shares)
        )
        if routing:
            parts = routing.routes[rows], routing.on_host[on_host], routing.weights[rows]
            step.routing = Routing(*parts)
        return x[rows]
