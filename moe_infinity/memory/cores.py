"""How many cores there are, and which threads get them."""

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence

import psutil

from moe_infinity.memory.host import cgroup_quotas
from moe_infinity.memory.topology import Core, cores_of, cpus_for


def own_cores() -> Sequence[Core]:
    """That this thread may run on."""
    if hasattr(os, "sched_getaffinity"):
        return cores_of(frozenset(os.sched_getaffinity(0)))
    return cores_of(frozenset(range(psutil.cpu_count(logical=False) or 1)))


def available_cores() -> int:
    """Physical cores that this process may run on, within every CPU quota above it."""
    return min([len(own_cores()), *cgroup_quotas()])


def _move(thread: int, cpus: set[int]) -> None:
    with contextlib.suppress(OSError):  # it has ended, or they have been taken away
        os.sched_setaffinity(thread, cpus)


@contextlib.contextmanager
def _keeping_to(cpus: set[int]) -> Iterator[None]:
    """This thread, and those that it starts."""
    thread = threading.get_native_id()
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(AttributeError):  # not Linux
            if cpus != (before := os.sched_getaffinity(thread)):
                _move(thread, cpus)
                undo.callback(_move, thread, before)
        yield


def on_best_cores(threads: int) -> contextlib.AbstractContextManager[None]:
    """The C core's workers follow this thread there."""
    return _keeping_to(cpus_for(threads, own_cores()))


def pinned(share: int, shares: int) -> contextlib.AbstractContextManager[None]:
    """To one of so many equal shares of the CPUs, in which a node's stay together, and a core's."""
    cpus = [cpu for core in own_cores() for cpu in core.cpus]
    each = len(cpus) // shares
    return _keeping_to(set(cpus[share * each :][:each]))


@contextlib.contextmanager
def starting_batch_threads() -> Iterator[None]:
    """Threads that are started inside this do not preempt another when they wake."""
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(AttributeError, OSError):  # not Linux, or not allowed
            before = os.sched_getscheduler(0), os.sched_getparam(0)
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            undo.callback(os.sched_setscheduler, 0, *before)
        yield
