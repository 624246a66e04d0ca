"""A real memory limit for one benchmark process: a child of the current cgroup, v1 or v2."""

import contextlib
import os
import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from moe_infinity.errors import MoEError
from moe_infinity.memory.host import cgroups

_THROTTLE = "blkio.throttle.read_bps_device"


@dataclass(frozen=True)
class Cgroup:
    folder: Path
    v1: bool

    def command(self, arguments: list[str]) -> list[str]:
        """`arguments`, run inside the cgroup from the first instruction on."""
        return [
            "sh",
            "-c",
            'echo $$ > "$0" && exec "$@"',
            str(self.folder / "cgroup.procs"),
            *arguments,
        ]

    def limit(self, size: int) -> None:
        """Swap would make the limit mean nothing, so there is none."""
        files = {"memory.max": size, "memory.swap.max": 0}
        if self.v1:
            files = {"memory.limit_in_bytes": size, "memory.memsw.limit_in_bytes": size}
        (main, value), (swap, swap_value) = files.items()
        (self.folder / main).write_text(str(value))
        if (self.folder / swap).exists():
            (self.folder / swap).write_text(str(swap_value))

    def kills(self) -> int:
        """Processes that the kernel has killed here for memory."""
        events = self.folder / ("memory.oom_control" if self.v1 else "memory.events")
        return int(dict(map(str.split, events.read_text().splitlines())).get("oom_kill", 0))


def delegate_memory(parent: Path) -> Path:
    """In v2, a cgroup that limits its children may hold no process itself, so this one moves to a
    leaf. Returns the cgroup to make children in."""
    parent = parent.parent if parent.name == "moe-perf" else parent
    control = parent / "cgroup.subtree_control"
    if "memory" not in control.read_text().split():
        (parent / "moe-perf").mkdir(exist_ok=True)
        (parent / "moe-perf" / "cgroup.procs").write_text(str(os.getpid()))
        control.write_text("+memory")
    return parent


@contextlib.contextmanager
def memory_cgroup(size: int) -> Iterator[Cgroup]:
    with contextlib.ExitStack() as cleanup:
        try:
            parent = next(cgroups("memory"))
            v1 = (parent / "memory.limit_in_bytes").exists()
            folder = (
                parent if v1 else delegate_memory(parent)
            ) / f"moe-perf-{uuid.uuid4().hex[:8]}"
            folder.mkdir()
            cleanup.callback(_remove, folder)
            group = Cgroup(folder, v1)
            group.limit(size)
        except (OSError, StopIteration) as error:
            raise MoEError(
                f"cannot make a memory cgroup ({error}); with cgroup v1 run as root, and with v2 "
                "under `systemd-run --user --scope -p Delegate=yes`"
            ) from None
        yield group


@contextlib.contextmanager
def throttled(files: Iterable[Path], bytes_per_second: int) -> Iterator[None]:
    """Inside, this process and its children read so fast at most from these files' disks."""
    try:
        parent = next(folder for folder in cgroups("blkio") if (folder / _THROTTLE).exists())
        (folder := parent / f"moe-perf-{uuid.uuid4().hex[:8]}").mkdir()
    except (OSError, StopIteration):
        raise MoEError("throttling needs root, and cgroup v1's blkio controller") from None
    try:
        for device in {_whole_disk(path.stat().st_dev) for path in files}:
            (folder / _THROTTLE).write_text(f"{device} {bytes_per_second}")
        (folder / "cgroup.procs").write_text(str(os.getpid()))
        yield
    finally:
        (parent / "cgroup.procs").write_text(str(os.getpid()))
        _remove(folder)


def _whole_disk(device: int) -> str:
    own = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}").resolve()
    return ((own.parent if (own / "partition").exists() else own) / "dev").read_text().strip()


def _remove(folder: Path) -> None:
    for _ in range(50):  # its last process may still be exiting
        with contextlib.suppress(OSError):
            return folder.rmdir()
        time.sleep(0.1)
    return None
