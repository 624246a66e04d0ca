"""Which of transformers' classes generates text from a config, multimodal ones included."""

import functools
from typing import Any

from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForSeq2SeqLM


def auto_class(config: Any) -> Any:
    if config.is_encoder_decoder:
        return AutoModelForSeq2SeqLM
    is_wrapper = type(config) in AutoModelForImageTextToText._model_mapping
    is_causal = type(config) in AutoModelForCausalLM._model_mapping
    return AutoModelForImageTextToText if is_wrapper and not is_causal else AutoModelForCausalLM


@functools.cache
def without_towers(wrapper: Any) -> type[Any]:
    """For a file that has only the text model of a family that transformers has only wrapped."""

    def build(self: Any, config: Any) -> None:
        wrapper.__init__(self, config)
        for name, _ in [*self.model.named_children()]:
            if name != "language_model":
                delattr(self.model, name)

    return type(wrapper.__name__, (wrapper,), {"__init__": build, "__module__": wrapper.__module__})
