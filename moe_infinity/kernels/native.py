"""The binding to the C core. Calls release the GIL and run on torch's OpenMP threads.

This is where tensors become pointers, so shapes and types are checked here.
"""

import ctypes
import functools
import importlib.util
import logging
from array import array
from collections.abc import Mapping
from ctypes import c_char_p, c_float, c_int, c_int64, c_void_p

import torch
from torch import Tensor

from moe_infinity.kernels.matrix import WeightBuffer
from moe_infinity.kernels.reference import Kernels

log = logging.getLogger(__name__)

_OMP_PAUSE_SOFT = 1
_ARGUMENT_TYPES = {"p": c_void_p, "i": c_int64, "f": c_float}
_SIGNATURES = {
    "moe_isa_name": (c_char_p, "i"),
    "moe_use_isa": (None, "i"),
    "moe_linear": (c_int, "pipiippii"),
    "moe_experts": (c_int, "pipipppiippi"),
    "moe_rms_norm": (None, "ppfpiii"),
    "moe_rank": (c_int, "piipiiipp"),
    "moe_store": (None, "ppiipi"),
    "moe_attend": (c_int, "pppiiipipiifppi"),
    "moe_attention_block": (c_int, "pppppppipiippi"),
    "moe_pack": (c_int64, "piip"),
}


def bind(path: str) -> ctypes.CDLL:
    library = ctypes.CDLL(path)
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, [_ARGUMENT_TYPES[a] for a in arguments]
    library.moe_use_isa(0)
    return library


@functools.cache
def core() -> ctypes.CDLL:
    spec = importlib.util.find_spec("moe_infinity.kernels._core")
    if spec is None or spec.origin is None:
        raise OSError("it was not built; install a C compiler and reinstall this package")
    return bind(spec.origin)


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
    return [name.decode() for index in range(4) if (name := core().moe_isa_name(index))]


def release_threads() -> None:
    """End the calling thread's OpenMP workers, before another thread takes the computing over.

    With more workers than cores, even idle ones, libgomp sleeps at every barrier where it would
    have spun. That costs a fifth of a decode step.
    """
    if available() and (pause := getattr(core(), "omp_pause_resource_all", None)):
        pause(_OMP_PAUSE_SOFT)


def floats(x: Tensor) -> Tensor:
    return x if x.dtype is torch.float32 and x.is_contiguous() else x.float().contiguous()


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
        status = self._core.moe_linear(
            weights.described, len(weights.placed), x.data_ptr(), x.numel() // inputs, inputs,
            None if bias is None else bias.data_ptr(), y.data_ptr(), outputs,
            torch.get_num_threads(),
        )  # fmt: skip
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
        status = self._core.moe_experts(
            b"".join([weights.described for weights in ready.values()]), len(first.placed),
            array("q", ready).tobytes(), len(ready), x.data_ptr(), routes.data_ptr(),
            None if shares is None else shares.data_ptr(), tokens, top_k, outputs.data_ptr(),
            None if mixed is None else mixed.data_ptr(), torch.get_num_threads(),
        )  # fmt: skip
        allocated(status)
        return mixed

    def rank(self, x: Tensor, router: Tensor, top_k: int, stride: int) -> list[list[int]]:
        x, router = floats(x), floats(router)
        (experts, hidden), tokens = router.shape, -(-x.shape[0] // stride)
        require(x.shape[1] == hidden, "as many inputs as the router has")
        best = array("q", bytes(8 * tokens * top_k))
        status = self._core.moe_rank(
            router.data_ptr(), experts, hidden, x.data_ptr(), tokens, stride, top_k,
            best.buffer_info()[0], None,
        )  # fmt: skip
        allocated(status)
        return [best[at : at + top_k].tolist() for at in range(0, len(best), top_k)]


def best_kernels() -> Kernels:
    return NativeKernels() if available() else Kernels()


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """`weight` is contiguous float32."""
    x, width = floats(x), weight.numel()
    require(x.shape[-1] == width, "one norm weight per feature")
    y = torch.empty_like(x)
    core().moe_rms_norm(
        x.data_ptr(), weight.data_ptr(), eps, y.data_ptr(), x.numel() // width, width,
        torch.get_num_threads(),
    )  # fmt: skip
    return y


def route(x: Tensor, router: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """Each row of x[T, H]'s best experts by router[E, H], and the softmax of their scores."""
    x, router = floats(x), floats(router)
    (tokens, hidden), (experts, inputs) = x.shape, router.shape
    require(hidden == inputs, "as many inputs as the router has")
    routes, shares = x.new_empty(tokens, top_k, dtype=torch.int64), x.new_empty(tokens, top_k)
    status = core().moe_rank(
        router.data_ptr(), experts, hidden, x.data_ptr(), tokens, 1, top_k, routes.data_ptr(),
        shares.data_ptr(),
    )  # fmt: skip
    allocated(status)
    return routes, shares


def pack(weights: Tensor, rows: int, cols: int) -> Tensor | None:
    """The packed form of a bfloat16 matrix's bytes, or None if it would be no smaller."""
    require(weights.is_contiguous() and weights.nbytes == 2 * rows * cols, "a bfloat16 matrix")
    out = torch.empty(weights.nbytes, dtype=torch.uint8)
    size = core().moe_pack(weights.data_ptr(), rows, cols, out.data_ptr())
    return out[:size] if size else None
