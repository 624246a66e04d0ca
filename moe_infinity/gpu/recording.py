"""A step that is launched again with little Python: CUDA graphs, and the host's work between."""

import contextlib
from collections.abc import Callable

from moe_infinity.gpu.device import Gpu

Work = Callable[[], object]
OnHost = Callable[[Work], None]  # is given all that a step does besides launching kernels


def at_once(work: Work) -> None:
    work()


class Recording:
    """Making one runs the step. A replay uses the same tensors, whatever they hold by then."""

    def __init__(self, gpu: Gpu, step: Callable[[OnHost], None]) -> None:
        self._parts: list[Work] = []
        with contextlib.ExitStack() as capture:
            graph = capture.enter_context(gpu.graph())

            def on_host(work: Work) -> None:
                nonlocal graph
                capture.close()
                self._add(graph, work)
                graph = capture.enter_context(gpu.graph())

            step(on_host)
        self._add(graph)

    def _add(self, *parts: Work) -> None:
        for part in parts:
            part()
        self._parts += parts

    def replay(self) -> None:
        for part in self._parts:
            part()
