"""Sort a model's parameters by how they will be held, from their headers alone."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from moe_infinity.checkpoint.matrices import CheckpointWeight, DiskMatrix, Joined
from moe_infinity.distributed.ranks import Ranks
from moe_infinity.distributed.sharding import Cut, plan_cuts
from moe_infinity.errors import ConfigError
from moe_infinity.hf.load.families import ExpertsFunction, Family, family_of
from moe_infinity.hf.load.skeleton import Skeleton
from moe_infinity.kernels.encodings import FLOAT_TYPES, Encoding
from moe_infinity.memory.units import MIB
from moe_infinity.runtime.embedding import can_look_up
from moe_infinity.storage.source import LoadUnit

_MOST_DENSE_PIECE = 8 * MIB
# What `quantize` makes of experts, and of dense layers. Every token passes through all of the
# latter, so their errors count most, and they are few.
_TARGETS = {
    None: (Encoding.PACKED, Encoding.PACKED),
    "int8": (Encoding.INT8, Encoding.INT8),
    "int4": (Encoding.INT4, Encoding.INT8),
}


@dataclass(frozen=True)
class ExpertLayer:
    """A module that holds experts."""

    path: str
    family: Family
    units: tuple[LoadUnit, ...]  # this rank's experts
    first: int  # the number of the first of them
    experts: int  # over all ranks
    router: str | None  # the name of its router's [E, H] parameter, if it has a plain one

    @property
    def block(self) -> str:
        """The path of its parent, which routes."""
        return self.path.rpartition(".")[0]

    def attach(self, model: nn.Module, experts: ExpertsFunction) -> None:
        """Make the model call `experts` for this layer."""
        self.family.attach(model.get_submodule(self.path), model.get_submodule(self.block), experts)


@dataclass(frozen=True)
class DenseLayer:
    path: str
    units: tuple[LoadUnit, ...]  # pieces whose outputs lie side by side


@dataclass
class Inventory:
    """Any parameter not named here is small, and transformers loads it as usual."""

    layers: list[ExpertLayer | DenseLayer] = field(default_factory=list)  # in the modules' order
    tables: dict[str, tuple[DiskMatrix, ...]] = field(default_factory=dict)  # embeddings, by module
    towers: dict[str, CheckpointWeight] = field(default_factory=dict)  # for images and audio
    hollow: set[str] = field(default_factory=set)  # the names of all their weights
    cuts: dict[str, Cut] = field(default_factory=dict)  # dense layers that the ranks divide
    input_orders: dict[str, tuple[int, ...]] = field(default_factory=dict)  # see `Joined`
    groups: dict[str, int] = field(default_factory=dict)  # of layers whose groups have own inputs
    piece_size: int = 0  # bytes that a dense layer's pieces aim for

    @property
    def expert_layers(self) -> list[ExpertLayer]:
        return [layer for layer in self.layers if isinstance(layer, ExpertLayer)]

    @property
    def dense_layers(self) -> list[DenseLayer]:
        return [layer for layer in self.layers if isinstance(layer, DenseLayer)]

    @property
    def quantised_encodings(self) -> set[Encoding]:
        """In the checkpoint: of the experts, or of a dense model's layers."""
        layers = self.expert_layers or self.dense_layers
        found = {matrix.encoding for layer in layers for matrix in layer.units[0].shapes}
        return found - FLOAT_TYPES.keys()

    @property
    def units(self) -> list[LoadUnit]:
        return [unit for layer in self.layers for unit in layer.units]


def take_inventory(skeleton: Skeleton, quantize: str | None, ranks: Ranks) -> Inventory:
    model, inventory = skeleton.model, Inventory()
    modules = dict(model.named_modules(remove_duplicate=False))
    for_experts, for_dense = _TARGETS[quantize]
    expert_layers = {}
    for path, module in model.named_modules():
        if family := family_of(module):
            expert_layers[path] = _expert_layer(skeleton, path, module, family, for_experts, ranks)
            inventory.hollow |= {f"{path}.{name}" for name in family.parameters(module)}

    routers = {moe.router for moe in expert_layers.values()}
    for name in _tower_parameters(model):
        if name not in inventory.hollow and name not in routers and skeleton.origin(name).only:
            skeleton.whole(name)  # checks its shape
            (inventory.towers[name],) = skeleton.origin(name).weights.values()
            inventory.hollow.add(name)
    vocabulary = model.config.get_text_config().vocab_size
    matrices: dict[str, tuple[DiskMatrix, ...]] = {}
    for path, module in modules.items():
        name = f"{path}.weight"
        if name in inventory.hollow or name in routers:
            continue
        if isinstance(module, nn.Linear | Conv1D) and (weight := skeleton.whole(name)):
            matrices[path] = tuple(m.flipped(isinstance(module, Conv1D)) for m in weight.matrices())
            if isinstance(weight, Joined) and weight.inputs:
                inventory.input_orders[path] = weight.inputs
            if groups := _groups(module, *matrices[path]):
                matrices[path], inventory.groups[path] = groups, len(groups)
            inventory.hollow.add(name)
        elif isinstance(module, nn.Embedding) and module.num_embeddings >= vocabulary:
            weight = None if module.max_norm else skeleton.whole(name)
            shards = weight.matrices() if weight else ()
            if shards and can_look_up(shards):
                inventory.tables[path] = shards
                inventory.hollow.add(name)

    if expert_layers:
        inventory.piece_size = max(moe.units[0].size for moe in expert_layers.values())
    elif matrices:
        usual = statistics.median_high(each[0].size for each in matrices.values())
        inventory.piece_size, for_dense = min(usual, _MOST_DENSE_PIECE), for_experts
    whole = {
        p: x[0] for p, x in matrices.items() if len(x) == 1 and p not in inventory.input_orders
    }
    inventory.cuts = plan_cuts(model, whole, ranks.size)
    for path in modules:
        if path in expert_layers:
            inventory.layers.append(expert_layers[path])
        elif path in matrices:
            units = _pieces(path, matrices[path], inventory, for_dense, ranks)
            inventory.layers.append(DenseLayer(path, units))
    if quantize:
        _check_unquantised(inventory, quantize)
    return inventory


def _groups(module: Any, whole: DiskMatrix, *others: DiskMatrix) -> tuple[DiskMatrix, ...]:
    """Those of DeepSeek-V4's grouped projection, if they can be cut apart."""
    count, step = getattr(module, "n_groups", 0), whole.row_step()
    if count < 2 or others or not step or whole.matrix.rows % (count * step):
        return ()
    each = whole.matrix.rows // count
    return tuple(whole.rows(at * each, (at + 1) * each) for at in range(count))


def _check_unquantised(inventory: Inventory, quantize: str) -> None:
    if already := sorted(each.name for each in inventory.quantised_encodings):
        raise ConfigError(
            f"`quantize` cannot make {quantize} of weights that are {', '.join(already)} already; "
            "leave it out, or start from the unquantised release"
        )


def _tower_parameters(model: Any) -> Iterator[str]:
    """Those of the models inside a multimodal one that text does not pass through."""
    for path, module in model.named_modules() if model.config.sub_configs else ():
        is_model = isinstance(module, PreTrainedModel) and not model.config.is_encoder_decoder
        if is_model and model.get_input_embeddings() not in module.modules():
            yield from (name for name, _ in module.named_parameters(path))


def _pieces(
    path: str, matrices: Sequence[DiskMatrix], inventory: Inventory, target: Encoding, ranks: Ranks
) -> tuple[LoadUnit, ...]:
    cut, columns = inventory.cuts.get(path), None
    if cut is Cut.INPUTS:
        columns = ranks.share(matrices[0].matrix.cols)
    elif cut is not None:
        rows = ranks.share(matrices[0].matrix.rows)
        matrices = [matrices[0].rows(rows.start, rows.stop)]
    pieces = enumerate(piece for each in matrices for piece in each.split(inventory.piece_size))
    return tuple(LoadUnit(f"{path}[{at}]", (piece,), target, columns) for at, piece in pieces)


def _expert_layer(
    skeleton: Skeleton, path: str, module: Any, family: Family, target: Encoding, ranks: Ranks
) -> ExpertLayer:
    experts = family.matrices(module, path, skeleton)
    own = ranks.share(len(experts))
    if len(experts) < ranks.size:
        raise ConfigError(f"tensor_parallel_size {ranks.size} exceeds the {len(experts)} experts")
    units = tuple(LoadUnit(f"{path}[{e}]", experts[e], target) for e in own)
    block = path.rpartition(".")[0]
    hidden = getattr(skeleton.model.config.get_text_config(), "hidden_size", None)
    shapes = (len(experts), experts[0][0].matrix.inputs), (len(experts), hidden)
    routers = (
        name
        for name, parameter in skeleton.model.get_submodule(block).named_parameters(block)
        if parameter.shape in shapes and not name.startswith(path + ".")
        if (weight := skeleton.origin(name).only) and weight.plain
    )
    return ExpertLayer(path, family, units, own.start, len(experts), next(routers, None))
