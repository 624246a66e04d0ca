"""What the operating system says about memory, and about limits on this process."""

import contextlib
import ctypes
import mmap
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

OWN_PROCESS = Path("/proc/self")


def resident_bytes() -> int:
    """This process's resident memory, after the allocator has returned what it can."""
    trim_heap()
    return psutil.Process().memory_info().rss


def trim_heap() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc only
        trim(0)


def drop_library_code() -> None:
    """Unmap torch's code, most of which only its import has run. What is needed comes back from the
    page cache."""
    with contextlib.suppress(OSError):
        maps = (OWN_PROCESS / "smaps").read_text(errors="replace")
        unchanged = r"^(\w+)-(\w+) r-xp .*/libtorch\w*\.so\n(?:[A-Z].*\n)*?Anonymous: +0 kB"
        for start, end in re.findall(unchanged, maps, re.MULTILINE):
            address, size = ctypes.c_void_p(int(start, 16)), int(end, 16) - int(start, 16)
            ctypes.CDLL(None).madvise(address, ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def available_bytes() -> int:
    """What this process could still take, from the machine and from every cgroup above it."""
    return min([psutil.virtual_memory().available, *cgroup_headroom()])


def cgroup_headroom(proc: Path = OWN_PROCESS) -> Iterator[int]:
    """Each limit less what is in use. The page cache does not count: the kernel gives it back."""
    files = [
        ("memory.max", "memory.current", ""),
        ("memory.high", "memory.current", ""),
        ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    ]
    for folder in cgroups("memory", proc):
        for limit_file, usage_file, prefix in files:
            with contextlib.suppress(OSError, ValueError):  # the other version's file, or "max"
                limit, usage = (int((folder / f).read_text()) for f in (limit_file, usage_file))
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                cached = sum(int(stat[prefix + kind]) for kind in ("active_file", "inactive_file"))
                yield max(0, limit - usage + cached)


def cgroup_quotas(proc: Path = OWN_PROCESS) -> Iterator[int]:
    """Each limit on CPU time, in cores, rounded up."""
    for folder in cgroups("cpu", proc):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # the other version's file, or "max"
                quota, period = map(int, " ".join((folder / x).read_text() for x in names).split())
                if quota > 0:
                    yield -(-quota // period)


def cgroups(controller: str, proc: Path = OWN_PROCESS) -> Iterator[Path]:
    """The folders of this process's cgroup and its ancestors, innermost first, v1 or v2."""
    if not (proc / "cgroup").exists():
        return
    groups = dict(line.split(":", 2)[1:] for line in (proc / "cgroup").read_text().splitlines())
    v1 = next((path for names, path in groups.items() if controller in names.split(",")), None)
    for line in (proc / "mountinfo").read_text().splitlines():
        fields = line.split()
        root, mount, kind, options = fields[3], Path(fields[4]), fields[-3], fields[-1].split(",")
        if (kind == "cgroup" and controller in options) if v1 else kind == "cgroup2":
            own = Path(v1 or groups.get("", "/"))
            inside = own.relative_to(root) if own.is_relative_to(root) else Path()
            yield from (mount / folder for folder in (inside, *inside.parents))
            return
