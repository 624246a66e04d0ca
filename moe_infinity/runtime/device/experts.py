"""What decode.py and prefill.py share of a layer's experts. A visit is a token on its way through
one. The host waits for the device once in a layer, to read the routes."""

import functools
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from moe_infinity.gpu.split import MOST_FOR_HOST
from moe_infinity.gpu.tiers import TieredPager
from moe_infinity.kernels.device.tables import MatrixTable, View
from moe_infinity.kernels.experts import ExpertParts
from moe_infinity.model import ops
from moe_infinity.runtime.device.host import Compiler, HostExperts, Packing, Tokens
from moe_infinity.runtime.program import Runtime
from moe_infinity.runtime.torch_experts import Routing, predict
from moe_infinity.runtime.torch_step import TorchStep


class DeviceExperts:
    def __init__(self, op: ops.Experts, runtime: Runtime, for_host: Compiler) -> None:
        assert runtime.paged and isinstance(runtime.paged.pager, TieredPager)
        self.op, self._runtime, self._recorder = op, runtime, runtime.paged.recorder
        self.tiers, self.gpu = runtime.paged.pager, runtime.paged.pager.gpu
        self.parts: ExpertParts = runtime.weights[op.parts]
        self.keys = self.tiers.directory.keys[op.layer]
        self._host = HostExperts(op, self.parts.on_host or self.parts, self.tiers, for_host)

    @functools.cached_property
    def _tables(self) -> list[MatrixTable]:
        """Of the matrices before the activation, and of the one after it."""
        experts = [[*map(View, self.tiers.cache.layouts[key].placed)] for key in self.keys]
        halves = slice(-1), slice(-1, None)
        return [MatrixTable([x[half] for x in experts], self.gpu.device) for half in halves]

    def pack(self, x: Tensor, routing: Routing, step: TorchStep) -> Packing:
        predicted, routes = None, routing.routes
        if self.tiers.predicts:
            predicted = predict(self.op, self._runtime, x, *step.for_router(self.op.next_router))
        weights = routing.weights[:, : routes.shape[1]].float()
        return Packing(routes, predicted, weights, x if len(x) <= MOST_FOR_HOST else None)

    def sort_out(
        self, tokens: Tokens, rows: Mapping[int, int], is_noted: bool, most_ahead: int | None
    ) -> tuple[list[int], list[int]]:
        """Of the experts, each with its number of rows: those on the device, and those to bring
        there. The CPU gets the rest. Later, up to so many are copied ahead."""
        tiers, op = self.tiers, self.op
        tiers.observe(op.layer, tokens.routes)
        if not is_noted:
            self._recorder.note(op.layer, tokens.routes)
        present, absent = tiers.hold(key for key in rows if key in self.keys)
        if absent and tokens.x.size:
            absent = tiers.split({key: rows[key] for key in absent})
        predicted = None if tokens.predicted is None else tokens.predicted.copy()
        ahead = op.next_layer, predicted, tuple(tiers.for_host), most_ahead
        tiers.later = functools.partial(tiers.prefetch, *ahead)
        return present, absent

    def compute_on_host(self, tokens: Tokens, total: NDArray[np.float32]) -> None:
        """Add what is the CPU's to compute, if it has not yet."""
        if keys := self.tiers.for_host:
            total += self._host.sum_of(keys, tokens)
            self.tiers.release_host()

    def compute(
        self, rows: Tensor, experts: Tensor, jobs: Tensor, tokens: int, repeats: int = 1
    ) -> Tensor:
        """The jobs' results, as `multiply` gives them. `experts` has each one's number."""
        multiply, base = self.gpu.kernels.multiply, self.tiers.cache.base
        up, down = self._tables
        inner = multiply(rows, up, base, jobs, tokens, repeats)
        return self.parts.after_up(inner, lambda x: multiply(x, down, base, jobs, tokens), experts)

    def mix(self, results: Tensor, routing: Routing, done: Tensor, rest: Tensor | None) -> Tensor:
        weights = None if self.parts.weighs_input else routing.weights
        return self.gpu.kernels.mix(results.view(*routing.routes.shape, -1), weights, done, rest)
