"""Greedy generation on llama.cpp or a fork, which decode a batch of tokens at a time."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Token = tuple[int, int, int, bool]  # sequence, position, id, and whether its logits are wanted
Logits = NDArray[np.float32]


class Stepped(ABC):
    most_tokens: int  # in a step

    @abstractmethod
    def forget(self) -> None: ...

    @abstractmethod
    def step(self, tokens: Sequence[Token]) -> list[Logits]:
        """The wanted logits, valid until the next step."""

    def run(self, prompts: list[list[int]], new_tokens: int) -> list[float]:
        self.forget()
        tokens = [
            (row, at, token, at == len(prompt) - 1)
            for row, prompt in enumerate(prompts)
            for at, token in enumerate(prompt)
        ]
        times, start = [], time.perf_counter()
        while len(tokens) > self.most_tokens and len(prompts) == 1:
            self.step(tokens[: self.most_tokens])
            del tokens[: self.most_tokens]
        for step in range(new_tokens):
            tokens = [
                (row, len(prompts[row]) + step, int(logits.argmax()), True)
                for row, logits in enumerate(self.step(tokens))
            ]
            times.append(time.perf_counter() - start)
        return times

    def counters(self) -> dict[str, float]:
        return {}

    def close(self) -> dict[str, Any]:
        return {}
