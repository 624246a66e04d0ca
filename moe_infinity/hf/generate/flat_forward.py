"""transformers' `forward` on a padded batch, computed as flat steps on our own state."""

import inspect
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import DynamicCache

from moe_infinity.gpu.device import Gpu
from moe_infinity.hf.generate.paged_cache import PagedCache, adopt, can_adopt
from moe_infinity.hf.generate.rows import Rows
from moe_infinity.hf.runner import FlatRunner, Step
from moe_infinity.hf.shapes import Shapes
from moe_infinity.memory.budget import WorkingMemory
from moe_infinity.memory.footprint import LEAST_STEP_TOKENS, UNLIMITED, Extent, Footprint
from moe_infinity.memory.units import mib
from moe_infinity.state.batch import Segment
from moe_infinity.state.layout import StateLayout

_UNDERSTOOD = {"input_ids", "attention_mask", "position_ids", "cache", "past_key_values"}
_UNDERSTOOD |= {"use_cache", "logits_to_keep", "return_dict"}
_EXTRA_OUTPUTS = "output_attentions", "output_hidden_states", "output_router_logits"

Observer = Callable[[int, NDArray[np.int64]], None]  # a row, and places in its trace


@dataclass(frozen=True)
class PlainCall:
    """A call that asks for logits of token ids, and nothing else."""

    tokens: list[list[int]]  # each row's new ones, without padding
    width: int  # with padding
    keep: int  # the last tokens of each row whose logits are wanted
    cache: Any
    returns_cache: bool


class _Held(NamedTuple):
    """Memory that is taken through all of a call's steps, and the call's name in a refusal."""

    size: int
    what: str


def cache_of(named: Mapping[str, Any]) -> Any:
    return named.get("past_key_values") if named.get("cache") is None else named["cache"]


def describe_pass(rows: int, length: int, all_logits: bool, beside: int) -> str:
    """For a refusal."""
    what = f"{rows} x {length} tokens"
    if all_logits:
        what += " with the logits of each (see `logits_to_keep`)"
    return f"{what}, and {mib(beside)} for sampling and outputs" if beside else what


def _real_lengths(mask: Any) -> list[int] | None:
    """Each row's, if the mask only skips padding on the left. These are lists because each kind of
    torch call is slow once a step's weights have swept it out of the CPU's caches."""
    if not torch.is_tensor(mask) or mask.ndim != 2:
        return None
    rows = [(row, row.count(0)) for row in mask.tolist()]
    if any(any(row[:padding]) for row, padding in rows):
        return None
    return [len(row) - padding for row, padding in rows]


def is_left_padded(mask: Any) -> bool:
    return mask is None or _real_lengths(mask) is not None


def _count_up_to(positions: Tensor, ends: list[int], width: int) -> bool:
    """Whether each row's real tokens have their usual positions."""
    if positions.shape[-1] != width:
        return False
    rows = (positions if positions.ndim == 2 else positions.reshape(-1, width)).tolist()
    rows *= len(ends) if len(rows) == 1 else 1
    return all(
        row[max(0, width - end) :] == [*range(max(0, end - width), end)]
        for row, end in zip(rows, itertools.cycle(ends))
    )


class FlatForward:
    def __init__(
        self,
        model: Any,
        runner: FlatRunner,
        layout: StateLayout,
        shapes: Shapes,
        footprint: Footprint,
        budget: WorkingMemory,
        gpu: Gpu | None,
    ) -> None:
        self._config, self._runner, self._layout = model.config, runner, layout
        self._shapes, self.footprint, self._budget, self._gpu = shapes, footprint, budget, gpu
        self._probe = runner.model.probe
        self._has_positions = "position_ids" in inspect.signature(model.forward).parameters
        text = model.config.get_text_config()
        self._defaults = {
            name: any(getattr(config, name, False) for config in (model.config, text))
            for name in (*_EXTRA_OUTPUTS, "use_cache", "return_dict")
        }

    @property
    def reference_chunks_carry(self) -> bool:
        """Whether transformers' own prefill may be cut into chunks."""
        stepped = any(backend.stepped for backend in self._runner.model.backends.values())
        return self._probe.cache_class is DynamicCache and not stepped

    def takes(self, cache: Any) -> bool:
        if isinstance(cache, PagedCache):
            return cache.rows.layout is self._layout
        return cache is None or can_adopt(cache, self._probe.cache_class)

    def plain(self, named: Mapping[str, Any]) -> PlainCall | None:
        """None for a call that only transformers' own forward pass can answer."""
        given = self._defaults | {name: x for name, x in named.items() if x is not None}
        ids, keep, cache = given.get("input_ids"), given.get("logits_to_keep", 0), cache_of(named)
        if any(value is not False for name, value in given.items() if name not in _UNDERSTOOD):
            return None
        if not (isinstance(ids, Tensor) and type(keep) is int and given["return_dict"]):
            return None
        counts = self._real_tokens(ids, given, cache) if self.takes(cache) else None
        width = ids.shape[1]
        keep = min(keep or width, width)
        if counts is None or keep > min(counts):
            return None
        tokens = [row[width - count :] for row, count in zip(ids.tolist(), counts, strict=True)]
        return PlainCall(tokens, width, keep, cache, bool(given["use_cache"]) or cache is not None)

    def _real_tokens(self, ids: Tensor, given: Mapping[str, Any], cache: Any) -> list[int] | None:
        """How many each row adds, if the mask and the positions only skip padding on the left."""
        (count, width), mask = ids.shape, given.get("attention_mask")
        rows = cache.rows if isinstance(cache, PagedCache) else None
        before = [state.length for state in rows.states] if rows else [0] * count
        length = width + (rows.length if rows else 0)
        ends = [length] * count if mask is None else _real_lengths(mask)
        if ends is None or (mask is not None and mask.shape != (count, length)):
            return None
        if before != [max(0, end - width) for end in ends]:
            return None
        if (positions := given.get("position_ids")) is not None:
            if not _count_up_to(positions, ends, width):
                return None
        elif self._has_positions and min(ends) < length:
            return None
        return [min(end, width) for end in ends]

    def __call__(self, call: PlainCall, observe: Observer, beside: int) -> Any:
        """`beside` is the bytes that the caller needs too."""
        count, cache, kind = len(call.tokens), call.cache, self._probe.cache_class
        if cache is None:
            cache = DynamicCache(config=self._config) if kind is DynamicCache else kind()
        paged = isinstance(cache, PagedCache)
        rows = cache.rows if paged else Rows(self._layout, count, self._budget.available, self._gpu)
        value_bytes = 4 + self._shapes.dtype.itemsize
        held = _Held(
            beside + count * call.keep * self._shapes.vocabulary * value_bytes,
            describe_pass(count, rows.length + call.width, call.keep > 1, beside),
        )
        self._require(call, rows, held)
        if not paged:
            adopt(cache, rows)
        logits = self._logits(call, rows, held, observe)
        rows.length += call.width
        return self._probe.output_class(logits=logits, cache=cache if call.returns_cache else None)

    def _require(self, call: PlainCall, rows: Rows, held: _Held) -> None:
        """Refuse what cannot fit, before any state changes."""
        count, length = len(call.tokens), rows.length + call.width
        if call.width > 1:
            whole = length > self._shapes.steady_length
            step = call.width if whole else LEAST_STEP_TOKENS
            work = self.footprint.step_bytes([Extent(step, length)] * (count if whole else 1), 1)
            states = count * self._layout.sequence_bytes(length, step)
            self._budget.require(states + work + held.size, held.what)

    def _logits(self, call: PlainCall, rows: Rows, held: _Held, observe: Observer) -> Tensor:
        """[rows, keep, V]"""
        left, total, result = dict(enumerate(call.tokens)), len(call.tokens) * call.keep, None
        while left:
            counts = self._reserve_step(call, rows, left, held)
            segments, wanted, targets, at = [], list[int](), list[int](), 0
            for row, count in counts.items():
                state, rest = rows.states[row], len(left[row])
                rows.table.extend(state, state.length + count)
                segments.append(Segment(left[row][:count], state.length, state.spans))
                kept = range(max(0, rest - call.keep), count)
                wanted += [at + token for token in kept]
                targets += [(row + 1) * call.keep - rest + token for token in kept]
                at += count
            rows.prepare()
            logits, routes = self._runner.run(Step(segments, wanted), rows.memory)
            if targets == [*range(total)]:
                result = logits
            else:
                result = logits.new_empty(total, logits.shape[1]) if result is None else result
                result[targets] = logits
            places = routes.places(at)
            for (row, count), segment in zip(counts.items(), segments, strict=True):
                rows.table.advance(rows.states[row], segment.end)
                observe(row, places[:count])
                places, left[row] = places[count:], left[row][count:]
            left = {row: tokens for row, tokens in left.items() if tokens}
        assert result is not None
        return result.view(len(call.tokens), call.keep, -1)

    def _reserve_step(
        self, call: PlainCall, rows: Rows, left: Mapping[int, list[int]], held: _Held
    ) -> dict[int, int]:
        """The largest next step that fits, as each row's number of tokens."""
        length = rows.length + call.width
        whole = call.width == 1 or length > self._shapes.steady_length
        for chunk in [UNLIMITED] if whole else self.footprint.chunks(sum(map(len, left.values()))):
            counts, room = {}, chunk
            for row, tokens in left.items():
                if room:
                    counts[row] = min(len(tokens), room)
                    room -= counts[row]
            ends = [(rows.states[row], rows.states[row].length + n) for row, n in counts.items()]
            pages = sum(self._layout.bytes_of(rows.table.lacking(*each)) for each in ends)
            extents = [Extent(end - state.length, end) for state, end in ends]
            logit_rows = sum(min(count, call.keep) for count in counts.values())
            work = self.footprint.step_bytes(extents, logit_rows)
            kept = rows.most_bytes(pages) + held.size
            thirds = 3 if chunk > self.footprint.prefill_tokens else 4
            if kept + work * thirds // 3 <= self._budget.available:
                break
        self._budget.reserve(kept + work, held.what)
        return dict(sorted(counts.items(), key=lambda item: item[1] > 1))
