"""The CPU standing in as a GPU, and as strict as one.

Its tensors report another device and refuse to mix with the host's. Its copies finish late, and it
notices a copy over weights that a queued kernel may still read. Its graphs replay only what was
launched, on the same tensors. It counts what a real host would ask of a device.
"""

import contextlib
import copy
import itertools
import random
from collections import Counter, deque

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend
from torch_kernels import TorchKernels

from moe_infinity.kernels.device.interface import DeviceKernels

if not torch.cuda.is_available():  # torch would take this backend for the one that pins memory
    _setup_privateuseone_for_python_backend("standin")
DEVICE, CPU = (
    torch.device("privateuseone" if torch.cuda.is_available() else "standin", 0),
    torch.device("cpu"),
)
aten = torch.ops.aten
# As with CUDA, these take the host's tensors too; and any operation takes its scalars.
_CROSSING = aten.copy_, aten._to_copy, aten.index, aten.index_put_, aten._index_put_impl_
calls = Counter()  # of launches, graphs, copies, uploads and waits
_graph = []  # while one is recorded, the list of its launches


def launch(work):
    if _graph:
        _graph[0].append(work)
    else:
        calls["launches"] += 1


def outside_a_graph(kind):
    assert not _graph, f"a graph cannot have {kind}"
    calls[kind] += 1


def _again(func, args, kwargs, result):
    for old, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
        old.copy_(new)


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

    def data_ptr(self):
        return self.inner.data_ptr()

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
        args, kwargs = tree_map(local, (args, kwargs))
        result = func(*args, **kwargs)
        if target == CPU or func.overloadpacket in (aten._local_scalar_dense, aten.nonzero):
            outside_a_graph("waits")
        elif any(x.device == CPU and x.ndim for x in tensors):
            outside_a_graph("uploads")
        elif (
            not func.is_view
            and "empty" not in func.__name__
            and func is not aten._unsafe_view.default
        ):
            launch(lambda: _again(func, args, kwargs, result))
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
    x = func(*args, **kwargs | {"device": CPU})
    return Remote(x.fill_(torch.nan) if "empty" in func.__name__ and x.is_floating_point() else x)


def _fill(source, target, non_blocking=False):
    """`torch.tensor` comes this way, past `__torch_dispatch__`."""
    outside_a_graph("uploads")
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


class StandInKernels(DeviceKernels):
    """Each launch is one call of the device's `arithmetic`, on the host's tensors."""

    name = "stand-in kernels"

    def __init__(self, device):
        super().__init__()
        self._device = device

    def _call(self, name, *args):
        assert all(
            x.device == DEVICE or self._device.can_read(x)
            for x in tree_leaves(args)
            if torch.is_tensor(x)
        )
        args = tree_map(local, args)

        def work():
            return getattr(self._device.arithmetic, name)(*args)

        result = work()
        launch(work if result is None else lambda: _again(work, (), {}, result))
        return tree_map(lambda x: x if x is None else Remote(x), result)

    def _multiply(self, x, y, table, base, jobs, tokens):
        own = copy.copy(table)
        own.launches = tree_map(local, table.launches)
        args = tree_map(local, (x, y, own, base, jobs, tokens))

        def work():
            offsets = [0] if jobs is None else [at for _, at, _, n in jobs.inner.tolist() if n]
            self._device.read_at |= {base.data_ptr() + at: calls["waits"] for at in offsets}
            self._device.arithmetic._multiply(*args)

        work()
        launch(work)
        for _ in table.launches[1:]:
            launch(lambda: None)

    def rotate(self, *args):
        return self._call("rotate", *args)

    def store(self, *args):
        self._call("store", *args)

    def attend(self, queries, kv, seen, *args):
        for _ in range(seen.singles and 1 + (seen.most_tokens > 1)):
            launch(lambda: None)  # a split context takes a second launch, and prompts a third
        return self._call("attend", queries, kv, seen, *args)

    def convolve(self, *args):
        return self._call("convolve", *args)

    def scan(self, *args):
        return self._call("scan", *args)

    def choose(self, *args):
        return self._call("choose", *args)

    def mix(self, *args):
        return self._call("mix", *args)

    def move(self, *args):
        self._call("move", *args)


class Copies:
    """A fence. What is before it happens only once something has waited for it, or by chance."""

    def __init__(self, device, pairs):
        self._device, self._pairs = device, [(local(x), local(y)) for x, y in pairs]
        device.queued.append(self)

    def query(self):
        if self._device.chance.random() < 0.3:
            self.finish()
        return self not in self._device.queued

    def synchronize(self):
        calls["waits for copies"] += self in self._device.queued
        self.finish()

    def finish(self):
        while self in self._device.queued:
            for source, target in self._device.queued.popleft()._pairs:
                target.copy_(source)


class StandIn:
    name = "the CPU, standing in"
    device, runtime_bytes, workspace_bytes, can_pin = DEVICE, 0, 0, True

    def __init__(self, size=1 << 30):
        self.size, self.arithmetic, self.kernels = size, TorchKernels(), StandInKernels(self)
        self.registered, self.faults, self.chance = None, [], random.Random(0)
        self.queued, self._mailboxes = deque(), set()
        self.read_at = {}  # by a slot's address: the waits before the last kernel that read it

    def current(self):
        return contextlib.nullcontext()

    def trim(self):
        pass

    def free_bytes(self):
        return self.size

    def pin(self, host):
        if self.can_pin:
            self.registered = range(host.data_ptr(), host.data_ptr() + len(host))
        return self.can_pin

    def unpin(self, host):
        assert host.data_ptr() == self.registered.start
        assert not self.queued
        self.registered = None

    def pinned(self, *shape, dtype):
        self._mailboxes.add((x := torch.zeros(shape, dtype=dtype)).data_ptr())
        return x

    def can_read(self, x):
        return x.data_ptr() in self._mailboxes

    def upload(self, values, target=None):
        source = torch.tensor(values)
        if target is not None:
            return target[: len(source)].copy_(source)
        outside_a_graph("uploads")
        return Remote(source)

    def synchronize(self):
        outside_a_graph("waits")

    def copy(self, pairs):
        for source, target in (pairs := list(pairs)):
            outside_a_graph("copies")
            if self.read_at.get(target.data_ptr()) == calls["waits"]:
                self.faults.append("a slot was reused under a kernel")
            (host,) = (x for x in (source, target) if x.device == CPU)
            ends = host.data_ptr(), host.data_ptr() + len(host) - 1
            if self.can_pin and not all(end in self.registered for end in ends):
                self.faults.append("a copy came from memory that is not pinned")
        return Copies(self, pairs)

    def hold_copies(self):
        self.read_at.clear()

    def hold_kernels(self, fence):
        fence.finish()

    @contextlib.contextmanager
    def graph(self):
        """Recording has run the launches already, so the first replay does not."""
        launches, replays = [], itertools.count()

        def replay():
            outside_a_graph("graphs")
            for work in launches if next(replays) else ():
                work()
            calls["launches in graphs"] += len(launches)

        _graph.append(launches)
        try:
            yield replay
        finally:
            _graph.clear()
        assert launches
