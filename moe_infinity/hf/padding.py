"""Padded batches, for transformers' `generate`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from moe_infinity.hf.trial import PROMPTS, alike, failure_is_an_answer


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


def padding_is_harmless(module: Any) -> bool:
    """Whether a padded row gives the logits that it gives alone."""
    generate: Callable[..., Any] = module.generate
    options = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    long, short = PROMPTS
    with failure_is_an_answer():
        alone, beside = (
            generate(
                **pad(prompts, module), **options, max_new_tokens=2, do_sample=False, num_beams=1
            )
            for prompts in ([short], [short, long])
        )
        return alike(torch.stack(beside.logits)[:, 0], torch.stack(alone.logits)[:, 0])
    return False
