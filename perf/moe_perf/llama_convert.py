"""Run llama.cpp's converter on checkpoints that transformers saved, with a borrowed tokenizer.

Its arguments are llama.cpp's tree, and a JSON list of the converter's command lines.
"""

import importlib
import json
import runpy
import sys
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from moe_perf.published import published_name, published_settings


def _patch(base: Any) -> None:
    kind = base.ModelBase
    load, build, index = kind.load_hparams, kind.__init__, kind.index_tensors

    def as_published(folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
        for each in (settings, settings.get("text_config", {})):
            each |= published_settings(AutoConfig.from_pretrained(folder))
        return settings

    def build_published(model: Any, folder: Path, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("hparams"):  # some models read them by themselves
            as_published(folder, kwargs["hparams"])
        build(model, folder, *args, **kwargs)

    def index_published(model: Any, *args: Any, **kwargs: Any) -> Any:
        family, found = model.hparams["model_type"], index(model, *args, **kwargs).items()
        return {name: x for saved, x in found if (name := published_name(family, saved))}

    kind.__init__, kind.index_tensors = build_published, index_published
    kind.load_hparams = staticmethod(lambda at, *_, **__: as_published(at, load(at, False)))
    importlib.import_module("conversion.mistral")  # without the package that its vocabulary needs
    base._mistral_common_installed = True
    base.TextModel.get_vocab_base_pre = lambda *_: "refact"
    base.TextModel._set_vocab_glm = base.TextModel._set_vocab_gpt2


def main(tree: str, commands: str) -> None:
    sys.path[:0] = tree, f"{tree}/gguf-py"
    _patch(importlib.import_module("conversion.base"))
    conversion, script = importlib.import_module("conversion"), f"{tree}/convert_hf_to_gguf.py"
    names = importlib.import_module("gguf").TensorNameMap.block_mappings_cfg
    usual = dict(names)
    for folder, *flags in json.loads(commands):
        settings = conversion.ModelBase.load_hparams(Path(folder), False)
        model = conversion.get_model_class(settings["architectures"][0])
        vocabulary = json.loads(Path(folder, "tokenizer.json").read_bytes())["model"]
        if model.model_arch.name != "LLAMA" and not vocabulary.get("byte_fallback"):
            model.set_vocab = model._set_vocab_gpt2
        model._get_suppress_tokens = lambda _: []
        # Or it would expect layers for speculative decoding.
        sys.argv = [script, folder, *flags, *["--no-mtp"] * model.supports_mtp_export]
        runpy.run_path(script, run_name="__main__")
        names.update(usual)  # which some architectures change for good


if __name__ == "__main__":
    main(*sys.argv[1:])
