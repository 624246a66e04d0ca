"""ik_llama.cpp with its own defaults, from a tree that has been built in its folder `build`."""

import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cffi
import numpy as np

from moe_perf.systems import Setup
from moe_perf.systems.stepped import Logits, Stepped, Token

_ffi: Any = cffi.FFI()
_ffi.cdef("""
    void *open_peer(const char *path, int threads, int streams, int context, int repack);
    int vocabulary_size(void *);
    int decode(void *, const int32_t (*tokens)[4], int count);
    unsigned llama_n_batch(void *);
    void llama_kv_cache_clear(void *);
    float *llama_get_logits_ith(void *, int32_t);
""")


class IkLlama(Stepped):
    def __init__(self, setup: Setup) -> None:
        tree, library = Path(setup.options["tree"]), Path(setup.scratch, "ik.so")
        headers = (f"-I{tree / folder}" for folder in ("include", "ggml/include"))
        inputs = Path(__file__).with_suffix(".c"), tree / "build/src/libllama.so"
        self._loaded = _ffi.dlopen(str(inputs[1]))  # so that ours finds it
        subprocess.run(["cc", "-shared", "-fPIC", *headers, *inputs, "-o", library], check=True)
        self._peer = _ffi.dlopen(str(library))
        # Repacking is its `-rtr 1`. Those copies cannot be paged out, so a limit would kill it.
        sizes = setup.threads, setup.streams, setup.context, setup.limit is None
        self._context = self._peer.open_peer(setup.weights.encode(), *sizes)
        if not self._context:
            raise RuntimeError(f"it cannot load {setup.weights}")
        self.most_tokens = self._peer.llama_n_batch(self._context)

    def forget(self) -> None:
        self._peer.llama_kv_cache_clear(self._context)

    def step(self, tokens: Sequence[Token]) -> list[Logits]:
        peer, context = self._peer, self._context
        if status := peer.decode(context, tokens, len(tokens)):
            raise RuntimeError(f"llama_decode returned {status}")
        rows = (peer.llama_get_logits_ith(context, at) for at, x in enumerate(tokens) if x[-1])
        size = 4 * peer.vocabulary_size(context)
        return [np.frombuffer(_ffi.buffer(row, size), np.float32) for row in rows]
