"""Padded batches, for transformers' `generate`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moe_infinity.hf.fallback.trial import PROMPTS, failure_is_an_answer
from moe_infinity.hf.rounding import Jittered, alike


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


def trial_logits(module: Any, *prompts: Sequence[int]) -> Tensor:
    """[2, V]: of two steps of the first prompt, in a padded batch."""
    output = module.generate(
        **pad(prompts, module),
        max_new_tokens=2,
        do_sample=False,
        num_beams=1,
        eos_token_id=None,
        prefix_allowed_tokens_fn=lambda *_: PROMPTS[0][:1],  # or rounding might choose another
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack(output.logits)[:, 0]


def padding_is_harmless(module: Any) -> bool:
    """Whether a padded row gives the logits that it gives alone."""
    long, short = PROMPTS
    with failure_is_an_answer():
        alone, beside = trial_logits(module, short), trial_logits(module, short, long)
        return alike(beside, alone, jittered=Jittered(module, lambda: trial_logits(module, short)))
    return False
