"""What the operating system says about memory, and memory that we get from it directly."""

import contextlib
import ctypes
import mmap
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

MIB = 1 << 20
_HUGE_PAGE = 2 * MIB
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if psutil.LINUX else 0)


def mib(size: float) -> str:
    return f"{size / MIB:.0f} MiB" if size >= 10 * MIB else f"{size / MIB:.2f} MiB"


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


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


class Arena:
    """Page-aligned bytes that take memory only once they are written, and can give it back."""

    def __init__(self, size: int, *, huge_pages: bool = True) -> None:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE
        self._map = mmap.mmap(-1, size + _HUGE_PAGE, flags=flags)
        whole = torch.frombuffer(self._map, dtype=torch.uint8)
        self._start = -whole.data_ptr() % _HUGE_PAGE
        self.bytes = whole[self._start : self._start + size]
        with contextlib.suppress(AttributeError, OSError):  # a system without huge pages
            self._map.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)

    def release(self, begin: int = 0, end: int | None = None) -> None:
        """Give back the whole pages of a range. They read as zeros afterwards."""
        begin = round_up(self._start + begin, mmap.PAGESIZE)
        end = len(self._map) if end is None else self._start + end - end % mmap.PAGESIZE
        if begin < end:
            self._map.madvise(mmap.MADV_DONTNEED, begin, end - begin)
