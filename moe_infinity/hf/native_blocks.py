"""The `forward` methods that recognised modules get. recognition.py decides which do."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from moe_infinity.distributed.ranks import Ranks
from moe_infinity.hf.flat_cache import FlatCache
from moe_infinity.hf.native_scan import scan_states
from moe_infinity.hf.survey import first_output
from moe_infinity.kernels import native
from moe_infinity.kernels.block import Block, LatentHeads, Rotation, paged_memory, slot_memory
from moe_infinity.kernels.experts import SharedExpert
from moe_infinity.kernels.recurrent import Scan
from moe_infinity.kernels.router import Router
from moe_infinity.state.batch import Batch


@dataclass(frozen=True, eq=False)
class NativeNorm:
    weight: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return native.rms_norm(x, self.weight, self.eps)


class NativeMoE:
    """For a block of a router, its experts, and perhaps a shared one."""

    def __init__(
        self,
        block: nn.Module,
        router: Router,
        experts: nn.Module,
        shared: SharedExpert | nn.Module | None,
        in_tuple: bool,
    ) -> None:
        self._stock, self.router, self.experts = block.forward, router, experts
        self.shared, self._in_tuple, self._kernels = shared, in_tuple, native.NativeKernels()
        # transformers collects router logits through a hook.
        self.hooks = [part._forward_hooks for part in block.modules()]

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if any(self.hooks) or args or kwargs:
            return self._stock(hidden_states, *args, **kwargs)
        x, shared = hidden_states.reshape(-1, hidden_states.shape[-1]), self.shared
        routes, shares = self._kernels.route(self.router, x)
        if isinstance(shared, nn.Module):
            y = self.experts.forward(x, routes, shares[:, :-1]).addcmul_(shared(x), shares[:, -1:])
        else:
            y = self.experts.forward(x, routes, shares, *[shared] if shared else [])
        y = y.view(hidden_states.shape)
        return (y, None) if self._in_tuple else y


@dataclass(frozen=True, eq=False)
class NativeLayer:
    """For a layer of norm, mixer, residual, norm, feed-forward, residual, in a flat batch."""

    stock: Callable[..., Any]
    block: Block
    index: int
    feed_forward: nn.Module
    ranks: Ranks | None  # if they divide its heads

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        cache = kwargs.get("cache")
        if isinstance(cache, FlatCache) and self in cache.computed:
            return hidden_states
        if not (isinstance(cache, FlatCache) and self.takes(cache.batch)):
            return self.stock(hidden_states, *args, **kwargs)
        return self.compute(hidden_states, cache.batch, Rotation(kwargs["position_embeddings"]))

    def takes(self, batch: Batch) -> bool:
        """Latent attention has another form for chunks."""
        return batch.singles == len(batch.segments) or type(self.block.mixer) is not LatentHeads

    def check(self, batch: Batch, rotation: Rotation) -> None:
        """Raise ValueError unless the C core would stay inside memory of this layout."""
        if isinstance(mixer := self.block.mixer, Scan):
            mixer.check(*scan_states(batch, self.index))
        else:
            pages = batch.memory.attention[self.index]
            mixer.check(self.block.input.outputs, *pages, rotation.angles)

    def memory(self, batch: Batch) -> bytes:
        index = self.index
        if type(self.block.mixer) is Scan:
            return slot_memory(batch.slots, *scan_states(batch, index))
        return paged_memory(batch.memory.attention[index], batch.places(index), batch.reach(index))

    def compute(self, x: Tensor, batch: Batch, rotation: Rotation) -> Tensor:
        block = self.block
        total, normed = block(x, rotation, self.memory(batch))
        if self.ranks is not None:
            normed = native.rms_norm(self.ranks.add_up(total), block.output_norm, block.eps)
        return self.finish(total, normed)

    def finish(self, total: Tensor, normed: Tensor) -> Tensor:
        mixed = first_output(self.feed_forward.forward(normed))
        return native.add_scaled(total, mixed, self.block.residual_scale)
