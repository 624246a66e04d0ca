"""The public interface."""

from moe_infinity.api.moe import MoE
from moe_infinity.api.sparse_layer import SparseMoELayer
from moe_infinity.engine.params import SamplingParams, StructuredOutputsParams

LLM = MoE

__all__ = ["LLM", "MoE", "SamplingParams", "SparseMoELayer", "StructuredOutputsParams"]
