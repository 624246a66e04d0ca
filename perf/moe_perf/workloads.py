"""What the benchmarks ask of every system. The prompts in prompts.txt are model-written."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

Batch = list[list[int]]  # prompts that start together


def prompt_texts() -> list[str]:
    return (resources.files("moe_perf") / "prompts.txt").read_text(encoding="utf-8").splitlines()


def short_prompts(tokenizer: Any) -> Batch:
    """As plain questions: a chat template's common preamble would flatter a prefix cache."""
    return [tokenizer.encode(f"Question: {text}\n\nAnswer:") for text in prompt_texts()]


def long_prompt(tokenizer: Any, length: int, seed: int) -> list[int]:
    """Mixed topics, in an order that no other seed shares."""
    texts, shuffler, tokens = prompt_texts(), random.Random(seed), list[int]()
    while len(tokens) < length:
        tokens += tokenizer.encode(" ".join(shuffler.sample(texts, len(texts))))
    return tokens[:length]


def step_rate(times: Sequence[float]) -> float:
    """Steps a second, from the first token on."""
    return (len(times) - 1) / (times[-1] - times[0])


@dataclass(frozen=True)
class Workload:
    """`runs` batches, one after another, of greedy tokens with no early stop."""

    title: str
    streams: int
    new_tokens: int
    runs: int
    prompt_length: int | None = None  # None: short prompts, as they are

    @property
    def is_prefill(self) -> bool:
        return self.title.startswith("prefill")

    def batches(self, tokenizer: Any) -> list[Batch]:
        if self.prompt_length is not None:
            seeds = range(self.prompt_length, self.prompt_length + self.runs)
            return [[long_prompt(tokenizer, self.prompt_length, seed)] for seed in seeds]
        prompts, size = short_prompts(tokenizer), self.streams
        return [
            [prompts[(run * size + row) % len(prompts)] for row in range(size)]
            for run in range(self.runs)
        ]

    def rates(self, timings: Sequence[Sequence[float]]) -> list[float]:
        """Tokens/s of each run, from the seconds at which each of its steps ended."""
        if self.prompt_length and self.is_prefill:
            return [self.prompt_length / times[0] for times in timings]
        return [self.streams * step_rate(times) for times in timings]


WORKLOADS = {
    "decode": Workload("decode", streams=1, new_tokens=24, runs=5),
    "decode128": Workload("decode of 128", streams=1, new_tokens=128, runs=1),
    "streams8": Workload("8 streams", streams=8, new_tokens=16, runs=3),
    "streams16": Workload("16 streams", streams=16, new_tokens=16, runs=3),
    "prefill256": Workload("prefill 256", streams=1, new_tokens=1, runs=3, prompt_length=256),
    "prefill512": Workload("prefill 512", streams=1, new_tokens=1, runs=3, prompt_length=512),
    "first4096": Workload("prefill 4,096", streams=1, new_tokens=1, runs=1, prompt_length=4096),
    # These two are the same runs.
    "prefill4096": Workload("prefill 4,096", streams=1, new_tokens=33, runs=1, prompt_length=4096),
    "deep4096": Workload(
        "decode, 4,096 deep", streams=1, new_tokens=33, runs=1, prompt_length=4096
    ),
}
