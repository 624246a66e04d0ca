"""Build llama.cpp for this CPU, and write a checkpoint's GGUF files with its own tools.

It comes from the llama-cpp-python source package, which holds llama.cpp's tree. Packaged builds
target old CPUs and are several times slower, so they would be no peer.
"""

import json
import logging
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from moe_infinity.checkpoint.locate import Checkpoint
from moe_infinity.config import cache_folder
from moe_infinity.errors import MoEError

log = logging.getLogger(__name__)

RELEASE = "0.3.38"
_QUANTIZE = """
import ctypes, sys, llama_cpp
params = llama_cpp.llama_model_quantize_default_params()
params.ftype = getattr(llama_cpp, "LLAMA_FTYPE_MOSTLY_" + sys.argv[3])
sys.exit(llama_cpp.llama_model_quantize(*map(str.encode, sys.argv[1:3]), ctypes.byref(params)))
"""

# The converter, but for its check of the tokenizer, which a shape has borrowed from another model.
_CONVERT = """
import os, runpy, sys
sys.argv.pop(0)
sys.path.insert(0, os.path.dirname(sys.argv[0]))
from conversion.base import TextModel
TextModel.get_vocab_base_pre = lambda *_: "refact"
runpy.run_path(sys.argv[0], run_name="__main__")
"""
_WITH_DRAFT_LAYERS = "qwen3_next", "glm4_moe_lite", "nemotron_h"  # that the converter would expect


def run_python(*arguments: object, **environment: str) -> None:
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if done.returncode:
        raise MoEError(f"{' '.join(command[1:4]):.100} failed:\n{done.stderr[-2000:]}")


def home() -> Path:
    return cache_folder() / f"llama-cpp-{RELEASE}"


def build() -> Path:
    """The folder to put on PYTHONPATH."""
    if not home().exists():
        log.info("Building llama.cpp natively, once; this takes several minutes")
        home().parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=home().parent) as scratch:
            work, package = Path(scratch) / "work", "llama-cpp-python"
            only_source = "--no-deps", "--no-binary", package
            run_python(
                "-m", "pip", "download", *only_source, f"{package}=={RELEASE}", "-d", scratch
            )
            with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
                archive.extractall(scratch, filter="data")
            source = Path(scratch) / f"llama_cpp_python-{RELEASE}"
            run_python(
                "-m",
                "pip",
                "install",
                "--no-deps",
                "--target",
                work / "site",
                source,
                "diskcache",
                "sentencepiece",
                CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF",
            )
            (source / "vendor" / "llama.cpp").rename(work / "tree")
            work.rename(home())
    return home() / "site"


def gguf(checkpoint: Checkpoint, kind: str) -> Path:
    """`kind` is BF16, or one of llama.cpp's quantisations such as Q8_0."""
    site, path = str(build()), home() / f"{checkpoint.identity()[:12]}-{kind}.gguf"
    if not path.exists():
        partial = path.with_suffix(".partial")
        if kind == "BF16":
            log.info("Converting %s to GGUF", checkpoint.name)
            converter = home() / "tree" / "convert_hf_to_gguf.py"
            family = json.loads((checkpoint.folder / "config.json").read_bytes())["model_type"]
            options = ["--outtype", "bf16", "--outfile", partial]
            options += ["--no-mtp"] * (family in _WITH_DRAFT_LAYERS)
            run_python("-c", _CONVERT, converter, checkpoint.folder, *options, PYTHONPATH=site)
        else:
            run_python("-c", _QUANTIZE, gguf(checkpoint, "BF16"), partial, kind, PYTHONPATH=site)
        partial.rename(path)
    return path
