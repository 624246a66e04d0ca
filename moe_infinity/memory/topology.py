"""Which CPUs share a core, which cores are fast, and which memory is near them."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_ALIKE = 0.9  # of a core's capacity: a chip's favoured cores are only a little faster than the rest


class Core(NamedTuple):
    node: int  # of NUMA
    cpus: tuple[int, ...]  # those of its hardware threads that may be used
    capacity: float


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _listed(text: str) -> set[int]:
    """Such as `0-3,8`."""
    spans = (part.split("-") for part in text.split(",") if part)
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


@functools.cache
def cores_of(cpus: frozenset[int], devices: Path = Path("/sys/devices")) -> Sequence[Core]:
    """Node by node. Where Linux does not say, each CPU is a core like the others."""
    # Intel's efficiency cores have a PMU of their own, and may report the full capacity.
    efficient, cores = _listed(_read(devices / "cpu_atom/cpus")), set()
    for cpu in cpus:
        folder = devices / f"system/cpu/cpu{cpu}"
        siblings = _listed(_read(folder / "topology/thread_siblings_list")) & cpus | {cpu}
        node = min((int(x.name.removeprefix("node")) for x in folder.glob("node[0-9]*")), default=0)
        capacity = int(_read(folder / "cpu_capacity") or 1024) / (1 + (cpu in efficient))
        if cpu == min(siblings):
            cores.add(Core(node, tuple(sorted(siblings)), capacity))
    return sorted(cores)


def cpus_for(threads: int, cores: Sequence[Core]) -> set[int]:
    """One CPU of each core of the fastest kinds that hold so many threads; or all, if none do.

    The kernel chooses among them, so two programs on one machine need not take the same cores.
    """
    if threads > len(cores):
        return {cpu for core in cores for cpu in core.cpus}
    slowest = sorted(core.capacity for core in cores)[-threads]
    return {core.cpus[0] for core in cores if core.capacity >= _ALIKE * slowest}
