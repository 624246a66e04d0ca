"""A spec as the C core's `program`. The core trusts shapes, so they are checked here."""

from typing import Any

import torch
from torch import Tensor

from moe_infinity.kernels.abi import Structs
from moe_infinity.kernels.heads import LatentHeads
from moe_infinity.kernels.matrix import WeightBuffer
from moe_infinity.kernels.native import core, describe_rows, require
from moe_infinity.model import ops
from moe_infinity.model.spec import ModelSpec
from moe_infinity.runtime.program import Runtime
from moe_infinity.runtime.projections import Resident

Fields = dict[str, Any]
_PASS_THEIR_INPUT_ON = ops.Route, ops.Divide, ops.SelectRows, ops.AllReduce


def _own(op: object, *names: str) -> Fields:
    return {name: getattr(op, name) for name in names}


class Encoder:
    """`program` points into it, and into the runtime's weights."""

    def __init__(self, spec: ModelSpec, runtime: Runtime) -> None:
        self._runtime, self._weights, self._structs = runtime, runtime.weights, Structs()
        self._hidden, self._trace_width, widths = spec.hidden, 0, spec.widths()
        self._heads: list[LatentHeads] = []
        self._route: ops.Route | None = None
        encoded = []
        for op, before, width in zip(spec.ops, [spec.hidden, *widths], widths, strict=False):
            kind, struct, fields = self._op(op, before)
            encoded.append((getattr(core(), kind), width, self._structs.new(f"{struct} *", fields)))
        last = max(at for at, op in enumerate(spec.ops) if not isinstance(op, _PASS_THEIR_INPUT_ON))
        fields = {
            "ops": self._structs.new("op[]", encoded),
            "count": len(encoded),
            "hidden": spec.hidden,
            "threads": core().moe_thread_count(),
            "output_op": -1 if isinstance(spec.ops[last], ops.Add | ops.Embed) else last,
            "trace_width": self._trace_width,
        }
        self.program = self._structs.new("program *", fields)

    def _op(self, op: ops.Op, inputs: int) -> tuple[str, str, Any]:
        """Its kind, its struct's type, and that struct's content."""
        match op:
            case ops.Embed():
                table = self._weights[op.table].stored.matrix
                require(table.cols == self._hidden, "embeddings as wide as the residual stream")
                return "EMBED", "embed_op", (describe_rows(table), op.scale)
            case ops.Norm():
                return "NORM", "norm_op", (self._floats(op.weight, inputs), op.eps)
            case ops.Linear():
                return "LINEAR", "linear_op", (self._linear(op, inputs), op.first_output)
            case ops.Activation():
                return "ACTIVATE", "activation", vars(op)
            case ops.Attention():
                return "ATTENTION", "attention_op", self._attention(op, inputs)
            case ops.LatentAttention():
                return "LATENT_ATTENTION", "latent_attention_op", self._latent(op, inputs)
            case ops.Scan():
                return "SCAN", "scan_op", self._scan(op, inputs)
            case ops.Route():
                return "ROUTE", "route_op", self._routing(op, inputs)
            case ops.Experts():
                return "EXPERTS", "experts_op", self._experts(op, inputs)
            case ops.Add():
                require(inputs == self._hidden, "a result as wide as the residual stream")
                return "ADD", "float", op.scale
            case ops.Divide():
                return "DIVIDE", "float", op.divisor
            case ops.SelectRows():
                return "SELECT_ROWS", "char", None
            case ops.AllReduce():
                return "ALL_REDUCE", "char", None

    def _pointer(self, x: Tensor | None, count: int, dtype: torch.dtype = torch.float32) -> Any:
        is_right = x is None or (x.numel() == count and x.dtype is dtype and x.is_contiguous())
        require(is_right, f"a weight of {count} contiguous {dtype}")
        return self._structs.pointer(x)

    def _floats(self, weight: ops.WeightId | None, count: int) -> Any:
        return self._pointer(self._weights[weight] if weight else None, count)

    def _linear(self, op: ops.Linear, inputs: int) -> Fields:
        matrices, keys, outputs = list[Fields](), list[int](), 0
        for projection in map(self._weights.__getitem__, op.weights):
            if isinstance(projection, Resident):
                placed, start = projection.weights.placed, projection.weights.buffer.data_ptr()
                matrices += [x.describe(start) for x in placed]
                keys += [-1] * len(placed)
            else:
                own = projection.pager.directory.keys[projection.layer]
                placed = tuple(projection.pager.cache.layouts[key].placed[0] for key in own)
                matrices += [x.describe(0) | {"sensitive": projection.sensitive} for x in placed]
                keys += own
            require(
                all(x.matrix.inputs == inputs for x in placed), "as many inputs as a matrix has"
            )
            outputs += sum(x.matrix.outputs for x in placed)
        require(op.first_output + outputs <= op.outputs, "room for a layer's outputs")
        fields = {"matrices": self._structs.new("matrix[]", matrices), "count": len(matrices)}
        if max(keys) >= 0:
            fields["keys"] = self._structs.new("int64_t[]", keys)
        return fields | {"outputs": outputs, "bias": self._floats(op.bias, outputs)}

    def _rope(self, rope: ops.Rope | None, most_features: int) -> Fields:
        if rope is None:
            return {}
        pairs = len(self._weights[rope.frequencies])
        require(2 * pairs <= most_features, "no more frequencies than pairs")
        frequencies = self._floats(rope.frequencies, pairs)
        return _own(rope, "pairing", "scale") | {"frequencies": frequencies, "pairs": pairs}

    def _attention(self, op: ops.Attention, inputs: int) -> Fields:
        size, q_norm, k_norm = op.head_size, op.q_norm, op.k_norm
        require(inputs == ((op.heads << op.gated) + 2 * op.kv_heads) * size, "inputs for each head")
        require(not op.heads % op.kv_heads, "whole groups of heads")
        fields = _own(op, "layer", "heads", "kv_heads", "head_size", "gated", "scale")
        if q_norm or k_norm:
            require(bool(q_norm and k_norm and q_norm.eps == k_norm.eps), "norms that are alike")
            assert q_norm and k_norm
            each = len(self._weights[q_norm.weight]) == size
            require(each or not op.gated, "a norm for each gated head")
            fields |= {
                "norms_heads": each,
                "q_norm": self._floats(q_norm.weight, size * (1 if each else op.heads)),
                "k_norm": self._floats(k_norm.weight, size * (1 if each else op.kv_heads)),
                "eps": q_norm.eps,
            }
        return fields | {
            "sinks": self._floats(op.sinks, op.heads),
            "rope": self._rope(op.rope, size),
        }

    def _latent(self, op: ops.LatentAttention, inputs: int) -> Fields:
        heads = LatentHeads(self._weights[op.expansion].weights, op.heads, op.key_size)
        self._heads.append(heads)
        first, queries = inputs - heads.rank - op.rotary_size, op.key_size + op.rotary_size
        require(heads.value_size == op.value_size, "a value for each head")
        require(
            (op.query.outputs if op.query else first) == op.heads * queries, "each head's query"
        )
        fields = {
            "layer": op.layer,
            "heads": heads.fields | _own(op, "rotary_size", "scale"),
            "latent_norm": self._floats(op.latent_norm.weight, heads.rank),
            "eps": op.latent_norm.eps,
            "rope": self._rope(op.rope, op.rotary_size),
        }
        if op.query:
            require(bool(op.q_norm and op.q_norm.eps == op.latent_norm.eps), "norms that are alike")
            assert op.q_norm
            query = self._linear(op.query, first)
            require("keys" not in query, "its queries' weights in memory")
            fields |= {"query": query, "q_norm": self._floats(op.q_norm.weight, first)}
        return fields

    def _scan(self, op: ops.Scan, inputs: int) -> Fields:
        (taps, channels), width = self._weights[op.conv_weights].shape, op.heads * op.value_width
        runs = len(self._weights[op.run_columns])
        require(channels == width + 2 * op.groups * op.key_width, "channels for every head")
        require(
            not (op.heads % op.groups or width % op.norm_width or channels % runs), "whole groups"
        )
        fields = vars(op) | {"taps": taps, "channels": channels, "run": channels // runs}
        spans = {"run": channels // runs, "gate": op.value_width, "step": 1, "beta": 1}
        for name, span in spans.items():
            columns = self._weights.get(fields[f"{name}_columns"])
            require(columns is None or int(columns.max()) + span <= inputs, "columns of its input")
            count = runs if name == "run" else op.heads
            fields[f"{name}_columns"] = self._pointer(columns, count, torch.int64)
        counts = {"conv_weights": taps * channels, "conv_bias": channels, "norm_weights": width}
        counts |= dict.fromkeys(("step_bias", "rates", "skips"), op.heads)
        return fields | {name: self._floats(fields[name], n) for name, n in counts.items()}

    def _router(self, router: ops.Router | None, inputs: int) -> Any:
        if router is None:
            return self._structs.pointer(None)
        weight = self._weights[router.weight]
        require(
            weight.shape[1] == inputs and len(weight) >= router.experts, "a logit for each expert"
        )
        self._pointer(weight, weight.numel())
        (placed,) = WeightBuffer.of(weight).placed
        logits = {
            "matrices": self._structs.new("matrix[]", [placed.describe(weight.data_ptr())]),
            "count": 1,
            "outputs": len(weight),
            "bias": self._floats(router.bias, len(weight)),
        }
        fields = {k: x for k, x in vars(router).items() if k not in ("weight", "bias")}
        fields |= {"logits": logits, "correction": self._floats(router.correction, router.experts)}
        return self._structs.new("router *", fields)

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
        fields = _own(op, "layer", "width", "next_layer") | {
            "experts": op.count,
            "activation": vars(parts.activation),
            "up_bias": self._pointer(parts.up_bias, op.count * inner),
            "down_bias": self._pointer(parts.down_bias, op.count * inputs),
            "next_router": self._router(op.next_router, inputs),
        }
        if mlp := op.shared:
            require(mlp.down.outputs == inputs, "a shared expert as wide as the others")
            down_inputs = mlp.up.outputs >> mlp.activation.gated
            linears = self._linear(mlp.up, inputs), self._linear(mlp.down, down_inputs)
            fields["shared"] = self._structs.new("mlp *", (*linears, vars(mlp.activation)))
        return fields
