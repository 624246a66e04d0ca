"""Have transformers load the small parameters: norms, routers, biases."""

from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel

from moe_infinity.checkpoint.locate import Quiet
from moe_infinity.errors import CheckpointError
from moe_infinity.hf.load.skeleton import Skeleton
from moe_infinity.loading.inventory import Inventory


def load_parameters(skeleton: Skeleton, inventory: Inventory) -> PreTrainedModel:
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
    kind: Any = type(skeleton.model)
    hook = transformers.logging.set_tqdm_hook(lambda _, args, kwargs: Quiet(*args, **kwargs))
    try:
        loaded, report = kind.from_pretrained(
            None,
            config=skeleton.model.config,
            state_dict=state,
            dtype=torch.float32,
            output_loading_info=True,
            use_kernels=False,
        )
    finally:
        transformers.logging.set_tqdm_hook(hook)
    model: PreTrainedModel = loaded
    for name in sorted(report["missing_keys"]):
        raise CheckpointError(f"{skeleton.name} lacks the tensor for {name}; download it again")
    model.generation_config = skeleton.generation_config or model.generation_config
    skeleton.adapt(model)
    model.requires_grad_(False)
    return model
