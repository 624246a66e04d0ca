"""What a layer might be, by its parts: residual blocks around a mixer and a feed-forward."""

import re
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from moe_infinity.hf.describe import streams
from moe_infinity.hf.describe.moe import MoE
from moe_infinity.hf.describe.parts import Parts, in_sequence, is_norm, mlp_parts, parts_of, require
from moe_infinity.hf.rounding import alike
from moe_infinity.model import ops

StandIns = dict[nn.Module, Callable[..., Any]]
_SILU = ops.Activation(gated=False)


@dataclass(frozen=True)
class FeedForward:
    """It has had a trial. In its layer's, `stand_ins` make the modules do what `cheap` does."""

    sequence: list[ops.Op]
    cheap: list[ops.Op] = field(default_factory=lambda: [_SILU])
    stand_ins: StandIns = field(default_factory=dict)


@dataclass(frozen=True)
class Block:
    entry: nn.Module  # its result is the block's input
    before: list[ops.Op]  # they compute that
    after: list[ops.Op]  # they end in an `Add`


@dataclass(frozen=True)
class Layer:
    """The mixer or the feed-forward may be missing."""

    module: Any
    mixer: Any | None
    feed_forward: FeedForward | None
    blocks: list[Block]

    def as_ops(self, mixer: list[ops.Op], loudness: float | None = None) -> list[ops.Op]:
        """With `loudness`, for a trial in which the first block's input is multiplied by that."""
        insides = [mixer] * bool(self.mixer)
        if self.feed_forward:
            insides.append(self.feed_forward.cheap if loudness else self.feed_forward.sequence)
        if loudness:
            insides[0] = [ops.Divide(1 / loudness), *insides[0]]
        pairs = zip(self.blocks, insides, strict=True)
        sequence = [op for block, inside in pairs for op in (*block.before, *inside, *block.after)]
        scalar = float(getattr(self.module, "layer_scalar", 1))
        return sequence if scalar == 1 else [*sequence, ops.Divide(1 / scalar)]


def find_layer(
    parts: Parts, module: Any, mixers: Container[str], moes: Mapping[nn.Module, MoE], hidden: int
) -> Layer:
    """Raises unless it has the parts that ops compute, and no others. `mixers` are paths."""
    children: dict[str, Any] = {
        name: child for name, child in module.named_children() if [*child.parameters()]
    }
    ngrams = [
        children.pop(name) for name, x in [*children.items()] if parts_of(x) == streams.NGRAM_PARTS
    ]
    mixings = [children.pop(name) for name, x in [*children.items()] if streams.mixes_streams(x)]
    own = [children.pop(name) for name, x in [*children.items()] if parts.paths[x] in mixers]
    require(len(own) <= 1, "one mixer at most")
    beside = _beside_an_mlp(parts, children, moes[module]) if module in moes else None
    norms = {name: children.pop(name) for name, x in [*children.items()] if is_norm(x)}
    feed_forward = _feed_forward(parts, [*children.values()], moes, hidden) if children else None
    add = ops.Add(getattr(module, "residual_multiplier", 1))
    if mixings and not norms:  # they have their own
        blocks = [Block(each, [], [add]) for each in mixings]
    else:
        blocks = [
            Block(first, [parts.norm(first)], [*map(parts.norm, second), add])
            for first, *second in _by_block(norms, len(own) + bool(feed_forward))
        ]
    for block, each in zip(blocks, mixings, strict=False):
        block.before.insert(
            0, streams.mixing(parts, each, getattr(each, "hc_mult", 0) or each.hc_count)
        )
    blocks[0].before[:0] = [op for each in ngrams for op in streams.ngrams(parts, each)]
    if beside and feed_forward:  # whose norm comes after the fork
        blocks[-1], feed_forward = replace(blocks[-1], before=[]), beside(blocks[-1], feed_forward)
    return Layer(module, next(iter(own), None), feed_forward, blocks)


def _by_block(norms: Mapping[str, nn.Module], blocks: int) -> list[list[nn.Module]]:
    """Each block has a norm before it, or each has one on either side."""

    def place(name: str) -> tuple[bool, ...]:
        return bool(re.search("ff|feedforward|mlp", name)), "post" in name, "self" not in name

    require(blocks and len(norms) in (blocks, 2 * blocks), "norms for each block")
    ordered, each = [norms[name] for name in sorted(norms, key=place)], len(norms) // blocks
    return [ordered[at : at + each] for at in range(0, len(ordered), each)]


def _feed_forward(
    parts: Parts, modules: list[nn.Module], moes: Mapping[nn.Module, MoE], hidden: int
) -> FeedForward:
    """An MLP, a block of experts, or that and a shared expert beside it."""
    require(all(module in moes or mlp_parts(module) for module in modules), "known feed-forwards")
    first, *others = sorted(modules, key=lambda module: module not in moes)
    if first not in moes:
        require(not others, "one MLP")
        return FeedForward(in_sequence(*parts.mlp(first, hidden)), stand_ins={first: F.silu})
    moe, ranks, share = moes[first], parts.runtime.ranks, 0.25 if others else 1
    require(moe.is_described and len(others) + bool(moe.shared) <= 1, "one shared expert at most")

    def stand_in(x: Tensor, **_: object) -> Any:
        return (share * F.silu(x), None) if moe.returns_tuple else share * F.silu(x)

    stand_ins: StandIns = {first: stand_in}
    for shared in others:
        moe = replace(moe, shared=parts.mlp(shared, hidden))
        stand_ins[shared] = lambda x: (1 - share) * F.silu(x)
    return FeedForward(list(moe.as_ops(ranks.size, ranks.index)), stand_ins=stand_ins)


def _beside_an_mlp(
    parts: Parts, children: dict[str, nn.Module], moe: MoE
) -> Callable[[Block, FeedForward], FeedForward]:
    """Gemma's experts are a second branch, with norms of their own. Takes their `children`."""
    names = "pre_feedforward_layernorm_2", *(f"post_feedforward_layernorm_{at}" for at in (2, 1))
    before, after, after_mlp = (parts.norm(children.pop(name)) for name in names)
    router, experts, ranks = children.pop("router"), children.pop("experts"), parts.runtime.ranks
    require(moe.is_described and moe.router and moe.router.norm, "a router with a norm")
    routed, given = list(moe.as_ops(ranks.size, ranks.index)), list[Tensor]()

    def note(x: Tensor) -> tuple[None, None, None]:
        given[:] = [x]
        return None, None, None

    def stand_in(x: Tensor, *_: object) -> Tensor:
        require(alike(parts.run([before], given[0]), x), "one input for the router and the experts")
        return F.relu(x)

    def joined(block: Block, mlp: FeedForward) -> FeedForward:
        def both(routed: list[ops.Op], dense: list[ops.Op]) -> list[ops.Op]:
            second = *block.before, *dense, after_mlp
            return [ops.Fork(), before, *routed, after, ops.Swap(), *second, ops.Join()]

        cheap = both([replace(_SILU, function=ops.Function.RELU)], mlp.cheap)
        stand_ins: StandIns = {**mlp.stand_ins, router: note, experts: stand_in}
        return FeedForward(both(routed, mlp.sequence), cheap, stand_ins)

    return joined
