"""Join described layers into runs, and one that has all of them into a whole model."""

import contextlib
import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from moe_infinity.hf.describe import streams
from moe_infinity.hf.describe.layers import DescribedLayer, describe_layers
from moe_infinity.hf.describe.moe import MoE
from moe_infinity.hf.describe.parts import Parts, is_norm, require
from moe_infinity.hf.fallback.flat import FlatModel
from moe_infinity.hf.fallback.trial import failure_is_an_answer, far_batch, forward_as, layer_of
from moe_infinity.hf.rounding import alike
from moe_infinity.hf.shapes import Shapes
from moe_infinity.model import ops
from moe_infinity.model.spec import ModelSpec
from moe_infinity.runtime.embedding import DiskTable


@dataclass(frozen=True)
class Description:
    """`modules` are the layers that `spec` computes, and any others that it stands for."""

    spec: ModelSpec
    modules: list[nn.Module]

    @property
    def is_whole(self) -> bool:
        return isinstance(self.spec.ops[0], ops.Embed)


@dataclass
class _Run:
    """Layers of which each gets the very output of the one before."""

    input: Tensor
    output: Tensor
    copy: Tensor  # of the output, to show a change in place
    layers: list[nn.Module] = field(default_factory=list)

    def spec(self, sequence: Iterable[ops.Op]) -> ModelSpec:
        return ModelSpec(self.input[0, 0].numel(), tuple(sequence))


def describe_model(
    parts: Parts, flat: FlatModel, moes: Sequence[MoE], shapes: Shapes
) -> list[Description]:
    """The whole model, or else each run of layers that has a description."""
    layers, runs = describe_layers(parts, flat, moes, shapes), list[_Run]()
    batch = far_batch(flat, shapes)
    inside = {layer_of(path) for path in (*flat.backends, *(moe.path for moe in moes))}
    has_all = inside <= {*map(parts.paths.get, layers)}
    # An indexer's choice stays inside a program, so a layer that passes it on needs a whole one.
    layers = {module: x for module, x in layers.items() if has_all or not x.passes_more}

    def watch(layer: nn.Module, hidden_states: Tensor, *_: Any, **__: Any) -> Any:
        x = hidden_states
        if not (runs and x is runs[-1].output and x.equal(runs[-1].copy)):
            runs.append(_Run(x.clone(), x, x))
        runs[-1].layers.append(layer)
        runs[-1].output, runs[-1].copy = x + 1, x + 1
        return (runs[-1].output, None) if layers[layer].passes_more else runs[-1].output

    with contextlib.ExitStack() as patches:
        for layer in layers:
            patches.enter_context(forward_as(layer, functools.partial(watch, layer)))
        logits = flat.run(batch, [len(batch.tokens) - 1]) if layers else None
    if sum(len(run.layers) for run in runs) != len(layers):  # some layer runs twice
        return []
    with failure_is_an_answer():
        require(len(runs) == 1 and has_all, "every layer")
        assert logits is not None
        return [_whole(parts, runs[0], layers, batch.tokens, logits)]
    return [
        Description(run.spec(op for x in run.layers for op in layers[x].sequence), run.layers)
        for run in runs
        if not any(layers[layer].passes_more for layer in run.layers)
    ]


def _whole(
    parts: Parts,
    run: _Run,
    layers: Mapping[nn.Module, DescribedLayer],
    tokens: list[int],
    logits: Tensor,
) -> Description:
    """Only the very same bits pass, as a cap on logits hardly shows."""
    model: Any = parts.model
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    owner = model.get_submodule(".".join(parts.paths[run.layers[0]].split(".")[:-2]))
    config, final = model.config.get_text_config(), run.copy
    count = run.input[0, 0].numel() // embedding.embedding_dim  # of streams
    lasts = [*filter(streams.mixes_streams, owner.children()), *filter(is_norm, owner.children())]
    ending = [parts.norm(x) if is_norm(x) else streams.mixing(parts, x, count) for x in lasts]
    for module in lasts:
        final = module(final)
    require(alike(parts.run([*ending], run.copy[0].flatten(1)), final[0]), "a plain last norm")
    table, scale = embedding.weight.backing, getattr(config, "embedding_multiplier", 1)
    scale = float(getattr(embedding, "embed_scale", scale))
    divisor, cap = (
        getattr(config, "logits_scaling", 1),
        getattr(config, "final_logit_softcapping", 0),
    )
    plain = head(final[:, -1:])[0] / divisor
    tanh = ops.Activation(ops.Function.TANH, gated=False)
    require(isinstance(table, DiskTable), "a table on disk")
    embedded = (table.lookup(tokens) * scale).repeat(1, count)
    require(run.input[0].flatten(1).cpu().equal(embedded), "a plain embedding")
    require(logits.equal((plain / cap).tanh() * cap if cap else plain), "plain logits")
    parts.weights[parts.paths[embedding]] = table
    capping: list[ops.Op] = [ops.Divide(cap), tanh, ops.Divide(1 / cap)] if cap else []
    sequence = (
        ops.Embed(parts.paths[embedding], scale),
        *(op for layer in run.layers for op in layers[layer].sequence),
        *ending,
        *parts.linear(head),
        *[ops.Divide(divisor)] * (divisor != 1),
        *capping,
    )
    return Description(run.spec(sequence).for_wanted_rows(), [*run.layers, *lasts])
