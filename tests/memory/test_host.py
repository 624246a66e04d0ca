"""What the host says about its memory and cores."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from moe_infinity.memory.cores import pinned, starting_batch_threads
from moe_infinity.memory.host import cgroup_headroom, cgroup_quotas


@pytest.mark.parametrize(
    ("membership", "mount", "files"),
    [
        ("0::/a/b", "cgroup2 cgroup2 rw", ("memory.max", "memory.current", "", "max")),
        ("0::/a/b", "cgroup2 cgroup2 rw", ("memory.high", "memory.current", "", "max")),
        (
            "4:memory:/a/b\n0::/",
            "cgroup cgroup rw,memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_", 2**63),
        ),
    ],
)
def test_a_parent_cgroup_s_limit_counts_and_its_page_cache_does_not(
    tmp_path, membership, mount, files
):
    limit, usage, prefix, unlimited = files
    (tmp_path / "cgroup").write_text(membership)
    (tmp_path / "mountinfo").write_text(f"30 25 0:26 / {tmp_path}/sys rw shared:9 - {mount}\n")
    for folder, most in ((Path("sys/a"), 1000), (Path("sys/a/b"), unlimited)):
        (tmp_path / folder).mkdir(parents=True)
        stat = f"{prefix}active_file 100\n{prefix}inactive_file 50\n"
        for name, content in {limit: most, usage: 700, "memory.stat": stat}.items():
            (tmp_path / folder / name).write_text(str(content))
    assert min(cgroup_headroom(tmp_path)) == 450


@pytest.mark.parametrize(
    ("membership", "mount", "files"),
    [
        (
            "0::/a/b",
            "cgroup2 cgroup2 rw",
            {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000"},
        ),
        (
            "3:cpu,cpuacct:/a/b\n2:cpuset:/",
            "cgroup cgroup rw,cpu,cpuacct",
            {
                "cpu.cfs_quota_us": -1,
                "cpu.cfs_period_us": 10,
                "a/b/cpu.cfs_quota_us": 20,
                "a/b/cpu.cfs_period_us": 10,
            },
        ),
    ],
)
def test_a_nested_cgroup_s_cpu_quota_counts(tmp_path, membership, mount, files):
    (tmp_path / "cgroup").write_text(membership)
    (tmp_path / "mountinfo").write_text(f"30 25 0:26 / {tmp_path}/sys rw shared:9 - {mount}\n")
    (tmp_path / "sys/a/b").mkdir(parents=True)
    for name, content in files.items():
        (tmp_path / "sys" / name).write_text(str(content))
    assert list(cgroup_quotas(tmp_path)) == [2]


def test_a_rank_keeps_to_its_own_cores_until_it_closes():
    whole, shares = os.sched_getaffinity(0), []
    for index in range(2):
        with pinned(index, 2):
            shares.append(os.sched_getaffinity(0))
    assert shares[0].isdisjoint(shares[1])
    assert len(shares[0]) == len(shares[1]) == len(whole) // 2
    with pinned(0, len(whole) + 1):
        assert os.sched_getaffinity(0) == whole
    with starting_batch_threads(), ThreadPoolExecutor() as pool:
        assert pool.submit(os.sched_getscheduler, 0).result() == os.SCHED_BATCH
    assert os.sched_getscheduler(0) == os.SCHED_OTHER
