"""Measure this machine's disk and memory, the two things that bound a token's time."""

import contextlib
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from moe_infinity.memory.arena import Arena
from moe_infinity.memory.units import MIB
from moe_infinity.storage.reader import ALIGNMENT, FileReader

_READERS = 4


def disk_bandwidth(path: Path, read_size: int = 2 * MIB, seconds: float = 1) -> float:
    """Bytes/s of scattered direct reads from a file, made as the cache makes them."""
    blocks = path.stat().st_size // ALIGNMENT
    size = max(1, min(read_size // ALIGNMENT, blocks))

    def read(seed: int) -> int:
        buffer, places, total = Arena(size * ALIGNMENT).bytes.numpy().data, random.Random(seed), 0
        while time.perf_counter() < start + seconds:
            offset = places.randint(0, max(0, blocks - size)) * ALIGNMENT
            reader.read(path, offset, buffer, len(buffer) if blocks else 1)
            total += len(buffer)
        return total

    with contextlib.closing(FileReader([path])) as reader, ThreadPoolExecutor(_READERS) as pool:
        start = time.perf_counter()
        return sum(pool.map(read, range(_READERS))) / (time.perf_counter() - start)


def memory_bandwidth(size: int = 512 * MIB) -> float:
    """Bytes/s at which torch's threads read memory that no processor cache holds."""
    values, times = Arena(size).bytes.view(torch.float32).fill_(1), []
    for _ in range(8):
        start = time.perf_counter()
        values.sum()
        times.append(time.perf_counter() - start)
    return size / min(times)
