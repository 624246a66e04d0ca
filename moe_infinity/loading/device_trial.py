"""A GPU is trusted only once it has given the CPU's numbers, in each kernel that a model uses."""

import contextlib
import dataclasses
import logging
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from moe_infinity.distributed.ranks import Ranks
from moe_infinity.errors import MemoryLimitError, MoEError
from moe_infinity.gpu.device import DeviceError, Gpu
from moe_infinity.gpu.recording import OnHost, Recording, at_once
from moe_infinity.gpu.tiers import TieredPager
from moe_infinity.hf.fallback.trial import noise
from moe_infinity.hf.rounding import TOLERANCE, alike
from moe_infinity.kernels.matrix import BufferMatrix, WeightBuffer
from moe_infinity.kernels.native import best_kernels, is_narrowing, narrowing
from moe_infinity.loading.plan import Plan
from moe_infinity.loading.resident import load_resident
from moe_infinity.runtime.attention import Scoring, attend
from moe_infinity.state.batch import Batch, Segment
from moe_infinity.state.kinds import FullAttention, Latent
from moe_infinity.state.layout import StateLayout
from moe_infinity.state.memory import StateMemory
from moe_infinity.state.table import PageTable
from moe_infinity.storage.source import Source

log = logging.getLogger(__name__)

_CPU = torch.device("cpu")
_TOKENS = 1, 35, 70  # each takes another kernel
_ROUNDED = 2e-2  # of the largest value, where activations are narrowed
_STEPS = [(0, 70), (0, 4)], [(70, 71), (4, 5)]  # two sequences' prompts, and their next tokens


@contextlib.contextmanager
def on_every_rank(ranks: Ranks) -> Iterator[None]:
    """If a GPU fails inside this on any rank, all of them raise the same DeviceError."""
    failure = None
    try:
        yield
    except (DeviceError, MemoryLimitError) as error:
        failure = str(error)
    except MoEError:
        raise
    except Exception as error:  # CUDA and the compiler raise many kinds
        log.debug("The GPU failed", exc_info=True)
        failure = f"the GPU failed with {type(error).__name__}: {error!s:.300}"
    for rank, reason in enumerate(ranks.gather(failure)):
        if reason is not None:
            raise DeviceError(reason if ranks.size == 1 else f"on rank {rank}, {reason}")


def try_device(
    gpu: Gpu, plan: Plan, resident: Sequence[WeightBuffer], source: Source, pager: TieredPager
) -> None:
    """`resident` has the plan's dense weights, on the device. Of weights that are alike, the last
    are tried, as their offsets are the largest."""
    dense = zip(resident, plan.resident, strict=True)
    for weights, layer in {_kind(w.placed): (w, layer) for w, layer in dense}.values():
        (last_piece,) = load_resident([layer.units[-1:]], source, _CPU)
        _try_product(gpu, weights, last_piece, layer.path)
    _try_paged(gpu, pager)
    _try_attention(gpu, plan)
    pager.reset_counts()


def try_recording(gpu: Gpu) -> None:
    """Two graphs, and between them the host, which they reach through pinned memory."""
    x, y = torch.zeros(2, 8, device=gpu.device)
    mailbox = gpu.pinned(8, dtype=torch.float32)

    def double() -> None:
        gpu.synchronize()
        mailbox.mul_(2)

    def step(on_host: OnHost) -> None:
        gpu.kernels.move(x + 1, mailbox)
        on_host(double)
        gpu.kernels.move(mailbox, y)

    step(at_once)
    recording = Recording(gpu, step)
    x.copy_(noise(8))
    recording.replay()
    _compare(y, 2 * noise(8) + 2, "a CUDA graph, which enforce_eager avoids", is_rounded=False)


def _kind(placed: Sequence[BufferMatrix]) -> Hashable:
    """All that a program is compiled for."""
    return tuple((x.matrix, tuple(at % 4 == 0 for at in x.offsets)) for x in placed)


def _try_paged(gpu: Gpu, pager: TieredPager) -> None:
    """These come by the copies that every expert will."""
    directory = pager.directory
    for key in {_kind(x.placed): key for key, x in enumerate(pager.cache.layouts)}.values():
        with pager.host.fetch([key], counted=False) as read:
            original = next(read)[key]
            with pager.fetch([key]) as copied:
                weights = next(copied)[key]
                is_expert = directory.layer_of[key] in directory.trace_rows
                parts = (x.halves if is_expert else [x] for x in (weights, original))
                for on_device, on_host in zip(*parts, strict=True):
                    _try_product(gpu, on_device, on_host, directory.units[key].name)
    pager.cache.finish_copies()


def _try_product(gpu: Gpu, weights: WeightBuffer, on_host: WeightBuffer, name: str) -> None:
    """`on_host` may have only the last outputs."""
    for tokens in _TOKENS:
        x = noise(tokens, weights.inputs)
        found = gpu.kernels.linear(x.to(gpu.device), weights)[:, -on_host.outputs :]
        with narrowing(False):
            expected = best_kernels().linear(x, on_host)
        what = f"{name} ({on_host.placed[0].matrix.encoding.name}) for {tokens} tokens"
        _compare(found, expected, what, is_rounded=tokens > 1)


def _try_attention(gpu: Gpu, plan: Plan) -> None:
    layout = plan.footprints.flat.state
    states = layout.states if plan.footprints.backends and isinstance(layout, StateLayout) else ()
    types = {torch.float32, plan.kv_type}
    types |= {torch.bfloat16} if plan.kv_type is torch.float16 else set()
    kinds = {
        dataclasses.replace(state, layer=0, dtype=dtype)
        for state in states
        if isinstance(state, FullAttention) and not isinstance(state, Latent)
        for dtype in types
    }
    for state in kinds:
        heads = state.keys[0] * max(1, plan.shapes.heads // state.keys[0])
        each = zip(_attention(state, heads, gpu), _attention(state, heads, None), strict=True)
        for found, expected in each:
            _compare(found, expected, f"attention in {state.dtype} for {found.shape[1]} tokens")


def _attention(state: FullAttention, heads: int, gpu: Gpu | None) -> Iterator[Tensor]:
    layout, draws = StateLayout([state]), torch.Generator().manual_seed(0)
    table = PageTable(layout.pools)
    sequences = [table.new() for _ in _STEPS[-1]]
    for sequence, (_, end) in zip(sequences, _STEPS[-1], strict=True):
        table.extend(sequence, end)
    memory = StateMemory(layout, table.tops, gpu)

    def draw(*shape: int) -> Any:
        return torch.randn(shape, generator=draws).to(memory.device)

    for step in _STEPS:
        spans = zip(step, sequences, strict=True)
        batch = Batch([Segment([0] * (b - a), a, x.spans) for (a, b), x in spans], memory)
        tokens, width = batch.bounds[-1], state.keys[1]
        batch.store(
            0, *(draw(1, count, tokens, size) for count, size in (state.keys, state.values))
        )
        for sinks in (None, draw(heads)):
            yield attend(batch, 0, draw(1, heads, tokens, width), Scoring(width**-0.5, sinks))


def _compare(found: Tensor, expected: Tensor, what: str, is_rounded: bool = True) -> None:
    if not alike(found.cpu(), expected, _ROUNDED if is_rounded and is_narrowing() else TOLERANCE):
        raise DeviceError(f"the GPU's result differs from the CPU's in {what}")
