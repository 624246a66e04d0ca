"""One step's tokens, and their way into and out of the pages."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from moe_infinity.kernels import native, paged
from moe_infinity.kernels.device.interface import PageTables
from moe_infinity.kernels.matrix import ceil_div
from moe_infinity.state.device_tables import DeviceTables, ScanMetadata, Seen, Uploaded
from moe_infinity.state.kinds import KEYS
from moe_infinity.state.memory import StateMemory
from moe_infinity.state.paging import PAGE_SIZE, Paging
from moe_infinity.state.table import Span


@dataclass(frozen=True, slots=True)
class Segment:
    """One sequence's share of a step."""

    tokens: list[int]
    begin: int  # the position of the first
    spans: list[Span]
    # The slots that must get the recurrent state as it is after so many tokens.
    snapshots: Mapping[int, int] = field(default_factory=dict)

    @property
    def end(self) -> int:
        return self.begin + len(self.tokens)


class Batch:
    """A flat batch: many sequences' tokens in one row, with no padding. The segments of one token
    come first."""

    def __init__(self, segments: Sequence[Segment], memory: StateMemory, in_c: bool = True) -> None:
        """Without `in_c`, torch does all of it."""
        self.segments, self.memory = segments, memory
        self._tensor = functools.partial(torch.tensor, device=memory.device)
        self.tokens = [token for s in segments for token in s.tokens]
        self.positions = [at for s in segments for at in range(s.begin, s.end)]
        self.bounds = list(itertools.accumulate((len(s.tokens) for s in segments), initial=0))
        self.singles = sum(len(s.tokens) == 1 for s in segments)
        self.native = in_c and memory.gpu is None and native.available()
        self._places: dict[int, Tensor] = {}
        self._metadata: dict[int, paged.AttentionMetadata] = {}

    @functools.cached_property
    def input_ids(self) -> Tensor:
        return self._tensor([self.tokens])

    @functools.cached_property
    def position_ids(self) -> Tensor:
        return self.uploaded.positions[None] if self.memory.gpu else self._tensor([self.positions])

    def device_tables(self) -> DeviceTables:
        paged = {pool: self.seen(pool) for pool in sorted({*map(self.pool, self.memory.attention)})}
        pools = enumerate(self.memory.layout.pools)
        in_place = {at: self.slots for at, pool in pools if pool.paging.in_place}
        return DeviceTables(self.positions, self.bounds, paged, in_place, self.memory.addresses)

    @functools.cached_property
    def uploaded(self) -> Uploaded:
        """A recorded step sets its own."""
        assert self.memory.gpu
        tables = self.device_tables()
        return tables.place(self.memory.gpu.upload(tables.values))

    def page_tables(self, layer: int) -> PageTables:
        return self.uploaded.pages[self.pool(layer)]

    def paging(self, layer: int, name: str = KEYS) -> Paging:
        return self.memory.layout.pools[self.pool(layer, name)].paging

    def span(self, segment: Segment, layer: int, name: str) -> Span:
        return segment.spans[self.pool(layer, name)]

    def pool(self, layer: int, name: str = KEYS) -> int:
        return self.memory.layout.locations[layer, name].pool

    def place_list(self, pool: int) -> list[int]:
        """Where each token's keys and values go, as a page times its size plus a position."""
        group = self.memory.layout.pools[pool].paging.group
        each = (
            (s.spans[pool], (at // group for at in range(s.begin, s.end))) for s in self.segments
        )
        return [place for span, indices in each for place in _places(span, indices)]

    def places(self, layer: int) -> Tensor:
        if (pool := self.pool(layer)) not in self._places:
            self._places[pool] = self._tensor(self.place_list(pool))
        return self._places[pool]

    def seen(self, pool: int) -> Seen:
        paging = self.memory.layout.pools[pool].paging
        rows, group = [(s, s.spans[pool]) for s in self.segments], paging.group
        width = max(len(span.pages) for _, span in rows)
        tokens = [(at, x.first * PAGE_SIZE) for s, x in rows for at in range(s.begin, s.end)]
        return (
            [x.pages + [0] * (width - len(x.pages)) for _, x in rows],
            self.bounds,
            [paging.first_seen(at) - skipped for at, skipped in tokens],
            [(at + 1) // group - skipped for at, skipped in tokens],
        )

    def metadata(self, layer: int) -> paged.AttentionMetadata:
        if (pool := self.pool(layer)) not in self._metadata:
            self._metadata[pool] = paged.AttentionMetadata(*map(self._tensor, self.seen(pool)))
        return self._metadata[pool]

    @functools.cached_property
    def slots(self) -> ScanMetadata:
        pool = next(at for at, x in enumerate(self.memory.layout.pools) if x.paging.in_place)
        after = ((s, at + 1) for s in self.segments for at in range(s.begin, s.end))
        return ScanMetadata(
            bounds=self.bounds,
            own=[s.spans[pool].pages[0] for s in self.segments],
            begins=[s.begin for s in self.segments],
            snapshots=[s.snapshots.get(length, -1) for s, length in after],
        )

    def slot(self, segment: Segment, layer: int, name: str) -> Tensor:
        """One sequence's recurrent state."""
        return self.memory.tensors[layer, name][self.span(segment, layer, name).pages[0]]

    def save(self, segment: Segment, layer: int, name: str, state: Callable[[int], Tensor]) -> None:
        """Write a recurrent state, which is given by the sequence's length, and its snapshots."""
        for length, slot in segment.snapshots.items():
            self.memory.tensors[layer, name][slot] = state(length)
        self.slot(segment, layer, name).copy_(state(segment.end))

    def continued(
        self, segment: Segment, layer: int, name: str, x: Tensor, blank: int = 0
    ) -> Tensor:
        """[..., tokens] after the last inputs, which a recurrent state holds. It updates that."""
        state = self.slot(segment, layer, name)
        whole = torch.cat([state if segment.begin else torch.full_like(state, blank), x], dim=-1)
        self.save(
            segment, layer, name, lambda n: whole.narrow(-1, n - segment.begin, state.shape[-1])
        )
        return whole

    def store(self, layer: int, keys: Tensor, values: Tensor) -> None:
        """Write the whole step's [1, heads, T, D]."""
        if (gpu := self.memory.gpu) and keys.shape[1] == values.shape[1]:
            kv = self.memory.kv_pages(layer)
            gpu.kernels.store(keys[0], values[0], kv, self.page_tables(layer))
            return
        places = self.places(layer)
        for pages, x in zip(self.memory.attention[layer], (keys, values), strict=True):
            if self.native:
                paged.store(pages, x, places)
            else:
                _scatter(pages.tensor, x, places)

    def write(self, segment: Segment, layer: int, name: str, first: int, x: Tensor) -> None:
        """Put [1, heads, n, D] at one sequence's entries from `first` on."""
        places = _places(self.span(segment, layer, name), range(first, first + x.shape[2]))
        _scatter(self.memory.tensors[layer, name], x, self._tensor(places))

    def read(self, segment: Segment, layer: int, name: str, first: int, end: int) -> Tensor:
        """One sequence's entries [first, end), as float32 [1, heads, n, D]."""
        span = self.span(segment, layer, name)
        return gather(self.memory.tensors[layer, name], span, first, end).float()


def gather(pages: Tensor, span: Span, first: int, end: int) -> Tensor:
    """Entries [first, end) of [pages, heads, page size, D], as [1, heads, n, D]."""
    table = span.pages[first // PAGE_SIZE - span.first : ceil_div(end, PAGE_SIZE) - span.first]
    index = torch.tensor(table, dtype=torch.int64, device=pages.device)
    entries = pages.transpose(0, 1)[:, index].flatten(1, 2)
    return entries.narrow(1, first % PAGE_SIZE, end - first)[None]


def _places(span: Span, indices: Iterable[int]) -> list[int]:
    pages, skipped = span.pages, span.first
    return [pages[at // PAGE_SIZE - skipped] * PAGE_SIZE + at % PAGE_SIZE for at in indices]


def _scatter(pages: Tensor, x: Tensor, places: Tensor) -> None:
    pages[places // PAGE_SIZE, :, places % PAGE_SIZE] = x[0].transpose(0, 1).to(pages)
