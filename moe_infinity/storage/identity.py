"""Name a checkpoint by its content, so that what is derived from it serves no other."""

import hashlib
import logging
import time
from collections.abc import Callable, Iterable

from moe_infinity.checkpoint.locate import Checkpoint
from moe_infinity.storage.notes import Notes
from moe_infinity.storage.reader import Stamp
from moe_infinity.storage.watch import Watch

log = logging.getLogger(__name__)

PREFIX = "content_"  # a store that lacks it names only a `Checkpoint.fingerprint`
_REST = 9  # times as long as it has worked, while the model is busy


def _name(config: bytes, digests: Iterable[str]) -> str:
    return PREFIX + hashlib.sha256(config + "".join(digests).encode()).hexdigest()


def noted_identity(checkpoint: Checkpoint, notes: Notes) -> str | None:
    """If all its files are as they were when they were read."""
    digests = [notes.digest_of(Stamp.of(file.stat())) or "" for file in checkpoint.files]
    return _name(checkpoint.config_bytes(), digests) if all(digests) else None


def rest(since: float) -> None:
    """Background work leaves a busy model most of the time."""
    time.sleep(min(_REST * (time.monotonic() - since), 2))


class Identity:
    """Of an open checkpoint."""

    def __init__(self, checkpoint: Checkpoint, watch: Watch) -> None:
        self._model, self._config, self._watch = checkpoint.name, checkpoint.config_bytes(), watch

    @property
    def known(self) -> str | None:
        digests = self._watch.digests()
        return _name(self._config, (digest for _, digest in digests)) if digests else None

    def recall(self, notes: Notes) -> None:
        self._watch.recall(notes.digest_of)

    def learn(self, is_busy: Callable[[], bool] = lambda: False) -> str:
        """Read the files whose digests are not known. `is_busy` may raise, to stop that."""
        if self.known is None:
            log.info("Hashing %s, as it is new here or its files' times have changed", self._model)
        while (name := self.known) is None:
            start = time.monotonic()
            self._watch.hash_more()
            if is_busy():
                rest(start)
        return name

    def notes(self) -> Notes:
        return Notes(digests=self._watch.digests() or [])
