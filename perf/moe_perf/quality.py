"""Each encoding's distance from the float32 model's predictions."""

import importlib
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import torch
import torch.nn.functional as F
import typer
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from moe_infinity import LLM, MoE, SamplingParams
from moe_infinity.checkpoint.locate import Checkpoint, locate
from moe_infinity.config import default_stores
from moe_infinity.memory.cores import available_cores
from moe_perf import llama_build
from moe_perf.report import print_table
from moe_perf.systems import Setup
from moe_perf.workloads import DEFAULT_MODEL, short_prompts

PROMPTS, NEW_TOKENS = 24, 48  # for floats and 8 bits, token by token
MORE_PROMPTS, MORE_TOKENS = 48, 128  # for fewer bits, whose noise is larger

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


def each_kl(exact: Sequence[Tensor], other: Sequence[Tensor]) -> Tensor:
    return torch.tensor([mean_kl([a], [b]) for a, b in zip(exact, other, strict=True)])


def _llama_logits(checkpoint: Checkpoint, kind: str, texts: list[Text]) -> list[Tensor]:
    sys.path.append(str(llama_build.build()))
    weights, options = llama_build.gguf(checkpoint, kind), {"logits_per_sequence": MORE_TOKENS}
    setup = Setup(str(weights), available_cores(), None, 1, 256, "", options)
    system, found = importlib.import_module("moe_perf.systems.llama").LlamaCpp(setup), []
    for prompt, answer in texts:
        system.forget()
        tokens = [(0, at, t, at >= len(prompt) - 1) for at, t in enumerate(prompt + answer[:-1])]
        found.append(torch.stack([torch.tensor(row) for row in system.step(tokens)]))
    return found


def _at_once(model: Any, texts: list[Text]) -> list[Tensor]:
    return [logits_at_once(model, *text) for text in texts]


def _write_answers(model: str) -> list[Text]:
    prompts = short_prompts(AutoTokenizer.from_pretrained(model))[:MORE_PROMPTS]
    params = SamplingParams(max_tokens=MORE_TOKENS, temperature=0, ignore_eos=True)
    with LLM(model, dtype="float32") as writer:
        outputs = writer.generate([{"prompt_token_ids": x} for x in prompts], params)
    return [(x, list(y.outputs[0].token_ids)) for x, y in zip(prompts, outputs, strict=True)]


def _wide_weights(model: str, texts: list[Text], exact: list[Tensor]) -> None:
    checkpoint, stored = locate(model), {"offload_path": default_stores()}
    own = _at_once(AutoModelForCausalLM.from_pretrained(model), texts)
    rows = [["transformers", *[f"{mean_kl(exact, own):.5f}"] * 2]]
    ours: dict[str, tuple[Any, dict[str, Any]]] = {
        "lossless": (model, stored),
        "int8": (model, stored | {"quantize": "int8"}),
        "Q8_0": (llama_build.gguf(checkpoint, "Q8_0"), {}),
    }
    for name, (weights, config) in ours.items():
        with MoE(weights, config | {"dtype": "float32"}) as wide, MoE(weights, config) as narrow:
            same, found = _at_once(wide, texts), [answer_logits(narrow, *text) for text in texts]
        rows.append([f"ours {name}", *(f"{mean_kl(each, found):.5f}" for each in (exact, same))])
    for kind in ("BF16", "Q8_0"):
        found = _llama_logits(checkpoint, kind, texts)
        rows.append([f"llama.cpp {kind}", f"{mean_kl(exact, found):.5f}", ""])
    columns = "mean KL", "to the float32 model", "to float32 arithmetic on the same weights"
    print_table(columns, rows, f"Over {sum(map(len, exact))} tokens")


def _few_bits(model: str, kinds: list[str], texts: list[Text], exact: list[Tensor]) -> None:
    checkpoint, rows = locate(model), []
    for kind in kinds:
        with MoE(llama_build.gguf(checkpoint, kind)) as narrow:
            ours = each_kl(exact, _at_once(narrow, texts))
        theirs = each_kl(exact, _llama_logits(checkpoint, kind, texts))
        excess = ours - theirs
        error = excess.std() / len(excess) ** 0.5
        means = f"{ours.mean():.4f}", f"{theirs.mean():.4f}"
        rows.append([kind, *means, f"{excess.mean():+.4f}", f"{error:.4f}"])
    with MoE(model, {"offload_path": default_stores(), "quantize": "int4"}) as narrow:
        rows.append(["int4", f"{mean_kl(exact, _at_once(narrow, texts)):.4f}", "", "", ""])
    columns = (
        "mean KL to the float32 model",
        "ours",
        "llama.cpp",
        "difference",
        "its standard error",
    )
    print_table(columns, rows, f"Over {sum(map(len, exact))} tokens")


@torch.no_grad()
def main(
    model: str = DEFAULT_MODEL,
    gguf: Annotated[str, typer.Option(help="Quantisations of 6 bits and fewer.")] = "Q4_K_M",
) -> None:
    """Mean KL to the float32 model, for each encoding and for llama.cpp."""
    texts = _write_answers(model)
    exact = _at_once(AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), texts)
    short = [(prompt, answer[:NEW_TOKENS]) for prompt, answer in texts[:PROMPTS]]
    _wide_weights(model, short, [logits[:NEW_TOKENS] for logits in exact[:PROMPTS]])
    _few_bits(model, gguf.split(","), texts, exact)
