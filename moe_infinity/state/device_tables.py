"""What a GPU's kernels read of a step, in one upload: positions, page tables and slots."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from moe_infinity.kernels.device.interface import PageTables, ScanTables

Seen = tuple[list[list[int]], list[int], list[int], list[int]]  # of `AttentionMetadata`


class ScanMetadata(NamedTuple):
    """Where the recurrent states are."""

    bounds: list[int]  # [S + 1]: where each sequence's tokens begin
    own: list[int]  # [S]: its slot
    begins: list[int]  # [S]: its first token's position; at 0 it has no state yet
    snapshots: list[int]  # [T]: a slot that also gets the state after this token, or -1


class Uploaded(NamedTuple):
    positions: Tensor
    pages: dict[int, PageTables]  # by pool
    slots: dict[int, ScanTables]


class DeviceTables:
    """Pages come last. So all else lies alike in any step of as many tokens and sequences."""

    def __init__(
        self,
        positions: Sequence[int],
        bounds: Sequence[int],
        paged: Mapping[int, Seen],
        in_place: Mapping[int, ScanMetadata],
        addresses: Sequence[tuple[int, int]],
    ) -> None:
        """`addresses` has each pool's, and the size of its pages."""

        def address(pool: int, pages: ArrayLike) -> NDArray[np.int64]:
            flat: NDArray[np.int64] = np.ravel(pages)
            return np.where(flat < 0, 0, addresses[pool][0] + addresses[pool][1] * flat)

        self._counts = [end - begin for begin, end in itertools.pairwise(bounds)]
        self._paged, self._in_place, pages = list(paged), list(in_place), list[NDArray[np.int64]]()
        fields: list[Sequence[int] | NDArray[np.int64]] = [positions, bounds]
        for pool, (tables, _, starts, ends) in paged.items():
            firsts = sum(map(len, pages)) + len(tables[0]) * np.arange(len(tables))
            fields += [firsts.repeat(self._counts), starts, ends]
            pages.append(address(pool, tables))
        for pool, (_, own, begins, snapshots) in in_place.items():
            in_prompt = (np.equal(begins, 0) | np.greater(self._counts, 1)).repeat(self._counts)
            fields += [address(pool, own), begins, address(pool, snapshots), in_prompt]
        self._sizes = [len(field) for field in fields]
        self.values: NDArray[np.int64] = np.concatenate([*fields, *pages])

    def place(self, values: Tensor) -> Uploaded:
        """In a tensor that begins with the `values`."""
        positions, bounds, *rest, pages = values.split(
            [*self._sizes, len(values) - sum(self._sizes)]
        )
        fields, shape = iter(rest), (self._counts.count(1), max(self._counts))
        paged = {
            pool: PageTables(pages, next(fields), bounds, next(fields), next(fields), *shape)
            for pool in self._paged
        }
        slots = {pool: ScanTables(bounds, *itertools.islice(fields, 4)) for pool in self._in_place}
        return Uploaded(positions, paged, slots)
