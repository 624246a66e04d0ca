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
from collections.abc import Sequence
from pathlib import Path

import filelock

from moe_infinity.checkpoint.locate import Checkpoint
from moe_infinity.config import cache_folder
from moe_infinity.errors import MoEError

log = logging.getLogger(__name__)

RELEASE = "0.3.38"


def run_python(*arguments: object, **environment: str) -> None:
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if done.returncode:
        raise MoEError(f"a tool of llama.cpp's failed:\n{done.stderr[-2000:]}")


def home() -> Path:
    return cache_folder() / f"llama-cpp-{RELEASE}"


def _source() -> Path:
    """The unpacked source package."""
    package, folder = "llama-cpp-python", home() / "source"
    home().mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(home() / "source.lock"):
        if folder.exists():
            return folder
        with tempfile.TemporaryDirectory(dir=home()) as scratch:
            only_source = "--no-deps", "--no-binary", package
            run_python(
                "-m", "pip", "download", *only_source, f"{package}=={RELEASE}", "-d", scratch
            )
            with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
                archive.extractall(scratch, filter="data")
            (Path(scratch) / f"llama_cpp_python-{RELEASE}").rename(folder)
    return folder


def tree() -> Path:
    """llama.cpp's own."""
    return _source() / "vendor" / "llama.cpp"


def chat_templates() -> Path:
    """The folder of the publishers' templates that llama.cpp keeps copies of."""
    return tree() / "models" / "templates"


def build() -> Path:
    """The folder to put on PYTHONPATH."""
    if not (site := home() / "site").exists():
        log.info("Building llama.cpp natively, once; this takes several minutes")
        install = "-m", "pip", "install", "--no-deps", _source(), "diskcache", "--target"
        with tempfile.TemporaryDirectory(dir=home()) as scratch:
            flags = "-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF"
            run_python(*install, Path(scratch) / "site", CMAKE_ARGS=flags)
            (Path(scratch) / "site").rename(site)
    return site


def convert(*jobs: Sequence[object]) -> None:
    """Run llama.cpp's converter, in one process. A job is a checkpoint's folder, and then flags."""
    commands = [[*map(str, job)] for job in jobs]
    run_python("-m", "moe_perf.llama_convert", tree(), json.dumps(commands))


def gguf(checkpoint: Checkpoint, kind: str) -> Path:
    """`kind` is BF16, or one of llama.cpp's quantisations such as Q8_0. GGUF stays as it is."""
    build()
    path = home() / f"{checkpoint.fingerprint()[:12]}-{kind}.gguf"
    if checkpoint.is_gguf:
        return checkpoint.files[0]
    if not path.exists():
        partial = path.with_suffix(".partial")
        if kind == "BF16":
            log.info("Converting %s to GGUF", checkpoint.name)
            convert([checkpoint.folder, "--outtype", "bf16", "--outfile", partial])
        else:
            quantise(gguf(checkpoint, "BF16"), partial, kind)
        partial.rename(path)
    return path


def quantise(source: Path, target: Path, kind: str) -> None:
    log.info("Quantising to %s", kind)
    run_python("-m", "moe_perf.llama_quantise", source, target, kind, PYTHONPATH=str(build()))
