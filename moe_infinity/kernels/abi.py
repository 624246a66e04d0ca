"""The C core's structs and functions, by name. csrc/ has the meaning of each.

Functions are called with keywords, which ctypes matches to the names given here.
"""

import ctypes
from collections.abc import Callable
from ctypes import c_char_p, c_float, c_int, c_int64, c_void_p
from typing import Any

Address, Count, Real, Status = c_void_p, c_int64, c_float, c_int


def _fields(**types: Any) -> list[tuple[str, Any]]:
    return list(types.items())


class Matrix(ctypes.Structure):
    _fields_ = _fields(
        encoding=Count,
        rows=Count,
        cols=Count,
        transposed=Count,
        scale_type=Count,
        scale_rows=Count,
        scale_cols=Count,
        zero_offset=Count,
        size=Count,
        data=Address,
        scales=Address,
        zeros=Address,
        row_groups=Address,
    )


class Pages(ctypes.Structure):
    _fields_ = _fields(
        data=Address,
        type=Count,
        heads=Count,
        page_size=Count,
        width=Count,
        page_stride=Count,
        head_stride=Count,
    )


class Decoding(ctypes.Structure):
    _fields_ = _fields(
        tables=Address, starts=Address, ends=Address, table_stride=Count, sequences=Count
    )


class Block(ctypes.Structure):
    _fields_ = _fields(
        qkv=c_char_p,
        output=c_char_p,
        input_norm=Address,
        output_norm=Address,
        qkv_bias=Address,
        output_bias=Address,
        q_norm=Address,
        k_norm=Address,
        qkv_count=Count,
        output_count=Count,
        hidden=Count,
        heads=Count,
        width=Count,
        eps=Real,
        scale=Real,
        residual_scale=Real,
        input_scale=Real,
    )


class Core:
    """The loaded library."""

    def __init__(self, path: str) -> None:
        self.library = ctypes.CDLL(path)
        self.isa_name = self._function("moe_isa_name", c_char_p, index=Count)
        self.use_isa = self._function("moe_use_isa", None, index=Count)
        self.pack = self._function(
            "moe_pack", Count, weights=Address, rows=Count, cols=Count, out=Address
        )
        self.linear = self._function(
            "moe_linear",
            Status,
            matrices=Address,
            count=Count,
            x=Address,
            tokens=Count,
            inputs=Count,
            bias=Address,
            y=Address,
            outputs=Count,
            threads=Count,
        )
        self.experts = self._function(
            "moe_experts",
            Status,
            matrices=Address,
            each=Count,
            ids=Address,
            count=Count,
            x=Address,
            routes=Address,
            shares=Address,
            tokens=Count,
            top_k=Count,
            outputs=Address,
            mixed=Address,
            threads=Count,
        )
        self.rms_norm = self._function(
            "moe_rms_norm",
            None,
            x=Address,
            weight=Address,
            eps=Real,
            y=Address,
            rows=Count,
            width=Count,
            threads=Count,
        )
        self.rank = self._function(
            "moe_rank",
            Status,
            router=Address,
            experts=Count,
            hidden=Count,
            x=Address,
            tokens=Count,
            stride=Count,
            top_k=Count,
            best=Address,
            shares=Address,
        )
        self.store = self._function(
            "moe_store",
            None,
            pages=Address,
            x=Address,
            head_stride=Count,
            token_stride=Count,
            places=Address,
            tokens=Count,
        )
        self.attend = self._function(
            "moe_attend",
            Status,
            keys=Address,
            values=Address,
            decoding=Address,
            q=Address,
            heads=Count,
            head_stride=Count,
            token_stride=Count,
            scale=Real,
            sinks=Address,
            out=Address,
            threads=Count,
        )
        self.block_project = self._function(
            "moe_block_project",
            Status,
            block=Address,
            x=Address,
            cos=Address,
            sin=Address,
            keys=Address,
            values=Address,
            places=Address,
            tokens=Count,
            qkv=Address,
            threads=Count,
        )
        self.block_finish = self._function(
            "moe_block_finish",
            Status,
            block=Address,
            x=Address,
            attended=Address,
            tokens=Count,
            total=Address,
            normed=Address,
            threads=Count,
        )
        self.block_decode = self._function(
            "moe_block_decode",
            Status,
            block=Address,
            x=Address,
            cos=Address,
            sin=Address,
            keys=Address,
            values=Address,
            places=Address,
            decoding=Address,
            total=Address,
            normed=Address,
            threads=Count,
        )
        self.use_isa(index=0)

    def _function(self, name: str, result: Any, /, **arguments: Any) -> Callable[..., Any]:
        prototype = ctypes.CFUNCTYPE(result, *arguments.values())
        return prototype((name, self.library), tuple((1, argument) for argument in arguments))
