"""A model of only an embedding, native layers, a norm and a head, without the wrappers, masks and
output objects of transformers' `forward`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from moe_infinity.hf.flat import FlatModel
from moe_infinity.hf.flat_cache import FlatCache
from moe_infinity.hf.native_blocks import NativeLayer
from moe_infinity.hf.recognition import far_batch
from moe_infinity.hf.shapes import Shapes
from moe_infinity.hf.trial import failure_is_an_answer
from moe_infinity.state.batch import Batch


class NativeModel:
    def __init__(self, model: Any, chain: Sequence[Any]) -> None:
        base, self._modules = model.base_model, chain
        self._layers: list[NativeLayer] = [module.forward for module in chain]
        self._embed, self._rotary = base.embed_tokens.forward, base.rotary_emb.forward
        self._norm, self._head = base.norm.forward, model.lm_head.forward
        self._input_scale = getattr(model.config, "embedding_multiplier", 1)
        self._output_divisor = getattr(model.config, "logits_scaling", 1)

    def __call__(self, batch: Batch, wanted: Sequence[int]) -> Tensor | None:
        """As `FlatModel.run`. None for a batch that needs a layer's own code."""
        if not all(layer.takes(batch) for layer in self._layers):
            return None
        x, cache = self._embed(batch.input_ids), FlatCache(batch, piece_tokens=1)
        if self._input_scale != 1:
            x *= self._input_scale
        angles = self._rotary(x, batch.position_ids)
        for module, layer in zip(self._modules, self._layers, strict=True):
            if layer not in cache.computed:
                x = module.forward(x, cache=cache, position_embeddings=angles)
        rows = x[0] if list(wanted) == [*range(x.shape[1])] else x[0, list(wanted)]
        logits: Tensor = self._head(self._norm(rows))
        return logits if self._output_divisor == 1 else logits.div_(self._output_divisor)


def recognise_model(model: Any, flat: FlatModel, chain: Sequence[Any], shapes: Shapes) -> None:
    """`chain` has all its layers. Only the very same bits pass, as a cap on logits hardly shows."""
    with failure_is_an_answer():
        native, batch = NativeModel(model, chain), far_batch(flat, shapes, tokens=1)
        if (logits := native(batch, [0])) is not None and logits.equal(flat.run(batch, [0])):
            flat.shortcut = native
