"""The binding to the C core. Calls release the GIL, and use as many threads as torch would.

This is where tensors become pointers, so shapes and types are checked here.
"""

import contextlib
import functools
import importlib.util
import itertools
import logging
import os
from array import array
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from moe_infinity.kernels.abi import Core
from moe_infinity.kernels.decode import decode
from moe_infinity.kernels.experts import SHARED, ExpertSpec, SharedExpert
from moe_infinity.kernels.matrix import BufferMatrix, MatrixFormat, WeightBuffer
from moe_infinity.kernels.reference import Kernels, mix
from moe_infinity.kernels.router import Router

log = logging.getLogger(__name__)

_OMP_PAUSE_SOFT = 1


@functools.cache
def core() -> Core:
    spec = importlib.util.find_spec("moe_infinity.kernels._core")
    if spec is None or spec.origin is None:
        raise OSError("it was not built; install a C compiler and reinstall this package")
    return Core(spec.origin)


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
    names = (core().isa_name(index=index) for index in itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]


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
    return _setting("narrow", allowed)


def own_threads(taken: bool) -> contextlib.AbstractContextManager[None]:
    """Inside, torch computes on this thread alone, and the C core's own pool has the others. Unlike
    OpenMP's, it never waits for a thread that has no work."""
    return _setting("take_threads", taken)


def release_threads() -> None:
    """End the calling thread's OpenMP workers, before another thread takes the computing over.

    With more workers than cores, even idle ones, libgomp sleeps at every barrier where it would
    have spun. That costs a fifth of a decode step.
    """
    if available() and (pause := getattr(core().library, "omp_pause_resource_all", None)):
        pause(_OMP_PAUSE_SOFT)


# In a forked child, OpenMP would wait for ever for the workers that it had. torch's other pool
# would join its own at exit, and crash, unless setting the count has replaced it.
os.register_at_fork(
    before=release_threads, after_in_child=lambda: torch.set_num_threads(torch.get_num_threads())
)


def compute_alone() -> None:
    """From now on the calling thread, which is one of a pool, starts no team of its own."""
    torch.get_num_threads()  # or torch would set the thread's count at its first operation
    if available() and (limit := getattr(core().library, "omp_set_num_threads", None)):
        limit(1)


def floats(x: Tensor) -> Tensor:
    return x if x.dtype is torch.float32 and x.is_contiguous() else x.float().contiguous()


def address(x: Tensor | None) -> int | None:
    return None if x is None else x.data_ptr()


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
        status = self._core.linear(
            layer=weights.unbiased if bias is None else bytes(weights.as_linear(bias)),
            x=x.data_ptr(),
            stride=inputs,
            tokens=x.numel() // inputs,
            y=y.data_ptr(),
        )
        allocated(status)
        return y

    def experts(
        self,
        spec: ExpertSpec,
        x: Tensor,
        routes: Tensor,
        ready: Mapping[int, WeightBuffer],
        outputs: Tensor,
        shares: Tensor | None = None,
        shared: SharedExpert | None = None,
    ) -> Tensor | None:
        if not spec.is_described:
            return super().experts(spec, x, routes, ready, outputs, shares, shared)
        x, routes = floats(x), routes.long().contiguous()
        (tokens, top_k), (_, columns, hidden) = routes.shape, outputs.shape
        up = shared.up if shared else next(iter(ready.values()))
        require(x.shape == (tokens, hidden) and hidden == up.inputs, "a row of x for each route")
        require(len(outputs) == tokens and columns >= top_k + bool(shared), "outputs of [T, K, H]")
        require(floats(outputs) is outputs, "contiguous float32 outputs")
        mixed = None
        if shares is not None:
            require(shares.shape == (tokens, columns), "one share per output")
            shares, mixed = floats(shares), None if spec.finish else torch.empty_like(x)
        experts: Mapping[int, SharedExpert | WeightBuffer] = ready
        if shared:
            experts = {SHARED: shared, **ready}
        status = self._core.experts(
            experts=b"".join([each.as_expert for each in experts.values()]),
            ids=array("q", experts).tobytes(),
            count=len(experts),
            spec=spec.described,
            x=x.data_ptr(),
            routes=routes.data_ptr(),
            shares=address(shares),
            tokens=tokens,
            top_k=top_k,
            columns=columns,
            outputs=outputs.data_ptr(),
            mixed=address(mixed),
        )
        allocated(status)
        if spec.finish and shares is not None:
            routed = outputs[:, :top_k]
            routed.copy_(spec.finish(routed.flatten(0, 1), routes.flatten()).view(routed.shape))
            return mix(outputs, shares)
        return mixed

    def route(self, router: Router, x: Tensor) -> tuple[Tensor, Tensor]:
        x = rows_of(x)
        tokens, hidden = x.shape
        require(hidden == router.weight.shape[1], "as many inputs as the router has")
        routes = x.new_empty(tokens, router.top_k, dtype=torch.int64)
        shares = x.new_empty(tokens, router.top_k + router.shared)
        status = self._core.route(
            router=router.described,
            x=x.data_ptr(),
            stride=x.stride(0),
            tokens=tokens,
            routes=routes.data_ptr(),
            shares=shares.data_ptr(),
        )
        allocated(status)
        return routes, shares


def best_kernels() -> Kernels:
    return NativeKernels() if available() else Kernels()


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """`weight` is contiguous float32."""
    x, width = floats(x), weight.numel()
    require(x.shape[-1] == width, "one norm weight per feature")
    y = torch.empty_like(x)
    core().rms_norm(
        x=x.data_ptr(),
        weight=weight.data_ptr(),
        eps=eps,
        y=y.data_ptr(),
        rows=x.numel() // width,
        width=width,
    )
    return y


def add_scaled(total: Tensor, x: Tensor, scale: float) -> Tensor:
    """In place, and rounded as the C core does it between two layers."""
    x = floats(x)
    require(floats(total) is total and x.numel() == total.numel(), "a float32 sum of equal parts")
    core().add_scaled(y=total.data_ptr(), x=x.data_ptr(), scale=scale, n=x.numel())
    return total


def row_decoder(table: MatrixFormat) -> Callable[[Tensor], Tensor]:
    """From a uint8 [n, bytes in a row] to float32 [n, cols], for a table of one part."""
    if not available():
        return lambda data: decode(replace(table, rows=len(data)), [data])
    like = BufferMatrix(replace(table, rows=1), (0,), (table.row_bytes,)).describe(0)

    def decode_rows(data: Tensor) -> Tensor:
        require(data.is_contiguous() and data.shape[1] == table.row_bytes, "whole rows")
        rows = torch.empty(len(data), table.cols, dtype=torch.float32)
        core().decode(like=like, data=data.data_ptr(), rows=len(data), to=rows.data_ptr())
        return rows

    return decode_rows


def pack(weights: Tensor, rows: int, cols: int) -> Tensor | None:
    """The packed form of a bfloat16 matrix's bytes, or None if it would be no smaller."""
    require(weights.is_contiguous() and weights.nbytes == 2 * rows * cols, "a bfloat16 matrix")
    out = torch.empty(weights.nbytes, dtype=torch.uint8)
    size = core().pack(weights=weights.data_ptr(), rows=rows, cols=cols, out=out.data_ptr())
    return out[:size] if size else None
