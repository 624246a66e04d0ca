"""What one layer remembers of a sequence. A new kind of layer gets its class here.

A kind says what a page of it holds and how it is paged. Its bytes follow from the first, and from
the second how `PageTable` forks and truncates it.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from moe_infinity.state.paging import PAGE_SIZE, InPlace, Paging, Sliding

KEYS, VALUES = "keys", "values"
CONV_STATE, SCAN_STATE = "conv:0", "scan:0"  # of a recurrent mixer that has one of each
NGRAM_CONV, NGRAM_TOKENS = "conv:1", "conv:2"
# By whether they are an indexer's.
ENTRIES = {True: "entries:indexer", False: "entries:compressor"}
TAILS = {True: "tail:indexer", False: "tail:compressor"}


class Field(NamedTuple):
    """One tensor in a page."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class LayerState(Protocol):
    @property
    def layer(self) -> int:
        """transformers' index of it. A layer may have states of several kinds."""

    @property
    def paging(self) -> Paging: ...

    @property
    def fields(self) -> Mapping[str, Field]:
        """By names that are unique within the layer."""


@dataclass(frozen=True)
class FullAttention:
    """Keys and values of every token."""

    layer: int
    keys: tuple[int, int]  # heads, D
    values: tuple[int, int]
    dtype: torch.dtype

    @property
    def paging(self) -> Paging:
        return Paging()

    @property
    def fields(self) -> Mapping[str, Field]:
        shapes = {KEYS: self.keys, VALUES: self.values}
        return {
            name: Field((heads, PAGE_SIZE, width), self.dtype)
            for name, (heads, width) in shapes.items()
        }


@dataclass(frozen=True)
class Window(FullAttention):
    """Keys and values of a sliding or chunked window. What falls out of it is freed."""

    window: Sliding

    @property
    def paging(self) -> Paging:
        return self.window


@dataclass(frozen=True)
class Latent(FullAttention):
    """MLA: `keys` are the latent vectors that every head's keys and values are made from, and
    `values` the rotary part of the keys."""

    window: Paging

    @property
    def paging(self) -> Paging:
        return self.window


@dataclass(frozen=True)
class IndexerKeys:
    """What a sparse indexer or a compressor scores: a vector for each `group` of tokens."""

    layer: int
    name: str
    width: int
    group: int
    dtype: torch.dtype

    @property
    def paging(self) -> Paging:
        return Paging(PAGE_SIZE * self.group)

    @property
    def fields(self) -> Mapping[str, Field]:
        return {self.name: Field((1, PAGE_SIZE, self.width), self.dtype)}


@dataclass(frozen=True)
class Recurrent:
    """A state of fixed size: a scan's, a convolution's last inputs, or a compressor's open group.
    It is never narrowed, as its rounding errors would add up over the whole sequence."""

    layer: int
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def paging(self) -> Paging:
        return InPlace()

    @property
    def fields(self) -> Mapping[str, Field]:
        return {self.name: Field(self.shape, self.dtype)}
