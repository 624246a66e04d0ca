"""A checkpoint's headers: from its files if they are here, and else from the hub."""

import dataclasses
from pathlib import Path
from typing import Any

import huggingface_hub as hub

from moe_infinity.checkpoint.gguf.file import Gguf, read_gguf
from moe_infinity.checkpoint.locate import Checkpoint, hub_errors_explained
from moe_infinity.checkpoint.tensors import (
    Span,
    StoredTensor,
    open_weights,
    parse_safetensors,
    read_headers,
)
from moe_infinity.errors import CheckpointError

Headers = dict[str, StoredTensor] | Gguf


def has_remote_headers(checkpoint: Checkpoint) -> bool:
    return all(file.suffix in (".safetensors", ".gguf") for file in checkpoint.missing)


def headers_of(checkpoint: Checkpoint) -> Headers:
    repository, revision = checkpoint.repository, checkpoint.folder.name
    if repository is None or not checkpoint.missing:
        files = checkpoint.files
        return read_gguf(files, open_weights) if checkpoint.is_gguf else read_headers(files)
    if not has_remote_headers(checkpoint):
        raise CheckpointError(f"{repository} has no headers to ask for; download it first")

    def opener(file: Path) -> Any:
        return hub.HfFileSystem().open(f"{repository}@{revision}/{checkpoint.on_hub(file)}")

    with hub_errors_explained(repository):
        if checkpoint.is_gguf:
            return read_gguf(checkpoint.files, opener)
        tensors = read_headers(file for file in checkpoint.files if file.exists())
        for file in checkpoint.missing:
            name = checkpoint.on_hub(file)
            found = hub.parse_safetensors_file_metadata(repository, name, revision=revision)
            header = {key: dataclasses.asdict(info) for key, info in found.tensors.items()}
            tensors |= parse_safetensors(file, header, start=0)
    return tensors


def spans_of(headers: Headers) -> list[Span]:
    return [x.span for x in (headers.tensors if isinstance(headers, Gguf) else headers).values()]


def bytes_to_download(headers: Headers) -> int:
    spans = spans_of(headers)
    missing = {path for path in {span.path for span in spans} if not path.exists()}
    return sum(span.size for span in spans if span.path in missing)
