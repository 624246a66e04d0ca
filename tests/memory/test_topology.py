"""The choice of CPUs and of memory, on made-up machines."""

import os
from pathlib import Path

import pytest

from moe_infinity.memory import arena, cores
from moe_infinity.memory.topology import Core, cores_of, cpus_for

# Each CPU's siblings, node and capacity; and the list of Intel's efficiency cores.
MACHINES = {
    "desktop": ([(f"{n % 8},{n % 8 + 8}", 0, 1024) for n in range(16)], None),
    "intel hybrid": (
        [(f"{n // 2 * 2}-{n // 2 * 2 + 1}" if n < 8 else str(n), 0, 1024) for n in range(12)],
        "8-11",
    ),
    "three kinds": ([(str(n), 0, x) for n, x in enumerate([400, 400, 800, 800, 1000, 1024])], None),
    "two sockets": ([(f"{n % 4},{n % 4 + 4}", n % 2, 1024) for n in range(8)], None),
}


def machine(folder, name, allowed=None):
    cpus, efficient = MACHINES[name]
    files = {"cpu_atom/cpus": efficient} if efficient else {}
    for number, (siblings, node, capacity) in enumerate(cpus):
        own = {
            "topology/thread_siblings_list": siblings,
            "cpu_capacity": capacity,
            f"node{node}": 0,
        }
        files |= {f"system/cpu/cpu{number}/{name}": text for name, text in own.items()}
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(f"{text}\n")
    return cores_of(frozenset(allowed or range(len(cpus))), folder)


@pytest.mark.parametrize(
    ("name", "allowed", "count", "threads", "expected"),
    [
        ("desktop", None, 8, 8, range(8)),
        ("desktop", None, 8, 3, range(8)),
        ("desktop", None, 8, 9, range(16)),
        ("desktop", [0, 1, 8, 9], 2, 2, [0, 1]),
        ("desktop", [2, 10, 11], 2, 2, [2, 11]),
        ("intel hybrid", None, 8, 4, [0, 2, 4, 6]),
        ("intel hybrid", None, 8, 5, [0, 2, 4, 6, 8, 9, 10, 11]),
        ("intel hybrid", [6, 7, 8, 9], 3, 1, [6]),
        ("three kinds", None, 6, 1, [4, 5]),
        ("three kinds", None, 6, 3, [2, 3, 4, 5]),
        ("two sockets", None, 4, 2, range(4)),
    ],
)
def test_threads_get_a_core_each_and_fast_ones_first(
    tmp_path, monkeypatch, name, allowed, count, threads, expected
):
    found = machine(tmp_path, name, allowed)
    monkeypatch.setattr(cores, "own_cores", lambda: found)
    monkeypatch.setattr(cores, "cgroup_quotas", list)
    assert cores.available_cores() == count
    assert cpus_for(threads, found) == set(expected)


def test_a_node_s_cores_lie_together_and_a_silent_system_has_plain_ones(tmp_path):
    found = [(core.node, core.cpus) for core in machine(tmp_path, "two sockets")]
    assert found == [(0, (0, 4)), (0, (2, 6)), (1, (1, 5)), (1, (3, 7))]
    assert cpus_for(1, cores_of(frozenset([3, 5]), tmp_path / "absent")) == {3, 5}


def test_a_step_keeps_to_the_best_cores_and_then_lets_go(monkeypatch):
    before = os.sched_getaffinity(0)
    made_up = [Core(0, (cpu,), 1024 if cpu == max(before) else 400) for cpu in before]
    monkeypatch.setattr(cores, "own_cores", lambda: made_up)
    with cores.on_best_cores(1):
        assert os.sched_getaffinity(0) == {max(before)}
    assert os.sched_getaffinity(0) == before


@pytest.mark.parametrize(("allowed", "is_spread"), [(None, True), ([0, 2, 4], False)])
def test_memory_is_spread_over_the_nodes_that_compute(tmp_path, monkeypatch, allowed, is_spread):
    """The kernel passes over a node that it does not have."""
    monkeypatch.setattr(arena, "own_cores", lambda: machine(tmp_path, "two sockets", allowed))
    memory = arena.Arena(1 << 20)
    lines = (line.split() for line in Path("/proc/self/numa_maps").read_text().splitlines())
    *_, policy = (x[1] for x in lines if int(x[0], 16) <= memory.bytes.data_ptr())
    assert policy.startswith("interleave") == is_spread
