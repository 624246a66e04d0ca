"""Find a tritonserver, and the environment in which its Python backend runs this package."""

import importlib.metadata
import importlib.util
import os
import platform
import shutil
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path

from moe_client.terminal import to_install
from moe_infinity.errors import ConfigError

_USE_A_CONTAINER = "use the container instead (docs/deployment.md)"


@dataclass(frozen=True)
class Installation:
    command: list[str]
    environment: dict[str, str]
    embedded: bool  # the old release from the nvidia-pytriton wheel
    has_preload: bool  # preload.c; an install with no compiler lacks it


def find_triton(scratch: Path) -> Installation:
    """One on PATH if there is one. The embedded one gets its backend folder made in `scratch`."""
    # The backend's stub ignores PYTHONPATH: it takes the environment of the first python3 on PATH.
    environment = os.environ | {"PATH": _first(Path(sys.executable).parent, "PATH")}
    if (preload := importlib.util.find_spec("moe_server._preload")) and preload.origin:
        (scratch / "preload.so").symlink_to(preload.origin)  # LD_PRELOAD cannot hold a space
        environment["LD_PRELOAD"] = _first(scratch / "preload.so", "LD_PRELOAD")
    if found := shutil.which("tritonserver"):
        return Installation([found], environment, embedded=False, has_preload=bool(preload))
    root = embedded_root()
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    stub = root / "python_backend_stubs" / version / "triton_python_backend_stub"
    libdir = Path(sysconfig.get_config_var("LIBDIR"))
    _check_compatible(stub, libdir / f"libpython{version}.so.1.0")

    backend = scratch / "backends" / "python"
    backend.mkdir(parents=True)
    for name in ("libtriton_python.so", "triton_python_backend_utils.py"):
        (backend / name).symlink_to(root / "backends" / "python" / name)
    (backend / stub.name).symlink_to(stub)
    environment["LD_LIBRARY_PATH"] = _first(
        f"{libdir}{os.pathsep}{bundled_libraries()}", "LD_LIBRARY_PATH"
    )
    command = [str(root / "bin" / "tritonserver"), f"--backend-directory={backend.parent}"]
    return Installation(command, environment, embedded=True, has_preload=bool(preload))


def require_triton() -> None:
    """Raise now what `find_triton` would raise after a download."""
    with tempfile.TemporaryDirectory() as scratch:
        find_triton(Path(scratch))


def embedded_root() -> Path:
    spec = importlib.util.find_spec("pytriton")
    if spec is None or spec.origin is None:
        raise ConfigError(
            f"no tritonserver found: on Linux {to_install('server')}, or {_USE_A_CONTAINER}"
        )
    return Path(spec.origin).parent / "tritonserver"


def bundled_libraries() -> Path:
    return embedded_root().parents[1] / "nvidia_pytriton.libs"


def _first(entry: object, variable: str) -> str:
    return os.pathsep.join(filter(None, [str(entry), os.environ.get(variable)]))


def _check_compatible(stub: Path, libpython: Path) -> None:
    numpy, (libc, release) = importlib.metadata.version("numpy"), platform.libc_ver()
    if not numpy.startswith("1."):
        raise ConfigError(
            f"the embedded Triton 2.51 returns empty tensors with NumPy {numpy}: "
            "run `pip install 'numpy<2'`"
        )
    if libc != "glibc" or tuple(map(int, release.split(".")[:2])) < (2, 35):
        raise ConfigError(f"the embedded Triton needs Linux with glibc 2.35; {_USE_A_CONTAINER}")
    if not stub.exists():
        raise ConfigError(f"the embedded Triton has no backend for this Python; {_USE_A_CONTAINER}")
    if not libpython.exists():
        raise ConfigError(
            f"the embedded Triton needs {libpython.name}, which this Python build lacks: "
            f"install its shared library, or {_USE_A_CONTAINER}"
        )
