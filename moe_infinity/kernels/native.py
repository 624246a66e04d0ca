"""The binding to the C core. Calls release the GIL and run on torch's OpenMP threads.

This is where tensors become pointers, so shapes and types are checked here.
"""

import ctypes
import functools
import importlib.util
import logging
import struct
from array import array
from collections.abc import Mapping
from ctypes import c_char_p, c_float, c_int, c_int64, c_void_p

import torch
from torch import Tensor

from moe_infinity.kernels.matrix import FLOAT_ENCODINGS, Weights
from moe_infinity.kernels.reference import Kernels

log = logging.getLogger(__name__)

_ARGUMENT_TYPES = {"p": c_void_p, "i": c_int64, "f": c_float}
_SIGNATURES = {
    "moe_isa_name": (c_char_p, "i"),
    "moe_use_isa": (None, "i"),
    "moe_linear": (c_int, "pipiippii"),
    "moe_experts": (c_int, "pipipppiippi"),
    "moe_rms_norm": (None, "ppfpiii"),
    "moe_rotate": (None, "piiiipp"),
    "moe_store": (None, "ppiipi"),
    "moe_attend": (c_int, "pppiiipipiifppi"),
    "moe_pack": (c_int64, "piip"),
}


def bind(path: str) -> ctypes.CDLL:
    core = ctypes.CDLL(path)
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(core, name)
        function.restype, function.argtypes = result, [_ARGUMENT_TYPES[a] for a in arguments]
    core.moe_use_isa(0)
    return core


@functools.cache
def _core() -> ctypes.CDLL:
    spec = importlib.util.find_spec("moe_infinity.kernels._core")
    if spec is None or spec.origin is None:
        raise OSError("it was not built; install a C compiler and reinstall this package")
    return bind(spec.origin)


@functools.cache
def available() -> bool:
    try:
        _core()
    except OSError as error:
        log.warning("Using the slow torch kernels, as the C core cannot be loaded: %s", error)
        return False
    return True


def instruction_sets() -> list[str]:
    """Those that this CPU runs. The first is in use."""
    return [name.decode() for index in range(4) if (name := _core().moe_isa_name(index))]


def _floats(x: Tensor) -> Tensor:
    return x if x.dtype is torch.float32 and x.is_contiguous() else x.float().contiguous()


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise ValueError(f"the C core needs {what}")


def _allocated(status: int) -> None:
    if status:
        raise MemoryError("the C core could not allocate its scratch memory")


class NativeKernels(Kernels):
    def __init__(self) -> None:
        self._core = _core()
        self.name = f"C core ({instruction_sets()[0]})"

    def linear(self, x: Tensor, weights: Weights, bias: Tensor | None = None) -> Tensor:
        x = _floats(x)
        *leading, inputs = x.shape
        outputs = weights.outputs
        _require(inputs == weights.inputs, "as many inputs as the matrix has")
        if bias is not None:
            bias = _floats(bias)
            _require(bias.numel() == outputs, "one bias per output")
        y = x.new_empty(*leading, outputs)
        status = self._core.moe_linear(
            weights.described, len(weights.placed), x.data_ptr(), x.numel() // inputs, inputs,
            None if bias is None else bias.data_ptr(), y.data_ptr(), outputs,
            torch.get_num_threads(),
        )  # fmt: skip
        _allocated(status)
        return y

    def experts(
        self,
        x: Tensor,
        routes: Tensor,
        ready: Mapping[int, Weights],
        outputs: Tensor,
        shares: Tensor | None = None,
    ) -> Tensor | None:
        x, routes = _floats(x), routes.long().contiguous()
        tokens, top_k = routes.shape
        first = next(iter(ready.values()))
        _require(x.shape == (tokens, first.inputs), "one row of hidden states per route")
        _require(outputs.shape == (tokens, top_k, first.inputs), "outputs of [T, K, H]")
        _require(_floats(outputs) is outputs, "contiguous float32 outputs")
        mixed = None
        if shares is not None:
            _require(shares.shape == routes.shape, "one share per route")
            shares, mixed = _floats(shares), torch.empty_like(x)
        status = self._core.moe_experts(
            b"".join([weights.described for weights in ready.values()]), len(first.placed),
            array("q", ready).tobytes(), len(ready), x.data_ptr(), routes.data_ptr(),
            None if shares is None else shares.data_ptr(), tokens, top_k, outputs.data_ptr(),
            None if mixed is None else mixed.data_ptr(), torch.get_num_threads(),
        )  # fmt: skip
        _allocated(status)
        return mixed


def best_kernels() -> Kernels:
    return NativeKernels() if available() else Kernels()


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """`weight` is contiguous float32."""
    x, width = _floats(x), weight.numel()
    _require(x.shape[-1] == width, "one norm weight per feature")
    y = torch.empty_like(x)
    _core().moe_rms_norm(
        x.data_ptr(), weight.data_ptr(), eps, y.data_ptr(), x.numel() // width, width,
        torch.get_num_threads(),
    )  # fmt: skip
    return y


def rotate(x: Tensor, heads: int, cos: Tensor, sin: Tensor) -> None:
    """Rotary embedding, in place, on the first `heads` of x[B, T, heads, D], by [B or 1, T, D]."""
    rows, tokens, all_heads, width = x.shape
    if cos.shape != (rows, tokens, width):
        cos, sin = cos.expand(rows, tokens, width), sin.expand(rows, tokens, width)
    cos, sin = _floats(cos), _floats(sin)
    _require(_floats(x) is x and heads <= all_heads and sin.shape == cos.shape, "heads to rotate")
    _core().moe_rotate(
        x.data_ptr(), rows * tokens, all_heads * width, heads, width, cos.data_ptr(), sin.data_ptr()
    )


class Pages:
    """One layer's keys or values, [pages, heads, page size, D], as the C core sees them."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        _, self.heads, page_size, self.width = tensor.shape
        _require(tensor[0, 0].is_contiguous(), "each head's page in one piece")
        strides = [stride * tensor.element_size() for stride in tensor.stride()[:2]]
        self.described = struct.pack(
            "7q", tensor.data_ptr(), FLOAT_ENCODINGS[tensor.dtype], self.heads, page_size,
            self.width, *strides,
        )  # fmt: skip


def _heads(x: Tensor) -> Tensor:
    return x if x.dtype is torch.float32 and x.stride(3) == 1 else _floats(x)


def store(pages: Pages, x: Tensor, slots: Tensor) -> None:
    """Write x[1, heads, T, D] to the int64 `slots`, each a page times its size plus a position."""
    x, tokens = _heads(x), slots.numel()
    _require(x.shape == (1, pages.heads, tokens, pages.width), "one slot per token")
    _core().moe_store(pages.described, x.data_ptr(), *x.stride()[1:3], slots.data_ptr(), tokens)


def attend(
    query: Tensor,  # [1, heads, T, D]; its first S tokens are used
    keys: Pages,
    values: Pages,
    tables: Tensor,  # int64 [S, pages]
    lengths: Tensor,  # int64 [S]
    scale: float,
    window: int = 0,
    sinks: Tensor | None = None,  # [heads]
) -> Tensor:
    """Attention for S sequences that each add one token: [1, S, heads, D]."""
    query, (sequences, table_width) = _heads(query), tables.shape
    _, heads, tokens, width = query.shape
    _require(width == keys.width and tokens >= sequences, "a query per sequence, as wide as a key")
    _require(keys.heads == values.heads and heads % keys.heads == 0, "whole groups of heads")
    if sinks is not None:
        sinks = _floats(sinks)
        _require(sinks.numel() == heads, "one sink per head")
    out = query.new_empty(1, sequences, heads, values.width)
    status = _core().moe_attend(
        keys.described, values.described, query.data_ptr(), heads, *query.stride()[1:3],
        tables.data_ptr(), table_width, lengths.data_ptr(), sequences, window, scale,
        None if sinks is None else sinks.data_ptr(), out.data_ptr(), torch.get_num_threads(),
    )  # fmt: skip
    _allocated(status)
    return out


def pack(weights: Tensor, rows: int, cols: int) -> Tensor | None:
    """The packed form of a bfloat16 matrix's bytes, or None if it would be no smaller."""
    _require(weights.is_contiguous() and weights.nbytes == 2 * rows * cols, "a bfloat16 matrix")
    out = torch.empty(weights.nbytes, dtype=torch.uint8)
    size = _core().moe_pack(weights.data_ptr(), rows, cols, out.data_ptr())
    return out[:size] if size else None
