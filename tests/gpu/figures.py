"""`moe-perf gpu`, with these arguments. Without a GPU, it is rehearsed: tiny, on the stand-in."""

import logging
from pathlib import Path

import torch
import typer

from moe_infinity.gpu import device
from moe_infinity.loading import load
from moe_perf import gpu
from moe_perf.systems.generate import Transformers
from moe_perf.whole_model import NARROW

_GRANITE = {"num_hidden_layers": 2, "vocab_size": 256, "hidden_size": 64, "intermediate_size": 64}
TINY = gpu.Sizes(
    NARROW, (8, 2, 2), 2048, 2 << 30, 24 << 20, 40, 2, gpu.GRANITE | _GRANITE, 16 << 20, 4
)

if not torch.cuda.is_available():  # also in each measurement's process, which imports this file
    import stand_in

    device.Gpu = load.Gpu = lambda _: stand_in.StandIn()
    torch.cuda.max_memory_reserved = lambda: 0

if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    gpu.log.setLevel(logging.INFO)
    if torch.cuda.is_available():
        typer.run(gpu.main)
    else:
        print("There is no GPU. This is a rehearsal, and its figures mean nothing.")
        gpu.compare(None, Path("results", "rehearsal"), TINY, Transformers)
