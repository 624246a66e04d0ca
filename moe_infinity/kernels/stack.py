"""The binding to the C core's run of whole layers."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from moe_infinity.kernels import abi
from moe_infinity.kernels.experts import ExpertSpec, SharedExpert
from moe_infinity.kernels.native import allocated, core, floats, require
from moe_infinity.kernels.paged import AttentionBlock, Pages, Reach
from moe_infinity.kernels.router import Router


@dataclass(frozen=True)
class WholeLayer:
    block: AttentionBlock
    router: Router
    spec: ExpertSpec
    shared: SharedExpert | None
    experts: int  # the address of a table of each one's `expert_address`, or 0 if it is absent

    def describe(self) -> bytes:
        layer = abi.Layer(
            block=self.block.described,
            router=self.router.described,
            spec=self.spec.described,
            experts=self.experts,
            shared=self.shared.as_expert if self.shared else None,
        )
        return bytes(layer)


def layer_memory(pages: tuple[Pages, Pages], places: Tensor, reach: Reach) -> bytes:
    """The C core's struct."""
    keys, values = pages
    address = places.data_ptr().to_bytes(8, sys.byteorder)
    return keys.described + values.described + reach.described + address


class Stack:
    """Its layers agree in their rotation, and in the number of experts that a token takes."""

    def __init__(self, layers: Sequence[WholeLayer]) -> None:
        self._layers, self._described = layers, [layer.describe() for layer in layers]

    def __call__(
        self, x: Tensor, cos: Tensor, sin: Tensor, first: int, memories: Sequence[bytes]
    ) -> tuple[list[list[list[int]]], Tensor, Tensor]:
        """Run [1, T, H] through the layers from `first`, until one lacks an expert. Returns the
        routes of those that were done. Then their output, or what that one's block returned."""
        layer, count, (_, tokens, hidden) = self._layers[first], len(memories), x.shape
        require(first + count == len(self._layers), "each layer's pages")
        require(hidden == layer.block.qkv.inputs, "as many inputs as the matrix has")
        total, cos, sin = floats(x).clone(), floats(cos), floats(sin)
        normed = torch.empty_like(total)
        routes = torch.empty(count, tokens, layer.router.top_k, dtype=torch.int64)
        done = core().stack(
            layers=b"".join(self._described[first:]),
            memories=b"".join(memories),
            count=count,
            rotation=layer.block.rotation(cos, sin, tokens),
            tokens=tokens,
            x=total.data_ptr(),
            normed=normed.data_ptr(),
            routes=routes.data_ptr(),
        )
        allocated(done < 0)
        return routes[:done].tolist(), total, normed
