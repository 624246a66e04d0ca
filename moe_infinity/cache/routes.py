"""The experts that a forward pass chose, as part of what it returns."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from moe_infinity.cache.directory import Directory

Places = NDArray[np.int64]  # in a trace's [L, E]. A route that led nowhere is -1


@dataclass(frozen=True)
class Routes:
    parts: list[Places] = field(default_factory=list)  # each [T, any]

    def places(self, rows: int) -> Places:
        """[rows, any]"""
        parts = [x.reshape(rows, -1) for x in self.parts if len(x) % rows == 0]
        return parts[0] if len(parts) == 1 else np.hstack([np.empty((rows, 0), np.int64), *parts])


class RouteRecorder:
    """Programs report here, as transformers' code has no way to return their routes."""

    def __init__(self, directory: Directory, experts: int) -> None:
        """A row of a trace has so many `experts`."""
        self._rows, self._experts = directory.trace_rows, experts
        self._routes: Routes | None = None

    def first_place(self, layer: int) -> int:
        return self._rows[layer] * self._experts

    def note(self, layer: int, routes: NDArray[np.int64]) -> None:
        is_somewhere = (routes >= 0) & (routes < self._experts)
        self.note_places(np.where(is_somewhere, routes + self.first_place(layer), -1))

    def note_places(self, places: Places) -> None:
        if self._routes is not None:
            self._routes.parts.append(places)

    @contextlib.contextmanager
    def recording(self) -> Iterator[Routes]:
        outer, self._routes = self._routes, Routes()
        try:
            yield self._routes
        finally:
            self._routes = outer
