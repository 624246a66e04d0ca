"""The processes that share one model, over torch.distributed. One alone does nothing here."""

import contextlib
import os
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from moe_infinity.errors import ConfigError, StoppedError, StorageError
from moe_infinity.memory.cores import available_cores, pinned, starting_batch_threads

STEP_TIMEOUT = timedelta(seconds=120)  # for a rank to reach the same point of a step
# Between steps a rank may wait for ever. A peer that dies closes its socket, which ends any wait.
_IDLE_TIMEOUT = timedelta(days=3650)
_MOST_GATHERED = 1 << 16  # values; gathering takes half the round trips of a reduction

T = TypeVar("T")


class RankError(StoppedError):
    """A rank has failed. The others cannot go on without it."""


class Ranks:
    def __init__(self, size: int = 1, *, on_gpus: bool = False) -> None:
        """Joins the process group that torchrun describes, unless the program already has.
        `on_gpus`, no step can run before `connect_gpus`."""
        self.size, self.index, self.on_this_host = size, 0, 1
        self.seconds = 0.0  # spent in collectives, waiting included
        self.cores = available_cores()  # this rank's
        self._groups: list[Any] = []  # for steps, and for what is said between them
        self._pinning = contextlib.ExitStack()
        if size == 1:
            return
        if not dist.is_initialized():
            if "RANK" not in os.environ:
                raise ConfigError(
                    f"tensor_parallel_size is {size}: start the program with "
                    f"`torchrun --nproc-per-node {size}`, or use moe-serve"
                )
            dist.init_process_group("gloo", timeout=STEP_TIMEOUT)
        if dist.get_world_size() != size:
            raise ConfigError(
                f"tensor_parallel_size is {size}, but {dist.get_world_size()} ranks run"
            )
        self.index = dist.get_rank()
        self.on_this_host = int(os.environ.get("LOCAL_WORLD_SIZE", size))
        self.cores = max(1, self.cores // self.on_this_host)
        if not on_gpus:
            self._pinning.enter_context(pinned(self.index % self.on_this_host, self.on_this_host))
        # gloo's threads spin on a lock, so they must not take the core from the one that holds it.
        with starting_batch_threads():
            timeouts = [_IDLE_TIMEOUT] if on_gpus else [STEP_TIMEOUT, _IDLE_TIMEOUT]
            self._groups = [dist.new_group(backend="gloo", timeout=each) for each in timeouts]

    def connect_gpus(self) -> None:
        """Once every rank knows that every other has one."""
        if self.size > 1:
            self._groups.insert(0, dist.new_group(backend="nccl", timeout=STEP_TIMEOUT))

    def share_random_state(self, device: torch.device) -> None:
        """So that all ranks draw the same tokens."""
        if self.size > 1 and device.type == "cuda":
            torch.cuda.set_rng_state(self.from_first(torch.cuda.get_rng_state(device)), device)
        elif self.size > 1:
            torch.set_rng_state(self.from_first(torch.get_rng_state()))

    def share(self, count: int) -> range:
        """This rank's part of so many things."""
        return range(count * self.index // self.size, count * (self.index + 1) // self.size)

    def add_up(self, partial: Tensor) -> Tensor:
        """In place. Every rank gets the same bits."""
        if self.size > 1:
            start = time.perf_counter()
            with self._talking():
                if partial.is_cpu and self.size * partial.numel() <= _MOST_GATHERED:
                    parts = partial.new_empty(self.size * partial.numel())
                    dist.all_gather_single(parts, partial.flatten(), self._groups[0])
                    torch.sum(parts.view(self.size, *partial.shape), 0, out=partial)
                else:
                    self._groups[0].allreduce([partial]).wait()
            self.seconds += time.perf_counter() - start
        return partial

    def least(self, value: int) -> int:
        smallest = torch.tensor([value])
        if self.size > 1:
            with self._talking():
                dist.all_reduce(smallest, dist.ReduceOp.MIN, self._groups[-1])
        return int(smallest)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            with self._talking():
                dist.all_gather_object(values, value, self._groups[-1])
        return values

    def from_first(self, value: T) -> T:
        """Rank 0's value, on every rank."""
        box = [value]
        if self.size > 1:
            with self._talking():
                dist.broadcast_object_list(box, src=0, group=self._groups[-1])
        return box[0]

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        if not self._groups:
            raise RankError("a rank has failed or closed; start all of them again")
        try:
            yield
        except RuntimeError as error:
            self.close()
            raise RankError(f"another rank has died or does not answer: {error!s:.200}") from None

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """A fault of this rank's own leaves the others waiting, so it ends the group at once."""
        try:
            yield
        except (StorageError, MemoryError):
            self.close()
            raise

    def close(self) -> None:
        self._pinning.close()
        while self._groups:
            with contextlib.suppress(RuntimeError, ValueError, AssertionError):  # already gone
                dist.destroy_process_group(self._groups.pop())
