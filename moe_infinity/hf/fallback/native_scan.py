"""Gated delta nets and Mamba-2 mixers, described for the C core or a GPU. The trial checks them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from moe_infinity.gpu.device import Gpu
from moe_infinity.hf.fallback.flat_cache import FlatCache
from moe_infinity.hf.fallback.probe import Mixer
from moe_infinity.kernels.native import NativeKernels
from moe_infinity.model.ops import Function, Op, Rule, Scan
from moe_infinity.model.spec import ModelSpec
from moe_infinity.runtime.executors import compile_spec
from moe_infinity.runtime.program import Inputs, Program, Runtime, Weights
from moe_infinity.runtime.projections import resident_weights

_COMMON_PARTS = {"conv1d", "norm", "out_proj", "A_log", "dt_bias"}
_LONGEST_RUN = 128  # channels


def _as_run_starts(channels: Tensor, *widths: int) -> Tensor:
    return channels[:: math.gcd(_LONGEST_RUN, *widths)].contiguous()


def _common(module: Any) -> dict[str, Any]:
    conv = module.conv1d
    return {
        "conv_weights": conv.weight[:, 0].T.contiguous(),
        "conv_bias": torch.zeros(conv.in_channels) if conv.bias is None else conv.bias.contiguous(),
        "step_bias": module.dt_bias.contiguous(),
        "rates": -module.A_log.exp(),
        "eps": module.norm.variance_epsilon,
    }


def _delta_net(module: Any, columns: list[Tensor]) -> dict[str, Any]:
    if len(columns) == 2:  # Qwen3-Next has the parts of each key head together
        ordered = module.fix_query_key_value_ordering(*(x[None, None] for x in columns))
        query, key, value, *rest = (x.flatten() for x in ordered)
        columns = [torch.cat([query, key, value]), *rest]
    (channels, gates, betas, steps), width = columns, module.head_v_dim
    return dict(
        rule=Rule.DELTA,
        heads=module.num_v_heads,
        groups=module.num_k_heads,
        key_width=module.head_k_dim,
        value_width=width,
        run_columns=_as_run_starts(channels, module.head_k_dim, width),
        gate_columns=gates[::width].contiguous(),
        step_columns=steps.contiguous(),
        beta_columns=betas.contiguous(),
        norm_weights=module.norm.weight.repeat(module.num_v_heads),
        norm_width=width,
        gating=Function[getattr(module.norm, "activation", "silu").upper()],
        **_common(module),
    )


def _mamba(module: Any, columns: list[Tensor]) -> dict[str, Any]:
    heads, width = module.num_heads, module.head_dim
    gates, channels, steps = columns[0].split([heads * width, module.conv_dim, heads])
    least, most = module.time_step_limit
    return dict(
        rule=Rule.MAMBA_2,
        heads=heads,
        groups=module.n_groups,
        key_width=module.ssm_state_size,
        value_width=width,
        run_columns=_as_run_starts(channels, len(channels)),
        gate_columns=gates[::width].contiguous(),
        step_columns=steps,
        skips=module.D.contiguous(),
        norm_weights=module.norm.weight.contiguous(),
        norm_width=getattr(module.norm, "group_size", heads * width),
        least_step=least,
        most_step=most,
        **_common(module),
    )


# By a mixer's own parts, its projections first: how to describe it, from their outputs' columns.
_KNOWN: dict[tuple[str, ...], Callable[[Any, list[Tensor]], dict[str, Any]]] = {
    ("in_proj_qkvz", "in_proj_ba"): _delta_net,
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"): _delta_net,
    ("in_proj", "D"): _mamba,
}


def _known_as(module: nn.Module) -> tuple[str, ...] | None:
    parts = {name.partition(".")[0] for name, _ in module.named_parameters()}
    return next((own for own in _KNOWN if parts == _COMMON_PARTS.union(own)), None)


def has_known_parts(module: nn.Module) -> bool:
    return _known_as(module) is not None


def scan_op(layer: int, path: str, fields: dict[str, Any], runtime: Runtime) -> Scan:
    """The fields that are tensors go into its weights."""
    ids = {name: f"{path}.{name}" for name, value in fields.items() if isinstance(value, Tensor)}
    device = runtime.gpu.device if runtime.gpu else "cpu"
    runtime.weights.update({key: fields[name].contiguous().to(device) for name, key in ids.items()})
    named: dict[str, Any] = fields | ids
    return Scan(layer, **named)


class NativeScan:
    """A mixer's `forward`, for a flat batch."""

    def __init__(self, module: Any, path: str, mixer: Mixer, gpu: Gpu | None) -> None:
        self._reference, self._module, self._path = module.forward, module, path
        self._layer, self.weights = mixer.states[0].layer, Weights()
        self._parts, self._kernels = (
            _known_as(module) or (),
            gpu.kernels if gpu else NativeKernels(),
        )
        self._runtime = Runtime(self._kernels, weights=self.weights, gpu=gpu)
        self.projections = [getattr(module, name) for name in self._parts if "proj" in name]
        unbiased = all(each.bias is None for each in self.projections)
        self._together = resident_weights(self.projections) if unbiased else None

    @functools.cached_property
    def _program(self) -> Program:
        widths = [each.out_features for each in self.projections]
        fields = _KNOWN[self._parts](self._module, list(torch.arange(sum(widths)).split(widths)))
        spec = ModelSpec(sum(widths), (scan_op(self._layer, self._path, fields, self._runtime),))
        return compile_spec(spec, self._runtime)

    @property
    def op(self) -> Op:
        """Its `weights` are there once this is asked for."""
        return self._program.spec.ops[0]

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        cache = kwargs.get("cache")
        if not isinstance(cache, FlatCache):
            return self._reference(hidden_states, *args, **kwargs)
        if self._together:
            projected = self._kernels.linear(hidden_states, self._together)
        else:
            projected = torch.cat([each(hidden_states) for each in self.projections], dim=-1)
        mixed = self._program.run(Inputs(cache.batch, projected[0]))[None]
        return self._module.out_proj.forward(mixed)
