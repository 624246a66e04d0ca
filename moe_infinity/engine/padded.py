"""Models that cannot go flat: a padded batch runs to its end through transformers' `generate`."""

import bisect
import itertools
from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from moe_infinity.engine.request import Token
from moe_infinity.engine.sequence import Sequence
from moe_infinity.hf.generate import TransformersCall
from moe_infinity.hf.probe import pad, padding_is_harmless
from moe_infinity.loading.model import LoadedModel


class PaddedRunner:
    """`generate` only runs the model: each token is chosen by its sequence, as in a flat batch."""

    def __init__(self, model: LoadedModel) -> None:
        self._model = model
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        # The checkpoint's own penalties and forced tokens would be applied on top of a request's.
        stock = model.module.generation_config
        kept = "bos_token_id", "decoder_start_token_id", "pad_token_id"
        model.module.generation_config = GenerationConfig(**{k: getattr(stock, k) for k in kept})
        self.most_rows = model.config.max_batch_size if padding_is_harmless(model) else 1
        lengths = range(1, (model.footprint.context or 1 << 20) + 1)
        self.context = bisect.bisect(lengths, False, key=lambda length: not self._fits(1, length))

    def _fits(self, rows: int, length: int) -> bool:
        footprint = self._model.footprint
        needs = rows * (footprint.least_bytes(length) + length * footprint.kv_bytes)
        if self._model.module.config.is_encoder_decoder:  # an encoder takes its prompt whole
            needs += footprint.step_bytes(rows * length, 0, length, rows)
        return needs <= self._model.budget.available and length <= (footprint.context or length)

    def step(self, report: Callable[[list[Token]], None]) -> None:
        batch = [self.waiting.popleft()]
        while self.waiting and len(batch) < self.most_rows:
            grown = [*batch, self.waiting[0]]
            length = max(s.prompt_length for s in grown) + max(s.max_tokens for s in grown)
            if not self._fits(len(grown), length):
                break
            batch.append(self.waiting.popleft())
        self.running += batch
        self._run(batch, report)

    def _run(self, batch: list[Sequence], report: Callable[[list[Token]], None]) -> None:
        try:
            self._lead(batch, report)
            return
        except Exception as error:
            if self._model.ranks.size > 1:
                raise  # the ranks are no longer in step
            if len(batch) == 1 and not batch[0].over:
                batch[0].request.failure = error
                report([])
        for sequence in batch:  # find out whose step it is that fails
            if not sequence.over:
                self._run([sequence], report)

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
        self._generate(*self._model.ranks.from_first(order), choose)

    def follow(self, order: tuple[list[list[int]], int]) -> None:
        self._generate(*order, lambda _: [])

    def _generate(
        self, prompts: list[list[int]], most: int, choose: Callable[[Tensor], list[int]]
    ) -> None:
        """`choose` gives each row's token, or none to stop. Only rank 0's counts."""
        chosen: list[int] = []

        def force(ids: Tensor, logits: Tensor) -> Tensor:
            chosen[:] = self._model.ranks.from_first(choose(logits.cpu()))
            column = ids.new_tensor(chosen or [0] * len(prompts))[:, None]
            return torch.full_like(logits, -torch.inf).scatter_(1, column, 0)

        def stop(ids: Tensor, *_: object, **__: object) -> Tensor:
            return ids.new_full((len(ids),), not chosen, dtype=torch.bool)

        inputs = pad(prompts, self._model.module)
        TransformersCall(self._model, len(prompts)).generate(
            inputs.pop("input_ids"),
            **inputs,
            max_new_tokens=most,
            logits_processor=LogitsProcessorList([force]),
            stopping_criteria=StoppingCriteriaList([stop]),
        )

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)

    def rest(self) -> None:
        """Each batch has returned its memory already."""

    def stats(self) -> dict[str, int]:
        budget = self._model.budget
        return {"kv_bytes": budget.reserved, "kv_capacity_bytes": budget.available}
