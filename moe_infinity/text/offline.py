"""Run a list of prompts through the continuous engine, in this process."""

import queue
import threading
import time
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console
from rich.progress import Progress

from moe_infinity.engine import sampling
from moe_infinity.engine.engine import Engine
from moe_infinity.engine.params import SamplingParams
from moe_infinity.engine.request import Prompt, Request
from moe_infinity.errors import ConfigError, OverloadedError, RequestError
from moe_infinity.loading.model import LoadedModel
from moe_infinity.text.frontend import Frontend, Source, end_tokens
from moe_infinity.text.outputs import CompletionOutput, Logprob, RequestOutput
from moe_infinity.text.tokenizer import Tokenizer


class Offline:
    """It has the model's working memory until it is closed. Its prefix cache lasts as long."""

    def __init__(self, model: LoadedModel, tokenizer: Tokenizer | None) -> None:
        if model.config.tensor_parallel_size > 1:
            raise ConfigError("with several ranks, give `generate` tensors, or use moe-serve")
        with model.running():
            model.generator.budget.remeasure()  # the tokenizer is new
        self._engine = engine = Engine(model, end_tokens=end_tokens(tokenizer))
        self._frontend = Frontend(tokenizer, engine.limits, engine.eos_tokens, engine.growing)

    def run(
        self, sources: Sequence[Source], params: Sequence[SamplingParams], shown: bool
    ) -> list[RequestOutput]:
        """Every prompt is checked before any is computed."""
        prompts = [self._prompt(at, *x) for at, x in enumerate(zip(sources, params, strict=True))]
        outputs: dict[int, RequestOutput] = {}
        tokens, start, left = 0, time.monotonic(), threading.Event()
        with Progress(console=Console(stderr=True), disable=not shown) as bar:
            task = bar.add_task("Generating", total=len(prompts))
            try:
                for at, request in self._answered(prompts, left):
                    outputs[at] = self._output(at, sources[at], request)
                    tokens += sum(completion.answered for completion in request.completions)
                    speed = tokens / (time.monotonic() - start)
                    text = f"{len(outputs)}/{len(prompts)} prompts, {speed:.1f} tokens/s"
                    bar.update(task, advance=1, description=text)
            finally:
                left.set()
        return [outputs[at] for at in range(len(prompts))]

    def _prompt(self, at: int, source: Source, params: SamplingParams) -> Prompt:
        try:
            prompt = self._frontend.prepare(source, params.model_copy(), parsed=False).prompt
            self._engine.limits.new_tokens(prompt)
        except RequestError as error:
            raise type(error)(f"prompt {at}: {error}") from None
        return prompt

    def _answered(
        self, prompts: Sequence[Prompt], left: threading.Event
    ) -> Iterator[tuple[int, Request]]:
        """As they end. The engine's queue is kept full."""
        ended, running = queue.SimpleQueue[Request](), dict[Request, int]()

        def on_progress(request: Request) -> None:
            if request.done:
                ended.put(request)

        def next_answer() -> tuple[int, Request]:
            if (request := ended.get()).error is not None:
                raise request.error
            return running.pop(request), request

        for at, prompt in enumerate(prompts):
            while True:
                try:
                    self._engine.submit(request := Request([prompt], on_progress, left.is_set))
                except OverloadedError:
                    if running:
                        yield next_answer()
                    else:
                        time.sleep(0.01)  # what was cancelled is still leaving
                else:
                    running[request] = at
                    break
        while running:
            yield next_answer()

    def _output(self, at: int, source: Source, request: Request) -> RequestOutput:
        (prompt,), report = request.prompts, request.completions[0].prompt
        scored = prompt.params.logprobs is not None
        choices = [
            CompletionOutput(
                index=index,
                text=completion.text,
                token_ids=completion.answer,
                cumulative_logprob=completion.cumulative_logprob if scored else None,
                logprobs=self._steps(completion.logprobs) if scored else None,
                finish_reason=completion.finish_reason,
                stop_reason=completion.stop_string,
            )
            for index, completion in enumerate(request.completions)
        ]
        text = source if isinstance(source, str) else self._frontend.spell(prompt.tokens)
        return RequestOutput(
            request_id=str(at),
            prompt=None if isinstance(source, list) else text,
            prompt_token_ids=prompt.tokens,
            prompt_logprobs=None
            if prompt.params.prompt_logprobs is None
            else [None, *self._steps(report.logprobs)],
            outputs=choices,
            num_cached_tokens=report.cached_tokens,
        )

    def _steps(self, steps: Iterable[list[sampling.Logprob]]) -> list[dict[int, Logprob]]:
        spell = self._frontend.spell
        return [{x.token: Logprob(x.logprob, x.rank, spell([x.token])) for x in s} for s in steps]

    def close(self) -> None:
        self._engine.release()
