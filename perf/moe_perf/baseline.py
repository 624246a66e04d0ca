"""A Triton model as simple wrappers are written: transformers, with one `generate` per request."""

import os
from pathlib import Path
from typing import Any

import triton_python_backend_utils as triton


class Baseline:
    def initialize(self, args: dict[str, str]) -> None:
        Path(os.environ["MOE_BASELINE_CGROUP"], "cgroup.procs").write_text(str(os.getpid()))
        from transformers import AutoModelForCausalLM  # only now, so that the limit counts it

        self._model: Any = AutoModelForCausalLM.from_pretrained(os.environ["MOE_BASELINE_MODEL"])

    def execute(self, requests: list[Any]) -> list[Any]:
        import torch

        responses = []
        for request in requests:
            ids, length = (
                triton.get_input_tensor_by_name(request, name).as_numpy()
                for name in ("input_ids", "tensor_of_seq_len")
            )
            new = dict.fromkeys(("max_new_tokens", "min_new_tokens"), length.shape[1])
            output = self._model.generate(torch.tensor(ids).long(), do_sample=False, **new)
            responses.append(
                triton.InferenceResponse([triton.Tensor("output_ids", output.int().numpy())])
            )
        return responses
