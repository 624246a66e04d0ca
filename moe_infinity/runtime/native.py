"""The native executor: a step is one call into the C core."""

import functools
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from moe_infinity.cache.native import NativeCache
from moe_infinity.errors import RequestError
from moe_infinity.kernels.abi import Structs, ffi, pointer
from moe_infinity.kernels.native import core, floats, require
from moe_infinity.memory.footprint import UNLIMITED, Extent
from moe_infinity.memory.units import round_up
from moe_infinity.model import ops
from moe_infinity.model.spec import ModelSpec
from moe_infinity.runtime.check_state import pools_used
from moe_infinity.runtime.encode import Encoder
from moe_infinity.runtime.ngrams import ngram_rows
from moe_infinity.runtime.program import Inputs, Runtime
from moe_infinity.state.batch import Batch
from moe_infinity.state.memory import StateMemory

_CONTEXT_STEP = 256  # tokens; contexts are rounded up to it, so that a plan serves many steps
_KEPT_SCRATCH = 4_000_000  # bytes that a thread keeps, so that decoding touches no fresh page
_LIST_BYTES = 512  # of a token in Python's lists, and in the metadata that is made of them
_this_thread = threading.local()


class StepSize(NamedTuple):
    """The C core's `step_size`."""

    tokens: int
    sequences: int
    context: int = 0
    prefill_context: int = 0
    top_k: int = 0

    @classmethod
    def of(cls, extents: Sequence[tuple[int, int]]) -> Self:
        """From each sequence's new tokens, and its length with them."""
        tokens = context = prefill_context = 0
        for count, end in extents:
            tokens, context = tokens + count, max(context, end)
            prefill_context = max(prefill_context, end * (count > 1))
        contexts = round_up(context, _CONTEXT_STEP), round_up(prefill_context, _CONTEXT_STEP)
        return cls(tokens, len(extents), *contexts)


def _scratch(size: int) -> Any:
    if size > _KEPT_SCRATCH:
        return ffi.from_buffer("uint8_t[]", np.empty(size, np.uint8))
    if not hasattr(_this_thread, "scratch"):
        _this_thread.scratch = ffi.from_buffer("uint8_t[]", np.empty(_KEPT_SCRATCH, np.uint8))
    return _this_thread.scratch


class NativeProgram:
    executor = "native"

    def __init__(self, spec: ModelSpec, runtime: Runtime) -> None:
        self.spec, self._runtime, self._encoder = spec, runtime, Encoder(spec, runtime)
        self._program, self._width = self._encoder.program, spec.widths()[-1]
        self._kinds, first = {type(op) for op in spec.ops}, spec.ops[0]
        self._table = runtime.weights[first.table] if isinstance(first, ops.Embed) else None
        routers = (op.router for op in spec.ops if isinstance(op, ops.Route))
        self._needs_tokens = any(router and router.table for router in routers)
        self._pager = runtime.paged.pager if runtime.paged else None
        self._cache = self._pager and self._pager.cache
        self._pools = weakref.WeakKeyDictionary[StateMemory, set[int]]()  # once it is checked
        self.plan = functools.lru_cache(256)(functools.partial(core().moe_plan, self._program))

    def step_bytes(self, extents: Sequence[Extent]) -> int:
        """All that a step takes, but for its result."""
        size, rows = StepSize.of(extents), self._table.row_bytes if self._table else 0
        each = sum(len(x.sizes) * (8 * x.width + _LIST_BYTES) for x in self._encoder.ngrams)
        each += 4 * self.spec.hidden + 2 * rows + 3 * 8 * self._program.trace_width + _LIST_BYTES
        return int(self.plan(size) + size.tokens * each) if extents else 0

    def run(self, inputs: Inputs) -> Tensor:
        structs, batch = Structs(), inputs.batch
        step = ffi.new("step *")
        if batch is None:
            assert inputs.hidden is not None
            require(not self._needs_tokens, "tokens to route by")
            top_k = 0 if inputs.routes is None else inputs.routes.shape[1]
            size = StepSize(len(inputs.hidden), 1, top_k=top_k)
        else:
            size = StepSize.of([(len(x.tokens), x.end) for x in batch.segments])
            self._describe_batch(step, batch, structs)
        residual = self._residual(step, inputs, size.tokens, structs)
        rows = self._select(step, inputs.wanted, size.tokens, structs)
        if inputs.routes is not None:
            self._give_routes(step, inputs, size.tokens, structs)
        is_output = self._program.output_op >= 0
        output = (
            torch.empty(rows, self._width, dtype=torch.float32) if is_output else residual[:rows]
        )
        trace, scratch = (
            np.empty((size.tokens, self._program.trace_width), np.int64),
            self.plan(size),
        )
        step.size, step.residual, step.output = size, pointer(residual), pointer(output)
        step.trace = ffi.from_buffer("int64_t[]", trace)
        step.scratch, step.scratch_bytes = (_kept := _scratch(scratch)), scratch
        if isinstance(self._cache, NativeCache):
            step.weights = self._cache.described
        self._finish(step)
        if trace.size and self._runtime.paged:
            self._runtime.paged.recorder.note_places(trace)
        return output

    def _finish(self, step: Any) -> None:
        """While the core pauses, Python's signal handlers and the pager's watcher get a turn."""
        c, status = core(), None
        while status != c.DONE:
            if self._pager and self._pager.watcher and isinstance(self._cache, NativeCache):
                self._pager.reach(self._cache.reached)
            status = c.moe_run(self._program, step)
            if status == c.LOAD_FAILED:
                assert isinstance(self._cache, NativeCache)
                raise self._cache.failure(step.failed_key)
            if status == c.NEEDS_ALL_REDUCE:
                value = ffi.buffer(step.value, 4 * step.rows * step.width)
                self._runtime.ranks.add_up(torch.frombuffer(value, dtype=torch.float32))

    def _residual(self, step: Any, inputs: Inputs, tokens: int, structs: Structs) -> Tensor:
        if self._table is not None:
            assert inputs.batch is not None
            step.embedding_rows = structs.pointer(self._table.read_rows(inputs.batch.tokens))
            return torch.empty(tokens, self.spec.hidden, dtype=torch.float32)
        assert inputs.hidden is not None
        require(inputs.hidden.shape == (tokens, self.spec.hidden), "a row of input for each token")
        hidden = floats(inputs.hidden)
        return hidden.clone() if self._kinds & {ops.Add, ops.SelectRows} else hidden

    def _select(self, step: Any, wanted: Sequence[int], tokens: int, structs: Structs) -> int:
        """Returns the number of rows in the result."""
        if ops.SelectRows not in self._kinds:
            return tokens
        is_in_order = all(a < b for a, b in zip([-1, *wanted], [*wanted, tokens], strict=True))
        require(is_in_order, "wanted tokens in the order of the batch")
        step.wanted, step.wanted_count = structs.new("int64_t[]", list(wanted)), len(wanted)
        return len(wanted)

    def _give_routes(self, step: Any, inputs: Inputs, tokens: int, structs: Structs) -> None:
        routes, weights, route = inputs.routes, inputs.routing_weights, self.spec.ops[0]
        assert routes is not None and weights is not None and isinstance(route, ops.Route)
        require(routes.shape == weights.shape and len(routes) == tokens, "each token's routes")
        step.routes = structs.pointer(routes := routes.long().contiguous())
        step.routing_weights = structs.pointer(floats(weights))
        if self._runtime.paged:
            self._runtime.paged.recorder.note(route.layer, routes.numpy())

    def _describe_batch(self, step: Any, batch: Batch, structs: Structs) -> None:
        memory, weights = batch.memory, self._runtime.weights
        if memory not in self._pools:
            self._pools[memory] = pools_used(self.spec, weights, memory.layout)
        step.states = memory.described
        step.positions = structs.new("int64_t[]", batch.positions)
        if (limit := self._encoder.table_rows) < UNLIMITED:
            if outside := [token for token in batch.tokens if not 0 <= token < limit]:
                raise RequestError(f"token id {outside[0]} is outside the vocabulary of {limit}")
            step.tokens = structs.new("int64_t[]", batch.tokens)
        if ngrams := self._encoder.ngrams:
            rows = (weights[op.table].read_rows(ngram_rows(op, batch)) for op in ngrams)
            step.ngram_rows = structs.new("uint8_t *[]", [*map(structs.pointer, rows)])
        step.attention = structs.new("attention_metadata[]", len(memory.layout.pools))
        for pool in self._pools[memory]:
            if memory.layout.pools[pool].paging.in_place:
                step.scan = [structs.new("int64_t[]", each) for each in batch.slots]
                continue
            tables, *rest = batch.seen(pool)
            lists = [page for table in tables for page in table], *rest, batch.place_list(pool)
            step.attention[pool] = *(structs.new("int64_t[]", x) for x in lists), len(tables[0])
