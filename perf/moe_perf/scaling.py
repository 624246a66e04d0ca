"""How decoding takes a busy machine and a deep context."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from moe_infinity import MoE
from moe_infinity.config import default_stores
from moe_infinity.kernels import native
from moe_infinity.memory.host import resident_bytes
from moe_infinity.memory.units import mib
from moe_perf.peak import peak_bytes
from moe_perf.report import print_table
from moe_perf.shapes import SHAPES, shape_folder, write_shape

_NEW_TOKENS = 48
_DEPTHS = 4096, 32768
# One narrow layer, so that attention is nearly all of the work.
_NARROW = {"num_hidden_layers": 1, "hidden_size": 512, "num_attention_heads": 4, "vocab_size": 1024}
_NARROW |= {"moe_intermediate_size": 128, "max_position_embeddings": 65536}
_ATTENTIONS: dict[str, dict[str, Any]] = {
    "grouped": SHAPES["qwen3-30b-a3b"] | _NARROW | {"num_key_value_heads": 2},
    "latent": SHAPES["deepseek-v2-lite"]
    | _NARROW
    | {"num_key_value_heads": 4, "first_k_dense_replace": 0}
    # As in real models, `kv_b_proj` is smaller than an expert, and so is not cut within a head.
    | {"moe_intermediate_size": 384},
}


class _Run:
    """A streamer that times one generation. The first thing that it is given is the prompt."""

    def __init__(self, model: MoE, length: int) -> None:
        self._marks = list[tuple[float, float]]()
        ids = torch.randint(1000, (1, length), generator=torch.Generator().manual_seed(0))
        model.generate(ids, max_new_tokens=_NEW_TOKENS, eos_token_id=None, streamer=self)
        (start, _), first, last = self._marks[0], self._marks[1], self._marks[-1]
        self.prefill_seconds = first[0] - start
        self.step_seconds = (last[0] - first[0]) / (_NEW_TOKENS - 1)
        self.serial_share = 1 - (last[1] - first[1]) / (last[0] - first[0])

    def put(self, _: torch.Tensor) -> None:
        self._marks.append((time.perf_counter(), native.core().moe_shared_time() / 1e9))

    def end(self) -> None:
        pass


def _sharing() -> None:
    quiet, beside = [], []
    with MoE(shape_folder("qwen3-30b-a3b"), {"offload_path": default_stores()}) as model:
        _Run(model, 512)
        for _ in range(3):
            quiet.append(_Run(model, 8))
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
                try:
                    beside.append(_Run(model, 8))
                finally:
                    busy.kill()
    rates = [1 / statistics.median(run.step_seconds for run in runs) for runs in (quiet, beside)]
    serial = statistics.median(run.serial_share for run in quiet)
    print_table(
        ["tokens/s", "beside a busy process", "kept", "serial share of a step"],
        [[f"{rates[0]:.1f}", f"{rates[1]:.1f}", f"{rates[1] / rates[0]:.0%}", f"{serial:.1%}"]],
    )


def _depth() -> None:
    rows = []
    for name, sizes in _ATTENTIONS.items():
        with tempfile.TemporaryDirectory() as folder:
            write_shape(Path(folder), **sizes)
            with MoE(folder) as model:
                for depth in _DEPTHS:
                    before = resident_bytes()
                    Path("/proc/self/clear_refs").write_text("5")  # the peak starts afresh
                    run = _Run(model, depth)
                    times = f"{run.prefill_seconds:.2f}", f"{1e3 * run.step_seconds:.2f}"
                    rows.append([name, depth, *times, mib(peak_bytes() - before)])
    print_table(["attention", "tokens", "prefill, s", "a step, ms", "peak growth"], rows)


def main() -> None:
    """Decode beside a busy process, and up to 32,768 tokens deep."""
    _sharing()
    _depth()
