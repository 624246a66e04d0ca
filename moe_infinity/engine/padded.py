"""Models that cannot go flat: a padded batch runs to its end through transformers' `generate`."""

import bisect
import itertools
from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from moe_infinity.engine.prefill import Chunk, PrefillWatch
from moe_infinity.engine.request import Token
from moe_infinity.engine.sequence import Sequence
from moe_infinity.hf.fallback.padding import pad
from moe_infinity.hf.generate.generator import Generator


class PaddedBatching:
    """`generate` only runs the model: each token is chosen by its sequence, as in a flat batch."""

    def __init__(self, generator: Generator, most_rows: int, longest: int) -> None:
        self._generator, self._most_rows, self._longest = generator, most_rows, longest
        self._budget, self._ranks = generator.budget, generator.ranks
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        # The checkpoint's own penalties and forced tokens would be applied on top of a request's.
        defaults = generator.module.generation_config
        kept = {
            k: getattr(defaults, k)
            for k in ("bos_token_id", "decoder_start_token_id", "pad_token_id")
        }
        self._neutral = GenerationConfig(**kept)
        lengths = range(1, longest + 1)
        self.context = bisect.bisect(lengths, False, key=lambda length: not self._fits(1, length))

    def _fits(self, rows: int, length: int) -> bool:
        needs = self._generator.least_bytes(rows, length)
        return needs <= self._budget.available and length <= self._longest

    def step(self, report: Callable[[list[Token]], None], watch: PrefillWatch) -> None:
        batch = [self.waiting.popleft()]
        while self.waiting and len(batch) < self._most_rows:
            grown = [*batch, self.waiting[0]]
            length = max(s.prompt_length for s in grown) + max(s.max_tokens for s in grown)
            if not self._fits(len(grown), length):
                break
            batch.append(self.waiting.popleft())
        self.running += batch
        self._run(batch, report, watch)

    def _run(
        self, batch: list[Sequence], report: Callable[[list[Token]], None], watch: PrefillWatch
    ) -> None:
        try:
            # `generate` cuts the prompts into passes of its own, so how far it has come is unknown.
            with watch.over([Chunk(sequence, 0, 0) for sequence in batch]):
                self._lead(batch, report)
            return
        except Exception as error:
            if self._ranks.size > 1:
                raise  # the ranks are no longer in step
            if len(batch) == 1 and not batch[0].over:
                batch[0].request.failure = error
                report([])
        for sequence in batch:  # find out whose step it is that fails
            if not sequence.over:
                self._run([sequence], report, watch)

    def _lead(self, batch: list[Sequence], report: Callable[[list[Token]], None]) -> None:
        steps = itertools.count()

        def choose(logits: Tensor) -> list[int]:
            """Tokens that a sequence has from an earlier try are given again."""
            step = next(steps)
            moving = {row: s for row, s in enumerate(batch) if not s.over and s.answered == step}
            report([token for row, s in moving.items() for token in s.advance(logits[row])])
            if all(s.over for s in batch):
                return []
            return [s.tokens[min(s.prompt_length + step, len(s.tokens) - 1)] for s in batch]

        prompts = [s.tokens[: s.prompt_length].tolist() for s in batch]
        order = prompts, max(sequence.max_tokens for sequence in batch)
        self._generate(*self._ranks.from_first(order), choose)

    def follow(self, order: tuple[list[list[int]], int]) -> None:
        self._generate(*order, lambda _: [])

    def _generate(
        self, prompts: list[list[int]], most: int, choose: Callable[[Tensor], list[int]]
    ) -> None:
        """`choose` gives each row's token, or none to stop. Only rank 0's counts."""
        chosen: list[int] = []

        def force(ids: Tensor, logits: Tensor) -> Tensor:
            chosen[:] = self._ranks.from_first(choose(logits.cpu()))
            column = ids.new_tensor(chosen or [0] * len(prompts))[:, None]
            return torch.full_like(logits, -torch.inf).scatter_(1, column, 0)

        def stop(ids: Tensor, *_: object, **__: object) -> Tensor:
            return ids.new_full((len(ids),), not chosen, dtype=torch.bool)

        module = self._generator.module
        inputs, defaults = pad(prompts, module), module.generation_config
        module.generation_config = self._neutral
        options = {
            "attention_mask": inputs["attention_mask"],
            "max_new_tokens": most,
            "logits_processor": LogitsProcessorList([force]),
            "stopping_criteria": StoppingCriteriaList([stop]),
        }
        try:
            # Each sequence's sampler checks its own logits, so one row's NaN spares the others.
            self._generator.generate(inputs["input_ids"], options, checked=False)
        finally:
            module.generation_config = defaults

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)

    def rest(self) -> None:
        """Each batch has returned its memory already."""

    def stats(self) -> dict[str, int]:
        budget = self._budget
        return {"kv_bytes": budget.reserved, "kv_capacity_bytes": budget.available}
