"""Programs inside transformers' own forward pass, for a model that has no whole description."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from moe_infinity.hf.fallback.flat import FlatModel
from moe_infinity.runtime.program import Inputs, Program


class ProgramForExperts:
    """Stands in for the `forward` of an experts module. Its block has done the routing."""

    def __init__(self, program: Program) -> None:
        self._program = program

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return self._program.run(
            Inputs(hidden=hidden_states, routes=top_k_index, routing_weights=top_k_weights)
        )


class ProgramForBlock:
    """The same for a block of a router and its experts."""

    def __init__(self, block: nn.Module, program: Program, returns_tuple: bool) -> None:
        self._reference, self._program, self._returns_tuple = block.forward, program, returns_tuple
        # transformers collects router logits through a hook.
        self._hooks = [part._forward_hooks for part in block.modules()]

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if any(self._hooks) or args or kwargs:
            return self._reference(hidden_states, *args, **kwargs)
        y = self._program.run(Inputs(hidden=hidden_states.flatten(0, -2))).view(hidden_states.shape)
        return (y, None) if self._returns_tuple else y


def run_in_place_of(layers: Sequence[Any], program: Program, flat: FlatModel) -> None:
    """In a flat batch, the first layer computes them all."""

    def replace(layer: Any) -> None:
        reference = layer.forward

        def forward(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
            if flat.batch is None:
                return reference(hidden_states, *args, **kwargs)
            if layer is not layers[0]:
                return hidden_states
            return program.run(Inputs(flat.batch, hidden_states[0].flatten(1))).view_as(
                hidden_states
            )

        layer.forward = forward

    for layer in layers:
        replace(layer)
