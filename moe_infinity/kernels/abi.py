"""The C core's structs and functions, by name. csrc/ has the meaning of each.

Functions are called with keywords, which ctypes matches to the names given here.
"""

import ctypes
from collections.abc import Callable
from ctypes import c_char_p, c_float, c_int, c_int64, c_void_p
from typing import Any

Address, Count, Real, Status = c_void_p, c_int64, c_float, c_int


def _struct(name: str, /, **fields: Any) -> type[Any]:
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})


def _each(kind: Any, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), kind)


Matrix = _struct(
    "matrix",
    **_each(Count, "encoding rows cols transposed scale_type scale_rows scale_cols zero_offset"),
    **_each(Count, "sensitive row_bytes exceptions"),
    **_each(Address, "data scales zeros row_groups"),
)
Linear = _struct("linear", matrices=c_char_p, count=Count, outputs=Count, bias=Address)
Activation = _struct(
    "activation",
    **_each(Count, "function gated interleaved"),
    **_each(Real, "sharpness limit_before limit_after up_limit up_offset"),
)
ExpertSpec = _struct("expert_spec", activation=Activation, up_bias=Address, down_bias=Address)
Router = _struct(
    "router",
    logits=Linear,
    correction=Address,
    **_each(Count, "experts top_k scoring groups top_groups group_best normalise shared"),
    scale=Real,
)
Pages = _struct(
    "pages",
    data=Address,
    **_each(Count, "type heads width page_stride head_stride position_stride"),
)
Reach = _struct(
    "reach", **_each(Address, "tables bounds starts ends"), table_stride=Count, sequences=Count
)
Attention = _struct(
    "attention",
    **_each(Pages, "keys shared_keys values"),
    **_each(Address, "queries sinks"),
    **_each(Count, "heads head_stride token_stride"),
    **_each(Real, "scale softcap"),
)
Rotation = _struct("rotation", cos=Address, sin=Address, tokens=Count, angles=Count)
Block = _struct(
    "block",
    **_each(Linear, "input output"),
    **_each(Address, "input_norm output_norm"),
    mixer=c_char_p,
    kind=Count,
    **_each(Real, "eps residual_scale input_scale"),
)
Grouped = _struct(
    "grouped",
    **_each(Address, "q_norm k_norm sinks"),
    **_each(Count, "heads width gated"),
    **_each(Real, "eps scale pairs_per_angle"),
)
Latent = _struct(
    "latent",
    query=Linear,
    **_each(c_char_p, "absorb values"),
    **_each(Address, "q_norm latent_norm"),
    **_each(Count, "heads key_width pairing"),
    **_each(Real, "eps scale"),
)
Layer = _struct("layer", **_each(c_char_p, "block router spec"), experts=Address, shared=c_char_p)
Mixer = _struct(
    "mixer",
    **_each(Count, "kind heads groups key_width value_width taps run channels norm_width"),
    **_each(Address, "run_columns gate_columns step_columns beta_columns"),
    **_each(Address, "conv_weights conv_bias step_bias rates skips norm_weights"),
    **_each(Real, "eps least_step most_step"),
)
Slots = _struct("slots", data=Address, stride=Count)
Sequences = _struct("sequences", **_each(Address, "bounds own fresh snapshots"), sequences=Count)


class Core:
    """The loaded library."""

    def __init__(self, path: str) -> None:
        self.library = ctypes.CDLL(path)
        self.isa_name = self._function("isa_name", c_char_p, index=Count)
        self.use_isa = self._function("use_isa", None, index=Count)
        self.take_threads = self._function("take_threads", Count, take=Count)
        self.shared_time = self._function("shared_time", Count)
        self.narrow = self._function("narrow", Count, allowed=Count)
        self.pack = self._function(
            "pack", Count, weights=Address, rows=Count, cols=Count, out=Address
        )
        self.linear = self._function(
            "linear", Status, layer=Address, x=Address, stride=Count, tokens=Count, y=Address
        )
        self.linear_each = self._function(
            "linear_each",
            Status,
            layers=Address,
            count=Count,
            x=Address,
            token_stride=Count,
            layer_stride=Count,
            tokens=Count,
            y=Address,
        )
        self.rms_norm = self._function(
            "rms_norm",
            None,
            x=Address,
            weight=Address,
            eps=Real,
            y=Address,
            rows=Count,
            width=Count,
        )
        self.experts = self._function(
            "experts",
            Status,
            experts=Address,
            ids=Address,
            count=Count,
            spec=Address,
            x=Address,
            routes=Address,
            shares=Address,
            tokens=Count,
            top_k=Count,
            columns=Count,
            outputs=Address,
            mixed=Address,
        )
        self.route = self._function(
            "route",
            Status,
            router=Address,
            x=Address,
            stride=Count,
            tokens=Count,
            routes=Address,
            shares=Address,
        )
        self.store = self._function(
            "store",
            None,
            pages=Address,
            x=Address,
            head_stride=Count,
            token_stride=Count,
            places=Address,
            tokens=Count,
        )
        self.attend = self._function(
            "attend", Status, attention=Address, reach=Address, out=Address
        )
        self.block = self._function(
            "block",
            Status,
            **_each(Address, "block memory rotation x total normed"),
        )
        self.decode = self._function(
            "decode", None, like=Address, data=Address, rows=Count, to=Address
        )
        self.add_scaled = self._function(
            "add_scaled", None, y=Address, x=Address, scale=Real, n=Count
        )
        self.stack = self._function(
            "stack",
            Count,
            layers=Address,
            memories=Address,
            count=Count,
            rotation=Address,
            **_each(Address, "x normed routes"),
        )
        self.scan = self._function(
            "scan",
            Status,
            **_each(Address, "mixer sequences conv state projected"),
            stride=Count,
            out=Address,
        )
        self.use_isa(index=0)

    def _function(self, name: str, result: Any, /, **arguments: Any) -> Callable[..., Any]:
        prototype = ctypes.CFUNCTYPE(result, *arguments.values())
        return prototype((f"moe_{name}", self.library), tuple((1, each) for each in arguments))
