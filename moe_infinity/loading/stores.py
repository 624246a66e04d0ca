"""A model's store: where it is, and its build, before loading or while the model answers."""

import logging
import threading
from collections.abc import Callable
from pathlib import Path

from moe_infinity.checkpoint.locate import Checkpoint
from moe_infinity.config import Config, default_stores
from moe_infinity.distributed.ranks import Ranks
from moe_infinity.errors import MoEError, StoppedError
from moe_infinity.storage.build import Build
from moe_infinity.storage.store import Store
from moe_infinity.storage.store_folder import store_path

log = logging.getLogger(__name__)


def store_paths(checkpoint: Checkpoint, config: Config, ranks: Ranks) -> list[Path]:
    share = f"-rank{ranks.index}of{ranks.size}" if ranks.size > 1 else ""
    variant = (config.quantize or "lossless") + share
    return [store_path(x, checkpoint, variant) for x in config.offload_paths or [default_stores()]]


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
