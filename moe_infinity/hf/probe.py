"""Find out how a model may be batched, by its config and then by trying it against itself."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moe_infinity.errors import MoEError
from moe_infinity.layers.attention import FLAT, FlatBatch, Segment
from moe_infinity.loading.model import LoadedModel
from moe_infinity.state.memory import KVMemory, LayerShapes

log = logging.getLogger(__name__)

_LONG, _SHORT = [5, 3, 7, 4, 6], [6, 4, 3]  # prompts that any vocabulary has


class NotFlatError(Exception):
    """Says why a model cannot run as a flat batch."""


@dataclass(frozen=True)
class FlatForm:
    shapes: LayerShapes
    latent: bool

    def run(
        self, module: Any, segments: Sequence[Segment], memory: KVMemory, sampled: Sequence[int]
    ) -> Tensor:
        """One step. Returns the last token's logits for the segments that `sampled` lists."""
        batch = FlatBatch(segments, memory, self.latent)
        last = batch.input_ids.new_tensor([batch.bounds[index + 1] - 1 for index in sampled])
        with _flat_attention(module):
            output = module(
                input_ids=batch.input_ids,
                position_ids=batch.position_ids,
                cache=batch,
                use_cache=True,
                logits_to_keep=last,
                flat_batch=batch,
            )
        logits: Tensor = output.logits[0].float().cpu()
        return logits


@contextlib.contextmanager
def _flat_attention(module: Any) -> Iterator[None]:
    config = module.config.get_text_config()
    stock, config._attn_implementation_internal = config._attn_implementation, FLAT
    try:
        yield
    finally:
        config._attn_implementation_internal = stock


def positions_interact(model: LoadedModel) -> bool:
    """LongRoPE and dynamic RoPE rescale every row by the batch's largest position."""
    rope = getattr(model.module.config.get_text_config(), "rope_parameters", None) or {}
    kinds = [part.get("rope_type") for part in (rope, *rope.values()) if isinstance(part, dict)]
    return "longrope" in kinds or "dynamic" in kinds


def flat_form(model: LoadedModel) -> FlatForm:
    """Raises NotFlatError unless a flat batch gives the stock model's logits."""
    module: Any = model.module
    kinds = set(getattr(module.config.get_text_config(), "layer_types", None) or ())
    if module.config.is_encoder_decoder:
        raise NotFlatError("it is an encoder-decoder")
    if others := kinds - {"full_attention", "sliding_attention"}:
        raise NotFlatError(f"it has {', '.join(sorted(others))} layers")
    if not module._supports_attention_backend:
        raise NotFlatError("its attention cannot be replaced")
    if positions_interact(model):
        raise NotFlatError("its rotary embedding depends on the longest sequence")
    with _without_experts(model):
        long, short = (
            module(torch.tensor([ids], device=model.device), use_cache=True)
            for ids in (_LONG, _SHORT)
        )
        expected = torch.cat([long.logits[0, -1:], short.logits[0, -1:]]).float().cpu()
        for latent in (False, True):
            with _failure_is_an_answer():
                layers = long.cache.layers
                shapes = [(_shape(layer.keys), _shape(layer.values)) for layer in layers]
                form, memory = (
                    FlatForm(shapes, latent),
                    KVMemory(shapes, torch.float32, 2, model.gpu),
                )
                form.run(module, [Segment(_LONG[:-1], 0, [0])], memory, [])
                step = [Segment(_LONG[-1:], len(_LONG) - 1, [0]), Segment(_SHORT, 0, [1])]
                if _alike(form.run(module, step, memory, [0, 1]), expected):
                    return form
    raise NotFlatError("a trial batch did not give its own logits")


def padding_is_harmless(model: LoadedModel) -> bool:
    """Whether a padded row gives the logits that it gives alone."""
    module: Any = model.module
    if positions_interact(model) or not all(
        b.family.rows_apart for b in model.plan.inventory.expert_layers
    ):
        return False
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    with _without_experts(model), _failure_is_an_answer():
        alone, beside = (
            module.generate(**pad(prompts, module), **options, do_sample=False, eos_token_id=None)
            for prompts in ([_SHORT], [_SHORT, _LONG])
        )
        return _alike(*(torch.stack(output.logits)[:, 0] for output in (beside, alone)))
    return False


def pad(prompts: Sequence[Sequence[int]], module: Any) -> dict[str, Tensor]:
    """A decoder's prompts are padded on the left, and an encoder's on the right."""
    side = "right" if module.config.is_encoder_decoder else "left"
    rows = [torch.tensor(prompt) for prompt in prompts]
    filler = module.generation_config.pad_token_id or 0
    ids, mask = (
        torch.nn.utils.rnn.pad_sequence(each, batch_first=True, padding_value=v, padding_side=side)
        for each, v in ((rows, filler), ([torch.ones_like(row) for row in rows], 0))
    )
    return {"input_ids": ids.to(module.device), "attention_mask": mask.to(module.device)}


def _shape(cached: Tensor) -> tuple[int, int]:
    return cached.shape[1], cached.shape[3]


def _alike(ours: Tensor, stock: Tensor) -> bool:
    return bool((ours - stock).abs().max() <= 1e-4 * stock.abs().max())


@contextlib.contextmanager
def _failure_is_an_answer() -> Iterator[None]:
    try:
        yield
    except MoEError:
        raise
    except Exception:
        log.debug("A trial batch failed", exc_info=True)


@contextlib.contextmanager
def _without_experts(model: LoadedModel) -> Iterator[None]:
    """Experts treat each token alone, so a trial need not read any."""
    model.pager.skips_experts = True
    try:
        yield
    finally:
        model.pager.skips_experts = False
