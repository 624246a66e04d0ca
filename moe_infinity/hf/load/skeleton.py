"""A model with no weights, and for each of its parameters, the checkpoint's tensors that fill it.

The names come from transformers' own weight mappings, so a family needs no table here.
"""

import functools
import json
import logging
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import (
    AutoConfig,
    GenerationConfig,
    PreTrainedModel,
)
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from moe_infinity.checkpoint.gguf.file import Gguf
from moe_infinity.checkpoint.gguf.generation import generation_config_of
from moe_infinity.checkpoint.gguf.settings import adapt, architecture_of, config_of
from moe_infinity.checkpoint.gguf.translation import Translation
from moe_infinity.checkpoint.headers import Headers
from moe_infinity.checkpoint.locate import Checkpoint
from moe_infinity.checkpoint.matrices import CheckpointWeight, DiskMatrix, Joined
from moe_infinity.checkpoint.quantization import read_scheme
from moe_infinity.checkpoint.weights import find_weights
from moe_infinity.errors import CheckpointError
from moe_infinity.hf.load.wrappers import auto_class, without_towers

log = logging.getLogger(__name__)

_SAME_AS = {"kimi_k2": "deepseek_v3"}  # families whose own code is a copy of transformers'

BUILDING = threading.Lock()  # transformers changes torch's default type while it builds a model


@dataclass
class Origin:
    """Where a parameter comes from: by source pattern, the checkpoint's weights in order."""

    operations: list[Any]  # transformers' ConversionOps; none for a mere renaming
    sources: dict[str | None, dict[str, CheckpointWeight]] = field(default_factory=dict)

    @property
    def weights(self) -> dict[str, CheckpointWeight]:
        return {name: w for found in self.sources.values() for name, w in found.items()}

    @property
    def only(self) -> CheckpointWeight | None:
        """The one weight, if the parameter is nothing else."""
        return None if self.operations else next(iter(self.weights.values()))

    @property
    def joined(self) -> Joined | None:
        """Its matrices, if it is only those, one below another."""
        steps = [(type(step), getattr(step, "dim", None)) for step in self.operations]
        weights = self.weights.values()
        if steps != [(loading.Concatenate, 0)] or not all(
            len(x.shape) == 2 and x.stack for x in weights
        ):
            return None
        return Joined.side_by_side(weight.matrix() for weight in weights)


@dataclass(frozen=True)
class Skeleton:
    name: str
    model: PreTrainedModel  # on the meta device
    origins: dict[str, Origin]
    generation_config: GenerationConfig | None
    adapt: Callable[[PreTrainedModel], None] = lambda _: None  # the model, once it has parameters

    def origin(self, parameter: str) -> Origin:
        if parameter not in self.origins:
            raise CheckpointError(
                f"{self.name} lacks the tensor for {parameter}; download the checkpoint again"
            )
        return self.origins[parameter]

    def whole(self, parameter: str) -> CheckpointWeight | None:
        """A parameter's weight, if it can be read where it lies, with no conversion."""
        origin, shape = self.origin(parameter), self.model.get_parameter(parameter).shape
        weight = origin.only or origin.joined
        if weight is not None and weight.shape != tuple(shape):
            raise self._misshapen(parameter, weight.shape)
        return weight if weight is not None and weight.matrices() else None

    def matrices(self, parameter: str) -> tuple[DiskMatrix, ...]:
        weight = self.whole(parameter)
        if weight is None:
            raise self._converted(parameter)
        return weight.matrices()

    def stacked(self, parameter: str, transposed: bool) -> list[tuple[DiskMatrix, ...]]:
        """For each expert of an [E, outputs, inputs] parameter (or [E, inputs, outputs]), the
        matrices that lie side by side in it, whether the checkpoint stacks them or not."""
        origin, (count, *shape) = self.origin(parameter), self.model.get_parameter(parameter).shape
        kinds = [type(operation) for operation in origin.operations]
        if kinds[:1] == [loading.MergeModulelist]:
            columns = [self._per_expert(found, count) for found in origin.sources.values()]
        else:
            columns = [[w.matrix(e) for e in range(w.shape[0])] for w in origin.weights.values()]
        flip = transposed
        for operation in origin.operations:
            if type(operation) is loading.Transpose and {operation.dim0, operation.dim1} == {1, 2}:
                first = columns[0][0].matrix
                flip ^= not (operation.check_dims and [first.outputs, first.inputs] == shape)
            elif type(operation) is loading.Concatenate and operation.dim in (1, 2):
                if (operation.dim == 2) != flip:
                    raise self._converted(parameter)  # joined along their inputs
            elif type(operation) is not loading.MergeModulelist:
                raise self._converted(parameter)
        experts = [tuple(m.flipped(flip) for m in row) for row in zip(*columns, strict=True)]
        outputs, inputs = reversed(shape) if transposed else shape
        for row in experts:
            found = {(len(experts), len(row) * m.matrix.outputs, m.matrix.inputs) for m in row}
            if found != {(count, outputs, inputs)}:
                raise self._misshapen(parameter, max(found))
        return experts

    def _per_expert(self, found: Mapping[str, CheckpointWeight], count: int) -> list[DiskMatrix]:
        *stem, leaf = re.split(r"\.\d+\.(?!.*\.\d+\.)", next(iter(found)))  # at the last number
        names = [f"{stem[0]}.{expert}.{leaf}" for expert in range(max(count, len(found)))]
        for name in names:
            if name not in found:
                raise CheckpointError(f"{self.name} lacks the tensor {name}; download it again")
        return [found[name].matrix() for name in names]

    def _converted(self, parameter: str) -> CheckpointError:
        steps = ", ".join(type(step).__name__ for step in self.origin(parameter).operations)
        return CheckpointError(
            f"{self.name} is not supported: {parameter} cannot be read in place, as loading it "
            f"takes {steps or 'a change of type'}"
        )

    def _misshapen(self, parameter: str, found: tuple[int, ...]) -> CheckpointError:
        return CheckpointError(
            f"{self.name} does not match its config.json: {parameter} should be "
            f"{list(self.model.get_parameter(parameter).shape)}, but is {list(found)}"
        )


def build_skeleton(checkpoint: Checkpoint, headers: Headers, trust_remote_code: bool) -> Skeleton:
    name, folder = checkpoint.name, checkpoint.folder
    if isinstance(headers, Gguf):
        return _from_gguf(name, headers)
    weights = find_weights(headers, read_scheme(folder))
    model = _on_meta(name, _read_config(folder, trust_remote_code), trust_remote_code)
    origins = _trace_origins(model, weights)
    used = {key for origin in origins.values() for key in origin.weights}
    if unused := [key for key in weights if key not in used]:
        log.warning("Nothing in %s uses %s", name, _some_of(unused))
    return Skeleton(name, model, origins, _read_generation_config(folder))


def gguf_model(name: str, file: Gguf) -> PreTrainedModel:
    """On the meta device."""
    model = _on_meta(name, config_of(file), trust_remote_code=False)
    if architecture_of(file).wrapper:
        kind: Any = type(model)
        with torch.device("meta"):
            model = without_towers(kind)(model.config)
    return model


def _from_gguf(name: str, file: Gguf) -> Skeleton:
    try:
        model = gguf_model(name, file)
        translation = Translation(file, model)
        origins = {key: Origin([], {None: translation.weights(key)}) for key in model.state_dict()}
        generation = generation_config_of(file)
    except CheckpointError as error:
        raise CheckpointError(f"cannot use {name}: {error}") from None
    except Exception as error:  # each family validates its config in its own way
        raise CheckpointError(f"cannot use the metadata of {name}: {error!r}") from error
    if unused := translation.unused():
        raise CheckpointError(f"{name} is not supported: nothing here uses {_some_of(unused)}")
    return Skeleton(name, model, origins, generation, functools.partial(adapt, file))


def _some_of(names: Sequence[str]) -> str:
    kinds = list(dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name) for name in names))
    return ", ".join(kinds[:6]) + (f" and {len(kinds) - 6} more" if len(kinds) > 6 else "")


def _on_meta(name: str, config: Any, trust_remote_code: bool) -> PreTrainedModel:
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)  # ours to handle, not transformers'
    auto, dtype = auto_class(config), config.dtype
    try:
        with torch.device("meta"):
            model: PreTrainedModel = auto.from_config(config, trust_remote_code=trust_remote_code)
    except ValueError as error:
        reason = str(error).partition("\n")[0]
        raise CheckpointError(f"{name} is not a model that generates text: {reason}") from None
    model.config.dtype = dtype
    return model


def _read_generation_config(folder: Path) -> GenerationConfig | None:
    path = folder / "generation_config.json"
    try:
        return GenerationConfig.from_dict(json.loads(path.read_bytes())) if path.exists() else None
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"cannot use {path}: {error}") from None


def _read_config(folder: Path, trust_remote_code: bool) -> Any:
    path = folder / "config.json"
    try:
        raw = json.loads(path.read_bytes())
        if raw.get("model_type") in _SAME_AS and not trust_remote_code:
            raw["model_type"] = _SAME_AS[raw["model_type"]]
        if (text := raw.get("text_config") or {}).get("model_type") in _SAME_AS:
            text["model_type"] = _SAME_AS[text["model_type"]]
        known = raw.get("model_type") in transformers.CONFIG_MAPPING
        if "auto_map" in raw and not (known or trust_remote_code):
            raise ValueError("the model brings its own code; read it, then set trust_remote_code")
        if known and not (trust_remote_code and "auto_map" in raw):
            # transformers reads the file as plain UTF-8, and editors may have saved it otherwise.
            kind = transformers.CONFIG_MAPPING[raw["model_type"]]
            return kind.from_dict(kind._decode_special_floats(raw))
        return AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # each family validates its config in its own way
        raise CheckpointError(f"cannot use {path}: {error}") from error


def _for_experts_apart() -> list[loading.WeightConverter]:
    """Quantisers save a tensor for each expert, also in families whose own are stacked."""
    stack, join = loading.MergeModulelist(dim=0), loading.Concatenate(dim=1)
    gate, up, down = (f"experts.*.{name}_proj.weight" for name in ("gate", "up", "down"))
    return [
        loading.WeightConverter([gate, up], "experts.gate_up_proj", [stack, join]),
        loading.WeightConverter(down, "experts.down_proj", [stack]),
    ]


def _trace_origins(
    model: PreTrainedModel, weights: Mapping[str, CheckpointWeight]
) -> dict[str, Origin]:
    transforms = get_model_conversion_mapping(model)
    renamings = [t for t in transforms if isinstance(t, loading.WeightRenaming)]
    converters = [t for t in transforms if isinstance(t, loading.WeightConverter)]
    converters += _for_experts_apart()
    by_pattern = {pattern: c for c in reversed(converters) for pattern in c.source_patterns}
    state, prefix = model.state_dict(), model.base_model_prefix
    origins: dict[str, Origin] = {}
    for name in sorted(weights, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(name, renamings, converters, prefix, state)
        if target not in state:
            target, pattern = loading.rename_source_key(name, [], [], prefix, state)
        if target not in state:
            continue  # such as a vision tower, or a head for speculative decoding
        if pattern is None:
            origins[target] = Origin([], {None: {name: weights[name]}})
            continue
        converter = by_pattern[pattern]
        blank = Origin(converter.operations, {p: {} for p in converter.source_patterns})
        origins.setdefault(target, blank).sources[pattern][name] = weights[name]
        for other in converter.target_patterns[1:]:
            origins[target.replace(converter.target_patterns[0], other)] = origins[target]
    for origin in origins.values():
        origin.sources = {pattern: found for pattern, found in origin.sources.items() if found}
    for _ in range(2):  # a tied weight may be stored under any one of its names
        for pair in model.all_tied_weights_keys.items():
            for missing, present in (pair, reversed(pair)):
                if present in origins:
                    origins.setdefault(missing, origins[present])
    return origins
