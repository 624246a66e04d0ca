"""The store's file: a header, aligned records, and an index. docs/storage.md describes it."""

import logging
import os
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import xxhash
from pydantic import BaseModel

from moe_infinity.errors import StorageError
from moe_infinity.storage.reader import ALIGNMENT
from moe_infinity.storage.source import Layout, LoadUnit

log = logging.getLogger(__name__)

VERSION = 1
_MAGIC = b"MOESTORE"
_HEADER = struct.Struct("<8sQQQQ")  # magic, version, the index's offset, size and checksum
SIGNATURE = _MAGIC + rb"\x01\0{7}"  # of this version

checksum = xxhash.xxh3_64_intdigest


@dataclass(frozen=True, slots=True)
class Record:
    offset: int
    checksum: int
    layout: Layout

    def __post_init__(self) -> None:
        size = self.layout.size
        if self.offset < ALIGNMENT or self.offset % ALIGNMENT or size % ALIGNMENT:
            raise ValueError("a record is not aligned")
        if max(placed.end for placed in self.layout.placed) > size:
            raise ValueError("a matrix reaches past its record")


class Index(BaseModel):
    identity: str  # of the checkpoint
    records: dict[str, Record]


@dataclass(frozen=True)
class Label:
    identity: str
    checksum: str  # of the index, which has every record's


def write_header(file: BinaryIO, offset: int = 0, index: bytes = b"") -> None:
    """With no index, that of an unfinished store."""
    file.seek(0)
    file.write(_HEADER.pack(_MAGIC, VERSION, offset, len(index), checksum(index)))


def write_index(file: BinaryIO, index: Index) -> None:
    """Append the index, and point the header to it."""
    offset, data = file.tell(), index.model_dump_json().encode()
    file.write(data)
    write_header(file, offset, data)


def read_index(path: Path) -> Index:
    """Raises ValueError for a damaged file, which is safe to build again."""
    with path.open("rb") as file:
        magic, version, offset, size, expected = _HEADER.unpack(
            file.read(_HEADER.size).ljust(_HEADER.size)
        )
        if magic == _MAGIC and version != VERSION:
            raise StorageError(
                f"{path} is a version {version} store, and this release reads version {VERSION}; "
                "upgrade moe-infinity-triton, or delete the file"
            )
        if magic != _MAGIC or offset + size != os.fstat(file.fileno()).st_size:
            raise ValueError("it is truncated, or its header is damaged")
        file.seek(offset)
        data = file.read(size)
    if checksum(data) != expected:
        raise ValueError("its index is damaged")
    index = Index.model_validate_json(data)
    if any(record.offset + record.layout.size > offset for record in index.records.values()):
        raise ValueError("a record reaches past the end of the file")
    return index


def read_label(path: Path) -> Label | None:
    """Quickly, and without checking the index. None for all but a whole store that we may read."""
    if not (path.is_file() and os.access(path, os.R_OK)):
        return None
    with path.open("rb") as file:
        magic, _, offset, _, expected = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size))
        start = os.pread(file.fileno(), 200, min(offset, 1 << 62)) if magic == _MAGIC else b""
    found = re.match(rb'{"identity":"(\w+)"', start)
    return Label(found[1].decode(), f"{expected:016x}") if found else None


def usable_index(path: Path, units: Sequence[LoadUnit]) -> Index | None:
    if not path.is_file():
        return None
    try:
        index = read_index(path)
        if not all(_holds(index, unit) for unit in units):
            raise ValueError("it lacks some of the model's weights")
    except StorageError:
        raise
    except ValueError as reason:
        log.info("%s cannot be used: %.200s", path, reason)
        return None
    return index


def _holds(index: Index, unit: LoadUnit) -> bool:
    """The kernels trust these shapes, so they must be the model's and not merely the file's."""
    found = index.records[unit.name].layout.placed if unit.name in index.records else ()
    shapes = [(p.matrix.inputs, p.matrix.outputs) for p in found]
    return shapes == [(matrix.inputs, matrix.outputs) for matrix in unit.shapes]
