"""Traces: how often each request used each expert, kept across runs to predict later requests."""

import logging
import time
from collections import deque
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from moe_infinity.errors import StorageError
from moe_infinity.storage.access import PRIVATE, Readers
from moe_infinity.storage.writing import LOCK, claim, replacing

log = logging.getLogger(__name__)

VERSION = 1
PROMPT, ANSWER = 0, 1
_NEIGHBOURS = 4
_SECONDS_BETWEEN_SAVES = 60

Trace = NDArray[np.float32]  # [prompt or answer, layers, experts]: tokens routed there


def read_traces(path: Path) -> NDArray[np.float32]:
    """[traces, 2, layers, experts]"""
    try:
        with path.open("rb") as file, np.load(file) as archive:
            others = sorted(set(archive.files) - {"version", "traces"})
            version, traces = int(archive["version"]), archive["traces"].astype(np.float32)
    except Exception as error:  # zipfile, zlib and NumPy each have their own
        raise StorageError(f"{path} is not a trace file, or is damaged: {error}") from None
    if version != VERSION:
        raise StorageError(f"{path} holds version {version} traces; this release reads {VERSION}")
    if others:
        raise StorageError(f"{path} is not a trace file: it also holds {others[0]!r}")
    if traces.ndim != 4 or traces.shape[1] != 2 or not (np.isfinite(traces) & (traces >= 0)).all():
        raise StorageError(f"{path} is damaged: it does not hold counts of activations")
    return np.asarray(traces)


def count(trace: Trace, phase: int, places: NDArray[np.int64]) -> None:
    """Add activations, each given as layer * experts + expert; -1 is none."""
    np.add.at(trace[phase].reshape(-1), places[places >= 0], np.float32(1))


def shares_of(counts: NDArray[np.float32]) -> NDArray[np.float32]:
    """Each layer's counts, scaled to sum to one."""
    return np.asarray(counts / np.maximum(counts.sum(-1, keepdims=True), 1))


def _average(counts: Iterable[NDArray[np.float32]]) -> NDArray[np.float32]:
    """Shares in which each request has the same weight, however long it was."""
    return shares_of(np.asarray(sum(map(shares_of, counts))))


class TraceBook:
    """The newest `capacity` traces of one model."""

    def __init__(
        self,
        layers: int,
        experts: int,
        capacity: int,
        path: Path | None,
        *,
        saves: bool = True,
        readers: Readers = PRIVATE,
    ) -> None:
        self._saves = saves  # ranks all see the same traces, so only one writes them
        self._shape, self._capacity = (2, layers, experts), capacity
        file = path / "traces.npz" if path and path.is_dir() else path
        self._path, self._readers = file and file.resolve(), readers
        self._traces: deque[Trace] = deque(self._stored(), maxlen=capacity)
        self._unsaved, self._next_save = 0, 0.0
        if self._path:
            readers.restrict(self._path)

    def __len__(self) -> int:
        return len(self._traces)

    def _stored(self) -> list[Trace]:
        if self._path is None or not self._path.exists():
            return []
        if not self._path.is_file():
            raise StorageError(f"{self._path} is not a regular file, so it cannot keep traces")
        if not self._path.stat().st_size:
            return []
        traces = read_traces(self._path)
        if traces.shape[1:] != self._shape:
            raise StorageError(
                f"{self._path} holds traces of a model with {traces.shape[2]} layers of "
                f"{traces.shape[3]} experts; give each model its own trace_path"
            )
        return list(traces)

    def blank(self) -> Trace:
        return np.zeros(self._shape, dtype=np.float32)

    def add(self, trace: Trace) -> None:
        if trace.any():
            self._traces.append(trace)
            self._unsaved = min(self._unsaved + 1, len(self._traces))

    def usual(self) -> NDArray[np.float32] | None:
        """[layers, experts]: the share of a layer's activations that each expert has had."""
        if not self._traces:
            return None
        return _average(trace.sum(0) for trace in self._traces)

    def predict(self, trace: Trace) -> NDArray[np.float32] | None:
        """The same shares, over the answers to the prompts that were routed most like this one."""
        answered = [other for other in self._traces if other[ANSWER].any()]
        if not answered:
            return None
        prompt = trace[PROMPT].ravel()
        likeness = [
            float(other @ prompt) / max(1.0, float(other @ other)) ** 0.5
            for other in (other[PROMPT].ravel() for other in answered)
        ]
        nearest = np.argsort(likeness)[-_NEIGHBOURS:]
        return _average(answered[index][ANSWER] for index in nearest)

    def save_if_due(self) -> None:
        """The first trace is saved at once, and later ones now and then."""
        if self._unsaved and time.monotonic() >= self._next_save:
            self.save()
            self._next_save = time.monotonic() + _SECONDS_BETWEEN_SAVES

    def save(self) -> None:
        """Add the new traces to the file, beside any that another process has put there."""
        if self._path is None or not (self._saves and self._unsaved):
            return
        lock = self._path.with_name(self._path.name + ".lock")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            claim(lock, LOCK)
            with FileLock(lock):
                self._readers.restrict(lock)
                traces = [*self._stored(), *list(self._traces)[-self._unsaved :]]
                with replacing(self._path, self._readers) as file:
                    np.savez_compressed(file, version=VERSION, traces=traces[-self._capacity :])
            self._unsaved = 0
        except OSError as error:
            log.warning("Cannot save traces to %s: %s", self._path, error)
