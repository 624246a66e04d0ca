"""The C core's reader threads, and the read plans that they follow."""

import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from moe_infinity.cache.base import Supply
from moe_infinity.kernels.abi import Structs, ffi, pointer
from moe_infinity.kernels.native import allocated, core
from moe_infinity.storage.source import LoadUnit, ReadPlan

THREADS = 4
_this_thread = threading.local()


def on_a_reader() -> bool:
    return getattr(_this_thread, "is_reader", False)


class PlannedReads:
    """The C core's `source`. A unit comes by Python only if its plan fails, or if it has none."""

    def __init__(
        self,
        readers: Any,
        supply: Supply,
        units: Sequence[LoadUnit],
        memory: Tensor,
        slot_of: Callable[[int, int], Tensor],
    ) -> None:
        """`slot_of` gives the buffer of a key at an offset into `memory`."""
        self.failures: dict[int, Exception] = {}  # of each key's last load
        self._readers, self._supply, self._slot_of = readers, supply, slot_of
        source, structs = supply.source, Structs()
        files = source.open_files() if source else {}
        self._paths, extents, plans = list(files), list[tuple[int, ...]](), []
        numbers = {path: at for at, path in enumerate(files)}
        for plan in map(source.plan, units) if source else [ReadPlan()] * len(supply.layouts):
            plans.append((len(extents), len(plan.extents), plan.checksummed, plan.checksum))
            extents += [(numbers[path], *rest) for path, *rest in plan.extents]
        self._structs, self._extents = structs, structs.new("extent[]", extents)
        self._callback = ffi.callback("int(int64_t, int64_t)", self._load)
        fields = {
            "files": structs.new("source_file[]", [(x.direct, x.buffered) for x in files.values()]),
            "extents": self._extents,
            "plans": structs.new("read_plan[]", plans),
            "memory": pointer(memory if source else None),
            "load": self._callback,
        }
        self.described = structs.new("source *", fields)
        if source:
            source.also_read(self._digests)
        self._trust()

    def serve(self, cache: Any) -> None:
        allocated(core().moe_readers_serve(self._readers, cache, self.described, THREADS))

    def _trust(self) -> None:
        source = self._supply.source
        for at, file in enumerate(source.open_files().values() if source else ()):
            stamp = file.stamp.size, file.stamp.mtime_ns, file.stamp.ctime_ns
            described = self.described.files + at
            core().moe_readers_trust(self._readers, described, stamp, file.wants_digests)

    def _load(self, key: int, offset: int) -> bool:
        _this_thread.is_reader = True
        try:
            self._supply.load(key, self._slot_of(key, offset))
            self._trust()
        except Exception as error:
            self.failures[key] = error
            return False
        self.failures.pop(key, None)
        return True

    def _digests(self, path: Path) -> Iterator[tuple[int, int, int]]:
        for extent in self._extents:
            if extent.has_digest and self._paths[extent.file] == path:
                yield extent.offset, extent.needed, extent.digest
