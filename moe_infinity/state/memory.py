"""The tensors behind the page table."""

import math
import mmap
from collections.abc import Sequence

import torch

from moe_infinity.gpu.device import Gpu
from moe_infinity.kernels.paged import Pages
from moe_infinity.memory.arena import Arena
from moe_infinity.memory.units import round_up
from moe_infinity.state.pages import PAGE_SIZE

Shape = tuple[int, int]  # heads, D
LayerShapes = Sequence[tuple[Shape, Shape]]  # each layer's keys and values


def page_bytes(shapes: LayerShapes, dtype: torch.dtype) -> int:
    values = sum(math.prod(shape) for layer in shapes for shape in layer)
    return round_up(values * PAGE_SIZE * dtype.itemsize, mmap.PAGESIZE)


class KVMemory:
    """A page holds its tokens' keys and values for all layers in one piece, so a freed page's
    memory can go back to the system, and from there to the expert cache. A GPU keeps it."""

    def __init__(
        self, shapes: LayerShapes, dtype: torch.dtype, pages: int, gpu: Gpu | None = None
    ) -> None:
        self.page_bytes, self.gpu = page_bytes(shapes, dtype), gpu
        self._arena = None
        if gpu:
            memory = torch.zeros(pages * self.page_bytes, dtype=torch.uint8, device=gpu.device)
        else:
            self._arena = Arena(pages * self.page_bytes, huge_pages=False)
            memory = self._arena.bytes
        whole = memory.view(dtype).view(pages, -1)
        views, at = [], 0
        for heads, width in (shape for layer in shapes for shape in layer):
            size = heads * PAGE_SIZE * width
            views.append(Pages(whole[:, at : at + size].view(pages, heads, PAGE_SIZE, width)))
            at += size
        self.layers = list(zip(views[0::2], views[1::2], strict=True))

    def release(self, page: int) -> None:
        if self._arena:
            self._arena.release(page * self.page_bytes, (page + 1) * self.page_bytes)
