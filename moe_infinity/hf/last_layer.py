"""The last layer's experts change nothing but logits, so most of a prompt can go without them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from moe_infinity.hf.flat import FlatModel
from moe_infinity.hf.native_stack import MOST_STACKED_TOKENS
from moe_infinity.hf.recognition import far_batch
from moe_infinity.hf.shapes import Shapes
from moe_infinity.hf.trial import failure_is_an_answer, noise
from moe_infinity.layers.experts import ExpertsFunction


class WantedRows:
    """Gives the places of the step's tokens whose logits are wanted, or None to compute all."""

    def __init__(self, model: nn.Module, flat: FlatModel) -> None:
        self._flat = flat
        self._hooks = [x for m in model.modules() for x in (m._forward_hooks, m._forward_pre_hooks)]

    def __call__(self, tokens: int) -> Sequence[int] | None:
        # A stack computes every row, and its bits must be those of one layer at a time.
        if tokens <= MOST_STACKED_TOKENS or any(self._hooks):
            return None
        wanted = self._flat.wanted
        return None if wanted is None or len(wanted) == tokens else wanted


def feeds_only_logits(
    attach: Callable[[ExpertsFunction], None], flat: FlatModel, shapes: Shapes
) -> bool:
    """Whether a layer has a row for each token, and no row reaches a later token's logits.
    `attach` gives that layer a stand-in for its experts."""

    def last_logits(loudness: float) -> Tensor:
        batch = far_batch(flat, shapes)

        def experts(hidden_states: Tensor, *_: object, **__: object) -> Tensor:
            output = torch.zeros_like(hidden_states)
            output[:-1] = loudness * noise(batch.bounds[-1] - 1, output.shape[1])
            return output

        attach(experts)
        return flat.run(batch, [batch.bounds[-1] - 1])

    with failure_is_an_answer():
        return last_logits(1).equal(last_logits(0))
    return False
