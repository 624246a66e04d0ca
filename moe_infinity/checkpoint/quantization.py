"""What a checkpoint's `quantization_config` says of how to read its weights."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moe_infinity.errors import CheckpointError

log = logging.getLogger(__name__)

# Keys that are used here, and those that change no weight: they say which layers are quantised, how
# that was done, how activations might be, or which kernels would suit.
_ANY_METHOD = "quant_method modules_to_not_convert modules_to_convert ignore ignored_layers"
_KNOWN_KEYS = {
    "fp8": "weight_block_size activation_scheme fmt scale_fmt dequantize expert_dtype",
    "mxfp4": "dequantize",
    "gptq": "bits group_size desc_act format checkpoint_format sym act_group_aware backend "
    "batch_size block_name_to_quantize cache_block_outputs damp_percent dataset "
    "exllama_config lm_head max_input_length meta model_file_base_name model_name_or_path "
    "model_seqlen pack_dtype "
    "module_name_preceding_first_block modules_in_block_to_quantize pad_token_id static_groups "
    "tokenizer true_sequential use_cuda_fp16 use_exllama",
    "awq": "bits group_size version format zero_point backend do_fuse exllama_config "
    "fuse_max_seq_len modules_to_fuse",
    "compressed-tensors": "config_groups format global_compression_ratio kv_cache_scheme "
    "quantization_status sparsity_config transform_config version",
    "modelopt": "config_groups quant_algo kv_cache_scheme producer exclude_modules group_size "
    "kv_cache_quant_algo quantized_layers",
}
_MODELOPT = {"NVFP4", "W4A16_NVFP4", "FP8"}
_COMPRESSED_WEIGHTS = {("float", 8), ("int", 4), ("float", 4)}


@dataclass(frozen=True)
class Scheme:
    method: str | None = None
    group_size: int = -1  # GPTQ and AWQ: inputs that share a scale; -1 for all
    zero_offset: int = 0  # GPTQ's first version stores each zero point less one
    reordered: bool = True  # GPTQ: `g_idx` may put an input in any group
    fp8_block: tuple[int, int] | None = None


def read_scheme(folder: Path) -> Scheme:
    path = folder / "config.json"
    try:
        config = json.loads(path.read_bytes())
        inner = config.get("text_config") or {}
        stated = config.get("quantization_config") or inner.get("quantization_config")
        if not stated and (path := folder / "hf_quant_config.json").exists():
            stated = {"quant_method": "modelopt", **json.loads(path.read_bytes())["quantization"]}
        return scheme_of(stated or {})
    except CheckpointError:
        raise
    except (ValueError, AttributeError, TypeError, LookupError) as error:
        raise CheckpointError(f"cannot use {path}: {error}") from None


def scheme_of(options: Mapping[str, Any]) -> Scheme:
    if not options:
        return Scheme()
    method = options.get("quant_method")
    if method not in _KNOWN_KEYS:
        raise _unsupported(repr(method))
    known = f"{_ANY_METHOD} {_KNOWN_KEYS[method]}".split()
    if unknown := [key for key in options if key not in known and options[key]]:
        log.warning("Not understood in quantization_config, and ignored: %s", ", ".join(unknown))
    if method in ("gptq", "awq"):
        return _grouped(method, options)
    if method == "compressed-tensors":
        return _compressed(options)
    if method == "modelopt":
        layers = (options.get("quantized_layers") or {}).values()
        is_mixed = options.get("quant_algo") == "MIXED_PRECISION" and layers
        for each in {x.get("quant_algo") for x in (layers if is_mixed else [options])} - _MODELOPT:
            raise _unsupported(f"ModelOpt's {each}")
    return Scheme(method, fp8_block=_block(options.get("weight_block_size")))


def _unsupported(what: str) -> CheckpointError:
    return CheckpointError(
        f"the quantisation {what} is not supported; docs/models.md lists those that are. "
        "Use another release, or the unquantised one with `quantize`"
    )


def _block(sizes: Any) -> tuple[int, int] | None:
    return (int(sizes[0]), int(sizes[1])) if sizes else None


def _grouped(method: str, options: Mapping[str, Any]) -> Scheme:
    keys, usual = ("format", "checkpoint_format", "version"), ("gptq", "gptq_v2")
    forms = {str(options[key]).lower() for key in keys if options.get(key)}
    if method == "awq":
        usual = ("gemm", "gemm")
    if len(forms) > 1:
        raise CheckpointError(
            f"quantization_config names two formats: {' and '.join(sorted(forms))}"
        )
    form = forms.pop() if forms else usual[0]
    if options.get("bits") != 4 or form not in usual or not options.get("zero_point", True):
        raise _unsupported(f"'{options.get('bits')}-bit {form}'")
    return Scheme(
        method, options.get("group_size", -1), form == "gptq", options.get("desc_act", True)
    )


def _compressed(options: Mapping[str, Any]) -> Scheme:
    sparsity = (options.get("sparsity_config") or {}).get("format", "dense")
    if options.get("transform_config") or sparsity != "dense":
        raise _unsupported("of compressed-tensors with transforms or sparse storage")
    blocks = set()
    for weights in (group["weights"] for group in options["config_groups"].values()):
        kind = weights["type"], weights["num_bits"]
        if kind not in _COMPRESSED_WEIGHTS or not weights.get("symmetric", True):
            how = "symmetric" if weights.get("symmetric", True) else "asymmetric"
            raise _unsupported(f"of compressed-tensors to {how} {kind[1]}-bit {kind[0]}")
        if kind == ("float", 8):
            blocks.add(
                (1, weights["group_size"])
                if weights.get("group_size")
                else _block(weights.get("block_structure"))
            )
    if len(blocks - {None}) > 1:
        raise _unsupported("of compressed-tensors with several sizes of FP8 block")
    return Scheme("compressed-tensors", fp8_block=next(iter(blocks - {None}), None))
