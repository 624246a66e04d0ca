"""The experts that a forward pass chose, as part of what it returns."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Routes:
    experts: int  # in a row of a trace
    layers: list[tuple[int, list[list[int]]]] = field(default_factory=list)  # a row, and its [T, K]

    def places(self, rows: int) -> NDArray[np.int64]:
        """As [rows, any] places in a trace's [L, E]. A route that led nowhere is -1."""
        parts = [(at, x, len(x) // rows) for at, x in self.layers if len(x) % rows == 0]
        width = self.experts
        places = (
            layer * width + expert if 0 <= expert < width else -1
            for row in range(rows)
            for layer, chosen, each in parts
            for token in chosen[row * each : (row + 1) * each]
            for expert in token
        )
        return np.fromiter(places, np.int64).reshape(rows, -1)


class RouteRecorder:
    """Layers of experts report here, as transformers' code has no way to return their routes."""

    def __init__(self, experts: int) -> None:
        self._experts = experts
        self._routes: Routes | None = None

    def note(self, row: int, chosen: list[list[int]]) -> None:
        if self._routes is not None:
            self._routes.layers.append((row, chosen))

    @contextlib.contextmanager
    def recording(self) -> Iterator[Routes]:
        outer, self._routes = self._routes, Routes(self._experts)
        try:
            yield self._routes
        finally:
            self._routes = outer
