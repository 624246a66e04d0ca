"""All that is said to CUDA. Tests put a stand-in with the same methods in its place."""

import contextlib
import gc
import importlib.util
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from typing import Any, Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor

from moe_infinity.config import Config
from moe_infinity.errors import ConfigError
from moe_infinity.kernels.device.interface import DeviceKernels


class Fence(Protocol):
    """A point in the queue of copies."""

    def query(self) -> bool:
        """Whether all that was queued before it is done."""

    def synchronize(self) -> None:
        """Wait for that."""


class DeviceError(ConfigError):
    """Says why a GPU cannot run this model."""


def wants_gpu(config: Config) -> bool:
    return torch.cuda.is_available() if config.device == "auto" else config.device != "cpu"


def release_memory() -> None:
    """Give back what a failed load left on the GPU."""
    gc.collect()
    with suppress(RuntimeError):  # after a fault, CUDA fails every call
        torch.cuda.empty_cache()


class Gpu:
    """Kernels queue on the current stream, and copies on a side stream."""

    kernels: DeviceKernels
    runtime_bytes = 1 << 30  # of host memory, for what CUDA and the compiler load on first use
    workspace_bytes = 176 << 20  # of its own: for cuBLAS, graphs, tables and rounding up

    def __init__(self, index: int) -> None:
        if not torch.cuda.is_available():
            raise DeviceError("torch finds no CUDA device")
        if index >= (count := torch.cuda.device_count()):
            raise DeviceError(f"there is no cuda:{index}: torch finds {count} CUDA devices")
        if importlib.util.find_spec("triton") is None:
            raise DeviceError("the `triton` package, which compiles the GPU's kernels, is missing")
        from moe_infinity.kernels.device.launches import TritonKernels  # needs that package

        major, minor = torch.cuda.get_device_capability(index)
        self.device, self.kernels = torch.device("cuda", index), TritonKernels(10 * major + minor)
        self._copies, self._recording = (torch.cuda.Stream(self.device) for _ in range(2))
        self.name = torch.cuda.get_device_name(index)
        self._pool = torch.cuda.graph_pool_handle()
        self._first_graph: torch.cuda.CUDAGraph | None = None

    def current(self) -> AbstractContextManager[Any]:
        """Within it, kernels are launched on this device."""
        return torch.cuda.device(self.device)

    def trim(self) -> None:
        """Give back the freed memory that torch keeps."""
        with suppress(RuntimeError), self.current():  # after a fault, CUDA fails every call
            torch.cuda.empty_cache()

    def free_bytes(self) -> int:
        self.trim()
        return torch.cuda.mem_get_info(self.device)[0]

    def pin(self, host: Tensor) -> bool:
        """In place, as torch's pinned allocator rounds sizes up to a power of two. Returns whether
        the system allowed it."""
        with self.current():
            if not int(torch.cuda.cudart().cudaHostRegister(host.data_ptr(), len(host), 0)):
                return True
            with suppress(RuntimeError):  # the next kernel reports the error, which clears it
                torch.ones(1, device=self.device)
            return False

    def unpin(self, host: Tensor) -> None:
        with suppress(RuntimeError), self.current():  # after a fault, CUDA fails every call
            torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(host.data_ptr()))

    def pinned(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """Zeros on the host, which kernels can read and write."""
        return torch.zeros(shape, dtype=dtype, pin_memory=True)

    def upload(self, values: NDArray[Any], target: Tensor | None = None) -> Tensor:
        """In the order of the kernels. From memory that is not pinned, it might wait for them."""
        source = torch.from_numpy(values).pin_memory()
        if target is None:
            return source.to(self.device, non_blocking=True)
        return target[: len(source)].copy_(source, non_blocking=True)

    def synchronize(self) -> None:
        """Wait for the kernels, and not for the copies."""
        torch.cuda.current_stream(self.device).synchronize()

    def copy(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> Fence:
        """Start copies between the host and the device, which are done in order."""
        kernels = torch.cuda.current_stream(self.device)
        torch.cuda.set_stream(self._copies)
        try:
            for source, target in pairs:
                target.copy_(source, non_blocking=True)
        finally:
            torch.cuda.set_stream(kernels)
        event: Fence = self._copies.record_event()
        return event

    def hold_copies(self) -> None:
        """Later copies wait for the kernels that have been launched."""
        self._copies.wait_stream(torch.cuda.current_stream(self.device))

    def hold_kernels(self, fence: Any) -> None:
        """Later kernels wait for the fence."""
        torch.cuda.current_stream(self.device).wait_event(fence)

    @contextlib.contextmanager
    def graph(self) -> Iterator[Callable[[], None]]:
        """Inside, kernels are recorded and not run. Afterwards, what this gives launches them all.
        Graphs share the memory of their temporaries."""
        graph = torch.cuda.CUDAGraph()
        self._first_graph = self._first_graph or graph  # the pool ends with its last graph
        with torch.cuda.stream(self._recording):
            graph.capture_begin(self._pool, capture_error_mode="relaxed")
            try:
                yield graph.replay
            finally:
                graph.capture_end()
