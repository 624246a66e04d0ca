"""The folder that a command writes its results to. It may hold the user's own files too."""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

from moe_infinity.errors import ConfigError, StorageError

CHECKSUMS = "moe-perf.sha256"  # of all that was ever written here, as `sha256sum` prints them


class Results:
    """A file is replaced only if its checksum shows that we wrote it, and nobody has edited it.

    `names` are checked at once, so that a refusal comes before an hour of measuring.
    """

    def __init__(self, folder: Path, names: Iterable[str]) -> None:
        self._folder = folder.expanduser()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            for name in names:
                self._check(name)
        except OSError as error:
            raise StorageError(f"cannot write to {self._folder}: {error.strerror}") from None

    def write(self, name: str, data: bytes) -> Path:
        path = self._folder / name
        try:
            self._check(name)
            with (self._folder / CHECKSUMS).open("ab") as checksums:
                checksums.write(_line(name, data))
            with tempfile.TemporaryDirectory(dir=self._folder) as aside:
                Path(aside, name).write_bytes(data)
                Path(aside, name).replace(path)
        except OSError as error:
            raise StorageError(f"cannot write {path}: {error.strerror}") from None
        print(f"Wrote {path}")
        return path

    def write_json(self, name: str, content: object) -> Path:
        return self.write(name, json.dumps(content, indent=1).encode() + b"\n")

    def _check(self, name: str) -> None:
        written = _content(self._folder / CHECKSUMS) or b""
        if not re.fullmatch(rb"(?:[0-9a-f]{64}  .+\n)*", written):
            raise _foreign(self._folder / CHECKSUMS)
        data = _content(self._folder / name)
        if data is not None and _line(name, data) not in written:
            raise _foreign(self._folder / name)


def _content(path: Path) -> bytes | None:
    if not os.path.lexists(path):
        return None
    if path.is_symlink() or not path.is_file():
        raise _foreign(path)
    return path.read_bytes()


def _line(name: str, data: bytes) -> bytes:
    return f"{hashlib.sha256(data).hexdigest()}  {name}\n".encode()


def _foreign(path: Path) -> ConfigError:
    return ConfigError(
        f"{path} is in the way, and nothing shows that moe-perf wrote it as it is; move it, or "
        "choose another --output"
    )
