"""Find NVIDIA's perf_analyzer, or install it where it disturbs nothing."""

import logging
import os
import shutil
import subprocess
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

from moe_infinity.config import cache_folder
from moe_infinity.errors import MoEError
from moe_perf.llama_build import run_python
from moe_server.installation import bundled_libraries

log = logging.getLogger(__name__)

# Later releases need glibc 2.38, and on an older system pip silently takes an empty package.
_PACKAGE = "tritonclient==2.51.0"
_LIBRARIES = {"libb64.so.0d": "libb64-*", "libcudart.so.12": "libcudart-*"}


@dataclass(frozen=True)
class Analyzer:
    path: Path
    environment: dict[str, str]

    def works(self) -> bool:
        done = subprocess.run([self.path, "--version"], env=self.environment, capture_output=True)
        return b"Perf Analyzer" in done.stdout + done.stderr


def find_analyzer() -> Analyzer:
    if (found := shutil.which("perf_analyzer")) and (
        on_path := Analyzer(Path(found), dict(os.environ))
    ).works():
        return on_path
    home = cache_folder() / "perf-analyzer-2.51"
    if not home.exists():
        _install(home)
    libraries = os.pathsep.join(filter(None, [str(home), os.environ.get("LD_LIBRARY_PATH")]))
    analyzer = Analyzer(home / "perf_analyzer", os.environ | {"LD_LIBRARY_PATH": libraries})
    if not analyzer.works():
        raise MoEError(f"{analyzer.path} does not start; `ldd` on it will name the missing library")
    return analyzer


def _install(home: Path) -> None:
    log.info("Installing perf_analyzer in %s", home)
    home.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=home.parent) as scratch:
        work = Path(scratch) / "work"
        work.mkdir()
        run_python("-m", "pip", "download", "--no-deps", _PACKAGE, "-d", scratch)
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            found = [
                entry for entry in wheel.infolist() if entry.filename.endswith("/perf_analyzer")
            ]
            if not found:
                raise MoEError(
                    f"{_PACKAGE} has no perf_analyzer for this platform; put one on PATH"
                )
            (work / "perf_analyzer").write_bytes(wheel.read(max(found, key=lambda e: e.file_size)))
        (work / "perf_analyzer").chmod(0o755)
        for name, pattern in _LIBRARIES.items():  # the server's wheel has both, under longer names
            shutil.copy(next(bundled_libraries().glob(pattern)), work / name)
        work.rename(home)
