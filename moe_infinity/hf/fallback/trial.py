"""Prove at load that a flat batch gives what transformers does for each prompt, whole and alone."""

import contextlib
import functools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from moe_infinity.errors import MoEError
from moe_infinity.gpu.device import Gpu
from moe_infinity.hf.fallback.flat import FlatModel
from moe_infinity.hf.fallback.mixers import backends_for
from moe_infinity.hf.fallback.probe import Probe, first_output, probe_model
from moe_infinity.hf.rounding import Jittered, alike
from moe_infinity.hf.shapes import Shapes
from moe_infinity.kernels import native
from moe_infinity.state.batch import Batch, Segment
from moe_infinity.state.kinds import IndexerKeys
from moe_infinity.state.layout import StateLayout
from moe_infinity.state.memory import StateMemory
from moe_infinity.state.table import PageTable

log = logging.getLogger(__name__)

PROMPTS = [5, 3, 7, 4, 6, 9, 3, 8, 5, 4, 7, 6], [6, 4, 3, 8, 7, 5]  # any vocabulary has these
# Each step's prompts and their spans: two first chunks; a token beside a later chunk; two tokens.
_STEPS = [(0, 0, 5), (1, 0, 4)], [(1, 4, 5), (0, 5, 11)], [(0, 11, 12), (1, 5, 6)]

Spans = Sequence[tuple[int, int, int]]


class NotFlatError(Exception):
    """Says why a model cannot run as a flat batch."""


def noise(*shape: int) -> Tensor:
    """The same on every rank, and no draw from the user's random stream."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@contextlib.contextmanager
def forward_as(module: Any, forward: Any) -> Iterator[None]:
    own = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        if own is None:
            del module.forward
        else:
            module.forward = own


@contextlib.contextmanager
def failure_is_an_answer() -> Iterator[None]:
    """Reference code may raise anything on input that it was not written for. Nor is its advice,
    such as to install a GPU's kernels, of any use to the user."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    except MoEError:
        raise
    except Exception:
        log.debug("A trial failed", exc_info=True)
    finally:
        transformers.logging.set_verbosity(verbosity)


def lone_batch(flat: FlatModel, tokens: list[int]) -> Batch:
    """One new sequence, in float32 memory of its own."""
    layout = StateLayout(flat.probe.states)
    table = PageTable(layout.pools)
    state = table.new()
    table.extend(state, len(tokens))
    return Batch([Segment(tokens, 0, state.spans)], StateMemory(layout, table.tops, flat.gpu))


def far_batch(flat: FlatModel, shapes: Shapes) -> Batch:
    """Some families scale their queries, from some thousands of positions on. An indexer needs
    a few groups of tokens to choose from."""
    is_sparse = any(isinstance(state, IndexerKeys) for state in flat.probe.states)
    batch = lone_batch(flat, [*PROMPTS[0], *PROMPTS[1]] if is_sparse else PROMPTS[1])
    offset = max(0, min(shapes.context or 0, shapes.steady_length) - len(batch.tokens))
    batch.positions = [offset + at for at in batch.positions]
    return batch


def layer_of(path: str) -> str:
    """The path of the layer that a module is in."""
    parts = path.split(".")
    return ".".join(parts[: 1 + [part.isdecimal() for part in parts].index(True)])


def flatten(model: Any, shapes: Shapes, gpu: Gpu | None) -> FlatModel:
    """With the fastest backend for each mixer that passes. Experts treat each token alone, so the
    model need not have any."""
    if shapes.encoder_decoder:
        raise NotFlatError("it is an encoder-decoder")
    probes, device = None, gpu.device if gpu else torch.device("cpu")

    def probe_each() -> list[Probe]:
        return [probe_model(model, prompt, device) for prompt in PROMPTS]

    with failure_is_an_answer():
        probes = probe_each()
    if probes is None or not probes[0].states:
        raise NotFlatError("it does not keep its state in a cache of transformers'")
    jittered = Jittered(model, probe_each)
    in_c, mixers = gpu is None and native.available(), probes[0].mixers.items()
    options = {
        path: backends_for(model.get_submodule(path), mixer, in_c, gpu is not None)
        for path, mixer in mixers
    }
    while all(options.values()):
        backends = {path: each[0] for path, each in options.items()}
        flat = FlatModel(model, probes[0], backends, shapes.mixer_chunk, gpu)
        trial = _Trial(model, probes, jittered, gpu)
        if trial.passes(flat):
            return flat
        flat.undo()
        if trial.suspect is None:
            raise NotFlatError("a trial batch did not give its own logits")
        # Its likes are spared the same failure.
        kind, failed = _kind(model, probes[0], trial.suspect), options[trial.suspect][0]
        for path, each in options.items():
            if _kind(model, probes[0], path) == kind and each[0] == failed:
                del each[0]
    name = next(type(model.get_submodule(path)).__name__ for path, x in options.items() if not x)
    raise NotFlatError(f"{name} gave other results in chunks than whole")


def _kind(model: Any, probe: Probe, path: str) -> tuple[type, set[str]]:
    return type(model.get_submodule(path)), probe.mixers[path].calls


class _Trial:
    """Each mixer's output is compared with the reference one, and then replaced by it. So rounding
    errors do not add up, and the first mixer that differs is the one at fault."""

    def __init__(
        self,
        model: Any,
        probes: Sequence[Probe],
        jittered: Iterable[Sequence[Probe]],
        gpu: Gpu | None,
    ) -> None:
        self._model, self._probes, self._jittered, self._gpu = model, probes, jittered, gpu
        self._spans: Spans = ()
        self._doubts: list[tuple[str, Spans, Tensor]] = []  # outputs that were not plainly alike
        self.suspect: str | None = None  # the mixer that is running, or that differed

    def passes(self, flat: FlatModel) -> bool:
        logits = None
        with contextlib.ExitStack() as hooks, failure_is_an_answer():
            for path in flat.backends:
                module = self._model.get_submodule(path)
                enter, leave = (functools.partial(f, path) for f in (self._enter, self._leave))
                hooks.enter_context(module.register_forward_pre_hook(enter))
                hooks.enter_context(module.register_forward_hook(leave))
            logits = self._run(flat)
        for path, spans, ours in self._doubts:
            jittered = (_output(each, path, spans) for each in self._jittered)
            if not alike(ours, _output(self._probes, path, spans), jittered=jittered):
                self.suspect = path
                return False
        if logits is None:
            return False
        return alike(logits, _logits(self._probes), jittered=map(_logits, self._jittered))

    def _run(self, flat: FlatModel) -> Tensor:
        layout = StateLayout(self._probes[0].states)
        table = PageTable(layout.pools)
        states = [table.new() for _ in PROMPTS]
        for state, prompt in zip(states, PROMPTS, strict=True):
            table.extend(state, len(prompt))
        memory = StateMemory(layout, table.tops, self._gpu)
        for self._spans in _STEPS:
            segments = [Segment(PROMPTS[i][a:b], a, states[i].spans) for i, a, b in self._spans]
            logits = flat.run(Batch(segments, memory), [0, 1])
        return logits

    def _enter(self, path: str, *_: object) -> None:
        self.suspect = path

    def _leave(self, path: str, _: object, __: object, output: Any) -> Any:
        reference = _output(self._probes, path, self._spans)
        if not alike(ours := first_output(output), reference):
            self._doubts.append((path, self._spans, ours.clone()))
        self.suspect = None
        return (reference, *output[1:]) if isinstance(output, tuple) else reference


def _output(probes: Sequence[Probe], path: str, spans: Spans) -> Tensor:
    return torch.cat([probes[i].mixers[path].output[:, a:b] for i, a, b in spans], dim=1)


def _logits(probes: Sequence[Probe]) -> Tensor:
    return torch.stack([probe.logits for probe in probes])
