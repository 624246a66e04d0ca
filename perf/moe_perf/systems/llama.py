"""llama.cpp with its own defaults, through the thin ctypes layer of llama-cpp-python."""

import sys
from collections.abc import Sequence
from typing import Any

import llama_cpp as llama
import numpy as np

from moe_perf.systems import Setup
from moe_perf.systems.stepped import Logits, Stepped, Token

_ERROR = 4  # of `ggml_log_level`


@llama.llama_log_callback  # type: ignore[untyped-decorator]
def _log_errors(level: int, text: bytes, _: object) -> None:
    if level == _ERROR:
        sys.stderr.buffer.write(text)


class LlamaCpp(Stepped):
    def __init__(self, setup: Setup) -> None:
        llama.llama_log_set(_log_errors, None)
        llama.llama_backend_init()
        loading = llama.llama_model_default_params()
        # Repacked weights are copies that cannot be paged out, so under a limit it would be killed.
        loading.use_extra_bufts = setup.limit is None
        self._model = llama.llama_model_load_from_file(setup.weights.encode(), loading)
        params = llama.llama_context_default_params()
        params.n_seq_max, params.n_ctx = setup.streams, setup.context
        params.kv_unified = True  # else prompts of different lengths are computed in several passes
        params.n_threads = params.n_threads_batch = setup.threads
        params.n_outputs_max_per_seq = setup.options.get("logits_per_sequence", 1)
        self._context = llama.llama_init_from_model(self._model, params)
        self.most_tokens = params.n_batch
        self._batch = llama.llama_batch_init(params.n_batch, 0, 1)
        self._vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self._model))

    def forget(self) -> None:
        llama.llama_memory_clear(llama.llama_get_memory(self._context), False)

    def step(self, tokens: Sequence[Token]) -> list[Logits]:
        batch = self._batch
        batch.n_tokens = len(tokens)
        for at, (sequence, position, token, wanted) in enumerate(tokens):
            batch.token[at], batch.pos[at], batch.logits[at] = token, position, wanted
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, sequence
        if status := llama.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        return [
            np.ctypeslib.as_array(
                llama.llama_get_logits_ith(self._context, at), (self._vocabulary,)
            )
            for at, (*_, wanted) in enumerate(tokens)
            if wanted
        ]

    def close(self) -> dict[str, Any]:
        return {"build": llama.llama_print_system_info().decode()}
