"""The fields of the C core's ops on a residual of several streams, which is `hidden` wide."""

from moe_infinity.kernels.native import require
from moe_infinity.model import ops
from moe_infinity.runtime.fields import Fields, WeightFields, own


def hyper_connection(op: ops.HyperConnection, hidden: int, c: WeightFields) -> Fields:
    require(not hidden % op.streams, "streams of one width")
    if op.weight is None:
        return {"streams": op.streams}
    rows = len(c.weights[op.weight])
    require(rows in (op.streams, op.streams * (op.streams + 2)), "a row for each share")
    return vars(op) | {
        "weight": c.matrix(op.weight, hidden),
        "scales": c.floats(op.scales, rows),
        "bias": c.floats(op.bias, rows),
    }


def gated_residual(op: ops.GatedResidual, hidden: int, c: WeightFields) -> Fields:
    down, up = c.linear(op.down, hidden), c.linear(op.up, op.rank)
    require(not hidden % op.streams and up["outputs"] == hidden, "a gate for each feature")
    require(down["outputs"] - op.rank in (0, op.streams), "a share for each stream")
    return vars(op) | {"norm": c.norm(op.norm, hidden), "down": down, "up": up}


def gate_ngrams(op: ops.GateNgrams, inputs: int, hidden: int, c: WeightFields) -> Fields:
    taps = len(c.weights[op.conv_weights])
    require(inputs * op.streams == hidden * (op.streams + 1), "a key for each stream, and a value")
    norms = {x: c.norm(getattr(op, x), hidden) for x in ("key_norm", "query_norm", "conv_norm")}
    weights = {"taps": taps, "conv_weights": c.floats(op.conv_weights, taps * hidden)}
    return own(op, "layer", "streams", "dilation") | norms | weights
