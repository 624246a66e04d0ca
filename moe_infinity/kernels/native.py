"""The binding to the C core. Calls release the GIL and run on torch's OpenMP threads.

This is where tensors become pointers, so shapes and types are checked here.
"""

import functools
import importlib.util
import logging
from array import array
from collections.abc import Mapping

import torch
from torch import Tensor

from moe_infinity.kernels.abi import Core
from moe_infinity.kernels.matrix import WeightBuffer
from moe_infinity.kernels.reference import Kernels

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
    return [name.decode() for index in range(4) if (name := core().isa_name(index=index))]


def release_threads() -> None:
    """End the calling thread's OpenMP workers, before another thread takes the computing over.

    With more workers than cores, even idle ones, libgomp sleeps at every barrier where it would
    have spun. That costs a fifth of a decode step.
    """
    if available() and (pause := getattr(core().library, "omp_pause_resource_all", None)):
        pause(_OMP_PAUSE_SOFT)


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


class NativeKernels(Kernels):
    def __init__(self) -> None:
        self._core = core()
        self.name = f"C core ({instruction_sets()[0]})"

    def linear(self, x: Tensor, weights: WeightBuffer, bias: Tensor | None = None) -> Tensor:
        x = floats(x)
        *leading, inputs = x.shape
        outputs = weights.outputs
        require(inputs == weights.inputs, "as many inputs as the matrix has")
        if bias is not None:
            bias = floats(bias)
            require(bias.numel() == outputs, "one bias per output")
        y = x.new_empty(*leading, outputs)
        status = self._core.linear(
            matrices=weights.described,
            count=len(weights.placed),
            x=x.data_ptr(),
            tokens=x.numel() // inputs,
            inputs=inputs,
            bias=address(bias),
            y=y.data_ptr(),
            outputs=outputs,
            threads=torch.get_num_threads(),
        )
        allocated(status)
        return y

    def experts(
        self,
        x: Tensor,
        routes: Tensor,
        ready: Mapping[int, WeightBuffer],
        outputs: Tensor,
        shares: Tensor | None = None,
    ) -> Tensor | None:
        x, routes = floats(x), routes.long().contiguous()
        tokens, top_k = routes.shape
        first = next(iter(ready.values()))
        require(x.shape == (tokens, first.inputs), "one row of hidden states per route")
        require(outputs.shape == (tokens, top_k, first.inputs), "outputs of [T, K, H]")
        require(floats(outputs) is outputs, "contiguous float32 outputs")
        mixed = None
        if shares is not None:
            require(shares.shape == routes.shape, "one share per route")
            shares, mixed = floats(shares), torch.empty_like(x)
        status = self._core.experts(
            matrices=b"".join([weights.described for weights in ready.values()]),
            each=len(first.placed),
            ids=array("q", ready).tobytes(),
            count=len(ready),
            x=x.data_ptr(),
            routes=routes.data_ptr(),
            shares=address(shares),
            tokens=tokens,
            top_k=top_k,
            outputs=outputs.data_ptr(),
            mixed=address(mixed),
            threads=torch.get_num_threads(),
        )
        allocated(status)
        return mixed

    def rank(self, x: Tensor, router: Tensor, top_k: int, stride: int) -> list[list[int]]:
        x, router = floats(x), floats(router)
        (experts, hidden), tokens = router.shape, -(-x.shape[0] // stride)
        require(x.shape[1] == hidden, "as many inputs as the router has")
        best = array("q", bytes(8 * tokens * top_k))
        status = self._core.rank(
            router=router.data_ptr(),
            experts=experts,
            hidden=hidden,
            x=x.data_ptr(),
            tokens=tokens,
            stride=stride,
            top_k=top_k,
            best=best.buffer_info()[0],
            shares=None,
        )
        allocated(status)
        return [best[at : at + top_k].tolist() for at in range(0, len(best), top_k)]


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
        threads=torch.get_num_threads(),
    )
    return y


def route(x: Tensor, router: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """Each row of x[T, H]'s best experts by router[E, H], and the softmax of their scores."""
    x, router = floats(x), floats(router)
    (tokens, hidden), (experts, inputs) = x.shape, router.shape
    require(hidden == inputs, "as many inputs as the router has")
    routes, shares = x.new_empty(tokens, top_k, dtype=torch.int64), x.new_empty(tokens, top_k)
    status = core().rank(
        router=router.data_ptr(),
        experts=experts,
        hidden=hidden,
        x=x.data_ptr(),
        tokens=tokens,
        stride=1,
        top_k=top_k,
        best=routes.data_ptr(),
        shares=shares.data_ptr(),
    )
    allocated(status)
    return routes, shares


def pack(weights: Tensor, rows: int, cols: int) -> Tensor | None:
    """The packed form of a bfloat16 matrix's bytes, or None if it would be no smaller."""
    require(weights.is_contiguous() and weights.nbytes == 2 * rows * cols, "a bfloat16 matrix")
    out = torch.empty(weights.nbytes, dtype=torch.uint8)
    size = core().pack(weights=weights.data_ptr(), rows=rows, cols=cols, out=out.data_ptr())
    return out[:size] if size else None
