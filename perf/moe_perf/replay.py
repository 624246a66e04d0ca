"""Record a model's routing once, then run eviction policies over it at any cache size."""

import io
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from rich.progress import track

from moe_infinity.cache import trace
from moe_infinity.cache.history import PREDICTION_STEPS
from moe_infinity.cache.policy import ActivationPolicy
from moe_infinity.errors import ConfigError, StorageError
from moe_infinity.loading.model import LoadedModel
from moe_perf.policies import Belady, Lfu, Lru

VERSION = 1
Routes = NDArray[np.int64]  # [tokens, layers, K], each as layer * experts + expert


@dataclass(frozen=True)
class Recording:
    experts: int  # in a layer
    requests: list[tuple[Routes, Routes]]  # each one's prompt and answer

    @property
    def layers(self) -> int:
        return int(self.requests[0][0].shape[1])

    @classmethod
    def make(cls, model: LoadedModel, prompts: Sequence[list[int]], new_tokens: int) -> Self:
        module, runner = model.generator.module, model.generator.runner
        _, layers, experts = model.generator.history.traces.blank().shape
        if not layers or module.config.is_encoder_decoder:
            raise ConfigError("replay needs a decoder-only model with experts")
        requests = []
        for prompt in track(prompts, "Recording routes"):
            ids, cache, steps = torch.tensor([prompt]), None, []
            for _ in range(new_tokens + 1):
                forward = partial(module, ids, cache=cache, use_cache=True, logits_to_keep=1)
                with model.running():
                    output, routes = runner.run(forward, ids.numel(), 1)
                steps.append(routes.places(ids.numel()).reshape(ids.numel(), layers, -1))
                ids, cache = output.logits.argmax(dim=-1), output.cache
            requests.append((steps[0], np.concatenate(steps[1:])))
        return cls(experts, requests)

    def to_bytes(self) -> bytes:
        parts = [part for request in self.requests for part in request]
        np.savez_compressed(
            file := io.BytesIO(),
            version=VERSION,
            experts=self.experts,
            routes=np.concatenate(parts),
            lengths=[len(part) for part in parts],
        )
        return file.getvalue()

    def save(self, path: Path) -> None:
        """To a file that does not exist."""
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                file.write(self.to_bytes())
        except OSError as error:
            raise StorageError(f"cannot write {path}: {error.strerror}") from None

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            with np.load(path) as archive:
                if archive["version"] != VERSION:
                    raise ValueError(f"it has version {archive['version']}")
                parts = np.split(archive["routes"], np.cumsum(archive["lengths"])[:-1])
                return cls(int(archive["experts"]), list(zip(parts[::2], parts[1::2], strict=True)))
        except Exception as error:  # zipfile, zlib and NumPy each have their own
            raise StorageError(f"{path} is not a recording of routes: {error}") from None

    def part(self, start: int) -> "Recording":
        """Every other request. Settings are chosen on part 0, and reported on part 1."""
        return Recording(self.experts, self.requests[start::2])

    def trace_of(self, *phases: Routes) -> trace.Trace:
        counts = np.zeros((2, self.layers, self.experts), dtype=np.float32)
        for phase, routes in enumerate(phases):
            trace.count(counts, phase, routes)
        return counts

    def steps(self, streams: int) -> Iterator[tuple[Routes, list[Routes]]]:
        """Each step's routes, with `streams` requests at a time, and the prompts that it ends."""
        for at in range(0, len(self.requests), streams):
            prompts, answers = zip(*self.requests[at : at + streams], strict=True)
            yield np.concatenate(prompts), list(prompts)
            yield from ((step, []) for step in np.stack(answers, axis=1))


def hit_rate(
    recording: Recording,
    policy: ActivationPolicy,
    capacity: int,
    streams: int = 1,
    book: trace.TraceBook | None = None,
) -> float:
    """From an empty cache, with no prefetch. `book` has the traces of earlier requests."""
    cached, hits, wanted = set[int](), 0, 0
    for routes, prompts in recording.steps(streams):
        policy.begin_step(len(routes), len(prompts) or len(routes))
        for layer in range(recording.layers):
            counts = Counter(routes[:, layer].ravel().tolist())
            policy.observe(layer, counts, len(routes))
            missing = counts.keys() - cached
            hits, wanted = hits + len(counts) - len(missing), wanted + len(counts)
            for key in sorted(missing):
                if len(cached) == capacity:
                    victim = policy.evict(counts)
                    cached.discard(policy.evict(()) if victim is None else victim)
                cached.add(key)
                policy.add(key)
        for prompt in prompts if book else ():
            shares: Any = book and book.predict(recording.trace_of(prompt))
            policy.suggest((shares.ravel() * prompt.shape[2]).tolist(), PREDICTION_STEPS / streams)
    return hits / wanted


def sweep(recording: Recording, shares: Sequence[float], streams: int) -> dict[str, list[float]]:
    """Each policy's hit rate on the held-out requests, with each share of the experts cached."""
    seen, held_out = recording.part(0), recording.part(1)
    layer_of = [layer for layer in range(seen.layers) for _ in range(seen.experts)]
    book = trace.TraceBook(seen.layers, seen.experts, len(seen.requests), None)
    for request in seen.requests:
        book.add(seen.trace_of(*request))
    visits = [
        set(routes[:, layer].ravel().tolist())
        for routes, _ in held_out.steps(streams)
        for layer in range(seen.layers)
    ]
    policies: dict[str, tuple[Callable[[], ActivationPolicy], trace.TraceBook | None]] = {
        "LRU": (lambda: Lru(layer_of), None),
        "LFU": (lambda: Lfu(layer_of), None),
        "ours": (lambda: ActivationPolicy(layer_of), None),
        "ours with traces": (lambda: ActivationPolicy(layer_of), book),
        "Belady": (lambda: Belady(visits), None),
    }
    sizes = [max(1, round(share * len(layer_of))) for share in shares]
    return {
        name: [hit_rate(held_out, make(), size, streams, traces) for size in sizes]
        for name, (make, traces) in policies.items()
    }
