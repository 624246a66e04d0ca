"""The binding to the C core. Calls release the GIL, and use as many threads as torch would.

This is where tensors become pointers, so shapes and types are checked here.
"""

import contextlib
import functools
import importlib.util
import itertools
import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moe_infinity.kernels.abi import ffi, pointer
from moe_infinity.kernels.decode import decode
from moe_infinity.kernels.encodings import INTEGER_ENCODINGS, STRIP
from moe_infinity.kernels.matrix import BufferMatrix, MatrixFormat, WeightBuffer
from moe_infinity.kernels.reference import Kernels

log = logging.getLogger(__name__)

_OMP_PAUSE_SOFT = 1


@functools.cache
def core() -> Any:
    """The functions and constants of csrc/moe.h."""
    spec = importlib.util.find_spec("moe_infinity.kernels._core")
    if spec is None or spec.origin is None:
        raise OSError("it was not built; install a C compiler and reinstall this package")
    return open_core(spec.origin)


def open_core(path: str) -> Any:
    library = ffi.dlopen(path, ffi.RTLD_NODELETE)  # its threads outlive the handle
    library.moe_use_isa(0)
    return library


@functools.cache
def available() -> bool:
    try:
        core()
    except OSError as error:
        log.warning("Using the slow torch kernels, as the C core cannot be loaded: %s", error)
        return False
    return True


def instruction_sets() -> list[str]:
    """Those that this CPU runs. The first is in use."""
    names = (core().moe_isa_name(index) for index in itertools.count())
    return [ffi.string(name).decode() for name in itertools.takewhile(bool, names)]


@contextlib.contextmanager
def _setting(function: str, value: bool) -> Iterator[None]:
    change = getattr(core(), function) if available() else bool
    before = change(value)
    try:
        yield
    finally:
        change(before)


def narrowing(allowed: bool) -> contextlib.AbstractContextManager[None]:
    """Inside, this thread's products may round their activations to bfloat16 or int8."""
    return _setting("moe_narrow", allowed)


def is_narrowing() -> bool:
    allowed = core().moe_narrow(False)
    core().moe_narrow(allowed)
    return bool(allowed)


def own_threads(taken: bool) -> contextlib.AbstractContextManager[None]:
    """Inside, torch computes on this thread alone, and the C core's own pool has the others. Unlike
    OpenMP's, it never waits for a thread that has no work."""
    return _setting("moe_take_threads", taken)


def release_threads() -> None:
    """End the calling thread's OpenMP workers, before another thread takes the computing over.

    With more workers than cores, even idle ones, libgomp sleeps at every barrier where it would
    have spun. That costs a fifth of a decode step.
    """
    if available() and (pause := getattr(core(), "omp_pause_resource_all", None)):
        pause(_OMP_PAUSE_SOFT)


# In a forked child, OpenMP would wait for ever for the workers that it had. torch's other pool
# would join its own at exit, and crash, unless setting the count has replaced it.
os.register_at_fork(
    before=release_threads, after_in_child=lambda: torch.set_num_threads(torch.get_num_threads())
)


def compute_alone() -> None:
    """From now on the calling thread, which is one of a pool, starts no team of its own."""
    torch.get_num_threads()  # or torch would set the thread's count at its first operation
    if available() and (limit := getattr(core(), "omp_set_num_threads", None)):
        limit(1)


def floats(x: Tensor) -> Tensor:
    return x if x.dtype is torch.float32 and x.is_contiguous() else x.float().contiguous()


def require(condition: bool, what: str) -> None:
    if not condition:
        raise ValueError(f"the kernels need {what}")


def allocated(status: int) -> None:
    if status:
        raise MemoryError("the C core could not allocate its scratch memory")


def rows_of(x: Tensor) -> Tensor:
    """As float32 whose last dimension is contiguous."""
    return x if x.dtype is torch.float32 and x.stride(-1) == 1 else floats(x)


class NativeKernels(Kernels):
    def __init__(self) -> None:
        self._core = core()
        self.name = f"C core ({instruction_sets()[0]})"

    def linear(self, x: Tensor, weights: WeightBuffer, bias: Tensor | None = None) -> Tensor:
        x = floats(x)
        *leading, inputs = x.shape
        require(inputs == weights.inputs, "as many inputs as the matrix has")
        if bias is not None:
            bias = floats(bias)
            require(bias.numel() == weights.outputs, "one bias per output")
        y = x.new_empty(*leading, weights.outputs)
        layer, tokens = ffi.new("linear *", weights.as_linear(bias)), x.numel() // inputs
        allocated(self._core.moe_linear(layer, pointer(x), tokens, pointer(y)))
        return y


def best_kernels() -> Kernels:
    return NativeKernels() if available() else Kernels()


def interleave(weights: WeightBuffer) -> WeightBuffer:
    """Lay its integer matrices out for the kernels, in place. It must not be used afterwards."""

    def laid_out(placed: BufferMatrix) -> Iterator[BufferMatrix]:
        m, spare = placed.matrix, placed.matrix.rows % STRIP
        can_split = len(m.part_sizes()) == 1 and m.rows > STRIP and not m.transposed
        if m.encoding not in INTEGER_ENCODINGS or placed.interleaved or (spare and not can_split):
            yield placed
        elif spare:
            for first, rows in ((0, m.rows - spare), (m.rows - spare, spare)):
                at = (placed.offsets[0] + first * m.row_bytes,)
                part = replace(m, rows=rows)
                yield from laid_out(
                    replace(placed, matrix=part, offsets=at, sizes=part.part_sizes())
                )
        else:
            described = WeightBuffer(weights.buffer, (placed,)).described
            core().moe_interleave(described, ffi.new("uint8_t[]", STRIP * m.row_bytes))
            yield replace(placed, interleaved=True)

    return WeightBuffer(weights.buffer, tuple(x for each in weights.placed for x in laid_out(each)))


class RowDecoder:
    """For rows of a table, wherever they lie. It has one part, or else one scale for all."""

    def __init__(self, table: MatrixFormat, *scale: Tensor) -> None:
        self._table, self._scale = replace(table, scale_rows=(1 << 31) - 1), scale
        sizes = table.row_bytes, *map(len, scale)
        offsets = 0, *(each.data_ptr() for each in scale)
        self.fields = BufferMatrix(replace(self._table, rows=1), offsets, sizes).describe(0)

    def __call__(self, data: Tensor) -> Tensor:
        """From a uint8 [n, bytes in a row] to float32 [n, cols]."""
        if not available():
            return decode(
                replace(self._table, rows=len(data), scale_rows=len(data)), [data, *self._scale]
            )
        require(data.is_contiguous() and data.shape[1] == self._table.row_bytes, "whole rows")
        rows = torch.empty(len(data), self._table.cols, dtype=torch.float32)
        core().moe_decode(ffi.new("matrix *", self.fields), pointer(data), len(data), pointer(rows))
        return rows


def pack(weights: Tensor, rows: int, cols: int) -> Tensor | None:
    """The packed form of a bfloat16 matrix's bytes, or None if it would be no smaller."""
    require(weights.is_contiguous() and weights.nbytes == 2 * rows * cols, "a bfloat16 matrix")
    out = torch.empty(weights.nbytes, dtype=torch.uint8)
    size = core().moe_pack(pointer(weights), rows, cols, pointer(out))
    return out[:size] if size else None
