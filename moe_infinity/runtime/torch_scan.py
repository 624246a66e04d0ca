"""A recurrent mixer in torch. On the CPU it takes one token after another."""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_infinity.kernels.experts import FUNCTIONS
from moe_infinity.model.ops import Rule, Scan
from moe_infinity.runtime.program import Weights
from moe_infinity.state.batch import Batch
from moe_infinity.state.kinds import CONV_STATE, SCAN_STATE


def run_scan(op: Scan, weights: Weights, x: Tensor, batch: Batch) -> Tensor:
    channels = _runs(x, weights[op.run_columns], len(weights[op.conv_bias]))
    bias, rates = weights[op.step_bias].view(op.heads, -1), weights[op.rates][:, None]
    steps = _runs(x, weights[op.step_columns], bias.numel()).view(-1, *bias.shape) + bias
    if op.least_exponent:
        steps, rates = torch.sigmoid(-rates * steps), op.least_exponent
    else:
        steps = F.softplus(steps)
    if op.least_step or op.most_step < math.inf:  # as in transformers, decoding has no limits
        steps = steps.clamp(op.least_step, op.most_step).where(_in_prompt(op, batch), steps)
    is_mamba = op.rule is Rule.MAMBA_2
    gains = (
        steps[..., 0] if is_mamba else x.index_select(1, weights[op.beta_columns or ""]).sigmoid()
    )
    run = _on_gpu if batch.memory.gpu else _on_host
    mixed, y = run(op, weights, channels, (rates * steps).exp(), gains, batch)
    if op.skips:
        y += weights[op.skips][:, None] * mixed[:, : op.heads * op.value_width].view_as(y)
    gates = FUNCTIONS[op.gating](_runs(x, weights[op.gate_columns], op.heads * op.value_width))
    y = y.flatten(1) * gates if is_mamba else y.flatten(1)
    normed = F.rms_norm(y.unflatten(1, (-1, op.norm_width)), [op.norm_width], eps=op.eps)
    result: Tensor = normed.flatten(1) * weights[op.norm_weights]
    return result if is_mamba else result * gates


def _in_prompt(op: Scan, batch: Batch) -> Tensor:
    """[T, 1, 1]"""
    if batch.memory.gpu:
        return batch.uploaded.slots[batch.pool(op.layer, SCAN_STATE)].in_prompt.view(-1, 1, 1) > 0
    each = ([len(s.tokens) > 1 or not s.begin] * len(s.tokens) for s in batch.segments)
    return torch.tensor([*itertools.chain(*each)]).view(-1, 1, 1)


def _on_gpu(
    op: Scan, weights: Weights, x: Tensor, decays: Tensor, gains: Tensor, batch: Batch
) -> tuple[Tensor, Tensor]:
    assert batch.memory.gpu
    kernels, slots = (
        batch.memory.gpu.kernels,
        batch.uploaded.slots[batch.pool(op.layer, SCAN_STATE)],
    )
    conv, state = (batch.memory.line_of(op.layer, name) for name in (CONV_STATE, SCAN_STATE))
    mixed = kernels.convolve(x, weights[op.conv_weights], weights[op.conv_bias], conv, slots)
    return mixed, kernels.scan(op, mixed, decays, gains, state, slots)


def _on_host(
    op: Scan, weights: Weights, x: Tensor, decays: Tensor, gains: Tensor, batch: Batch
) -> tuple[Tensor, Tensor]:
    """The convolution's result, and the scan's."""
    convs, states = (batch.memory.tensors[op.layer, name] for name in (CONV_STATE, SCAN_STATE))
    (bounds, slots, begins, snapshots), mixed, outputs = batch.slots, [], []
    for (first, end), slot, begin in zip(itertools.pairwise(bounds), slots, begins, strict=True):
        conv, state = convs[slot], states[slot]
        if not begin:
            conv.zero_(), state.zero_()
        for t in range(first, end):
            mixed.append(
                convolve_token(conv, x[t], weights[op.conv_weights], weights[op.conv_bias])
            )
            outputs.append(scan_token(op, state, mixed[-1], decays[t], gains[t]))
            if snapshots[t] >= 0:
                convs[snapshots[t]], states[snapshots[t]] = conv, state
    return torch.stack(mixed), torch.stack(outputs)


def convolve_token(state: Tensor, x: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
    """The state is [channels, taps]."""
    state.copy_(torch.cat([state[:, 1:], x[:, None]], dim=1))
    return F.silu((state * weights.T).sum(1) + bias)


def scan_token(op: Scan, state: Tensor, mixed: Tensor, decays: Tensor, gains: Tensor) -> Tensor:
    state *= decays[..., None]
    return (_mamba if op.rule is Rule.MAMBA_2 else _delta)(op, state, mixed, gains)


def _runs(x: Tensor, starts: Tensor, total: int) -> Tensor:
    """Equal runs of its columns, side by side."""
    if total > len(starts):
        starts = (starts[:, None] + torch.arange(total // len(starts), device=x.device)).flatten()
    return x.index_select(1, starts)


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


def _mamba(op: Scan, state: Tensor, mixed: Tensor, step: Tensor) -> Tensor:
    """The state is [heads, value_width, key_width]."""
    values, both = mixed.tensor_split([op.heads * op.value_width])
    values, (b, c) = values.view(op.heads, -1), _by_head(op, both)[:, :, None]
    state += (step[:, None] * values)[..., None] * b
    output: Tensor = (state * c).sum(-1)
    return output
