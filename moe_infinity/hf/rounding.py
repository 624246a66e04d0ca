"""Tell rounding from a wrong algorithm.

No one tolerance can. Real models add huge activations and cancel them again, which magnifies the
last bits a thousandfold. So where two results differ a little, the reference runs again with its
own last bits disturbed, and a difference counts only if it is well past what that makes.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

TOLERANCE = 1e-4
_JITTER = 2.0**-22  # about what the order of a float32 sum changes
_DRAWS, _MARGIN = 4, 8  # any one draw may happen to change little
_MOST_MAGNIFIED = 100  # times the tolerance; a jitter that does more has tipped some choice

T = TypeVar("T")


def alike(
    ours: Tensor, reference: Tensor, tolerance: float = TOLERANCE, jittered: Iterable[Tensor] = ()
) -> bool:
    """`tolerance` is relative to the largest value. `jittered` is read only in case of doubt."""
    if ours.shape != reference.shape:
        return False
    if not ours.numel():
        return True
    error, allowed = (ours - reference).abs().max(), tolerance * reference.abs().max()
    if allowed < error <= _MOST_MAGNIFIED * allowed:
        return any(error <= _MARGIN * (each - reference).abs().max() for each in jittered)
    return bool(error <= allowed)


class Jittered(Generic[T]):
    """A few results of `run`, while the modules of `model` round as other kernels might. Each is
    computed when it is first read."""

    def __init__(self, model: nn.Module, run: Callable[[], T]) -> None:
        self._model, self._run = model, run
        self._results: list[T] = []

    def __iter__(self) -> Iterator[T]:
        for seed in range(_DRAWS):
            if seed == len(self._results):
                self._results.append(self._draw(seed))
            yield self._results[seed]

    def _draw(self, seed: int) -> T:
        disturb = functools.partial(_disturb, torch.Generator().manual_seed(seed))
        with contextlib.ExitStack() as hooks:
            for module in self._model.modules():
                if not list(module.children()):
                    hooks.enter_context(module.register_forward_hook(disturb))
            return self._run()


def _disturb(draws: torch.Generator, _: nn.Module, __: Any, output: Any) -> Any:
    if not (isinstance(output, Tensor) and output.is_floating_point()):
        return output
    return output * (1 + _JITTER * torch.randn(output.shape, generator=draws)).to(output)
