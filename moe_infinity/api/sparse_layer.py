"""The fused layer alone, for people who write their own model."""

import contextlib
import os
import threading
from collections.abc import Mapping
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from moe_infinity.cache.directory import Directory, PagedLayer
from moe_infinity.cache.pager import Pager, host_cache
from moe_infinity.cache.routes import RouteRecorder
from moe_infinity.checkpoint.locate import Checkpoint, locate
from moe_infinity.checkpoint.matrices import CheckpointWeight
from moe_infinity.checkpoint.quantization import read_scheme
from moe_infinity.checkpoint.tensors import read_headers
from moe_infinity.checkpoint.weights import find_weights
from moe_infinity.config import Config
from moe_infinity.errors import CheckpointError, ConfigError, RequestError
from moe_infinity.kernels.experts import ExpertParts
from moe_infinity.kernels.native import best_kernels
from moe_infinity.memory.host import available_bytes
from moe_infinity.memory.process import Process
from moe_infinity.model import ops
from moe_infinity.model.spec import ModelSpec
from moe_infinity.runtime.executors import compile_spec
from moe_infinity.runtime.program import Inputs, Paged, Runtime
from moe_infinity.storage.source import CheckpointSource, LoadUnit, layout_in_place


class SparseMoELayer(nn.Module):
    """SwiGLU experts named `{prefix}.{expert}.{projection}.weight`, read on demand, on the CPU.

    Tokens go to their `topk` likeliest experts by softmax. With `n_expert_group`, they choose only
    within the `topk_group` groups whose best expert is likeliest. `renormalize` scales each
    token's weights to sum to one. `cache_size` (bytes, or text like "2GiB") bounds the experts in
    memory; without it, they stay once read, as far as the available memory allows.
    """

    def __init__(
        self,
        checkpoint: str | os.PathLike[str],
        prefix: str,
        *,
        n_experts: int,
        topk: int,
        renormalize: bool = True,
        n_expert_group: int | None = None,
        topk_group: int | None = None,
        gate_proj_name: str = "gate_proj",
        up_proj_name: str = "up_proj",
        down_proj_name: str = "down_proj",
        cache_size: int | str | None = None,
    ) -> None:
        super().__init__()
        _check_routing(n_experts, topk, n_expert_group, topk_group)
        self.n_experts, self.topk, self.renormalize = n_experts, topk, renormalize
        self.n_expert_group, self.topk_group = n_expert_group, topk_group
        found = locate(checkpoint)
        names = gate_proj_name, up_proj_name, down_proj_name
        size = Config.parse({"memory_limit": cache_size}).memory_limit or available_bytes() // 2
        with ExitStack() as resources:
            source = resources.enter_context(contextlib.closing(CheckpointSource(found)))
            with source.reading():
                units = _find_experts(found, prefix, n_experts, names)
            self.hidden_size = units[0].matrices[0].matrix.inputs
            if size < (one := max(layout_in_place(unit).size for unit in units)):
                raise ConfigError(f"cache_size is too small for one expert; {one} bytes would do")
            directory = Directory([PagedLayer(units, routed=True)])
            cache = host_cache(directory, source, size, prefetch=False)
            resources.enter_context(contextlib.closing(cache)).resize(n_experts)
            self._pager = Pager(directory, cache)
            paged = Paged(self._pager, RouteRecorder(directory, n_experts))
            experts = ops.Experts(0, prefix, n_experts, units[0].shapes[-1].inputs)
            self._program = compile_spec(
                ModelSpec(self.hidden_size, (ops.Route(0), experts)),
                Runtime(best_kernels(), paged, weights={prefix: ExpertParts()}),
            )
            self._lock, self._process = threading.Lock(), Process()
            self._finalizer = self._process.finalize(self, resources.pop_all().close)

    @staticmethod
    def is_supported(
        checkpoint: str | os.PathLike[str],
        prefix: str,
        *,
        n_experts: int = 1,
        gate_proj_name: str = "gate_proj",
        up_proj_name: str = "up_proj",
        down_proj_name: str = "down_proj",
    ) -> bool:
        """Whether these weights exist, in an encoding that the kernels read."""
        names = gate_proj_name, up_proj_name, down_proj_name
        try:
            _find_experts(locate(checkpoint), prefix, n_experts, names)
        except CheckpointError:
            return False
        return True

    @torch.no_grad()
    def forward(self, x: Tensor, *, gating_output: Tensor) -> Tensor:
        """[..., H], with the router's logits [..., E] -> [..., H]"""
        self._process.check()
        if x.shape[-1] != self.hidden_size or gating_output.shape[-1] != self.n_experts:
            raise RequestError(
                f"expected x of [..., {self.hidden_size}] and gating_output of "
                f"[..., {self.n_experts}]; got {list(x.shape)} and {list(gating_output.shape)}"
            )
        tokens = x.reshape(-1, self.hidden_size).float().cpu()
        weights, routes = self._route(gating_output.reshape(len(tokens), self.n_experts).cpu())
        with self._lock, self._pager.step(len(tokens), 1):
            y = self._program.run(Inputs(hidden=tokens, routes=routes, routing_weights=weights))
        return y.view(x.shape).to(x)

    def _route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        scores = logits.float().softmax(dim=-1)
        if self.n_expert_group and self.topk_group:
            grouped = scores.unflatten(1, (self.n_expert_group, -1))
            best = grouped.amax(dim=-1)
            kept = torch.zeros_like(best).scatter_(1, best.topk(self.topk_group).indices, 1)
            scores = (grouped * kept[..., None]).flatten(1)
        weights, routes = scores.topk(self.topk)
        return weights / weights.sum(-1, keepdim=True) if self.renormalize else weights, routes

    def close(self) -> None:
        """Free the cache, its threads and the files."""
        if self._process.is_current:
            with self._lock:
                self._finalizer()


def _check_routing(experts: int, topk: int, groups: int | None, kept: int | None) -> None:
    if (groups is None) != (kept is None):
        raise ConfigError("n_expert_group and topk_group go together")
    groups, kept = (1, 1) if groups is None or kept is None else (groups, kept)
    if not 0 < kept <= groups or experts % groups:
        raise ConfigError(f"cannot keep {kept} of {groups} equal groups of {experts} experts")
    if not 0 < topk <= experts // groups * kept:
        raise ConfigError(f"topk must be from 1 to {experts // groups * kept}; got {topk}")


def _find_experts(
    checkpoint: Checkpoint, prefix: str, count: int, projections: tuple[str, str, str]
) -> tuple[LoadUnit, ...]:
    weights = find_weights(read_headers(checkpoint.files), read_scheme(checkpoint.folder))
    units = tuple(_expert(weights, f"{prefix}.{e}", projections) for e in range(count))
    gate = units[0].matrices[0].matrix
    wide, narrow = (gate.outputs, gate.inputs), (gate.inputs, gate.outputs)
    for unit in units:
        if [(m.matrix.outputs, m.matrix.inputs) for m in unit.matrices] != [wide, wide, narrow]:
            raise CheckpointError(f"the projections of {unit.name} do not fit together")
    return units


def _expert(
    weights: Mapping[str, CheckpointWeight], stem: str, projections: tuple[str, str, str]
) -> LoadUnit:
    for name in projections:
        if f"{stem}.{name}.weight" not in weights:
            raise CheckpointError(f"the checkpoint has no tensor {stem}.{name}.weight")
        if f"{stem}.{name}.bias" in weights and weights[f"{stem}.{name}.bias"].read().any():
            raise CheckpointError(f"{stem}.{name} has a bias, which this layer does not apply")
    return LoadUnit(stem, tuple(weights[f"{stem}.{name}.weight"].matrix() for name in projections))
