"""Memory that we get from the operating system directly."""

import contextlib
import mmap

import psutil
import torch

from moe_infinity.kernels import native
from moe_infinity.kernels.abi import pointer
from moe_infinity.memory.cores import own_cores
from moe_infinity.memory.units import MIB, round_up

_HUGE_PAGE = 2 * MIB
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if psutil.LINUX else 0)


class Arena:
    """Page-aligned bytes that take memory only once they are written, and can give it back."""

    def __init__(self, size: int, *, huge_pages: bool = True) -> None:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE
        self._map = mmap.mmap(-1, size + _HUGE_PAGE, flags=flags)
        whole = torch.frombuffer(self._map, dtype=torch.uint8)
        self._start = -whole.data_ptr() % _HUGE_PAGE
        self.bytes = whole[self._start : self._start + size]
        with contextlib.suppress(AttributeError, OSError):  # a system without huge pages
            self._map.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
        # Any thread may read any weight, so the node that first touched it would serve them all.
        if len(nodes := {core.node for core in own_cores()}) > 1 and native.available():
            listed = sorted(nodes), len(nodes)
            native.core().moe_spread(pointer(whole), len(whole), *listed)

    def release(self, begin: int = 0, end: int | None = None) -> None:
        """Give back the whole pages of a range. They read as zeros afterwards."""
        begin = round_up(self._start + begin, mmap.PAGESIZE)
        end = len(self._map) if end is None else self._start + end - end % mmap.PAGESIZE
        if begin < end:
            self._map.madvise(mmap.MADV_DONTNEED, begin, end - begin)
