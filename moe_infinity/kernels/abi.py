"""The C core's types, as csrc/moe.h declares them."""

import re
from pathlib import Path
from typing import Any

import cffi
from torch import Tensor

_CSRC = Path(__file__).parents[1] / "csrc"

ffi: Any = cffi.FFI()
for _header in re.findall(r'#include "(.+)"', (_CSRC / "moe.h").read_text("utf-8")):
    ffi.cdef((_CSRC / _header).read_text("utf-8"))
ffi.cdef("int omp_pause_resource_all(int kind); void omp_set_num_threads(int count);")


def pointer(x: Tensor | int | None) -> Any:
    """To a tensor's data, or an address. It keeps nothing alive."""
    return ffi.cast("void *", x.data_ptr() if isinstance(x, Tensor) else x or 0)


class Structs:
    """Makes structs that point to each other, and keeps them alive."""

    def __init__(self) -> None:
        self._kept: list[object] = []

    def new(self, kind: str, content: Any) -> Any:
        self._kept.append(struct := ffi.new(kind, content))
        return struct

    def pointer(self, x: Tensor | None) -> Any:
        self._kept.append(x)
        return pointer(x)
