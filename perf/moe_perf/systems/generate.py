"""Systems that are driven through transformers' `generate`."""

import time
from typing import Any

import psutil
import torch
from transformers import AutoModelForCausalLM

import moe_infinity
from moe_perf.systems import Setup

_ACCELERATE_HEADROOM = 512 << 20  # for the layer in flight and its activations


class _Clock:
    """A streamer. The first thing that it is given is the prompt."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class Transformers:
    """As it comes: the checkpoint's own type, with the weights mapped from their file."""

    def __init__(self, setup: Setup) -> None:
        torch.set_num_threads(setup.threads)
        self._place = "cpu"
        self._model = self._load(setup)

    def _load(self, setup: Setup) -> Any:
        return AutoModelForCausalLM.from_pretrained(setup.weights)

    def run(self, prompts: list[list[int]], new_tokens: int) -> list[float]:
        width = max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        clock, start = _Clock(), time.perf_counter()
        self._model.generate(
            ids.to(self._place),
            attention_mask=mask.to(self._place),
            max_new_tokens=new_tokens,
            eos_token_id=None,
            do_sample=False,
            streamer=clock,
        )
        return [at - start for at in clock.times[1:]]

    def counters(self) -> dict[str, float]:
        return {}

    def close(self) -> dict[str, Any]:
        return {}


class Accelerate(Transformers):
    """As many layers in memory as the limit allows, and the rest offloaded to disk."""

    def _load(self, setup: Setup) -> Any:
        limit = setup.limit or psutil.virtual_memory().available
        room = limit - psutil.Process().memory_info().rss - _ACCELERATE_HEADROOM
        memory: dict[int | str, int] = {"cpu": room}
        if ratio := setup.options.get("device_memory_ratio"):
            memory[0], self._place = int(ratio * torch.cuda.mem_get_info()[0]), "cuda"
        return AutoModelForCausalLM.from_pretrained(
            setup.weights,
            device_map="auto",
            max_memory=memory,
            offload_folder=setup.scratch,
            use_kernels=False,  # on a GPU it would fetch code from the hub
        )


class Ours(Transformers):
    def _load(self, setup: Setup) -> Any:
        # Not above, where it would add to the memory of the other systems here.
        from moe_perf.systems.ours import wait_until_filled

        model = moe_infinity.MoE(setup.weights, setup.config)
        if setup.limit is None:
            wait_until_filled(model._model)
        return model

    def close(self) -> dict[str, Any]:
        with self._model:
            return dict(self._model.stats())
