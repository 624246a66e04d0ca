"""A recurrent mixer in torch, one token after another."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_infinity.kernels.experts import FUNCTIONS
from moe_infinity.model.ops import Rule, Scan
from moe_infinity.runtime.program import Weights
from moe_infinity.state.batch import Batch
from moe_infinity.state.kinds import CONV_STATE, SCAN_STATE


def run_scan(op: Scan, weights: Weights, x: Tensor, batch: Batch) -> Tensor:
    convs, states = (batch.memory.tensors[op.layer, name] for name in (CONV_STATE, SCAN_STATE))
    taps, starts, outputs = weights[op.conv_weights].T, weights[op.run_columns], []
    channels, (bounds, slots, begins, snapshots) = _runs(x, starts, len(taps)), batch.slots
    bias, rates = weights[op.step_bias].view(op.heads, -1), weights[op.rates][:, None]
    steps = _runs(x, weights[op.step_columns], bias.numel()).view(-1, *bias.shape) + bias
    if op.least_exponent:
        steps, rates = torch.sigmoid(-rates * steps), op.least_exponent
    else:
        steps = F.softplus(steps)
    for (first, end), slot, begin in zip(itertools.pairwise(bounds), slots, begins, strict=True):
        conv, state = convs[slot], states[slot]
        if not begin:
            conv.zero_(), state.zero_()
        if not begin or end > first + 1:  # as in transformers
            steps[first:end].clamp_(op.least_step, op.most_step)
        for t in range(first, end):
            conv.copy_(torch.cat([conv[:, 1:], channels[t, :, None]], dim=1))
            mixed = F.silu((conv * taps).sum(1) + weights[op.conv_bias])
            state *= (rates * steps[t]).exp()[..., None]
            if op.rule is not Rule.MAMBA_2:
                beta = x[t, weights[op.beta_columns or ""]].sigmoid()
                outputs.append(_delta(op, state, mixed, beta))
            else:
                outputs.append(_mamba(op, state, mixed, steps[t], weights[op.skips or ""]))
            if snapshots[t] >= 0:
                convs[snapshots[t]], states[snapshots[t]] = conv, state
    y = torch.stack(outputs).flatten(1)
    gates = FUNCTIONS[op.gating](_runs(x, weights[op.gate_columns], y.shape[1]))
    before, after = (gates, 1) if op.rule is Rule.MAMBA_2 else (1, gates)
    normed = F.rms_norm((y * before).unflatten(1, (-1, op.norm_width)), [op.norm_width], eps=op.eps)
    result: Tensor = normed.flatten(1) * weights[op.norm_weights] * after
    return result


def _runs(x: Tensor, starts: Tensor, total: int) -> Tensor:
    """Equal runs of its columns, side by side."""
    return x[:, (starts[:, None] + torch.arange(total // len(starts), device=x.device)).flatten()]


def _by_head(op: Scan, x: Tensor) -> Tensor:
    """[2 * groups * key_width] -> [2, heads, key_width]"""
    return x.view(2, op.groups, -1).repeat_interleave(op.heads // op.groups, dim=1)


def _delta(op: Scan, state: Tensor, mixed: Tensor, beta: Tensor) -> Tensor:
    """The state is [heads, key_width, value_width]."""
    both, values = mixed.tensor_split([2 * op.groups * op.key_width])
    both = _by_head(op, both)
    query, key = (both * (both.square().sum(-1, keepdim=True) + 1e-6).rsqrt())[..., None]
    change = (values.view(op.heads, -1) - (state * key).sum(1)) * beta[:, None]
    state += key * change[:, None]
    output: Tensor = (state * query).sum(1) * op.key_width**-0.5
    return output


def _mamba(op: Scan, state: Tensor, mixed: Tensor, step: Tensor, skips: Tensor) -> Tensor:
    """The state is [heads, value_width, key_width]."""
    values, both = mixed.tensor_split([op.heads * op.value_width])
    values, (b, c) = values.view(op.heads, -1), _by_head(op, both)[:, :, None]
    state += (step * values)[..., None] * b
    output: Tensor = (state * c).sum(-1) + skips[:, None] * values
    return output
