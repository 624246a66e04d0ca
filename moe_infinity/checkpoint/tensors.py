"""Read the headers of safetensors and PyTorch files: each tensor's type, shape and byte range."""

import contextlib
import json
import math
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Any

import torch

from moe_infinity.errors import CheckpointError, StorageError

_MOST_HEADER_BYTES = 100_000_000  # the safetensors format's own limit
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}

_opener: ContextVar[Callable[[Path], BufferedReader]] = ContextVar("opener")


def open_weights(path: Path) -> BufferedReader:
    opener = _opener.get(None)
    return opener(path) if opener else path.open("rb")


@contextlib.contextmanager
def opening_with(opener: Callable[[Path], BufferedReader]) -> Iterator[None]:
    """A path may come to name another file, so a model reads from those that it has open."""
    token = _opener.set(opener)
    try:
        yield
    finally:
        _opener.reset(token)


@dataclass(frozen=True, slots=True)
class Span:
    path: Path
    offset: int
    size: int

    def piece(self, index: int, count: int) -> "Span":
        """One of `count` equal pieces."""
        size = self.size // count
        return Span(self.path, self.offset + index * size, size)


@dataclass(frozen=True, slots=True)
class StoredTensor:
    dtype: torch.dtype
    shape: tuple[int, ...]
    span: Span
    strides: tuple[int, ...] | None = None  # None: row-major

    def read(self) -> torch.Tensor:
        data = torch.empty(self.span.size, dtype=torch.uint8)
        with open_weights(self.span.path) as file:
            file.seek(self.span.offset)
            if file.readinto(data.numpy().data) != self.span.size:
                raise CheckpointError(f"{self.span.path} is truncated")
        flat = data.view(self.dtype) if self.span.size else torch.empty(0, dtype=self.dtype)
        if self.strides is None:
            return flat.view(self.shape)
        return flat.as_strided(self.shape, self.strides).contiguous()


def read_headers(files: Iterable[Path]) -> dict[str, StoredTensor]:
    """Every tensor of the files, each checked to lie inside its own."""
    tensors: dict[str, StoredTensor] = {}
    for path in files:
        with open_weights(path) as file:
            found, size = _read_header(path, file), file.seek(0, 2)
        for name, tensor in found.items():
            if tensor.span.offset + tensor.span.size > size:
                raise CheckpointError(
                    f"{path} is truncated: it ends at byte {size}, before the end of {name}. "
                    "Download it again"
                )
        tensors |= found
    return tensors


def _read_header(path: Path, file: BufferedReader) -> dict[str, StoredTensor]:
    start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not weights; run `git lfs pull`")
    if path.suffix != ".safetensors":
        return _read_pytorch(path, file, is_zip=start.startswith(b"PK"))
    length = int.from_bytes(start[:8], "little")
    file.seek(8)
    try:
        header = json.loads(file.read(min(length, _MOST_HEADER_BYTES)))
        return parse_safetensors(path, header, 8 + length)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise CheckpointError(
            f"{path} is truncated or not a safetensors file: {error!s:.200}"
        ) from None


def parse_safetensors(path: Path, header: Mapping[str, Any], start: int) -> dict[str, StoredTensor]:
    tensors = {}
    for name, entry in header.items():
        if name == "__metadata__":
            continue
        if entry["dtype"] not in DTYPES:
            raise ValueError(f"{name} has the unknown type {entry['dtype']}")
        dtype, shape = DTYPES[entry["dtype"]], tuple(entry["shape"])
        begin, end = entry["data_offsets"]
        if not all(type(number) is int and number >= 0 for number in (*shape, begin, end)):
            raise ValueError(f"{name} has a negative or fractional size")
        if end - begin != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"the offsets of {name} do not match its shape")
        tensors[name] = StoredTensor(dtype, shape, Span(path, start + begin, end - begin))
    return tensors


def _read_pytorch(path: Path, file: BufferedReader, is_zip: bool) -> dict[str, StoredTensor]:
    if not is_zip:
        raise CheckpointError(
            f"{path} is not a state dict saved by PyTorch 1.6 or later; if it is older, "
            "load it with transformers and call save_pretrained"
        )
    file.seek(0)
    try:
        state = torch.load(file, map_location="meta", weights_only=True)
    except pickle.UnpicklingError:
        raise CheckpointError(
            f"{path} holds Python objects besides weights, and loading them could run code; "
            "save only the model's state_dict()"
        ) from None
    except StorageError:
        raise
    except Exception as error:
        raise CheckpointError(f"{path} is truncated or damaged: {error!s:.200}") from None
    if not isinstance(state, Mapping) or not all(map(torch.is_tensor, state.values())):
        raise CheckpointError(f"{path} is not a state dict; save only the model's state_dict()")
    return {name: _locate_storage(path, tensor) for name, tensor in state.items()}


def _locate_storage(path: Path, meta: torch.Tensor) -> StoredTensor:
    reach = 1 + sum((n - 1) * stride for n, stride in zip(meta.shape, meta.stride(), strict=True))
    start = meta.untyped_storage()._checkpoint_offset or 0
    offset = start + int(meta.storage_offset()) * meta.itemsize
    span = Span(path, offset, reach * meta.itemsize if meta.numel() else 0)
    return StoredTensor(
        meta.dtype, tuple(meta.shape), span, None if meta.is_contiguous() else meta.stride()
    )
