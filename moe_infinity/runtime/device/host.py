"""What the host learns of a layer, and the experts that the CPU computes."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moe_infinity.cache.pager import Pager
from moe_infinity.cache.routes import RouteRecorder
from moe_infinity.gpu.tiers import TieredPager
from moe_infinity.kernels.experts import ExpertParts
from moe_infinity.kernels.native import best_kernels
from moe_infinity.model import ops
from moe_infinity.model.spec import ModelSpec
from moe_infinity.runtime.program import Inputs, Paged, Program, Runtime

Compiler = Callable[[ModelSpec, Runtime], Program]


@dataclasses.dataclass(frozen=True)
class Tokens:
    """A layer's input, on the host."""

    routes: NDArray[np.int64]  # [T, K]
    predicted: NDArray[np.int64] | None  # for the next layer
    weights: NDArray[np.float32]
    x: NDArray[np.float32]  # [T, H], or [T, 0] if they are too many for the CPU


class Packing:
    """`Tokens` on the device, as a row of 32-bit words for each, so that they move in one piece."""

    def __init__(
        self, routes: Tensor, predicted: Tensor | None, weights: Tensor, x: Tensor | None
    ) -> None:
        parts = [routes, predicted, weights, x]
        words = [each.contiguous().view(torch.int32) for each in parts if each is not None]
        sizes = (0 if each is None else each[0].nbytes // 4 for each in parts[:-1])
        self.words, self._ends = torch.cat(words, dim=1), list(itertools.accumulate(sizes))

    def views(self, words: NDArray[np.int32]) -> Tokens:
        routes, predicted, weights, x = np.split(words, self._ends, axis=1)
        ahead = predicted.view(np.int64) if predicted.size else None
        return Tokens(routes.view(np.int64), ahead, weights.view(np.float32), x.view(np.float32))


class HostExperts:
    def __init__(
        self, op: ops.Experts, parts: ExpertParts, tiers: TieredPager, compile_spec: Compiler
    ) -> None:
        self._op = dataclasses.replace(op, shared=None, next_router=None)
        self._parts, self._tiers, self._compile = parts, tiers, compile_spec

    @functools.cached_property
    def _program(self) -> Program:
        op, directory = self._op, self._tiers.directory
        hidden = directory.units[directory.keys[op.layer].start].shapes[0].inputs
        paged = Paged(Pager(directory, self._tiers.host), RouteRecorder(directory, op.count))
        runtime = Runtime(best_kernels(), paged, weights={op.parts: self._parts})
        return self._compile(ModelSpec(hidden, (ops.Route(op.layer), op)), runtime)

    def sum_of(self, keys: Sequence[int], tokens: Tokens) -> NDArray[np.float32]:
        """[T, H], of these experts, which the host has pinned."""
        is_own = np.zeros(len(self._tiers.directory) + 1, np.bool_)
        is_own[keys] = True
        wanted = is_own[self._tiers.keys_of(self._op.layer, tokens.routes)]
        given = tokens.x, np.where(wanted, tokens.routes, -1), tokens.weights
        x, routes, weights = map(torch.from_numpy, given)
        return self._program.run(Inputs(hidden=x, routes=routes, routing_weights=weights)).numpy()
