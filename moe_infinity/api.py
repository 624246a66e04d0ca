"""The public interface."""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from moe_infinity.config import Config, ConfigSource
from moe_infinity.engine.params import SamplingParams, StructuredOutputsParams
from moe_infinity.errors import ConfigError, RequestError
from moe_infinity.hf.generate import moved
from moe_infinity.layers.sparse_layer import SparseMoELayer
from moe_infinity.loading.load import load
from moe_infinity.text.conversation import Conversation
from moe_infinity.text.frontend import Source
from moe_infinity.text.offline import Offline
from moe_infinity.text.outputs import RequestOutput
from moe_infinity.text.tokenizer import Tokenizer

__all__ = ["LLM", "MoE", "SamplingParams", "SparseMoELayer", "StructuredOutputsParams"]

# What pipelines and evaluation harnesses ask of a transformers model.
_OF_THE_MODULE = {"config", "generation_config", "name_or_path", "compute_transition_scores"}
_OF_THE_MODULE |= {"can_generate", "input_modalities", "output_modalities", "main_input_name"}
_OF_THE_MODULE |= {"_prepare_generation_config"}
# vLLM's arguments: our keys for some, and those that mean nothing here.
_VLLM_NAMES = {
    "max_num_seqs": "max_batch_size",
    "gpu_memory_utilization": "device_memory_ratio",
    "max_model_len": "max_input_len",
}
_VLLM_ONLY = {"enforce_eager", "enable_prefix_caching", "disable_log_stats"}

Params = SamplingParams | Sequence[SamplingParams] | None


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
        if (name := model if model_name_or_path is None else model_name_or_path) is None:
            raise ConfigError("name a model")
        keys = {_VLLM_NAMES.get(k, k): v for k, v in keys.items() if k not in _VLLM_ONLY}
        if keys.get("dtype") == "auto":
            del keys["dtype"]
        self._model = load(name, Config.parse(config, **keys))
        self._turn = threading.RLock()
        self._offline: Offline | None = None
        self._engine_open = contextlib.ExitStack()
        weakref.finalize(self, self._engine_open.close)

    def generate(self, input_ids: Any = None, *args: Any, **kwargs: Any) -> Any:
        """For a tensor, transformers' `generate`, with all of its arguments.

        For text, or a list of texts, vLLM's: `generate(prompts, sampling_params, use_tqdm=True)`.
        """
        given = kwargs.pop("inputs", kwargs.pop("prompts", input_ids))
        if (sources := _sources(given)) is not None:
            if others := sorted(kwargs.keys() - {"sampling_params", "use_tqdm"}):
                raise RequestError(
                    f"{others[0]} goes with a tensor of integers; with text, give SamplingParams"
                )
            return self._answer(sources, *args, **kwargs)
        if len(args) > 1:
            raise TypeError("after the generation config, name the arguments")
        if args:
            kwargs["generation_config"] = args[0]
        with self._running(given, kwargs.get("max_new_tokens")):
            output = self._model.generator.generate(given, **kwargs)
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
        params = self.get_default_sampling_params() if sampling_params is None else sampling_params
        params = [params] * len(sources) if isinstance(params, SamplingParams) else params
        if not isinstance(params, Sequence) or len(params) != len(sources):
            raise RequestError("sampling_params must be a SamplingParams, or one for each prompt")
        with self._turn:
            if self._offline is None:
                offline = contextlib.closing(Offline(self._model, self._tokenizer))
                self._offline = self._engine_open.enter_context(offline)
            return self._offline.run(sources, params, use_tqdm)

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer | None:
        return Tokenizer.load(self._model.checkpoint, self._model.config)

    def get_tokenizer(self) -> Any:
        """transformers' own, also for a GGUF file."""
        return self._tokenizer and self._tokenizer.stock

    def get_default_sampling_params(self) -> SamplingParams:
        """The checkpoint's."""
        return SamplingParams(**self._model.generator.sampling_defaults)

    def __call__(self, input_ids: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        """A plain forward pass."""
        with self._running(input_ids, None):
            output = self._model.generator.forward(input_ids, *args, **kwargs)
        if getattr(output, "logits", None) is not None:
            output.logits = output.logits.to(self.dtype)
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
    def _running(self, input_ids: Tensor | None, new_tokens: int | None) -> Iterator[None]:
        with self._turn:
            self._close_engine()
            with self._model.running():
                if input_ids is not None:
                    self._check(input_ids, new_tokens)
                yield

    def _close_engine(self) -> None:
        self._offline = None
        self._engine_open.close()

    def _check(self, input_ids: Tensor, new_tokens: int | None) -> None:
        config = self._model.config
        if not torch.is_tensor(input_ids) or input_ids.ndim != 2 or input_ids.is_floating_point():
            raise RequestError("input_ids must be a tensor of integers, [rows, tokens]")
        if not input_ids.numel():
            raise RequestError("the prompt is empty")
        asked = {
            "max_batch_size": (len(input_ids), "rows"),
            "max_input_len": (input_ids.shape[1], "prompt tokens"),
            "max_output_len": (new_tokens or 0, "new tokens"),
        }
        for key, limit in config.given().items():  # a default serving limit does not bind a program
            if key in asked and limit is not None and asked[key][0] > limit:
                raise RequestError(f"{asked[key][0]} {asked[key][1]} exceed {key} of {limit}")

    def stats(self) -> dict[str, Any]:
        """Counts since loading, and the memory budget. docs/configuration.md lists the keys."""
        return self._model.statistics.read()

    def close(self) -> None:
        """Save the traces and free the memory, threads and files. Safe to call twice."""
        with self._turn:
            self._close_engine()
            self._model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _sources(given: Any) -> list[Source] | None:
    """Texts, or vLLM's dicts of `prompt` or `prompt_token_ids`. None for anything else."""
    items = [given] if isinstance(given, str | dict) else given
    if not isinstance(items, list | tuple) or not all(isinstance(x, str | dict) for x in items):
        return None
    return [_source(item) for item in items]


def _source(item: str | dict[str, Any]) -> Source:
    if isinstance(item, str):
        return item
    match item:
        case {"prompt_token_ids": ids, **rest} if rest.keys() <= {"prompt"}:
            return [int(token) for token in ids]
        case {"prompt": str(text), **rest} if not rest:
            return text
    raise RequestError("a prompt is text, or a dict of `prompt` or `prompt_token_ids` alone")


LLM = MoE
