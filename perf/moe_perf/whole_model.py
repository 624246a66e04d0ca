"""A whole Qwen3-30B-A3B in Q4_K_M, whose random weights replay recorded routing in any engine.

Token t is routed as step t % steps of the recording was, and its greedy successor is the next
step's token. Each step has one huge column of the residual stream, its mark, which the embedding
sets and the routers and the head read.

With marks alone, asking the next router early would always be right. So experts write an echo of
the mark into a second block of columns, and the next layer's take it out again. A router gives the
recorded experts for the echo as its own layer sees it, and a partly wrong choice for the echo of
the layer before. That holds for one layer early, and not for two.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from moe_infinity.config import cache_folder
from moe_infinity.errors import ConfigError
from moe_perf import k_quants, llama_build

EXPERTS, MOST_STEPS, RIGHT_PREDICTIONS = 128, 128, 0.75
_HEAD_SIZE, _FIRST_TOKEN, _HEAD_ROWS = 128, 1024, 2048
_MARK, _ECHO = 32768.0, 4096.0
_SKEW = 1.95  # at which 128 steps use about as many experts as a real request does

Routes = NDArray[np.int64]  # [steps, layers, k]
Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Widths:
    hidden: int
    expert: int
    heads: int
    kv_heads: int


WHOLE = Widths(2048, 768, 32, 4)
NARROW = Widths(256, 256, 2, 1)  # so that an engine's time is nearly all its own overhead


@dataclass(frozen=True)
class Stored:
    """A tensor's bytes, which repeat until they fill so many rows."""

    data: NDArray[Any]
    kind: Type = Type.F32
    rows: tuple[int, ...] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape if self.rows is None else (*self.rows, self.data.shape[-1])

    def diagonal(self, steps: int, first_row: int = 0) -> Floats:
        """As an engine will read it."""
        return np.diagonal(gguf.dequantize(self.data[first_row:], self.kind))[:steps]

    def repeated(self, *rows: int) -> "Stored":
        return Stored(self.data, self.kind, rows)


def read_routes(path: Path) -> Routes:
    try:
        routes: Routes = np.load(path).astype(np.int64)
    except (OSError, ValueError, AttributeError) as error:
        raise ConfigError(f"cannot read the recording {path}: {error}") from None
    if routes.ndim != 3 or not routes.size or not 0 <= routes.min() <= routes.max() < EXPERTS:
        raise ConfigError(f"{path} must hold experts below {EXPERTS}, as [steps, layers, k]")
    if len(routes) > MOST_STEPS or MOST_STEPS % len(routes):
        raise ConfigError(f"{path} has {len(routes)} steps, which does not divide {MOST_STEPS}")
    return routes


def token_for(step: int, steps: int) -> int:
    return _FIRST_TOKEN + step % steps


def made_up_routes(steps: int, layers: int, top_k: int) -> Routes:
    """Each layer's experts are chosen by Zipf's law, and the steps are independent."""
    draw = np.random.default_rng(0)
    ranks = draw.permuted(np.tile(np.arange(1, EXPERTS + 1), (layers, 1)), axis=1)
    noise = draw.gumbel(size=(steps, layers, EXPERTS))
    return np.argsort(_SKEW * np.log(ranks) - noise)[..., :top_k]


def model_file(routes: Routes, widths: Widths, made_up_tokens: int = 0) -> Path:
    """It is written once."""
    what = repr((routes.shape, widths, made_up_tokens)).encode() + routes.tobytes()
    name = f"replayed-{hashlib.sha256(what).hexdigest()[:8]}.gguf"
    if not (path := cache_folder() / "shapes" / name).exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_model(partial := path.with_suffix(".partial"), routes, widths, made_up_tokens)
        partial.rename(path)
    return path


def _quantise(x: Floats, kind: Type) -> Stored:
    return Stored(k_quants.quantise(x, kind), kind)


def _add_vocabulary(writer: gguf.GGUFWriter) -> int:
    """Qwen's, from llama.cpp's tree. Returns its size."""
    vocabulary = gguf.GGUFReader(llama_build.tree() / "models" / "ggml-vocab-qwen2.gguf").fields
    for key in (key for key in vocabulary if key.startswith("tokenizer.")):
        writer.add_key_value(key, vocabulary[key].contents(), *vocabulary[key].types)
    return len(vocabulary["tokenizer.ggml.tokens"].data)


def write_model(path: Path, routes: Routes, widths: Widths, made_up_tokens: int = 0) -> None:
    """With so many `made_up_tokens`, it needs no download, and takes only ids."""
    writer = gguf.GGUFWriter(path, "qwen3moe")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    counts = {
        "block_count": routes.shape[1],
        "context_length": 40960,
        "embedding_length": widths.hidden,
        "feed_forward_length": 6144,
        "expert_feed_forward_length": widths.expert,
        "expert_count": EXPERTS,
        "expert_used_count": routes.shape[2],
        "attention.head_count": widths.heads,
        "attention.head_count_kv": widths.kv_heads,
        "attention.key_length": _HEAD_SIZE,
        "attention.value_length": _HEAD_SIZE,
    }
    for key, count in counts.items():
        writer.add_uint32(f"qwen3moe.{key}", count)
    writer.add_rope_freq_base(1e6)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_vocab_size(size := made_up_tokens or _add_vocabulary(writer))
    tensors = dict(_Tensors(routes, widths).all(size))
    for name, x in tensors.items():
        kind, size = None if x.kind is Type.F32 else x.kind, int(np.prod(x.shape)) * x.data.itemsize
        writer.add_tensor_info(f"{name}.weight", x.shape, x.data.dtype, size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for x in tensors.values():
        writer.write_tensor_data(np.resize(x.data, x.shape))
    writer.close()


def _is_finer(layer: int, layers: int) -> bool:
    """Where Q4_K_M has Q6_K, for values and the experts' outputs."""
    eighth = layers // 8
    return not eighth <= layer < 7 * layers // 8 or (layer - eighth) % 3 == 2


class _Tensors:
    """A layer's experts are all alike, which costs an engine as much as if they were not."""

    def __init__(self, routes: Routes, widths: Widths) -> None:
        self._routes, self._widths = routes, widths
        self._steps, self._draw = np.arange(len(routes)), np.random.default_rng(0)

    def _noise(self, rows: int, cols: int) -> Floats:
        return self._draw.standard_normal((rows, cols), np.float32) * np.float32(0.02)

    def all(self, vocabulary: int) -> Iterator[tuple[str, Stored]]:
        steps, hidden = self._steps, self._widths.hidden
        marked = self._noise(len(steps), hidden)
        marked[steps, steps] = _MARK
        embedding = _quantise(marked, Type.Q4_K)
        yield "token_embd", embedding.repeated(vocabulary)
        rows = self._noise(_HEAD_ROWS, hidden)
        rest = _quantise(rows, Type.Q6_K)
        rows[[token_for(step + 1, len(steps)) for step in steps], steps] = 4
        first = _quantise(rows, Type.Q6_K).data
        head = np.vstack([first, np.resize(rest.data, (vocabulary - len(first), first.shape[1]))])
        yield "output", Stored(head, rest.kind)
        yield "output_norm", Stored(np.ones(hidden, np.float32))
        yield from self._layers(embedding.diagonal(len(steps)))

    def _layers(self, marks: Floats) -> Iterator[tuple[str, Stored]]:
        steps, (_, layers, _), w = self._steps, self._routes.shape, self._widths
        passing = self._noise(w.expert, w.hidden)
        passing[steps, : 2 * MOST_STEPS] = 0
        passing[steps, steps] = 1
        up = _quantise(passing, Type.Q4_K)
        common = {
            "attn_q": _quantise(self._noise(w.heads * _HEAD_SIZE, w.hidden), Type.Q4_K),
            "attn_k": _quantise(self._noise(w.kv_heads * _HEAD_SIZE, w.hidden), Type.Q4_K),
            "attn_output": _quantise(self._noise(w.hidden, w.heads * _HEAD_SIZE), Type.Q4_K),
            "ffn_gate_exps": up.repeated(EXPERTS, w.expert),
            "ffn_up_exps": up.repeated(EXPERTS, w.expert),
        }
        norms = {"attn": w.hidden, "ffn": w.hidden, "attn_q": _HEAD_SIZE, "attn_k": _HEAD_SIZE}
        common |= {f"{x}_norm": Stored(np.ones(size, np.float32)) for x, size in norms.items()}
        earlier = echo = np.zeros(len(steps), np.float32)
        for layer in range(layers):
            kind = Type.Q6_K if _is_finer(layer, layers) else Type.Q4_K
            # The mark after the norm, and then through SwiGLU.
            inner = up.diagonal(len(steps)) ** 2 * w.hidden / (1 + (echo / marks) ** 2)
            echoing = self._noise(w.hidden, w.expert)
            echoing[: 2 * MOST_STEPS] = echoing[:, : 2 * MOST_STEPS] = 0
            echoing[MOST_STEPS + steps, steps] = (_ECHO * (1 - layer % 2) - echo) / inner
            down = _quantise(echoing, kind)
            own = {
                "attn_v": _quantise(self._noise(w.kv_heads * _HEAD_SIZE, w.hidden), kind),
                "ffn_gate_inp": self._router(layer, earlier / marks, echo / marks),
                "ffn_down_exps": down.repeated(EXPERTS, w.hidden),
            }
            yield from ((f"blk.{layer}.{name}", x) for name, x in (common | own).items())
            earlier, echo = echo, echo + inner * down.diagonal(len(steps), MOST_STEPS)

    def _router(self, layer: int, earlier: Floats, echo: Floats) -> Stored:
        """A step's logits are a straight line in its echo, which is relative to its mark."""
        chosen, steps = self._routes[:, layer], self._steps
        top_k, used = chosen.shape[1], np.unique(chosen)
        predicted = chosen.copy()
        for row in predicted:  # lower ranks are wrong more often, by an expert of another step
            chances = np.linspace(0, 2 * (1 - RIGHT_PREDICTIONS), top_k)
            others = self._draw.permutation(np.setdiff1d(used, row))
            wrong = np.flatnonzero(self._draw.random(top_k) < chances)[: len(others)]
            row[wrong] = others[: len(wrong)]
        right, early = np.zeros((2, EXPERTS, len(steps)), np.float32)
        right[chosen.T, steps] = early[predicted.T, steps] = np.linspace(0.2, 0.15, top_k)[:, None]
        slope = (early - right) / (earlier - echo) if layer else 0 * right
        weights = np.zeros((EXPERTS, self._widths.hidden), np.float32)
        weights[:, steps], weights[:, MOST_STEPS + steps] = right - echo * slope, slope
        return Stored(weights)
