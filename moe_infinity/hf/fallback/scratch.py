"""Measure the memory that a step's activations take, by counting torch's allocations."""

import contextlib
import functools
import weakref
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from moe_infinity.hf.fallback.flat import FlatModel
from moe_infinity.hf.fallback.mixers import Backend
from moe_infinity.hf.fallback.probe import Mixer
from moe_infinity.memory.footprint import UNLIMITED, MixerBytes
from moe_infinity.state.batch import Batch, Segment
from moe_infinity.state.layout import StateLayout
from moe_infinity.state.memory import StateMemory
from moe_infinity.state.table import PageTable

_NEAR, _FAR = 128, 256  # tokens before those of a measured step
_MASK_BYTES = 6  # for a query and a position: a flag, a second while it is built, and a float


class _LiveBytes(TorchDispatchMode):
    """`history` has the bytes that were allocated and not yet freed, after each operation."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.history = [0]
        self._sizes: dict[int, int] = {}

    @property
    def now(self) -> int:
        return sum(self._sizes.values())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        given = {id(x) for x in _storages((*args, *(kwargs or {}).values()))}
        for storage in _storages(result):
            if id(storage) not in given and id(storage) not in self._sizes:
                self._sizes[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._sizes.pop, id(storage))
        self.history.append(self.now)
        return result


def _storages(values: Any) -> list[Any]:
    """torch's operators take and give tensors in lists and tuples only."""
    if isinstance(values, list | tuple):
        return [storage for each in values for storage in _storages(each)]
    return [values.untyped_storage()] if isinstance(values, Tensor) else []


@dataclass
class _Profile:
    """Of one step."""

    mixers: dict[str, list[int]] = field(default_factory=dict)  # each one's own history
    peak: int = 0  # but for mixers that go chunk by chunk
    shares: set[str] = field(default_factory=set)  # mixers that keep their keys for later layers


class _SeenEnough(Exception):
    pass


def measure(
    model: Any, flat: FlatModel, layout: StateLayout, chunk: int, in_c: bool
) -> tuple[int, tuple[MixerBytes, ...]]:
    """Bytes for each token of a step, without the experts', and each kind of mixer's.

    A mixer's memory is a straight line in the length of the context, after each operation. So two
    short contexts tell what any other takes.
    """
    firsts = _first_of_each_kind(model, flat)
    runs = {
        (tokens, begin): _profile(model, flat, layout, firsts, tokens, begin, in_c)
        for tokens in (1, chunk)
        for begin in (_NEAR, _FAR)
    }

    def line(path: str, tokens: int) -> tuple[int, int]:
        near, far = (runs[tokens, begin].mixers[path] for begin in (_NEAR, _FAR))
        rise = max(b - a for a, b in zip(near, far, strict=False))
        return max(far), max(0, rise) // (_FAR - _NEAR)

    measured = (
        _mixer_bytes(
            flat.probe.mixers[path],
            flat.backends[path],
            line(path, 1),
            line(path, chunk),
            chunk,
            shares=path in runs[chunk, _FAR].shares,
            in_c=in_c,
        )
        for path in firsts
    )
    mixers = tuple(map(_with_latent_scratch, map(model.get_submodule, firsts), measured))
    return runs[chunk, _NEAR].peak // chunk, mixers


def _with_latent_scratch(mixer: Any, measured: MixerBytes) -> MixerBytes:
    """torch does not see what the C core allocates."""
    base, position = getattr(vars(mixer).get("expand_kv"), "scratch", None) or (0, 0)
    position += measured.prefill_position
    return replace(
        measured,
        decode=measured.decode + base,
        prefill=measured.prefill + base,
        prefill_position=position,
    )


def _mixer_bytes(
    mixer: Mixer,
    backend: Backend,
    decode: tuple[int, int],
    prefill: tuple[int, int],
    chunk: int,
    shares: bool,
    in_c: bool,
) -> MixerBytes:
    """`decode` and `prefill` are each a base, and bytes for a position."""
    windows = [getattr(s.paging, "size", UNLIMITED) for s in mixer.states if not s.paging.in_place]
    decoding = MixerBytes(*decode, window=max(windows, default=UNLIMITED))
    if not backend.chunked:
        return replace(decoding, prefill_position=prefill[1], score=0 if in_c else _MASK_BYTES)
    return replace(
        decoding,
        prefill=prefill[0],
        prefill_position=decode[1],
        score=-(-max(0, prefill[1] - decode[1]) // chunk),
        chunk=chunk,
        stacks=backend.stacks,
        adds_up=shares,
    )


def _first_of_each_kind(model: Any, flat: FlatModel) -> list[str]:
    """Mixers are of one kind if their layers are made of the same classes, and keep the same."""
    firsts: dict[object, str] = {}
    for path, mixer in flat.probe.mixers.items():
        module, layer = (model.get_submodule(x) for x in (path, path.rpartition(".")[0]))
        states = tuple((state.paging, *state.fields.values()) for state in mixer.states)
        parts = frozenset(type(part) for part in layer.modules())
        firsts.setdefault((type(module), flat.backends[path], states, parts), path)
    return list(firsts.values())


def _profile(
    model: Any,
    flat: FlatModel,
    layout: StateLayout,
    firsts: list[str],
    tokens: int,
    begin: int,
    in_c: bool,
) -> _Profile:
    table, live, profile = PageTable(layout.pools), _LiveBytes(), _Profile()
    state = table.new()
    table.extend(state, begin + tokens)
    batch = Batch(
        [Segment([0] * tokens, begin, state.spans)], StateMemory(layout, table.tops), in_c
    )
    outside = 0

    def enter(path: str, _: object, __: object, kwargs: dict[str, Any]) -> None:
        nonlocal outside
        if len(profile.mixers) == len(firsts):
            raise _SeenEnough
        if kwargs.get("shared_kv_states") is not None:
            profile.shares.add(path)
        profile.peak = max(profile.peak, *live.history)
        outside, live.history = live.now, [live.now]

    def leave(path: str, *_: object) -> None:
        if path in firsts:
            profile.mixers[path] = [size - outside for size in live.history]
        if flat.backends[path].chunked:
            live.history = [live.now]

    with contextlib.ExitStack() as hooks, contextlib.suppress(_SeenEnough):
        for path in flat.backends:
            module, hook = model.get_submodule(path), functools.partial(enter, path)
            hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(functools.partial(leave, path)))
        with live:
            flat.run(batch, [])
    profile.peak = max(profile.peak, *live.history)
    return profile
