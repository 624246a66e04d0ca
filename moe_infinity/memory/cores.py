"""How many cores there are, and which threads get them."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil

from moe_infinity.memory.host import cgroup_quotas


def available_cores() -> int:
    """Physical cores that this process may run on, within every CPU quota above it."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    return min([cores, *cgroup_quotas()])


def _place(cpu: int) -> list[int]:
    """Sorts a socket's CPUs together, and a core's."""
    folder = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
    return [int((folder / name).read_text()) for name in ("physical_package_id", "core_id")]


@contextlib.contextmanager
def pinned(share: int, shares: int) -> Iterator[None]:
    """Keep this thread, and those that it starts, to one of so many equal shares of its CPUs."""
    thread, before = threading.get_native_id(), list[int]()
    with contextlib.suppress(AttributeError, OSError):  # not Linux, or too few CPUs
        before = sorted(os.sched_getaffinity(thread), key=_place)
        each = len(before) // shares
        os.sched_setaffinity(thread, before[share * each :][:each])
    try:
        yield
    finally:
        with contextlib.suppress(AttributeError, OSError):
            os.sched_setaffinity(thread, before)


@contextlib.contextmanager
def starting_batch_threads() -> Iterator[None]:
    """Threads that are started inside this do not preempt another when they wake."""
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(AttributeError, OSError):  # not Linux, or not allowed
            before = os.sched_getscheduler(0), os.sched_getparam(0)
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            undo.callback(os.sched_setscheduler, 0, *before)
        yield
