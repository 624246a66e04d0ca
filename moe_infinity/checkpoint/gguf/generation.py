"""A GGUF file's end tokens and sampling defaults, as transformers' generation config."""

from transformers import GenerationConfig

from moe_infinity.checkpoint.gguf.file import Gguf
from moe_infinity.checkpoint.gguf.vocabulary import Vocabulary

_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


def generation_config_of(file: Gguf) -> GenerationConfig:
    vocabulary = Vocabulary(file)
    stated = {ours: file.metadata.get(f"general.sampling.{key}") for key, ours in _SAMPLING.items()}
    sampling = {key: round(value, 6) for key, value in stated.items() if value is not None}
    if sampling.get("temperature") == 0:
        sampling = {"temperature": 0.0}
    elif sampling:
        sampling["do_sample"] = True
    return GenerationConfig(
        bos_token_id=vocabulary.id_of("bos"),
        pad_token_id=vocabulary.id_of("padding"),
        eos_token_id=vocabulary.end_tokens() or None,
        suppress_tokens=vocabulary.get("suppress_tokens") or None,
        repetition_penalty=file.metadata.get("general.sampling.penalty_repeat"),
        **sampling,
    )
