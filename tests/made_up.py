"""Programs and caches on made-up weights, with no checkpoint behind them."""

import contextlib
import time

from moe_infinity.cache.base import Supply
from moe_infinity.cache.directory import Directory, PagedLayer
from moe_infinity.cache.native import NativeCache
from moe_infinity.cache.pager import Pager
from moe_infinity.cache.routes import RouteRecorder
from moe_infinity.checkpoint.matrices import DiskMatrix
from moe_infinity.memory.arena import Arena
from moe_infinity.model.spec import ModelSpec
from moe_infinity.runtime.native import NativeProgram
from moe_infinity.runtime.program import Inputs, Paged, Runtime
from moe_infinity.storage.source import Layout, LoadUnit


@contextlib.contextmanager
def paged(*layers, slots, delays=None, prefetch=True):
    """Each layer is a list of experts' `WeightBuffer`s. `delays` has each key's seconds to load."""
    experts = [expert for layer in layers for expert in layer]

    def unit(expert):
        return LoadUnit("", tuple(DiskMatrix(placed.matrix, ()) for placed in expert.placed))

    def load(key, buffer):
        time.sleep(delays[key] if delays else 0)
        buffer.copy_(experts[key].buffer)

    directory = Directory([PagedLayer(tuple(map(unit, layer)), routed=True) for layer in layers])
    supply = Supply([Layout(len(x.buffer), x.placed) for x in experts], load)
    arena = Arena(len(experts) * max(len(x.buffer) for x in experts))
    with contextlib.closing(NativeCache(arena, directory, supply, False, prefetch)) as cache:
        cache.resize(slots)
        yield Paged(Pager(directory, cache), RouteRecorder(directory, len(layers[0])))


def run_ops(sequence, x, kernels, weights, paged=None, executor=NativeProgram, **inputs):
    program = executor(
        ModelSpec(x.shape[1], tuple(sequence)), Runtime(kernels, paged, weights=weights)
    )
    return program.run(Inputs(hidden=x, **inputs))
