"""The public interface."""

import os
from typing import Any, Self

import torch
from torch import Tensor

from moe_infinity.config import Config, ConfigSource
from moe_infinity.errors import RequestError
from moe_infinity.hf.generate import moved
from moe_infinity.layers.sparse_layer import SparseMoELayer
from moe_infinity.loading.load import load

__all__ = ["LLM", "MoE", "SparseMoELayer"]


class MoE:
    """A transformers model whose experts stay on disk.

    `model_name_or_path` is a hub name, a checkpoint folder, or a state-dict file with config.json
    beside it. `config` is None, a dict or a JSON file's path: see docs/configuration.md.
    Ids may be on any device, and results come back to it. Calls from several threads take turns.
    """

    def __init__(
        self, model_name_or_path: str | os.PathLike[str], config: ConfigSource = None
    ) -> None:
        self._model = load(model_name_or_path, Config.parse(config))

    def generate(self, input_ids: Tensor | None = None, **kwargs: Any) -> Any:
        """transformers' `generate`, with all of its arguments."""
        input_ids = kwargs.pop("inputs", input_ids)
        with self._model.running():
            if input_ids is not None:
                self._check(input_ids, kwargs.get("max_new_tokens"))
            output = self._model.generator.generate(input_ids, **kwargs)
        return output if input_ids is None else moved(output, input_ids.device)

    def __call__(self, input_ids: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        """A plain forward pass."""
        with self._model.running():
            if input_ids is not None:
                self._check(input_ids, None)
            output = self._model.generator.forward(input_ids, *args, **kwargs)
        if getattr(output, "logits", None) is not None:
            output.logits = output.logits.to(self._model.plan.shapes.dtype)
        return output if input_ids is None else moved(output, input_ids.device)

    forward = __call__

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
        self._model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


LLM = MoE
