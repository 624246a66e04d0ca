"""All that is said to CUDA. Tests put a stand-in with the same methods in its place."""

import gc
import importlib.util
from contextlib import AbstractContextManager, suppress
from typing import Any, Protocol

import torch
from torch import Tensor

from moe_infinity.config import Config
from moe_infinity.errors import ConfigError


class Fence(Protocol):
    """A point in one of the device's queues."""

    def synchronize(self) -> None:
        """Wait until all that was queued before it is done."""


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

    runtime_bytes = 1 << 30  # of host memory, for what CUDA and the compiler load on first use

    def __init__(self, index: int) -> None:
        if not torch.cuda.is_available():
            raise DeviceError("torch finds no CUDA device")
        if index >= (count := torch.cuda.device_count()):
            raise DeviceError(f"there is no cuda:{index}: torch finds {count} CUDA devices")
        if importlib.util.find_spec("triton") is None:
            raise DeviceError("the `triton` package, which compiles the GPU's kernels, is missing")
        from moe_infinity.kernels.device.launches import DeviceKernels

        self.device, self.kernels = torch.device("cuda", index), DeviceKernels()
        self._copies = torch.cuda.Stream(self.device)

    def current(self) -> AbstractContextManager[Any]:
        """Within it, kernels are launched on this device."""
        return torch.cuda.device(self.device)

    def free_bytes(self) -> int:
        with self.current():
            torch.cuda.empty_cache()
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

    def fence(self) -> Fence:
        """After the kernels that have been launched so far."""
        event: Fence = torch.cuda.current_stream(self.device).record_event()
        return event

    def copy(self, source: Tensor, target: Tensor, after: Any) -> Fence:
        """Start a copy from the host, once the fence `after` is passed."""
        # A loader's own device is the first, and leaving a stream would open a context there.
        with self.current(), torch.cuda.stream(self._copies):
            self._copies.wait_event(after)
            target.copy_(source, non_blocking=True)
            event: Fence = self._copies.record_event(torch.cuda.Event(blocking=True))
        return event
