"""The CPU standing in as a GPU, and as strict as one.

Its tensors report another device and refuse to mix with the host's. Its copies finish late, and it
notices a copy over weights that a queued kernel may still read.
"""

import contextlib
import itertools
import random
import time
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from moe_infinity.kernels import paged
from moe_infinity.kernels.matrix import WeightBuffer
from moe_infinity.kernels.native import NativeKernels
from moe_infinity.kernels.reference import Kernels

_setup_privateuseone_for_python_backend("standin")
DEVICE, CPU = torch.device("standin", 0), torch.device("cpu")
aten = torch.ops.aten
# As with CUDA, these take the host's tensors too; and any operation takes its scalars.
_CROSSING = aten.copy_, aten._to_copy, aten.index, aten.index_put_, aten._index_put_impl_
waits = []  # each operation after which a real host would have waited for the device


class Remote(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        self = torch.Tensor._make_wrapper_subclass(
            cls,
            inner.shape,
            inner.stride(),
            inner.storage_offset(),
            dtype=inner.dtype,
            device=DEVICE,
        )
        self.inner = inner
        return self

    def __repr__(self):
        return f"Remote({self.inner})"

    def tolist(self):
        return self.cpu().tolist()

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        if any(type(x) not in (Remote, torch.Tensor, torch.nn.Parameter) for x in tensors):
            return NotImplemented
        if func.overloadpacket not in _CROSSING:
            assert all(x.device == DEVICE or not x.ndim for x in tensors), f"{func} mixes devices"
        target = kwargs.get("device") or (
            tensors[0].device if func.overloadpacket in _CROSSING else DEVICE
        )
        assert target == DEVICE or func.overloadpacket in _CROSSING[:2] or "device" in kwargs, (
            f"{func} on the host"
        )
        if target == CPU or func.overloadpacket in (aten._local_scalar_dense, aten.nonzero):
            waits.append(func)
        result = func(*tree_map(local, args), **tree_map(local, kwargs))
        given = {id(local(x)): x for x in tensors}

        def placed(x):
            if not torch.is_tensor(x):
                return x
            return given.get(id(x)) if id(x) in given else x if target == CPU else Remote(x)

        return tree_map(placed, result)


def local(x):
    if isinstance(x, Remote):
        return x.inner
    return CPU if isinstance(x, torch.device) else x


def _create(func, *args, **kwargs):
    return Remote(func(*args, **kwargs | {"device": CPU}))


def _fill(source, target, non_blocking=False):
    """`torch.tensor` comes this way, past `__torch_dispatch__`."""
    local(target).copy_(local(source))
    return target


_library = torch.library.Library("aten", "IMPL")
_library.impl("_copy_from", _fill, "PrivateUse1")
for _op in (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.arange.start_step,
    aten.arange.start,
    aten.arange.default,
):
    _library.impl(
        _op, lambda *args, _op=_op, **kwargs: _create(_op, *args, **kwargs), "PrivateUse1"
    )


class StandInKernels(Kernels):
    name = "stand-in kernels"

    def __init__(self, device):
        self._device = device

    def linear(self, x, weights, bias=None):
        y = self.grouped(x.reshape(-1, x.shape[-1]), [weights], [x.numel() // x.shape[-1]])
        return (y if bias is None else y + bias).view(*x.shape[:-1], weights.outputs)

    def grouped(self, x, weights, counts):
        now = next(self._device.clock)
        self._device.read_at |= {w.buffer.inner.data_ptr(): now for w in weights}
        here = [WeightBuffer(w.buffer.inner, w.placed) for w in weights]
        return Remote(self._device.arithmetic.grouped(x.inner, here, counts))

    def attend(self, query, keys, values, metadata, scale, sinks):
        pages = (paged.Pages(each.tensor.inner) for each in (keys, values))
        metadata = paged.AttentionMetadata(
            *(getattr(metadata, x).inner for x in ("tables", "bounds", "starts", "ends"))
        )
        attend = getattr(self._device.arithmetic, "attend", paged.attend)
        return Remote(attend(query.inner, *pages, metadata, scale, local(sinks)))


class StandIn:
    device, runtime_bytes, can_pin = DEVICE, 0, True

    def __init__(self, size=1 << 30, arithmetic=None):
        self.size, self.arithmetic = size, arithmetic or NativeKernels()
        self.kernels, self.clock, self.read_at = StandInKernels(self), itertools.count(), {}
        self.pinned, self.faults, self._delays = None, [], random.Random(0)

    def current(self):
        return contextlib.nullcontext()

    def free_bytes(self):
        return self.size

    def pin(self, host):
        if self.can_pin:
            self.pinned = range(host.data_ptr(), host.data_ptr() + len(host))
        return self.can_pin

    def unpin(self, host):
        assert host.data_ptr() == self.pinned.start
        self.pinned = None

    def fence(self):
        return next(self.clock)

    def copy(self, source, target, after):
        if self.read_at.get(target.inner.data_ptr(), -1) > after:
            self.faults.append("a slot was reused under a kernel")
        ends = source.data_ptr(), source.data_ptr() + len(source) - 1
        if self.can_pin and not all(end in self.pinned for end in ends):
            self.faults.append("a copy came from memory that is not pinned")
        target.inner.fill_(255)

        def synchronize():
            time.sleep(self._delays.choice([0, 0, 0.0005, 0.003]))
            target.inner.copy_(source)

        return SimpleNamespace(synchronize=synchronize)
