"""A model, or a run of its layers, as a list of ops."""

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum

from moe_infinity.model import ops
from moe_infinity.model.ops import Op

_MIXERS = ops.Attention, ops.LatentAttention, ops.CompressedAttention, ops.Scan
_NEED_EVERY_TOKEN = ops.Embed, *_MIXERS, ops.Route


@dataclass(frozen=True)
class ModelSpec:
    """Unless it embeds, its input is [T, hidden]. Printed, it reads like the model."""

    hidden: int  # of all the residual's streams
    ops: tuple[Op, ...]

    def widths(self) -> list[int]:
        """Of each op's result."""
        return list(itertools.accumulate(self.ops, self._width_after, initial=self.hidden))[1:]

    def _width_after(self, before: int, op: Op) -> int:
        match op:
            case ops.Embed() | ops.Add() | ops.GateNgrams():
                return self.hidden
            case ops.HyperConnection() | ops.GatedResidual():
                return self.hidden // op.streams
            case ops.EmbedNgrams():
                return len(op.sizes) * op.width
            case ops.Linear():
                return op.outputs
            case ops.LowRank():
                return before - op.inputs + op.linear.outputs
            case ops.Activation():
                return before // 2 if op.gated else before
            case ops.CompressedAttention():
                return op.heads * op.head_size
            case ops.Attention() | ops.LatentAttention():
                return op.heads * op.value_size
            case ops.Scan():
                return op.heads * op.value_width
        return before

    def for_wanted_rows(self) -> "ModelSpec":
        """What follows the last mixer changes nothing but logits, so most of a prompt can go
        without it. Every token is still routed, so that traces are whole."""
        at = max(at for at, op in enumerate(self.ops, 1) if isinstance(op, _NEED_EVERY_TOKEN))
        return ModelSpec(self.hidden, (*self.ops[:at], ops.SelectRows(), *self.ops[at:]))

    def __str__(self) -> str:
        return "\n".join(_show(op) + "\n" * isinstance(op, ops.Add) for op in self.ops)


def _show(value: object) -> str:
    if dataclasses.is_dataclass(value):
        return f"{type(value).__name__}({', '.join(_unusual_fields(value))})"
    if isinstance(value, tuple):
        return " | ".join(map(str, value))
    if isinstance(value, float):
        return f"{value:g}"
    return value.name if isinstance(value, Enum) else str(value)


def _unusual_fields(op: object) -> Iterator[str]:
    assert dataclasses.is_dataclass(op)
    for field in dataclasses.fields(op):
        if (value := getattr(op, field.name)) != field.default:
            yield f"{field.name}={_show(value)}"
