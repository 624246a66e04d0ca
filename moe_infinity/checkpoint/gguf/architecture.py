"""What it takes to read one of llama.cpp's architectures as a model of transformers'."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from moe_infinity.checkpoint.gguf.changes import Change
from moe_infinity.checkpoint.gguf.file import Gguf
from moe_infinity.checkpoint.gguf.keys import Keys

Settings = dict[str, Any]


@dataclass(frozen=True)
class Architecture:
    """Patterns are regular expressions, for the end of a parameter's name."""

    settings: Callable[[Keys], Settings]  # of the config. Read a key only to apply it
    names: Mapping[str, str] = field(default_factory=dict)  # that tensor_names.py would not find
    # What undoes the converter's changes, by pattern. All that match apply, in order.
    changes: Mapping[str, Change] = field(default_factory=dict)
    # Values of parameters that the file has no tensor for, by pattern. Each is given the module,
    # the parameter's name in that, and the config.
    implied: Mapping[str, Callable[[Any, str, Any], Tensor | None]] = field(default_factory=dict)
    adapt: Callable[[Gguf, Any], None] = lambda *_: None  # a model, where its config has no setting
    rope_factors: str | None = None  # the buffer that an optional `rope_freqs.weight` divides
    wrapper: str | None = None  # the family, if transformers has only a multimodal model of it
    harmless: Mapping[str, str] = field(default_factory=dict)  # keys, with the reason
    spare: str | None = None  # a pattern of tensors that `adapt` reads, or that say nothing new
