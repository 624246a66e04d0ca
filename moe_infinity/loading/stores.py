"""What a model keeps on disk: its store, built before loading or while it answers, and prefixes."""

import importlib.metadata
import logging
import threading
from collections.abc import Callable
from pathlib import Path

import torch

from moe_infinity.checkpoint.locate import Checkpoint
from moe_infinity.config import Config, default_stores
from moe_infinity.distributed.ranks import Ranks
from moe_infinity.errors import MoEError, StoppedError
from moe_infinity.loading.plan import Plan
from moe_infinity.state.layout import StateLayout
from moe_infinity.state.prefix_files import FOLDER, PrefixFiles
from moe_infinity.storage.access import PRIVATE
from moe_infinity.storage.build import Build, worker_bytes
from moe_infinity.storage.notes import add_notes, read_proofs
from moe_infinity.storage.source import CheckpointSource
from moe_infinity.storage.store import Store
from moe_infinity.storage.store_folder import store_path

log = logging.getLogger(__name__)

_MOST_WAIT = 0.5  # seconds that a server's start gives to hashing


def store_paths(checkpoint: Checkpoint, config: Config, ranks: Ranks) -> list[Path]:
    share = f"-rank{ranks.index}of{ranks.size}" if ranks.size > 1 else ""
    variant = (config.quantize or "lossless") + share
    return [store_path(x, checkpoint, variant) for x in config.offload_paths or [default_stores()]]


def store_build(paths: list[Path], plan: Plan, origin: CheckpointSource) -> Build:
    units = plan.inventory.units
    room = max(0, plan.limit - plan.runtime) // worker_bytes(units)
    return Build(paths, units, origin, workers=max(1, min(torch.get_num_threads(), room)))


def prefix_files(
    origin: CheckpointSource,
    config: Config,
    plan: Plan,
    layout: StateLayout,
    kernels: str,
    is_busy: Callable[[], bool] | None,
) -> PrefixFiles | None:
    """With `is_busy`, a checkpoint that has to be hashed first is hashed beside the model."""
    if config.prefix_cache_path is None:
        return None
    releases = [importlib.metadata.version(x) for x in ("moe-infinity-triton", "transformers")]
    arithmetic = config.quantize, config.dtype, plan.shapes.dtype, kernels, releases
    files = PrefixFiles(config.prefix_cache_path, config.prefix_cache_size, layout)
    notes = config.prefix_cache_path / FOLDER / "digests.json"
    origin.identity.recall(read_proofs([notes]))

    def identify() -> None:
        try:
            identity = origin.identity.learn(is_busy or (lambda: False))
        except StoppedError:
            pass
        except MoEError as error:
            log.warning("warning: no prefixes are kept on disk, as %s", error)
        else:
            add_notes(notes, origin.identity.notes(), PRIVATE)
            files.belong_to(repr((identity, arithmetic)))

    if is_busy is None or origin.identity.known:
        identify()
    else:
        thread = threading.Thread(target=identify, name="moe-hash", daemon=True)
        thread.start()
        thread.join(_MOST_WAIT)
    return files


class LateStore:
    """Builds on a thread, and hands the store over once it is whole."""

    def __init__(self, build: Build) -> None:
        self._build = build
        self._store: Store | None = None
        self._thread: threading.Thread | None = None

    def start(self, use: Callable[[Store], None], is_busy: Callable[[], bool]) -> None:
        self._build.is_busy = is_busy
        self._thread = threading.Thread(
            target=self._run, args=(use,), name="moe-store", daemon=True
        )
        self._thread.start()

    def _run(self, use: Callable[[Store], None]) -> None:
        try:
            self._store = Store(self._build)
        except StoppedError:
            log.info("The store's build will go on at the next start")
        except MoEError as error:
            log.warning("warning: reading the checkpoint in place, as %s", error)
        else:
            log.info("The store is built, and experts come from it now")
            use(self._store)

    def close(self) -> None:
        self._build.is_stopped = True
        if self._thread is not None:
            self._thread.join()
        if self._store is not None:
            self._store.close()
