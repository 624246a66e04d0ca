"""What transformers' `generate` takes between forward passes, to choose tokens and keep scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import transformers

# Measured, in float32 copies of the logits, beyond those that a footprint has. Processors run one
# after another, so only the largest counts. Those that sort need most.
USUAL_COPIES = 5
_COPIES = {
    transformers.TopPLogitsWarper: 8,
    transformers.UnbatchedClassifierFreeGuidanceLogitsProcessor: 8,
    transformers.EtaLogitsWarper: 9,
    transformers.TypicalLogitsWarper: 14,
}


@dataclass(frozen=True)
class SamplingMemory:
    """Bytes for each row of logits."""

    scratch: int = 0
    kept: int = 0  # until the call returns

    @classmethod
    def of(cls, options: Any, processors: Sequence[object], vocabulary: int) -> Self:
        """`options` is the generation config, with its defaults filled in."""
        plain = not options.do_sample and options.num_beams == 1
        copies = [_COPIES.get(type(each), USUAL_COPIES) for each in processors]
        scratch = max(copies, default=0 if plain else USUAL_COPIES)
        outputs = bool(options.output_scores) + bool(options.output_logits)
        kept = outputs if options.return_dict_in_generate else 0
        return cls(4 * vocabulary * scratch, 4 * vocabulary * kept)
