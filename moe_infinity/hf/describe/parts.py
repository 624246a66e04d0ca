"""Norms, linear layers and MLPs as ops. Their weights get ids on the way."""

import contextlib
import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from moe_infinity.distributed.sharding import Cut
from moe_infinity.hf.describe.activations import described
from moe_infinity.hf.fallback.trial import forward_as, noise
from moe_infinity.hf.load.hollow import HollowWeight
from moe_infinity.hf.rounding import alike
from moe_infinity.kernels.matrix import WeightBuffer
from moe_infinity.model import ops
from moe_infinity.model.spec import ModelSpec
from moe_infinity.runtime.executors import compile_spec
from moe_infinity.runtime.program import Inputs, Runtime
from moe_infinity.runtime.projections import Grouped, Reordered, Resident, Sharded, Streamed
from moe_infinity.state.batch import Batch

# An MLP's linear layers: those that take its input, and then the one that gives its output.
_MLP_PARTS = [
    ("gate_proj", "up_proj", "down_proj"),
    ("gate_up_proj", "down_proj"),
    ("up_proj", "down_proj"),
    ("input_linear", "output_linear"),
    ("w1", "w3", "w2"),
]


class NoDescriptionError(Exception):
    """No op does what a module does, so transformers' own code runs."""


def require(condition: object, what: str) -> None:
    if not condition:
        raise NoDescriptionError(what)


def parts_of(module: nn.Module) -> set[str]:
    """The names of its children that have weights, and of its own."""
    return {name.partition(".")[0] for name, _ in module.named_parameters()}


def is_norm(module: object) -> bool:
    return "Norm" in type(module).__name__


def mlp_parts(module: nn.Module) -> list[Any] | None:
    names = next((names for names in _MLP_PARTS if parts_of(module) == set(names)), None)
    return names and [getattr(module, name) for name in names]  # type: ignore[return-value]


class Parts:
    def __init__(self, model: nn.Module, runtime: Runtime, device: torch.device) -> None:
        self.model, self.runtime, self.weights, self.device = (
            model,
            runtime,
            runtime.weights,
            device,
        )
        self.paths = {module: path for path, module in model.named_modules()}

    def noise(self, *shape: int) -> Tensor:
        return noise(*shape).to(self.device)

    def run(self, sequence: list[ops.Op], x: Tensor, batch: Batch | None = None) -> Tensor:
        """Of [T, any]."""
        program = compile_spec(ModelSpec(x.shape[1], tuple(sequence)), self.runtime)
        return program.run(Inputs(batch, x))

    def name(self, owner: nn.Module, name: str, weight: Tensor) -> ops.WeightId:
        self.weights[key := f"{self.paths[owner]}.{name}"] = weight.detach().contiguous()
        return key

    def norm(self, module: Any, width: int = 0) -> ops.Norm:
        """`width` is for one that has no weight."""
        require("RMSNorm" in type(module).__name__, "an RMSNorm")
        weight = module.weight if parts_of(module) else torch.ones(width, device=self.device)
        eps = getattr(module, "variance_epsilon", None) or module.eps
        require(not isinstance(weight, HollowWeight), "a norm's weight in memory")
        require(len(inspect.signature(module.forward).parameters) == 1, "a norm without a gate")
        # One row so quiet that epsilon decides, and one loud.
        x = (noise(3, len(weight)) * torch.tensor([[eps**0.5], [1], [1e4]])).to(self.device)
        runs = x.unflatten(1, (-1, getattr(module, "group_size", None) or len(weight)))
        normed = (runs * (runs.square().mean(2, keepdim=True) + eps).rsqrt()).flatten(1)
        expected = module(x[None])[0]
        for scale in (weight, 1 + weight):
            if alike(normed * scale, expected, 1e-5):
                return ops.Norm(self.name(module, "weight", scale), eps)
        raise NoDescriptionError("a plain RMSNorm")

    def linear(self, *modules: Any) -> list[ops.Op]:
        """Their outputs side by side, and then the sum over the ranks, if each has only a term."""
        if isinstance(grouped := modules[0].weight.backing, Grouped):
            (module,) = modules
            self.weights[self.paths[module]] = grouped
            return [ops.Linear((self.paths[module],), module.out_features, groups=module.n_groups)]
        op, is_partial = self.partial_linear(*modules, is_reordered=len(modules) == 1)
        sequence: list[ops.Op] = [op, *[ops.AllReduce()] * is_partial]
        if isinstance(backing := modules[0].weight.backing, Reordered):
            sequence.insert(0, ops.Reorder(self.name(modules[0], "inputs", backing.inputs)))
        return sequence

    def whole_linear(self, *modules: Any) -> ops.Linear:
        """Of layers that the ranks do not divide."""
        require(not any(isinstance(x.weight.backing, Sharded) for x in modules), "whole layers")
        return self.partial_linear(*modules)[0]

    def as_linear(self, owner: nn.Module, name: str) -> nn.Linear:
        """A matrix that its module multiplies by itself, as a layer."""
        weight = getattr(owner, name).contiguous()
        layer = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
        backing = Resident(self.runtime.kernels, WeightBuffer.of(weight))
        layer._parameters["weight"] = HollowWeight(weight, self.device, backing, False)  # type: ignore[assignment]
        self.paths[layer] = f"{self.paths[owner]}.{name}"
        return layer

    def partial_linear(self, *modules: Any, is_reordered: bool = False) -> tuple[ops.Linear, bool]:
        """With `is_reordered`, the caller puts the inputs in the order that the file has."""
        ids, biases, outputs, cut = tuple(self.paths[x] for x in modules), [], 0, None
        for key, module in zip(ids, modules, strict=True):
            require(type(module).forward is nn.Linear.forward, "a plain linear layer")
            backing, bias, count = module.weight.backing, module.bias, module.out_features
            if isinstance(backing, Reordered) and is_reordered:
                backing = backing.stored
            if isinstance(backing, Sharded):
                cut, bias, backing = backing.cut, backing.own_bias(bias), backing.part
                count = count if cut is Cut.INPUTS else len(self.runtime.ranks.share(count))
            require(isinstance(backing, Resident | Streamed), "weights that the kernels read")
            self.weights[key], outputs = backing, outputs + count
            biases.append(torch.zeros(count, device=self.device) if bias is None else bias)
        is_biased = any(module.bias is not None for module in modules)
        bias = self.name(modules[0], "bias", torch.cat(biases)) if is_biased else None
        if cut is Cut.GATHERED:
            whole = modules[0].out_features
            return ops.Linear(ids, whole, bias, self.runtime.ranks.share(whole).start), True
        return ops.Linear(ids, outputs, bias), cut is Cut.INPUTS

    def mlp(self, module: Any, hidden: int) -> tuple[ops.Mlp, bool]:
        """And whether its result is only this rank's term of a sum."""
        *ups, last = mlp_parts(module) or [None]
        require(ups, "an MLP's parts")

        def between(both: Tensor) -> Tensor:
            """What the module does between its projections."""
            with contextlib.ExitStack() as patches:
                for up, part in zip(ups, both.chunk(len(ups), dim=-1), strict=True):
                    patches.enter_context(forward_as(up, functools.partial(_given, part)))
                patches.enter_context(forward_as(last, lambda inner: inner))
                inner: Tensor = module(both)
            return inner

        activation = described(between, module)
        if not isinstance(activation, ops.Activation):
            raise NoDescriptionError("a known activation")
        (up, _), (down, is_partial) = self.partial_linear(*ups), self.partial_linear(last)
        x = self.noise(4, hidden)
        mlp = ops.Mlp(up, activation, down)
        ours = self.run(in_sequence(mlp, is_partial), x)
        require(alike(ours, module(x[None])[0]), "an MLP and no more")
        return mlp, is_partial


def in_sequence(mlp: ops.Mlp, is_partial: bool) -> list[ops.Op]:
    return [mlp.up, mlp.activation, mlp.down, *[ops.AllReduce()] * is_partial]


def _given(result: Tensor, _: Tensor) -> Tensor:
    return result
