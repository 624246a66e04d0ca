"""Join described layers into runs, and one that has all of them into a whole model."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from moe_infinity.hf.describe.layers import describe_layers
from moe_infinity.hf.describe.moe import MoE
from moe_infinity.hf.describe.parts import Parts, is_norm, require
from moe_infinity.hf.fallback.flat import FlatModel
from moe_infinity.hf.fallback.trial import failure_is_an_answer, far_batch, forward_as, layer_of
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


def describe_model(
    parts: Parts, flat: FlatModel, moes: Sequence[MoE], shapes: Shapes
) -> list[Description]:
    """The whole model, or else each run of layers that has a description."""
    layers, runs = describe_layers(parts, flat, moes, shapes), list[_Run]()
    batch = far_batch(flat, shapes)

    def watch(layer: nn.Module, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        x = hidden_states
        if not (runs and x is runs[-1].output and x.equal(runs[-1].copy)):
            runs.append(_Run(x.clone(), x, x))
        runs[-1].layers.append(layer)
        runs[-1].output, runs[-1].copy = x + 1, x + 1
        return runs[-1].output

    with contextlib.ExitStack() as patches:
        for layer in layers:
            patches.enter_context(forward_as(layer, functools.partial(watch, layer)))
        logits = flat.run(batch, [len(batch.tokens) - 1]) if layers else None
    if sum(len(run.layers) for run in runs) != len(layers):  # some layer runs twice
        return []
    with failure_is_an_answer():
        inside = {layer_of(path) for path in (*flat.backends, *(moe.path for moe in moes))}
        require(len(runs) == 1 and inside <= {*map(parts.paths.get, layers)}, "every layer")
        assert logits is not None
        return [_whole(parts, runs[0], layers, batch.tokens, logits)]
    specs = (tuple(op for layer in run.layers for op in layers[layer]) for run in runs)
    return [
        Description(ModelSpec(run.input.shape[-1], sequence), run.layers)
        for run, sequence in zip(runs, specs, strict=True)
    ]


def _whole(
    parts: Parts,
    run: _Run,
    layers: Mapping[nn.Module, list[ops.Op]],
    tokens: list[int],
    logits: Tensor,
) -> Description:
    """Only the very same bits pass, as a cap on logits hardly shows."""
    model: Any = parts.model
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    owner = model.get_submodule(".".join(parts.paths[run.layers[0]].split(".")[:-2]))
    (norm,), config = filter(is_norm, owner.children()), model.config.get_text_config()
    table, scale = embedding.weight.backing, getattr(config, "embedding_multiplier", 1)
    divisor = getattr(config, "logits_scaling", 1)
    require(isinstance(table, DiskTable), "a table on disk")
    require(run.input[0].cpu().equal(table.lookup(tokens) * scale), "a plain embedding")
    require(logits.equal(head(norm(run.copy)[:, -1:])[0] / divisor), "plain logits")
    parts.weights[parts.paths[embedding]] = table
    sequence = (
        ops.Embed(parts.paths[embedding], scale),
        *(op for layer in run.layers for op in layers[layer]),
        parts.norm(norm),
        *parts.linear(head),
        *[ops.Divide(divisor)] * (divisor != 1),
    )
    return Description(
        ModelSpec(run.input.shape[-1], sequence).for_wanted_rows(), [*run.layers, norm]
    )
