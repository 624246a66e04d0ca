"""The `forward` methods that recognised modules get. recognition.py decides which do."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from moe_infinity.distributed.ranks import Ranks
from moe_infinity.hf.flat_cache import FlatCache
from moe_infinity.hf.survey import first_output
from moe_infinity.kernels import native
from moe_infinity.kernels.paged import AttentionBlock
from moe_infinity.layers.attention import Scoring, attend
from moe_infinity.state.batch import Batch


@dataclass(frozen=True, eq=False)
class NativeNorm:
    weight: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return native.rms_norm(x, self.weight, self.eps)


class NativeRouter:
    """For a block of a router and its experts."""

    def __init__(self, stock: Callable[..., Any], router: Any, experts: nn.Module) -> None:
        self._stock, self._experts = stock, experts
        self._weight, self._top_k = router.weight, router.top_k
        self._hooks = router._forward_hooks  # transformers collects router logits through one

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self._hooks or args or kwargs:
            return self._stock(hidden_states, *args, **kwargs)
        rows = hidden_states.reshape(-1, hidden_states.shape[-1])
        routing = native.route(rows, self._weight, self._top_k)
        return self._experts.forward(rows, *routing).view(hidden_states.shape)


@dataclass(frozen=True, eq=False)
class NativeLayer:
    """For a layer of norm, attention, residual, norm, feed-forward, residual, in a flat batch."""

    stock: Callable[..., Any]
    block: AttentionBlock
    index: int
    feed_forward: nn.Module
    ranks: Ranks | None  # if they divide its heads

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        cache = kwargs.get("cache")
        if not isinstance(cache, FlatCache):
            return self.stock(hidden_states, *args, **kwargs)
        return self.compute(hidden_states, cache.batch, *kwargs["position_embeddings"])

    def compute(self, x: Tensor, batch: Batch, cos: Tensor, sin: Tensor) -> Tensor:
        block, index = self.block, self.index
        (keys, values), places = batch.memory.attention[index], batch.places(index)
        if batch.singles == len(batch.segments):
            total, normed = block.decode(x, cos, sin, keys, values, places, batch.decoding(index))
        else:
            query = block.project(x, cos, sin, keys, values, places)
            total, normed = block.finish(x, attend(batch, index, query, Scoring(block.scale)))
        if self.ranks is not None:
            normed = native.rms_norm(self.ranks.add_up(total), block.output_norm, block.eps)
        mixed = first_output(self.feed_forward.forward(normed))
        return total.add_(mixed, alpha=block.residual_scale)
