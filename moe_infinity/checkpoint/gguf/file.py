"""Read the headers of GGUF files: their metadata, and where each tensor's bytes are."""

import math
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import torch

from moe_infinity.checkpoint.matrices import CheckpointWeight, DiskMatrix
from moe_infinity.checkpoint.tensors import Span, StoredTensor
from moe_infinity.errors import CheckpointError
from moe_infinity.kernels.encodings import FLOAT_TYPES, SCALED_WHOLE, TRAITS, Encoding
from moe_infinity.kernels.matrix import MatrixFormat

_MOST_HEADER_BYTES = 1 << 28
_MOST_ENTRIES = 1 << 16  # keys, or tensors
_MOST_ITEMS = 1 << 21  # of an array, such as the vocabulary
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_ENCODINGS = {t.ggml_type: encoding for encoding, t in TRAITS.items() if t.ggml_type is not None}
_NOT_WEIGHTS = ".input_scale", ".k_scale", ".v_scale"
_INT32 = 26
_ENCODINGS[_INT32] = Encoding.F32

Opener = Callable[[Path], AbstractContextManager[IO[bytes]]]


@dataclass(frozen=True)
class GgufTensor:
    encoding: Encoding
    shape: tuple[int, ...]  # in torch's order
    span: Span
    is_integer: bool = False  # int32, as long as float32
    scales: Span | None = None  # a float32 for each of its matrices

    def weight(self, shape: tuple[int, ...] | None = None) -> CheckpointWeight:
        """As it is, or in a `shape` that only adds or drops dimensions of one."""
        shape = self.shape if shape is None else shape
        if self.encoding in FLOAT_TYPES:
            dtype = torch.int32 if self.is_integer else FLOAT_TYPES[self.encoding]
            return CheckpointWeight.of(StoredTensor(dtype, shape, self.span))
        rows, cols = (1, *shape)[-2:]
        block = (rows, cols) if self.encoding is Encoding.FP8 else (1, 1)
        matrix = MatrixFormat(self.encoding, rows, cols, False, Encoding.F32, *block)
        stack = DiskMatrix(matrix, (self.span, self.scales) if self.scales else (self.span,))
        return CheckpointWeight(shape, None, stack)


@dataclass(frozen=True)
class Gguf:
    """One file, or all the parts of a split one."""

    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))

    def get(self, key: str, default: Any = None) -> Any:
        """One of the architecture's own keys."""
        return self.metadata.get(f"{self.architecture}.{key}", default)

    def __getitem__(self, key: str) -> Any:
        return self.metadata[f"{self.architecture}.{key}"]


def read_gguf(files: Sequence[Path], opener: Opener = lambda path: path.open("rb")) -> Gguf:
    parts = [_read_part(path, opener) for path in files]
    first, tensors = parts[0].metadata, {k: x for part in parts for k, x in part.tensors.items()}
    for number, (path, part) in enumerate(zip(files, parts, strict=True)):
        found = part.metadata.get("split.no", 0), part.metadata.get("split.count") or 1
        if found != (number, len(files)):
            raise CheckpointError(
                f"{path} should be part {number + 1} of {len(files)}, and says otherwise; keep "
                "all the parts of one download together, under their own names"
            )
    count = sum(len(part.tensors) for part in parts)
    if not first.get("split.tensors.count", count) == count == len(tensors):
        raise CheckpointError(f"the parts of {files[0]} are not of one download: tensors differ")
    return Gguf(first, _with_scales(tensors))


def _with_scales(tensors: dict[str, GgufTensor]) -> dict[str, GgufTensor]:
    """Each weight takes its own. Those for activations and KV memory are left out."""
    found = {name: x for name, x in tensors.items() if not name.endswith(_NOT_WEIGHTS)}
    for name, tensor in tensors.items():
        own = name.removesuffix(".weight") + ".scale"
        if tensor.encoding in SCALED_WHOLE and (scales := found.pop(own, None)):
            count = math.prod(tensor.shape[:-2])
            if (scales.encoding, scales.span.size, scales.is_integer) != (
                Encoding.F32,
                4 * count,
                False,
            ):
                raise CheckpointError(f"{own} must be one float32 for each of {count} matrices")
            found[name] = replace(tensor, scales=scales.span)
    return found


def _read_part(path: Path, opener: Opener) -> Gguf:
    with opener(path) as file:
        size = file.seek(0, 2)
        file.seek(0)
        try:
            part = _Header(file, size).read(path)
        except ValueError as error:
            raise CheckpointError(f"cannot read {path} as GGUF: {error!s:.200}") from None
    for name, tensor in part.tensors.items():
        if tensor.span.offset + tensor.span.size > size:
            raise CheckpointError(
                f"{path} is truncated: it ends at byte {size}, before the end of {name}. "
                "Download it again"
            )
    return part


class _Header:
    """Raises ValueError. Nothing is allocated for a count or a length that the file cannot hold."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file, self._left = file, min(size, _MOST_HEADER_BYTES)

    def _take(self, size: int) -> bytes:
        if size > self._left or len(data := self._file.read(size)) < size:
            raise ValueError("its header is truncated or damaged")
        self._left -= size
        return data

    def _numbers(self, kind: str, count: int = 1) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{kind}", self._take(count * struct.calcsize(kind)))

    def _count(self, kind: str, most: int) -> int:
        (count,) = self._numbers(kind)
        if count > most:
            raise ValueError(
                f"its header is damaged: a count of {count} is past the limit of {most}"
            )
        return int(count)

    def _string(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def _names(self, count: int) -> Iterator[str]:
        seen = set()
        for _ in range(count):
            if (name := self._string()) in seen:
                raise ValueError(f"it has {name} twice")
            seen.add(name)
            yield name

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self._string() for _ in range(count)]
        if kind not in _NUMBERS:
            raise ValueError(f"its header is damaged: it has a value of the unknown type {kind}")
        return list(self._numbers(_NUMBERS[kind], count))

    def _value(self) -> Any:
        (kind,) = self._numbers("I")
        if kind == _ARRAY:
            return self._values(self._numbers("I")[0], self._count("Q", _MOST_ITEMS))
        return self._values(kind, 1)[0]

    def _tensor(self, name: str) -> tuple[int, tuple[int, ...], int]:
        shape = self._numbers("Q", self._count("I", 4))[::-1]
        (kind,), (offset,) = self._numbers("I"), self._numbers("Q")
        if kind not in _ENCODINGS:
            raise ValueError(
                f"{name} has type {kind}, which is not supported; use another quantisation"
            )
        if (
            not shape
            or not all(0 < n < 1 << 31 for n in shape)
            or shape[-1] % TRAITS[_ENCODINGS[kind]].cols
        ):
            raise ValueError(f"{name} has the shape {list(shape)}, which its type cannot hold")
        return kind, shape, offset

    def read(self, path: Path) -> Gguf:
        if (magic := self._take(4)) != b"GGUF":
            raise ValueError(
                "it is a Git LFS pointer" if magic == b"vers" else "it is of another format"
            )
        if (version := self._numbers("I")[0]) not in (2, 3):
            raise ValueError(f"it has version {version}; only little-endian 2 and 3 are supported")
        tensors, keys = (self._count("Q", _MOST_ENTRIES) for _ in range(2))
        metadata = {key: self._value() for key in self._names(keys)}
        entries = {name: self._tensor(name) for name in self._names(tensors)}
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment <= 0:
            raise ValueError(f"its alignment is {alignment!r}")
        start, found = self._file.tell() + -self._file.tell() % alignment, {}
        for name, (kind, shape, offset) in entries.items():
            encoding = _ENCODINGS[kind]
            size = math.prod(shape) // TRAITS[encoding].cols * TRAITS[encoding].size
            found[name] = GgufTensor(
                encoding, shape, Span(path, start + offset, size), kind == _INT32
            )
        return Gguf(metadata, found)
