"""No NaN reaches a sampler or a caller unannounced."""

import math

from torch import Tensor

from moe_infinity.errors import MoEError


def require_finite(logits: Tensor) -> None:
    """Minus infinity is allowed: models give it to tokens that must never come."""
    if logits.numel():
        require_finite_best(float(logits.max()))


def require_finite_best(logit: float) -> None:
    if not math.isfinite(logit):
        raise MoEError(
            "the model's logits are not finite: its weights may be damaged, or its values may be "
            "too large for float16, which `dtype: bfloat16` avoids"
        )
