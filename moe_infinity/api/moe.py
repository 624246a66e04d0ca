"""`MoE`, which stands in for a transformers model and for vLLM's `LLM`."""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from moe_infinity.api.arguments import config_keys, one_of, shape_of, text_sources
from moe_infinity.api.text import Params, TextGeneration
from moe_infinity.config import Config, ConfigSource
from moe_infinity.engine.params import SamplingParams
from moe_infinity.errors import ConfigError, RequestError
from moe_infinity.hf.generate.finite import require_finite
from moe_infinity.hf.generate.flat_forward import cache_of
from moe_infinity.hf.generate.generator import moved
from moe_infinity.hf.generate.lengths import check_prompt, limit_answer
from moe_infinity.loading.load import load
from moe_infinity.text.conversation import Conversation
from moe_infinity.text.frontend import Source
from moe_infinity.text.outputs import RequestOutput

# What pipelines and evaluation harnesses ask of a transformers model.
_OF_THE_MODULE = {"config", "generation_config", "name_or_path", "compute_transition_scores"}
_OF_THE_MODULE |= {"can_generate", "input_modalities", "output_modalities", "main_input_name"}
_OF_THE_MODULE |= {"_prepare_generation_config"}
_WITH_TEXT = {"sampling_params", "use_tqdm"}


class MoE:
    """A transformers model whose experts stay on disk.

    `model_name_or_path`, or `model`, is a hub name, a checkpoint folder, a GGUF file, or a
    state-dict file with config.json beside it. `config` is None, a dict or a JSON file's path, and
    its keys may be keyword arguments too: see docs/configuration.md. Ids may be on any device, and
    results come back to it. Calls from several threads take turns.
    """

    def __init__(
        self,
        model_name_or_path: str | os.PathLike[str] | None = None,
        config: ConfigSource = None,
        *,
        model: str | os.PathLike[str] | None = None,
        **keys: Any,
    ) -> None:
        name = one_of(ConfigError, model_name_or_path=model_name_or_path, model=model)
        if name is None:
            raise ConfigError("name a model")
        self._model = load(name, Config.parse(config, **config_keys(keys)))
        self._turn = threading.RLock()
        self._text = TextGeneration(self._model)
        self._model.process.finalize(self, self._text.release)

    def generate(self, input_ids: Any = None, *args: Any, **kwargs: Any) -> Any:
        """For a tensor, transformers' `generate`, with all of its arguments.

        For text, or a list of texts, vLLM's: `generate(prompts, sampling_params, use_tqdm=True)`.
        """
        others = {name: kwargs.pop(name, None) for name in ("inputs", "prompts")}
        given = one_of(RequestError, input_ids=input_ids, **others)
        if (sources := text_sources(given)) is not None:
            if names := sorted(kwargs.keys() - _WITH_TEXT):
                raise RequestError(
                    f"{names[0]} goes with a tensor of integers; with text, give SamplingParams"
                )
            return self._answer(sources, *args, **kwargs)
        if len(args) > 1:
            raise TypeError("after the generation config, name the arguments")
        if kwargs.keys() & _WITH_TEXT or any(isinstance(x, SamplingParams) for x in args):
            raise RequestError("SamplingParams and use_tqdm go with text, and not with a tensor")
        if args:
            named = kwargs.get("generation_config")
            kwargs["generation_config"] = one_of(
                RequestError, **{"the second argument": args[0], "generation_config": named}
            )
        with self._running(given, kwargs) as length:
            generator = self._model.generator
            kwargs |= limit_answer(self._model.config, generator.module, length, kwargs)
            output = generator.generate(given, kwargs)
        return output if given is None else moved(output, given.device)

    def chat(
        self,
        messages: Sequence[Any],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        **options: Any,
    ) -> list[RequestOutput]:
        """One conversation, or a list. `options` are `tools`, `chat_template_kwargs` and so on."""
        several = messages and not isinstance(messages[0], Mapping)
        given = {name: value for name, value in options.items() if value is not None}
        chats = [{"messages": each, **given} for each in (messages if several else [messages])]
        return self._answer(list(map(Conversation.parse, chats)), sampling_params, use_tqdm)

    def _answer(
        self, sources: Sequence[Source], sampling_params: Params = None, use_tqdm: bool = True
    ) -> list[RequestOutput]:
        self._model.process.check()
        with self._turn:
            return self._text.answer(sources, sampling_params, use_tqdm)

    def get_tokenizer(self) -> Any:
        """transformers' own, also for a GGUF file."""
        return self._text.tokenizer and self._text.tokenizer.wrapped

    def get_default_sampling_params(self) -> SamplingParams:
        """The checkpoint's."""
        return self._text.default_params()

    def __call__(self, input_ids: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        """A plain forward pass."""
        cached = 0 if (cache := cache_of(kwargs)) is None else int(cache.get_seq_length())
        with self._running(input_ids, kwargs, cached):
            output = self._model.generator.forward(input_ids, *args, **kwargs)
        if getattr(output, "logits", None) is not None:
            output.logits = output.logits.to(self.dtype)
            if self.dtype is torch.float16:
                require_finite(output.logits)
        return output if input_ids is None else moved(output, input_ids.device)

    forward = __call__

    @property
    def device(self) -> torch.device:
        return self._model.generator.device

    @property
    def dtype(self) -> torch.dtype:
        return self._model.plan.shapes.dtype

    def eval(self) -> Self:
        """It always is."""
        return self

    def __getattr__(self, name: str) -> Any:
        if name not in _OF_THE_MODULE:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._model.generator.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        owner = self._model.generator.module if name == "generation_config" else super()
        owner.__setattr__(name, value)

    @contextlib.contextmanager
    def _running(
        self, input_ids: Tensor | None, options: Mapping[str, Any], cached: int = 0
    ) -> Iterator[int]:
        """Gives the prompt's length."""
        self._model.process.check()
        with self._turn:
            self._text.release()
            with self._model.running():
                rows, length = shape_of(input_ids, options.get("inputs_embeds"))
                check_prompt(self._model.config, rows, length, cached)
                yield length

    def stats(self) -> dict[str, Any]:
        """Counts since loading, and the memory budget. docs/configuration.md lists the keys."""
        return self._model.statistics.read()

    def close(self) -> None:
        """Save the traces and free the memory, threads and files. Safe to call twice. In a
        forked child it does nothing."""
        if not self._model.process.is_current:
            return
        with self._turn:
            self._text.release()
            self._model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
