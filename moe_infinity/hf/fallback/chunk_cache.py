"""What a reference mixer takes for transformers' cache, on one chunk of a flat batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_infinity.kernels.matrix import ceil_div
from moe_infinity.memory.footprint import UNLIMITED
from moe_infinity.state.batch import Batch, Segment
from moe_infinity.state.kinds import KEYS, VALUES

# The roles that transformers' caches give to states other than keys and values.
CONV, SCAN, LINEAR, ENTRIES, TAIL = "conv", "scan", "linear", "entries", "tail"


def state_name(role: str, which: int | str) -> str:
    return f"{role}:{which}"


@dataclass(frozen=True, slots=True)
class Chunk:
    """Positions [begin, end) of a segment."""

    segment: Segment
    begin: int
    end: int
    at: int  # where they start in the flat batch


class ChunkCache:
    """The methods and their arguments are those of transformers' `Cache`.

    Several chunks are rows of one batch. Each must then be one token that follows others, and the
    mixer must have recurrent states only.
    """

    def __init__(self, batch: Batch, chunks: Sequence[Chunk], stepped: bool) -> None:
        """With `stepped`, a scan goes token by token, as if every state were to be kept."""
        self._batch, self._chunks, self._stepped = batch, chunks, stepped
        self._segment, self._begin, self._end = chunks[0].segment, chunks[0].begin, chunks[0].end
        self._lent: dict[tuple[int, str], Tensor] = {}  # copies that the mixer changes in place

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """Layers take it for a position, which in a trial is not the same."""
        return self._batch.positions[self._chunks[0].at]

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return self._begin

    def has_previous_state(self, layer_idx: int | None = None, state_idx: int = 0) -> bool:
        return self._begin > 0

    def is_recording_past(self, layer_idx: int) -> bool:
        return False

    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        """The page table counts."""

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return UNLIMITED if self._stepped else 0

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        first = self._batch.paging(layer_idx).first_seen(self._begin)
        return self._end - first, first

    def update(
        self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        batch, first = self._batch, self._batch.paging(layer_idx).first_seen(self._begin)
        batch.write(self._segment, layer_idx, KEYS, self._begin, keys)
        batch.write(self._segment, layer_idx, VALUES, self._begin, values)
        return (
            batch.read(self._segment, layer_idx, KEYS, first, self._end),
            batch.read(self._segment, layer_idx, VALUES, first, self._end),
        )

    def update_compressed_states(
        self,
        states: Tensor,
        layer_idx: int,
        attention_mask: Tensor,
        query_length: int,
        group_size: int = 1,
        name: str = "indexer",
        tail: Tensor | None = None,
        groups: Tensor | None = None,
    ) -> Tensor:
        if tail is not None:
            self._set(layer_idx, state_name(TAIL, name), tail)
        where = self._segment, layer_idx, state_name(ENTRIES, name)
        self._batch.write(*where, self._begin // group_size, states[:, None])
        return self._batch.read(*where, 0, ceil_div(self._end, group_size))[:, 0]

    def get_compression_tail(self, layer_idx: int, name: str = "indexer") -> Tensor | None:
        return self._get(layer_idx, state_name(TAIL, name))

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        key = layer_idx, state_name(CONV, state_idx)
        state = self._get(*key)
        if state is not None and len(self._chunks) > 1:
            self._lent[key] = state
        return state

    def update_conv_state(self, x: Tensor, layer_idx: int, state_idx: int = 0, **_: Any) -> Tensor:
        key = layer_idx, state_name(CONV, state_idx)
        kept, before = self._batch.memory.tensors[key].shape[-1], self._get(*key)
        self._lent.pop(key, None)
        if before is None:
            whole = F.pad(x, (max(0, kept - x.shape[-1]), 0))
        else:
            whole = torch.cat([before, x], dim=-1)
        self._set(*key, whole[..., -kept:])
        return whole

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self._get(layer_idx, state_name(SCAN, state_idx))

    def update_recurrent_state(
        self, states: Tensor | list[Tensor], layer_idx: int, state_idx: int = 0, **_: Any
    ) -> Tensor:
        last = states[-1] if isinstance(states, list) else states
        self._set(layer_idx, state_name(SCAN, state_idx), last)
        return last

    def get_linear_cache(self, layer_idx: int) -> Tensor | None:
        return self._get(layer_idx, state_name(LINEAR, 0))

    def set_linear_cache(self, layer_idx: int, state: Tensor) -> None:
        self._set(layer_idx, state_name(LINEAR, 0), state)

    def finish(self) -> None:
        for key, state in self._lent.items():
            self._set(*key, state)

    def _slots(self, layer: int, name: str) -> list[Tensor]:
        all_slots = self._batch.memory.tensors[layer, name]
        return [all_slots[self._batch.span(p.segment, layer, name).pages[0]] for p in self._chunks]

    def _get(self, layer: int, name: str) -> Tensor | None:
        """[rows, ...]: for one row, the slot itself."""
        if not self._begin or (layer, name) not in self._batch.memory.tensors:
            return None
        slots = self._slots(layer, name)
        return slots[0][None] if len(slots) == 1 else torch.stack(slots)

    def _set(self, layer: int, name: str, state: Tensor) -> None:
        for slot, row in zip(self._slots(layer, name), state, strict=True):
            slot.copy_(row)
