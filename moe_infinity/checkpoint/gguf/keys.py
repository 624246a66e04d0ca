"""Account for every `{arch}.*` key of a GGUF file: it is applied, harmless, or refused by name."""

from collections.abc import Iterable, Mapping
from typing import Any

from moe_infinity.checkpoint.gguf.file import Gguf
from moe_infinity.errors import CheckpointError

# Why each may be left where an architecture has no use for it.
_REASONS = {
    "it is a size that the tensors state too, and a tensor that nothing uses is refused": """
        vocab_size feed_forward_length expert_feed_forward_length expert_shared_count
        expert_shared_feed_forward_length leading_dense_block_count full_attention_interval
        interleave_moe_layer_step
        ssm.conv_kernel ssm.inner_size ssm.state_size ssm.time_step_rank ssm.group_count""",
    "it only qualifies a feature, which is off unless another key turns it on": """
        expert_used_count expert_group_used_count attention.temperature_length rope.freq_base_swa
        rope.scaling.original_context_length rope.scaling.yarn_beta_fast
        rope.scaling.yarn_beta_slow rope.scaling.yarn_truncate""",
    "it is for images; text has the same position in each section of M-RoPE": """
        rope.dimension_sections rope.section_order n_deepstack_layers deepstack_mapping""",
    "it is for embeddings or classes, and changes no logit": """
        pooling_type classifier.output_labels classifier.pooling_type classifier.activation""",
    "it is for LayerNorm, which most architectures lack": "attention.layer_norm_epsilon",
    "it tells how the model was made": "tensor_data_layout rope.scaling.finetuned",
    "Qwen1.5's files have it by mistake, and llama.cpp ignores it": "use_parallel_residual",
}
HARMLESS = {key: reason for reason, keys in _REASONS.items() for key in keys.split()}
# Beside zero, which turns a feature off, the value with which a key changes nothing.
_NEUTRAL = {
    "expert_group_count": 1,
    "expert_weights_scale": 1,
    "logit_scale": 1,
    "embedding_scale": 1,
    "residual_scale": 1,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_attn_factor": 1,
    "rope.scaling.yarn_ext_factor": -1,
}


class Keys:
    """An architecture's own keys. It remembers which have been read."""

    def __init__(self, file: Gguf, harmless: Iterable[str] = ()) -> None:
        prefix = f"{file.architecture}."
        self.file, self.tensors, self.harmless = file, file.tensors, {*HARMLESS, *harmless}
        self._unread = {key.removeprefix(prefix) for key in file.metadata if key.startswith(prefix)}

    def get(self, key: str, default: Any = None) -> Any:
        """One value, even if the file repeats it for each layer."""
        values = self.values(key)
        if len(set(values)) > 1:
            raise self.refusal(key, "it must be the same for all layers")
        return values[0] if values else default

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise CheckpointError(f"it lacks the key {self.file.architecture}.{key}")
        return value

    def where_set(self, key: str, default: Any) -> Any:
        """The same, but layers that lack what it counts may have 0."""
        values = set(self.values(key)) - {0}
        if len(values) > 1:
            raise self.refusal(key, "it must be the same for all layers that have it")
        return values.pop() if values else default

    def per_layer(self, key: str, layers: int) -> list[Any]:
        values = self.values(key)
        if len(values) < layers and len(values) != 1:
            raise self.refusal(key, f"it must have a value for each of {layers} layers")
        return (values * layers)[:layers]

    def expect(self, key: str, *supported: Any) -> None:
        """The model has no setting for it, so the file may only say what it does anyway."""
        if self.get(key, supported[0]) not in supported:
            raise self.refusal(key, f"only {supported[0]} is supported here")

    def refuse_unread(self, usual: Mapping[str, Any]) -> None:
        """`usual` has those that zero does not turn off."""
        for key in sorted(self._unread & usual.keys()):
            self.expect(key, usual[key], *[0] * (usual[key] is not True))
        for key in sorted(self._unread - self.harmless):
            if any(value not in (0, _NEUTRAL.get(key)) for value in self.values(key)):
                raise self.refusal(key, "that is not supported for this architecture")

    def refusal(self, key: str, reason: str) -> CheckpointError:
        name, value = f"{self.file.architecture}.{key}", self.file.get(key)
        return CheckpointError(f"its {name} is {value!r:.80}; {reason}")

    def values(self, key: str) -> list[Any]:
        self._unread.discard(key)
        value = self.file.get(key, [])
        return value if isinstance(value, list) else [value]
