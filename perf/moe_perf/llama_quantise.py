"""llama.cpp's quantiser as a program: SOURCE TARGET KIND, with its build on PYTHONPATH."""

import ctypes
import sys

import gguf
import llama_cpp
import numpy as np

source, target, kind = sys.argv[1:]
params = llama_cpp.llama_model_quantize_default_params()
params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
if kind.startswith(("IQ1", "IQ2", "IQ3")):  # they need an importance matrix, and get a uniform one
    ones = {
        x.name.encode(): np.ones(int(x.shape[0] * np.prod(x.shape[2:])), np.float32)
        for x in gguf.GGUFReader(source).tensors
    }
    floats = ctypes.POINTER(ctypes.c_float)
    entries = [(name, x.ctypes.data_as(floats), len(x)) for name, x in ones.items()]
    params.imatrix = (llama_cpp.llama_model_imatrix_data * (len(entries) + 1))(*entries)
sys.exit(llama_cpp.llama_model_quantize(source.encode(), target.encode(), ctypes.byref(params)))
