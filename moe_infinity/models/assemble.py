"""Have transformers load the small parameters, then put our weights in the places of the rest."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from moe_infinity.checkpoint.locate import Quiet
from moe_infinity.errors import CheckpointError
from moe_infinity.kernels.reference import Kernels
from moe_infinity.models.dense import DiskTable, HollowWeight, Projection
from moe_infinity.models.experts import Experts, ExpertsFunction
from moe_infinity.models.inventory import Bank, Inventory
from moe_infinity.models.ranks import Ranks
from moe_infinity.models.skeleton import Skeleton
from moe_infinity.offload.pager import Pager


def load_small(skeleton: Skeleton, inventory: Inventory, folder: Path) -> PreTrainedModel:
    """The model in float32, with a placeholder of no size for each hollow weight."""
    state: dict[str, Tensor] = {}
    for name, origin in skeleton.origins.items():
        if name in inventory.hollow:
            state[name] = torch.zeros(1).expand(skeleton.model.get_parameter(name).shape)
        else:
            state |= {key: weight.read() for key, weight in origin.weights.items()}
    for name, _ in skeleton.model.named_parameters():
        if name not in inventory.hollow and (weight := skeleton.origins.get(name)) and weight.only:
            skeleton.whole(name)  # checks its shape
    model: PreTrainedModel
    kind: Any = type(skeleton.model)
    hook = transformers.logging.set_tqdm_hook(lambda _, args, kwargs: Quiet(*args, **kwargs))
    try:
        model, report = kind.from_pretrained(
            None,
            config=skeleton.model.config,
            state_dict=state,
            dtype=torch.float32,
            output_loading_info=True,
            use_kernels=False,
        )
    finally:
        transformers.logging.set_tqdm_hook(hook)
    for name in sorted(report["missing_keys"]):
        raise CheckpointError(f"{skeleton.name} lacks the tensor for {name}; download it again")
    if (path := folder / "generation_config.json").exists():
        try:
            model.generation_config = GenerationConfig.from_dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise CheckpointError(f"cannot use {path}: {error}") from None
    return model.requires_grad_(False)


def _hollow(module: nn.Module, name: str, backing: Projection | DiskTable | None) -> None:
    path, _, leaf = name.rpartition(".")
    owner: Any = module.get_submodule(path)
    like = owner._parameters[leaf]
    owner._parameters[leaf] = HollowWeight(like, backing, flipped=isinstance(owner, Conv1D))


def attach_dense(model: nn.Module, backings: Mapping[str, Projection | DiskTable]) -> None:
    for path, backing in backings.items():
        module: Any = model.get_submodule(path)
        _hollow(module, "weight", backing)
        if callable(backing) and type(module).forward in (nn.Linear.forward, Conv1D.forward):
            module.forward = functools.partial(backing, bias=module.bias)


def attach_experts(
    model: nn.Module, banks: Mapping[int, Bank], pager: Pager, kernels: Kernels, ranks: Ranks
) -> None:
    """`banks` is keyed by the pager's layers."""
    routers = [(at, model.get_parameter(b.router)) for at, b in banks.items() if b.router]
    for layer, bank in banks.items():
        module, block = map(model.get_submodule, (bank.path, bank.path.rpartition(".")[0]))
        width = bank.items[0].matrices[0].matrix.inputs
        ahead = (
            (at, router)
            for at, router in routers
            if at > layer and router.shape[1] == width and _stack(banks[at]) == _stack(bank)
        )
        recipe = bank.family.recipe(module)
        experts = Experts(pager, layer, kernels, recipe, next(ahead, None))
        bank.family.attach(module, block, experts if ranks.size == 1 else _summed(experts, ranks))
        for name in bank.family.parameters(module):
            _hollow(module, name, None)


def _summed(experts: Experts, ranks: Ranks) -> ExpertsFunction:
    def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return ranks.add_up(experts(hidden_states, top_k_index, top_k_weights))

    return forward


def _stack(bank: Bank) -> str:
    """An encoder's hidden states say nothing about a decoder's routing."""
    return next((part for part in bank.path.split(".") if part in ("encoder", "decoder")), "")
