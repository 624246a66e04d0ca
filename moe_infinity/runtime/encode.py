"""A spec as the C core's `program`."""

from typing import Any

import torch

from moe_infinity.kernels.native import core, require
from moe_infinity.memory.footprint import UNLIMITED
from moe_infinity.model import ops
from moe_infinity.model.spec import ModelSpec
from moe_infinity.runtime import encode_mixers as mixers
from moe_infinity.runtime import encode_streams as streams
from moe_infinity.runtime.fields import Fields, WeightFields, own
from moe_infinity.runtime.program import Runtime

_PASS_THEIR_INPUT_ON = (
    ops.Route,
    ops.Compress,
    ops.Indexer,
    ops.Fork,
    ops.Divide,
    ops.SelectRows,
    ops.AllReduce,
)


class Encoder:
    """`program` points into it, and into the runtime's weights."""

    def __init__(self, spec: ModelSpec, runtime: Runtime) -> None:
        self._runtime, self._weights = runtime, runtime.weights
        self._fields = WeightFields(runtime.weights)
        self._hidden, self._trace_width, widths = spec.hidden, 0, spec.widths()
        self.ngrams: list[ops.EmbedNgrams] = []  # in the order of the step's rows
        self.table_rows = UNLIMITED  # token ids that the routers' tables have
        self._stream = self._hidden  # the width of one, once an op has mixed them
        self._aside = 0  # the width of the other branch
        self._route: ops.Route | None = None
        encoded = []
        for op, before, width in zip(spec.ops, [spec.hidden, *widths], widths, strict=False):
            kind, struct, fields = self._op(op, before)
            encoded.append((getattr(core(), kind), width, self._fields.structs.new(struct, fields)))
        last = max(at for at, op in enumerate(spec.ops) if not isinstance(op, _PASS_THEIR_INPUT_ON))
        fields = {
            "ops": self._fields.structs.new("op[]", encoded),
            "count": len(encoded),
            "hidden": spec.hidden,
            "threads": core().moe_thread_count(),
            "output_op": -1 if isinstance(spec.ops[last], ops.Add | ops.Embed) else last,
            "trace_width": self._trace_width,
        }
        self.program = self._fields.structs.new("program *", fields)

    def _op(self, op: ops.Op, inputs: int) -> tuple[str, str, Any]:
        """Its kind, its struct's type, and that struct's content."""
        c = self._fields
        match op:
            case ops.Embed():
                table = self._weights[op.table]
                require(not self._hidden % table.width, "embeddings as wide as a stream")
                return "EMBED", "embed_op *", (table.described, op.scale)
            case ops.Norm():
                return "NORM", "norm_op *", c.norm(op, inputs)
            case ops.Linear():
                return "LINEAR", "linear_op *", (c.linear(op, inputs), op.first_output)
            case ops.LowRank():
                require(op.first + op.inputs <= inputs, "columns of its input")
                linear = c.linear(op.linear, op.inputs)
                require(linear["outputs"] == op.linear.outputs, "all of a layer's outputs")
                return "LOW_RANK", "low_rank_op *", (linear, c.norm(op.norm, op.inputs), op.first)
            case ops.Reorder():
                columns = self._weights[op.columns]
                require(torch.arange(inputs).equal(columns.sort().values), "each column once")
                return "REORDER", "int64_t[]", columns.tolist()
            case ops.Activation():
                return "ACTIVATE", "activation *", vars(op)
            case ops.Attention():
                return "ATTENTION", "attention_op *", mixers.attention(op, inputs, c)
            case ops.LatentAttention():
                fields = mixers.latent_attention(op, inputs, c)
                return "LATENT_ATTENTION", "latent_attention_op *", fields
            case ops.CompressedAttention():
                fields = mixers.compressed_attention(op, inputs, c)
                return "COMPRESSED_ATTENTION", "compressed_attention_op *", fields
            case ops.Compress():
                return "COMPRESS", "compress_op *", mixers.compress(op, inputs, c)
            case ops.Indexer():
                return "INDEXER", "indexer_op *", mixers.indexer(op, inputs, c)
            case ops.Scan():
                return "SCAN", "scan_op *", mixers.scan(op, inputs, c)
            case ops.Route():
                return "ROUTE", "route_op *", self._routing(op, inputs)
            case ops.Experts():
                return "EXPERTS", "experts_op *", self._experts(op, inputs)
            case ops.Fork() | ops.Swap() | ops.Join():
                require(self._aside == inputs * (op != ops.Fork()), "two branches of one width")
                self._aside = inputs * (op != ops.Join())
                return type(op).__name__.upper(), "char *", None
            case ops.HyperConnection():
                self._stream = self._hidden // op.streams
                fields = streams.hyper_connection(op, self._hidden, c)
                return "HYPER_CONNECTION", "hyper_connection_op *", fields
            case ops.GatedResidual():
                self._stream = self._hidden // op.streams
                fields = streams.gated_residual(op, self._hidden, c)
                return "GATED_RESIDUAL", "gated_residual_op *", fields
            case ops.EmbedNgrams():
                self.ngrams.append(op)
                table = self._weights[op.table]
                require(table.width == op.width, "rows of that width")
                fields = {"table": table.described, "index": len(self.ngrams) - 1}
                return "EMBED_NGRAMS", "embed_ngrams_op *", fields
            case ops.GateNgrams():
                fields = streams.gate_ngrams(op, inputs, self._hidden, c)
                return "GATE_NGRAMS", "gate_ngrams_op *", fields
            case ops.Add():
                require(inputs in (self._hidden, self._stream), "a result as wide as a stream")
                return "ADD", "float *", op.scale
            case ops.Divide():
                return "DIVIDE", "float *", op.divisor
            case ops.SelectRows():
                return "SELECT_ROWS", "char *", None
            case ops.AllReduce():
                return "ALL_REDUCE", "char *", None

    def _router(self, router: ops.Router | None, inputs: int) -> Any:
        if router is None:
            return self._fields.structs.pointer(None)
        weight, inputs = self._weights[router.weight], self._hidden if router.norm else inputs
        require(
            weight.shape[1] == inputs and len(weight) >= router.experts, "a logit for each expert"
        )
        logits = {
            "matrices": self._fields.structs.new(
                "matrix[]", [self._fields.matrix(router.weight, inputs)]
            ),
            "count": 1,
            "outputs": len(weight),
            "bias": self._fields.floats(router.bias, len(weight)),
        }
        fields = {k: x for k, x in vars(router).items() if k not in ("weight", "bias")}
        fields |= {"logits": logits, "norm": self._fields.norm(router.norm, inputs)}
        for name in ("correction", "expert_scales"):
            fields[name] = self._fields.floats(fields[name], router.experts)
        table = self._weights[router.table] if router.table else None
        if table is not None:
            require(0 <= table.min() <= table.max() < router.experts, "a table of experts")
            self.table_rows = min(self.table_rows, len(table))
        count = 0 if table is None else len(table) * router.top_k
        fields["table"] = self._fields.pointer(table, count, torch.int64)
        return self._fields.structs.new("router *", fields)

    def _routing(self, op: ops.Route, inputs: int) -> Fields:
        assert self._runtime.paged
        column, self._route = self._trace_width, op
        self._trace_width += op.router.top_k if op.router else 0
        return {
            "layer": op.layer,
            "router": self._router(op.router, inputs),
            "first_place": self._runtime.paged.recorder.first_place(op.layer),
            "first_column": column,
        }

    def _experts(self, op: ops.Experts, inputs: int) -> Fields:
        assert self._runtime.paged and self._route
        pager, parts, router = (
            self._runtime.paged.pager,
            self._weights[op.parts],
            self._route.router,
        )
        *ups, down = pager.directory.units[pager.directory.keys[op.layer].start].shapes
        inner = op.width << parts.activation.gated
        require(
            sum(x.outputs for x in ups) == inner and down.inputs == op.width, "experts that wide"
        )
        require(ups[0].inputs == inputs == down.outputs, "as many inputs as the experts have")
        require(bool(op.shared) == bool(router and router.shared), "a shared expert's own weight")
        require(parts.up_bias is None or not parts.weighs_input, "no bias on a weighed input")
        fields = own(op, "layer", "width", "next_layer") | {
            "experts": op.count,
            "weighs_input": parts.weighs_input,
            "activation": vars(parts.activation),
            "up_bias": self._fields.pointer(parts.up_bias, op.count * inner),
            "down_bias": self._fields.pointer(parts.down_bias, op.count * inputs),
            "next_router": self._router(op.next_router, inputs),
        }
        if mlp := op.shared:
            require(mlp.down.outputs == inputs, "a shared expert as wide as the others")
            down_inputs = mlp.up.outputs >> mlp.activation.gated
            linears = (
                self._fields.linear(mlp.up, inputs),
                self._fields.linear(mlp.down, down_inputs),
            )
            fields["shared"] = self._fields.structs.new("mlp *", (*linears, vars(mlp.activation)))
        return fields
