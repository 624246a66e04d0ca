"""Each of llama.cpp's architectures that we read, by its name. A file here has a few of them."""

import importlib
import pkgutil

from moe_infinity.checkpoint.gguf.architecture import Architecture

ARCHITECTURES: dict[str, Architecture] = {}
for _file in pkgutil.iter_modules(__path__, f"{__name__}."):
    ARCHITECTURES |= getattr(importlib.import_module(_file.name), "ARCHITECTURES", {})
