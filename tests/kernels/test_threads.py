"""The C core's own threads."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch

from matrices import place, random_matrix
from moe_infinity.kernels import native
from moe_infinity.kernels.encodings import Encoding
from moe_infinity.loading.model import computing
from moe_infinity.memory.cores import pinned


def test_callers_may_share_the_pool_and_it_sleeps_when_idle():
    weights, x = place(random_matrix(Encoding.BF16, 1024, 256)), torch.randn(2, 256)
    kernels = native.NativeKernels()

    def multiply(threads):
        with computing(threads, None), native.own_threads(True):
            assert torch.get_num_threads() == 1
            return [kernels.linear(x, weights) for _ in range(100)]

    before, expected = torch.get_num_threads(), multiply(1)[0]
    with ThreadPoolExecutor(2) as pool:
        results = [y for each in pool.map(multiply, [before] * 4) for y in each]
    assert all(torch.equal(y, expected) for y in [*results, *multiply(32), *multiply(3)])
    assert torch.get_num_threads() == before
    time.sleep(0.5)
    busy = time.process_time()
    time.sleep(0.5)
    assert time.process_time() - busy < 0.05


def test_workers_follow_their_caller_to_its_cpus():
    weights, x = place(random_matrix(Encoding.BF16, 1024, 256)), torch.randn(2, 256)

    def threads_kept_to(cpus):
        with computing(2, None), native.own_threads(True):
            native.NativeKernels().linear(x, weights)
            for _ in range(20):  # a worker that is late sees the next phase
                time.sleep(0.005)
                native.NativeKernels().linear(x, weights)
        return sum(os.sched_getaffinity(x.id) == cpus for x in psutil.Process().threads())

    threads_kept_to(None)
    with pinned(0, 2):
        half = os.sched_getaffinity(0)
        assert threads_kept_to(half) == 2
    assert threads_kept_to(half) == 0
