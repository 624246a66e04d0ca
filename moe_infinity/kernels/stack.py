"""The binding to the C core's run of whole layers."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from moe_infinity.kernels import abi
from moe_infinity.kernels.block import Block, Rotation
from moe_infinity.kernels.experts import ExpertSpec, SharedExpert
from moe_infinity.kernels.native import allocated, core, floats, require
from moe_infinity.kernels.router import Router


@dataclass(frozen=True)
class WholeLayer:
    block: Block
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


class Stack:
    """Its layers agree in the number of experts that a token takes."""

    def __init__(self, layers: Sequence[WholeLayer]) -> None:
        self._layers, self._described = layers, [layer.describe() for layer in layers]

    def __call__(
        self, x: Tensor, rotation: Rotation, first: int, memories: Sequence[bytes]
    ) -> tuple[list[list[list[int]]], Tensor, Tensor]:
        """Run [1, T, H] through the layers from `first`, until one lacks an expert. Returns the
        routes of those that were done. Then their output, or what that one's block returned."""
        layer, count, (_, tokens, hidden) = self._layers[first], len(memories), x.shape
        require(first + count == len(self._layers), "each layer's pages")
        require((tokens, hidden) == (rotation.tokens, layer.block.input.inputs), "x of [1, T, H]")
        total = floats(x).clone()
        normed = torch.empty_like(total)
        routes = torch.empty(count, tokens, layer.router.top_k, dtype=torch.int64)
        done = core().stack(
            layers=b"".join(self._described[first:]),
            memories=(ctypes.c_char_p * count)(*memories),
            count=count,
            rotation=rotation.described,
            x=total.data_ptr(),
            normed=normed.data_ptr(),
            routes=routes.data_ptr(),
        )
        allocated(done < 0)
        return routes[:done].tolist(), total, normed
