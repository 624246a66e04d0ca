"""Choose each layer's KV type. float16 is finer than bfloat16, but it ends at 65,504."""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor

from moe_infinity.hf.fallback.flat import FlatModel, narrowed
from moe_infinity.hf.fallback.trial import (
    PROMPTS,
    failure_is_an_answer,
    layer_of,
    lone_batch,
    noise,
)
from moe_infinity.state.kinds import LayerState
from moe_infinity.state.layout import StateLayout

_LOUD = 2.0**16  # a norm undoes this, and a layer without one has no bound
_MARGIN = 4  # the largest of a dozen draws is all but never a quarter of their deviation


def float16_where_safe(model: Any, flat: FlatModel, hidden: int) -> StateLayout:
    """The other layers get bfloat16.

    A normed input is `sqrt(hidden)` long. So no input makes a projection larger than that many
    times its deviation on noise, and a layer is safe if its states on noise leave so much room.
    """
    batch = lone_batch(flat, PROMPTS[0])
    with contextlib.ExitStack() as hooks, failure_is_an_answer():
        for layer in {model.get_submodule(layer_of(path)) for path in flat.backends}:
            hooks.enter_context(layer.register_forward_pre_hook(_feed_noise))
        flat.run(batch, [0])
    most = torch.finfo(torch.float16).max / (_MARGIN * math.sqrt(hidden))

    def kv_type(state: LayerState) -> torch.dtype:
        tensors = (batch.memory.tensors[state.layer, name] for name in state.fields)
        peaks = (x.abs().max() for x in tensors if x.numel())
        return torch.float16 if all(0 < float(x) <= most for x in peaks) else torch.bfloat16

    return StateLayout([narrowed(state, kv_type(state)) for state in flat.probe.states])


def _feed_noise(_: object, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return _LOUD * noise(*args[0].shape).to(args[0]), *args[1:]
