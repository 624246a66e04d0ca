"""Run Mixture-of-Experts models that do not fit in memory, with exact output."""

from importlib import import_module
from typing import TYPE_CHECKING

from moe_infinity.errors import MoEError

if TYPE_CHECKING:
    from moe_infinity.api import LLM, MoE, SamplingParams, SparseMoELayer, StructuredOutputsParams

__all__ = ["LLM", "MoE", "MoEError", "SamplingParams", "SparseMoELayer", "StructuredOutputsParams"]


def __getattr__(name: str) -> object:
    # The converter and the launcher need the config but not torch, which costs seconds and 300 MB.
    if name in __all__:
        return getattr(import_module("moe_infinity.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
