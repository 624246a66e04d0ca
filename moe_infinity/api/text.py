"""Text in and text out, through an engine that runs while no tensor needs the model."""

import contextlib
import functools
from collections.abc import Sequence

from moe_infinity.engine.params import SamplingParams
from moe_infinity.errors import RequestError
from moe_infinity.loading.model import LoadedModel
from moe_infinity.text.frontend import Source
from moe_infinity.text.offline import Offline
from moe_infinity.text.outputs import RequestOutput
from moe_infinity.text.tokenizer import Tokenizer

Params = SamplingParams | Sequence[SamplingParams] | None


class TextGeneration:
    """Its callers take turns."""

    def __init__(self, model: LoadedModel) -> None:
        self._model, self._engine_open = model, contextlib.ExitStack()
        self._offline: Offline | None = None

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        return Tokenizer.load(self._model.checkpoint, self._model.config)

    def default_params(self) -> SamplingParams:
        return SamplingParams(**self._model.generator.sampling_defaults)

    def answer(
        self, sources: Sequence[Source], given: Params, use_tqdm: bool
    ) -> list[RequestOutput]:
        params = self.default_params() if given is None else given
        params = [params] * len(sources) if isinstance(params, SamplingParams) else params
        if not isinstance(params, Sequence) or len(params) != len(sources):
            raise RequestError("sampling_params must be a SamplingParams, or one for each prompt")
        if self._offline is None:
            offline = contextlib.closing(Offline(self._model, self.tokenizer))
            self._offline = self._engine_open.enter_context(offline)
        return self._offline.run(sources, params, use_tqdm)

    def release(self) -> None:
        """End the engine, until it is needed again."""
        self._offline = None
        self._engine_open.close()
