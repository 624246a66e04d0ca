"""What the operating system says about memory."""

import contextlib
import ctypes
from collections.abc import Iterator
from pathlib import Path

import psutil


def resident_bytes() -> int:
    """This process's resident memory, after the allocator has returned what it can."""
    trim_heap()
    return psutil.Process().memory_info().rss


def trim_heap() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc only
        trim(0)


def available_bytes() -> int:
    """What this process could still take, from the machine and from every cgroup above it."""
    return min([psutil.virtual_memory().available, *cgroup_headroom()])


def memory_cgroups(proc: Path = Path("/proc/self")) -> Iterator[Path]:
    """The folders of this process's memory cgroup and its ancestors, innermost first, v1 or v2."""
    if not (proc / "cgroup").exists():
        return
    groups = dict(line.split(":", 2)[1:] for line in (proc / "cgroup").read_text().splitlines())
    v1 = next((path for names, path in groups.items() if "memory" in names.split(",")), None)
    for line in (proc / "mountinfo").read_text().splitlines():
        fields = line.split()
        root, mount, kind, options = fields[3], Path(fields[4]), fields[-3], fields[-1].split(",")
        if (kind == "cgroup" and "memory" in options) if v1 else kind == "cgroup2":
            own = Path(v1 or groups[""])
            inside = own.relative_to(root) if own.is_relative_to(root) else Path()
            yield from (mount / folder for folder in (inside, *inside.parents))
            return


def cgroup_headroom(proc: Path = Path("/proc/self")) -> Iterator[int]:
    """Each limit less what is in use. The page cache does not count: the kernel gives it back."""
    files = [
        ("memory.max", "memory.current", ""),
        ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    ]
    for folder in memory_cgroups(proc):
        for limit_file, usage_file, prefix in files:
            with contextlib.suppress(OSError, ValueError):  # the other version's file, or "max"
                limit, usage = (int((folder / f).read_text()) for f in (limit_file, usage_file))
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                cached = sum(int(stat[prefix + kind]) for kind in ("active_file", "inactive_file"))
                yield max(0, limit - usage + cached)
