"""Mends to Triton's interpreter. It would multiply bfloat16's bits, and never round up; and
before 3.7 it takes an array for a number, which a recent NumPy refuses.
"""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_dot, _cast = InterpreterBuilder.create_dot, InterpreterBuilder.cast_impl
_patch_tensors = interpreter._patch_lang_tensor


def cast(builder, x, kind):
    if x.dtype.scalar != tl.float32 or kind.scalar != tl.bfloat16:
        return _cast(builder, x, kind)
    bits = torch.tensor(x.data).bfloat16().view(torch.int16).numpy().view(np.uint16)
    return TensorHandle(bits, tl.bfloat16)


def dot(builder, a, b, *rest):
    if a.dtype.is_bf16():
        a, b = (_cast(builder, x, tl.float32) for x in (a, b))
    return _dot(builder, a, b, *rest)


def patch_tensors(tensor, scope):
    _patch_tensors(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda x: x.handle.data.item())


def mend():
    interpreter._patch_lang_tensor = patch_tensors
    InterpreterBuilder.create_dot, InterpreterBuilder.cast_impl = dot, cast
