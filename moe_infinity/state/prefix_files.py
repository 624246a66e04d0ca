"""Long prefixes on disk, across eviction and restarts. docs/storage.md describes the files."""

import contextlib
import hashlib
import logging
import os
import re
import struct
import time
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from moe_infinity.errors import StorageError
from moe_infinity.memory.units import MIB
from moe_infinity.state.layout import StateLayout
from moe_infinity.state.memory import StateMemory
from moe_infinity.state.paging import Paging
from moe_infinity.state.table import SequenceState
from moe_infinity.storage.access import PRIVATE
from moe_infinity.storage.reader import advise
from moe_infinity.storage.writing import is_ours, replacing

log = logging.getLogger(__name__)

VERSION = 1
BLOCK = 256  # tokens
FOLDER = "moe-prefixes"
_HEADER = struct.Struct("<8sQQ")  # magic, version, checksum
_MAGIC = b"MOEPREFX"
_SIGNATURE = _MAGIC + rb"\x01\0{7}"  # of this version
_NAME = re.compile(r"[0-9a-f]{64}\.(block|end)(\.[0-9a-f]{8}\.partial)?")
_PIECE = 2 * MIB


@dataclass(frozen=True)
class Found:
    usable: int  # tokens that can be restored
    common: int  # that an earlier prompt began with too


@dataclass(frozen=True)
class _File:
    path: Path
    pages: list[tuple[int, int]]  # pool, page


class PrefixFiles:
    """Pages that are kept for good go in a file for each block, which prompts share. Windows and
    recurrent states go in one more file, at the prefix's end. Failures cost only time."""

    def __init__(self, parent: Path, most_bytes: int, layout: StateLayout) -> None:
        self._folder, self._most_bytes, self._layout = parent / FOLDER, most_bytes, layout
        self._root: bytes | None = None
        self._in_blocks = [
            type(pool.paging) is Paging and BLOCK % pool.paging.page_tokens == 0
            for pool in layout.pools
        ]
        try:
            self._make_folder()
        except OSError as error:
            raise StorageError(f"cannot keep prefixes in {parent}: {error.strerror}") from None

    def belong_to(self, identity: str) -> None:
        """It covers the weights and the arithmetic. Until then nothing is found or kept."""
        self._root = hashlib.sha256(
            repr((VERSION, identity, self._layout.states)).encode()
        ).digest()

    def _make_folder(self) -> None:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        self._folder.chmod(0o700)

    def _blocks(self, tokens: "array[int]", salt: str | None, length: int) -> Iterator[Path]:
        """A block's name covers the salt, and all the tokens up to its end."""
        if (key := self._root) is None:
            return
        if salt is not None:  # hashed first, so that no salt can pass for a block of tokens
            key = hashlib.sha256(key + hashlib.sha256(salt.encode()).digest()).digest()
        for begin in range(0, length - BLOCK + 1, BLOCK):
            key = hashlib.sha256(key + tokens[begin : begin + BLOCK].tobytes()).digest()
            yield self._folder / f"{key.hex()}.block"

    def find(self, tokens: "array[int]", salt: str | None, most: int) -> Found:
        usable = common = 0
        for path in self._blocks(tokens, salt, most):
            if not os.path.exists(path):
                break
            common += BLOCK
            if all(self._in_blocks) or os.path.exists(path.with_suffix(".end")):
                usable = common
        return Found(usable, common)

    def _files(self, tokens: "array[int]", salt: str | None, state: SequenceState) -> list[_File]:
        files = [_File(path, []) for path in self._blocks(tokens, salt, state.length)]
        end = _File(files[-1].path.with_suffix(".end"), [])
        for pool, span in enumerate(state.spans):
            page_tokens = self._layout.pools[pool].paging.page_tokens
            for at, page in enumerate(span.pages):
                file = files[at * page_tokens // BLOCK] if self._in_blocks[pool] else end
                file.pages.append((pool, page))
        return files if all(self._in_blocks) else [*files, end]

    def read(
        self, tokens: "array[int]", salt: str | None, state: SequenceState, memory: StateMemory
    ) -> bool:
        """Fill a state's pages. Files that fail are removed, so they will be written again."""
        files, is_whole = self._files(tokens, salt, state), True
        for file in files:
            try:
                _read(file, memory)
            except (OSError, ValueError) as error:
                log.warning("Computing a prefix again, as %s is unusable: %s", file.path, error)
                with contextlib.suppress(OSError):
                    file.path.unlink()
                is_whole = False
        _touch(files)
        return is_whole

    def write(
        self, tokens: "array[int]", salt: str | None, state: SequenceState, memory: StateMemory
    ) -> None:
        """Of a whole number of blocks. What has been unused longest makes room."""
        if self._root is None:
            return
        files, size, new = self._files(tokens, salt, state), 0, []
        for file in files:
            size += _HEADER.size + sum(self._layout.pools[x].page_bytes for x, _ in file.pages)
            if size <= self._most_bytes:
                new.append((file, size))
        try:
            self._make_folder()
            if new:
                self._prune(self._most_bytes - new[-1][1], {file.path for file, _ in new})
            for file, _ in new:
                if not file.path.exists():
                    _write(file, memory)
        except OSError as error:
            log.warning("Could not keep a prefix in %s: %s", self._folder, error.strerror)
        _touch(files)

    def _prune(self, room: int, spared: set[Path]) -> None:
        named = (path for path in self._folder.iterdir() if _NAME.fullmatch(path.name))
        others = [(path.stat(), path) for path in named if path not in spared]
        for stat, path in sorted(others, key=lambda each: -each[0].st_mtime_ns):
            room -= stat.st_size
            if room < 0 and is_ours(path, _SIGNATURE):
                path.unlink(missing_ok=True)


def _touch(files: list[_File]) -> None:
    """Later blocks are no use without earlier ones, so they are made to look older."""
    now = time.time_ns()
    for at, file in enumerate(files):
        with contextlib.suppress(OSError):
            os.utime(file.path, ns=(now, now - 1000 * at))


def _pieces(file: _File, memory: StateMemory) -> Iterator[Tensor]:
    return (piece for page in file.pages for piece in memory.page(*page).split(_PIECE))


def _read(file: _File, memory: StateMemory) -> None:
    digest = xxhash.xxh3_64(file.path.name.encode())
    with file.path.open("rb") as stream:
        header = stream.read(_HEADER.size)
        for piece in _pieces(file, memory):
            data = bytearray(len(piece))
            stream.readinto(data)
            digest.update(data)
            piece.copy_(torch.frombuffer(data, dtype=torch.uint8))
        advise(stream.fileno(), "DONTNEED")
    if header != _HEADER.pack(_MAGIC, VERSION, digest.intdigest()):
        raise ValueError("it fails its checksum")


def _write(file: _File, memory: StateMemory) -> None:
    digest = xxhash.xxh3_64(file.path.name.encode())
    with replacing(file.path, PRIVATE) as stream:
        stream.write(_HEADER.pack(_MAGIC, VERSION, 0))
        for piece in _pieces(file, memory):
            digest.update(data := piece.cpu().numpy().data)
            stream.write(data)
        stream.seek(0)
        stream.write(_HEADER.pack(_MAGIC, VERSION, digest.intdigest()))
