"""The ops on a residual of several streams, in torch."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_infinity.model import ops
from moe_infinity.runtime.torch_step import TorchStep
from moe_infinity.state.kinds import NGRAM_CONV


def run_hyper_connection(op: ops.HyperConnection, step: TorchStep) -> Tensor:
    x, n = step.residual, op.streams
    streams = x.view(len(x), n, -1)
    if op.weight is None:
        return streams.mean(dim=1)
    weight, scales, bias = (step.weights[each or ""] for each in (op.weight, op.scales, op.bias))
    logits: Tensor = F.linear(F.rms_norm(x, x.shape[1:], eps=op.norm_eps), weight) * scales + bias
    if len(weight) > n:
        matrix = logits[:, 2 * n :].unflatten(1, (n, n)).softmax(dim=2) + op.eps
        for dim in [1, *[2, 1] * (op.iterations - 1)]:
            matrix /= matrix.sum(dim, keepdim=True) + op.eps
        step.shares = torch.cat([2 * logits[:, n : 2 * n].sigmoid(), matrix.flatten(1)], dim=1)
    return ((logits[:, :n, None].sigmoid() + op.eps) * streams).sum(dim=1)


def _norm_each(norm: ops.Norm, x: Tensor, streams: int, step: TorchStep) -> Tensor:
    """[T, streams, H]"""
    x = x.unflatten(1, (streams, -1))
    normed: Tensor = F.rms_norm(x, x.shape[2:], eps=norm.eps) * step.weights[norm.weight].view(
        x.shape[1:]
    )
    return normed


def run_gated_residual(op: ops.GatedResidual, step: TorchStep) -> Tensor:
    normed = _norm_each(op.norm, step.residual, op.streams, step)
    low = step.linear(op.down, normed.flatten(1)) / op.streams
    step.shares = 2 * low[:, op.rank :].sigmoid()
    gates = step.linear(op.up, F.silu(low[:, : op.rank])).sigmoid()
    return (gates.view_as(normed) * normed).mean(dim=1)


def add_to_streams(x: Tensor, step: TorchStep) -> Tensor:
    assert step.shares is not None
    streams = step.residual.unflatten(1, (-1, x.shape[1]))
    shares, matrix = step.shares.tensor_split([streams.shape[1]], dim=1)
    if matrix.numel():
        streams = matrix.unflatten(1, (streams.shape[1], -1)).mT @ streams
    return torch.addcmul(streams, shares[..., None], x[:, None]).flatten(1)


def gate_ngrams(op: ops.GateNgrams, x: Tensor, step: TorchStep) -> Tensor:
    batch, (keys, values) = step.batch, x.tensor_split([step.residual.shape[1]], dim=1)
    keys = _norm_each(op.key_norm, keys, op.streams, step)
    queries = _norm_each(op.query_norm, step.residual, op.streams, step)
    scores = (keys * queries).sum(dim=2, keepdim=True) / values.shape[1] ** 0.5
    y: Tensor = (
        (scores.abs().clamp_min(1e-6).sqrt() * scores.sign()).sigmoid() * values[:, None]
    ).flatten(1)
    normed, taps = (
        _norm_each(op.conv_norm, y, op.streams, step).flatten(1),
        step.weights[op.conv_weights],
    )
    for segment, (first, end) in zip(batch.segments, itertools.pairwise(batch.bounds), strict=True):
        inputs = batch.continued(segment, op.layer, NGRAM_CONV, normed[first:end].T)
        convolved = F.conv1d(inputs, taps.T[:, None], dilation=op.dilation, groups=len(inputs))
        y[first:end] += F.silu(convolved).T
    return y
