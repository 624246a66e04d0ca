"""A checkpoint whose own weights replay recorded routing, in any engine that decodes greedily.

Each step of the recording has one large column of the embedding. The routers read that column, and
the output head maps it to the next step's token. Any other token stands for some step too.

So far, asking the next router early would always be right. So each layer's experts copy the step
into a fresh block of columns, and the next router reads a guess from the first block and its
correction from the fresh one. The rest of the weights are random.
"""

import hashlib
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoTokenizer

from moe_infinity.config import cache_folder
from moe_infinity.errors import ConfigError
from moe_perf.shapes import COMMON, SHAPES, random_model
from moe_perf.workloads import DEFAULT_MODEL

LAYERS = 8
RIGHT_GUESSES = 0.75
_HEIGHT, _GAIN = 100.0, 0.25  # of a step's column, and of the weights that read it

Routes = NDArray[np.int64]  # [steps, layers, k]


def read_routes(path: Path, layers: int = LAYERS) -> Routes:
    """So many of the recording's layers, evenly spaced."""
    try:
        routes = np.load(path).astype(np.int64)
    except (OSError, ValueError, AttributeError) as error:
        raise ConfigError(f"cannot read the recording {path}: {error}") from None
    if routes.ndim != 3 or routes.shape[1] < layers or routes.min(initial=0) < 0:
        raise ConfigError(f"{path} must hold experts as [steps, {layers} layers or more, k]")
    chosen: Routes = routes[:, np.arange(layers) * routes.shape[1] // layers]
    return chosen


def token_for(step: int, steps: int) -> int:
    """Past the special tokens."""
    return steps + step % steps


def replayed_folder(routes: Routes) -> Path:
    """It is written once."""
    name = f"replayed-{hashlib.sha256(routes.tobytes()).hexdigest()[:8]}"
    if not (folder := cache_folder() / "shapes" / name).exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            write_replayed(Path(scratch) / name, routes)
            (Path(scratch) / name).rename(folder)
    return folder


def write_replayed(folder: Path, routes: Routes) -> None:
    """At Qwen3-30B-A3B's widths."""
    model = replaying_model(routes, **COMMON | SHAPES["qwen3-30b-a3b"])
    model.save_pretrained(folder, max_shard_size="2GB")
    AutoTokenizer.from_pretrained(DEFAULT_MODEL).save_pretrained(folder)


@torch.no_grad()
def replaying_model(routes: Routes, **sizes: Any) -> Any:
    steps, layers, top_k = routes.shape
    hidden, inner = sizes["hidden_size"], sizes["moe_intermediate_size"]
    if steps * layers > hidden or steps > inner or routes.max() >= sizes["num_experts"]:
        raise ConfigError(f"a recording may have {hidden // layers} steps and 128 experts at most")
    sizes.update(num_hidden_layers=layers, num_experts_per_tok=top_k)
    model, _ = random_model(**sizes)
    step, tokens = torch.arange(steps), torch.arange(model.config.vocab_size)
    model.get_input_embeddings().weight[tokens, tokens % steps] = _HEIGHT
    model.lm_head.weight[[token_for(at + 1, steps) for at in range(steps)], step] = 1
    draw = np.random.default_rng(0)
    for at, layer in enumerate(model.model.layers):
        true = routes[:, at]
        guessed = true if at == 0 else _guesses(true, draw)
        right, guess = (_one_hot(each, sizes["num_experts"]) for each in (true, guessed))
        router, experts = layer.mlp.gate.weight.zero_(), layer.mlp.experts
        router[:, :steps] = _GAIN * guess
        router[:, at * steps : (at + 1) * steps] += 2 * _GAIN * (right - guess)
        if at + 1 < layers:
            squared = _GAIN**2 * hidden / (at + 1)  # the column after the norm, through SwiGLU
            experts.gate_up_proj[:, step, step] = experts.gate_up_proj[:, inner + step, step] = (
                _GAIN
            )
            experts.down_proj[:, (at + 1) * steps + step, step] = _HEIGHT / squared
    return model


def _guesses(true: Routes, draw: np.random.Generator) -> Routes:
    """A wrong one is an expert that the layer uses at some other step."""
    guessed = true.copy()
    for row, own in zip(guessed, true, strict=True):
        for rank in np.flatnonzero(draw.random(len(row)) > RIGHT_GUESSES):
            others = true[~np.isin(true, [*own, *row])]
            row[rank] = draw.choice(others) if others.size else row[rank]
    return guessed


def _one_hot(chosen: Routes, experts: int) -> torch.Tensor:
    """[experts, steps]"""
    return torch.zeros(len(chosen), experts).scatter_(1, torch.from_numpy(chosen), 1).T
