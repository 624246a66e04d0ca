"""The torch executor: the oracle for the C core, the path without it, and the base of the GPU's."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moe_infinity.kernels.experts import activate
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
        return self._run(
            self.spec.ops, TorchStep(inputs, self._weights, self._runtime.gpu, residual=x)
        )

    def _run(self, sequence: Sequence[ops.Op], step: TorchStep) -> Tensor:
        x = step.residual
        for op in sequence:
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
                return self._embed(op, step.batch.tokens)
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

    def _embed(self, op: ops.Embed, tokens: Sequence[int]) -> Tensor:
        rows: Tensor = self._weights[op.table].lookup(tokens)
        rows = rows if op.scale == 1 else rows.mul_(op.scale)
        streams = self.spec.hidden // rows.shape[1]
        return rows if streams == 1 else rows.repeat(1, streams)

    def _route(self, op: ops.Route, x: Tensor, step: TorchStep) -> Routing:
        routes, weights = step.route(op, x)
        assert self._runtime.paged
        self._runtime.paged.recorder.note(op.layer, routes.numpy())
        self._runtime.paged.pager.observe(op.layer, routes.numpy())
        return Routing(routes, weights)

    def _routed(self, op: ops.Experts, x: Tensor, routing: Routing, step: TorchStep) -> Tensor:
        return run_experts(op, self._runtime, x, routing, *step.for_router(op.next_router))

    def _experts(self, op: ops.Experts, x: Tensor, step: TorchStep) -> Tensor:
        assert step.routing
        y = self._routed(op, x, step.routing, step)
        if mlp := op.shared:
            inner = activate(mlp.activation, step.linear(mlp.up, x))
            y = y.addcmul_(step.linear(mlp.down, inner), step.routing.weights[:, -1:])
        return y

    def _select(self, x: Tensor, step: TorchStep) -> Tensor:
        if len(step.inputs.wanted) == len(x):
            return x
        rows = torch.tensor(step.inputs.wanted, dtype=torch.int64).to(x.device, non_blocking=True)
        step.residual = step.residual[rows]
        step.aside, step.shares = (
            each if each is None else each[rows] for each in (step.aside, step.shares)
        )
        if routing := step.routing:
            step.routing = Routing(routing.routes[rows], routing.weights[rows])
        return x[rows]
