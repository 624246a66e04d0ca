"""Each encoding's distance from the float32 model's predictions."""

import importlib
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from moe_infinity import MoE
from moe_infinity.checkpoint.locate import Checkpoint, locate
from moe_infinity.config import default_stores
from moe_infinity.memory.cores import available_cores
from moe_perf import llama_build
from moe_perf.report import print_table
from moe_perf.systems import Setup
from moe_perf.workloads import DEFAULT_MODEL, short_prompts

PROMPTS, NEW_TOKENS = 24, 48

Text = tuple[list[int], list[int]]  # a prompt and its answer


def answer_logits(model: Any, prompt: list[int], answer: list[int]) -> Tensor:
    """[answer, V]: what `generate` would sample each token of a given answer from."""
    output = model.generate(
        torch.tensor([prompt]),
        max_new_tokens=len(answer),
        do_sample=False,
        prefix_allowed_tokens_fn=lambda _, ids: [answer[len(ids) - len(prompt)]],
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.cat(output.logits).float()


def logits_at_once(model: Any, prompt: list[int], answer: list[int]) -> Tensor:
    ids = torch.tensor([prompt + answer[:-1]])
    logits: Tensor = model(ids, use_cache=True, logits_to_keep=len(answer)).logits
    return logits[0].float()


def mean_kl(exact: Sequence[Tensor], other: Sequence[Tensor]) -> float:
    truth, guess = (torch.cat(list(logits)).log_softmax(dim=-1) for logits in (exact, other))
    return float(F.kl_div(guess, truth, log_target=True, reduction="batchmean"))


def _llama_logits(checkpoint: Checkpoint, kind: str, texts: list[Text]) -> list[Tensor]:
    sys.path.append(str(llama_build.build()))
    weights, options = llama_build.gguf(checkpoint, kind), {"logits_per_sequence": NEW_TOKENS}
    setup = Setup(str(weights), available_cores(), None, 1, 256, "", options)
    system, found = importlib.import_module("moe_perf.systems.llama").LlamaCpp(setup), []
    for prompt, answer in texts:
        system.forget()
        tokens = [(0, at, t, at >= len(prompt) - 1) for at, t in enumerate(prompt + answer[:-1])]
        found.append(torch.stack([torch.tensor(row) for row in system.step(tokens)]))
    return found


@torch.no_grad()
def main(model: str = DEFAULT_MODEL) -> None:
    """Mean KL to the float32 model, for each encoding and for llama.cpp."""
    checkpoint, reference = locate(model), AutoModelForCausalLM.from_pretrained
    texts: list[Text] = []
    with MoE(model, {"dtype": "float32"}) as writer:
        for prompt in short_prompts(AutoTokenizer.from_pretrained(model))[:PROMPTS]:
            ids = writer.generate(
                torch.tensor([prompt]), max_new_tokens=NEW_TOKENS, do_sample=False
            )
            texts.append((prompt, ids[0, len(prompt) :].tolist()))

    def at_once(system: Any) -> list[Tensor]:
        return [logits_at_once(system, *text) for text in texts]

    exact = at_once(reference(model, dtype=torch.float32))
    rows = [["transformers", *[f"{mean_kl(exact, at_once(reference(model))):.5f}"] * 2]]
    stored = {"offload_path": default_stores()}
    ours: dict[str, tuple[Any, dict[str, Any]]] = {
        **{
            each or "lossless": (model, stored | {"quantize": each})
            for each in (None, "int8", "int4")
        },
        "Q4_K_M": (llama_build.gguf(checkpoint, "Q4_K_M"), {}),
    }
    for name, (weights, config) in ours.items():
        with MoE(weights, config | {"dtype": "float32"}) as wide, MoE(weights, config) as narrow:
            same, found = at_once(wide), [answer_logits(narrow, *text) for text in texts]
        rows.append([f"ours {name}", *(f"{mean_kl(each, found):.5f}" for each in (exact, same))])
    for kind in ("BF16", "Q8_0", "Q4_K_M"):
        found = _llama_logits(checkpoint, kind, texts)
        rows.append([f"llama.cpp {kind}", f"{mean_kl(exact, found):.5f}", ""])
    columns = "mean KL", "to the float32 model", "to float32 arithmetic on the same weights"
    print_table(columns, rows, f"Over {sum(map(len, exact))} tokens")
