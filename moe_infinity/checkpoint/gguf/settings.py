"""From a GGUF file's metadata to transformers' config, and to what that has no setting for."""

from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig

from moe_infinity.checkpoint.gguf.architecture import Architecture
from moe_infinity.checkpoint.gguf.architectures import ARCHITECTURES
from moe_infinity.checkpoint.gguf.architectures.common import basics
from moe_infinity.checkpoint.gguf.file import Gguf
from moe_infinity.checkpoint.gguf.keys import Keys
from moe_infinity.checkpoint.gguf.rope import ROPE_FACTORS, divide_frequencies
from moe_infinity.errors import CheckpointError


def architecture_of(file: Gguf) -> Architecture:
    if file.architecture not in ARCHITECTURES:
        raise CheckpointError(
            f"the GGUF architecture {file.architecture!r} is not supported; if transformers has "
            f"the model, use its safetensors release. These are: {', '.join(sorted(ARCHITECTURES))}"
        )
    return ARCHITECTURES[file.architecture]


def config_of(file: Gguf) -> Any:
    architecture = architecture_of(file)
    keys = Keys(file, architecture.harmless)
    settings = basics(keys) | architecture.settings(keys)
    usual = {"attention.causal": True, "attention.rope_pattern": True}
    keys.refuse_unread(usual | {"embedding_length_out": keys["embedding_length"]})
    config = AutoConfig.for_model(**settings)
    if architecture.wrapper is None:
        return config
    shared = {name: settings[name] for name in ("dtype", "tie_word_embeddings")}
    if "audio_config" in CONFIG_MAPPING[architecture.wrapper].sub_configs:
        shared["audio_config"] = {"out_hidden_size": config.hidden_size}  # unused, but it must fit
    return AutoConfig.for_model(architecture.wrapper, text_config=config, **shared)


def adapt(file: Gguf, model: Any) -> None:
    """Once it has its parameters."""
    architecture = architecture_of(file)
    if architecture.rope_factors and ROPE_FACTORS in file.tensors:
        rotary = next(x for name, x in model.named_modules() if name.endswith(".rotary_emb"))
        frequencies = getattr(rotary, architecture.rope_factors)
        divide_frequencies(frequencies, file.tensors[ROPE_FACTORS].weight().read().float())
    architecture.adapt(file, model)
