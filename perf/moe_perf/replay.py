"""Record a model's routing once, then run eviction policies over it at any cache size."""

import io
from collections.abc import Iterator, Sequence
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
from moe_infinity.errors import ConfigError, StorageError
from moe_infinity.loading.model import LoadedModel
from moe_perf.policies import Belady, Lfu, Lru
from moe_perf.simulation import SimulatedCache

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
    recording: Recording, capacity: int, streams: int, book: trace.TraceBook | None = None
) -> float:
    """Our cache's, from empty, with no prefetch. `book` has the traces of earlier requests."""
    cache = SimulatedCache(recording.layers, recording.experts, capacity)
    for routes, prompts in recording.steps(streams):
        cache.begin_step(len(routes), len(prompts) or len(routes))
        for layer in range(recording.layers):
            cache.visit(layer, routes[:, layer])
        for prompt in prompts if book else ():
            shares: Any = book and book.predict(recording.trace_of(prompt))
            cache.suggest((shares.ravel() * prompt.shape[2]).tolist(), PREDICTION_STEPS / streams)
    return cache.hit_rate


def sweep(recording: Recording, shares: Sequence[float], streams: int) -> dict[str, list[float]]:
    """Each policy's hit rate on the held-out requests, with each share of the experts cached."""
    seen, held_out = recording.part(0), recording.part(1)
    book = trace.TraceBook(seen.layers, seen.experts, len(seen.requests), None)
    for request in seen.requests:
        book.add(seen.trace_of(*request))
    visits = [
        set(routes[:, layer].ravel().tolist())
        for routes, _ in held_out.steps(streams)
        for layer in range(seen.layers)
    ]
    sizes = [max(1, round(share * seen.layers * seen.experts)) for share in shares]
    wanted = sum(map(len, visits))

    def rates(policy: type[Lru]) -> list[float]:
        return [(wanted - policy(visits).misses(size)) / wanted for size in sizes]

    return {
        "LRU": rates(Lru),
        "LFU": rates(Lfu),
        "ours": [hit_rate(held_out, size, streams) for size in sizes],
        "ours with traces": [hit_rate(held_out, size, streams, book) for size in sizes],
        "Belady": rates(Belady),
    }
