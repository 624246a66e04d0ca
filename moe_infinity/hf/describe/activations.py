"""Describe an expert's activation for the C core, by finding one that gives the same numbers."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from moe_infinity.hf.fallback.trial import failure_is_an_answer, noise
from moe_infinity.kernels.experts import activate
from moe_infinity.model.ops import Activation, Function

_FUNCTIONS = [function for function in Function if function is not Function.SOFTMAX]


def described(
    reference: Callable[[Tensor], Tensor], owner: object = None
) -> Activation | Callable[[Tensor], Tensor]:
    """An `Activation`, or else `reference` itself. `owner` may have its constants."""
    x = noise(16, 64) * torch.logspace(-1, 3, 16)[:, None]  # so as to reach any clamp
    with failure_is_an_answer():
        expected = reference(x)
        tolerance = 2e-6 * expected.abs().amax(dim=1, keepdim=True)
        for candidate in _candidates(owner, gated=expected.shape != x.shape):
            if ((activate(candidate, x) - expected).abs() <= tolerance).all():
                return candidate
    return reference


def _candidates(owner: object, gated: bool) -> Iterator[Activation]:
    def constant(name: str, default: float) -> float:
        return getattr(owner, name, None) or getattr(owner, f"swiglu_{name}", None) or default

    limit, sharpness = constant("limit", math.inf), constant("alpha", 1)
    for function in _FUNCTIONS:
        plain = Activation(function, gated)
        yield plain
        yield replace(plain, limit_before=limit, up_limit=limit)
        yield replace(plain, limit_after=limit, up_limit=limit)
    clamped = Activation(sharpness=sharpness, limit_before=limit, up_limit=limit, up_offset=1)
    yield from (clamped, replace(clamped, interleaved=True))
