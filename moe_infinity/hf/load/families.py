"""The few ways in which transformers holds experts: where their matrices are, how they are called.

`OnInterface` serves every family on transformers' experts interface. The rest predate it.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn

from moe_infinity.checkpoint.matrices import DiskMatrix
from moe_infinity.hf.describe.activations import described
from moe_infinity.kernels.experts import ExpertParts

ExpertMatrices = list[tuple[DiskMatrix, ...]]  # for each expert: gate and up, then down
ExpertsFunction = Callable[[Tensor, Tensor, Tensor], Tensor]  # of [T, H], routes and their weights
NOWHERE = -1  # the route of a token that its expert has no room for


class MatrixFinder(Protocol):
    """Says where in a checkpoint a parameter's matrices are."""

    def matrices(self, parameter: str) -> tuple[DiskMatrix, ...]: ...

    def stacked(self, parameter: str, transposed: bool) -> ExpertMatrices: ...


def _gated(act: Callable[[Tensor], Tensor]) -> ExpertParts:
    def activate(both: Tensor) -> Tensor:
        gate, up = both.chunk(2, dim=-1)
        return act(gate) * up

    return ExpertParts(described(activate))


class Family:
    """Each method takes the module that holds the experts."""

    rows_apart: ClassVar[bool] = True  # a row's routing does not depend on the batch's other rows

    def parameters(self, module: Any) -> list[str]:
        """The names, inside the module, of the weights that stay on disk."""
        raise NotImplementedError

    def matrices(self, module: Any, path: str, weights: MatrixFinder) -> ExpertMatrices:
        up, down = (
            weights.stacked(f"{path}.{name}", self.is_transposed(module))
            for name in self.parameters(module)
        )
        return [before + after for before, after in zip(up, down, strict=True)]

    def is_transposed(self, module: Any) -> bool:
        return False

    def parts(self, module: Any) -> ExpertParts:
        raise NotImplementedError

    def attach(self, module: Any, block: Any, experts: ExpertsFunction) -> None:
        """Make the model call `experts`. `block` is the module's parent."""
        module.forward = experts


class OnInterface(Family):
    def parameters(self, module: Any) -> list[str]:
        return ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]

    def is_transposed(self, module: Any) -> bool:
        return bool(module.is_transposed)

    def parts(self, module: Any) -> ExpertParts:
        up, down = (getattr(module, f"{name}_bias", None) for name in self.parameters(module))
        return ExpertParts(
            described(module._apply_gate if module.has_gate else module.act_fn, module),
            *((up, down) if module.has_bias else (None, None)),
            module._apply_post_expert_norm if module.has_post_expert_norm else None,
        )


class Llama4(Family):
    """The router's score scales an expert's input, not its output."""

    def parameters(self, module: Any) -> list[str]:
        return ["gate_up_proj", "down_proj"]

    def is_transposed(self, module: Any) -> bool:
        return True

    def parts(self, module: Any) -> ExpertParts:
        return replace(_gated(module.act_fn), weighs_input=True)

    def attach(self, module: Any, block: Any, experts: ExpertsFunction) -> None:
        def forward(hidden_states: Tensor) -> tuple[Tensor, Tensor]:
            x = hidden_states.flatten(0, -2)
            scores, logits = block.router(x)
            routes = logits.topk(block.top_k).indices
            return block.shared_expert(x) + module(x, routes, scores.gather(1, routes)), logits

        module.forward = experts
        block.forward = forward


class Dbrx(Family):
    """Each projection is one tall matrix, with the experts one below another."""

    def parameters(self, module: Any) -> list[str]:
        return ["mlp.w1", "mlp.v1", "mlp.w2"]

    def matrices(self, module: Any, path: str, weights: MatrixFinder) -> ExpertMatrices:
        def each_expert(name: str) -> Sequence[DiskMatrix]:
            first, *rest = pieces = weights.matrices(f"{path}.{name}")
            starts, width = range(module.num_experts), module.ffn_hidden_size
            return pieces if rest else [first.rows(e * width, (e + 1) * width) for e in starts]

        experts = zip(*map(each_expert, self.parameters(module)), strict=True)
        return [(gate, up, down.flipped()) for gate, up, down in experts]

    def parts(self, module: Any) -> ExpertParts:
        return _gated(module.mlp.activation_fn)

    def attach(self, module: Any, block: Any, experts: ExpertsFunction) -> None:
        module.forward = lambda x, *routing: experts(x.flatten(0, -2), *routing).view(x.shape)


class Switch(Family):
    """A module for each expert. A token past an expert's capacity is routed nowhere."""

    projections: ClassVar[tuple[str, str]] = ("wi", "wo")

    def parameters(self, module: Any) -> list[str]:
        return [f"{expert}.{name}.weight" for expert in module for name in self.projections]

    def _each(self, module: Any) -> list[Any]:
        return [module[f"expert_{e}"] for e in range(module.num_experts)]

    def matrices(self, module: Any, path: str, weights: MatrixFinder) -> ExpertMatrices:
        return [
            tuple(
                weights.matrices(f"{path}.expert_{e}.{name}.weight")[0] for name in self.projections
            )
            for e in range(module.num_experts)
        ]

    def parts(self, module: Any) -> ExpertParts:
        return ExpertParts(described(module["expert_0"].act))

    def attach(self, module: Any, block: Any, experts: ExpertsFunction) -> None:
        def forward(x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:  # chosen: [T, 1, E]
            kept, routes = chosen.max(dim=-1)
            return experts(x, routes.masked_fill(kept == 0, NOWHERE), weights)

        module.forward = forward


class Nllb(Switch):
    """The router's [T, E] probabilities are zero outside a token's two experts. transformers'
    forward reads the wrong mask and runs only experts 0 and 1; this follows the probabilities."""

    projections = ("fc1", "fc2")
    rows_apart = False  # its experts' capacity is shared by the whole batch

    def parameters(self, module: Any) -> list[str]:
        return [name for name in super().parameters(module) if name.startswith("expert_")]

    def parts(self, module: Any) -> ExpertParts:
        up, down = (
            torch.stack([getattr(expert, name).bias for expert in self._each(module)])
            for name in self.projections
        )
        return ExpertParts(described(module["expert_0"].act), up, down)

    def attach(self, module: Any, block: Any, experts: ExpertsFunction) -> None:
        def forward(x: Tensor, _mask: Tensor, probabilities: Tensor) -> Tensor:
            weights, routes = probabilities.topk(2)
            routes = routes.masked_fill(weights == 0, NOWHERE)
            return experts(x, routes, weights * (1 - module.moe_token_dropout))

        module.forward = forward


_BY_CLASS_NAME = {
    "Llama4TextExperts": Llama4(),
    "DbrxExperts": Dbrx(),
    "SwitchTransformersExperts": Switch(),
    "NllbMoeExperts": Nllb(),
}


def family_of(module: nn.Module) -> Family | None:
    """None for a module that holds no experts."""
    if hasattr(module, "_apply_gate") and hasattr(module, "is_concatenated"):
        return OnInterface()
    return _BY_CLASS_NAME.get(type(module).__name__)
