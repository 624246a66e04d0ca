"""Which of a folder's or a repository's GGUF files make up one model."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from moe_infinity.errors import CheckpointError

_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
# A vision tower, calibration data, or a small model that drafts tokens for the large one.
_HELPERS = re.compile(r"mmproj|^imatrix|^(mtp|eagle3|dflash|dspark)-", re.IGNORECASE)


def is_gguf(path: Path) -> bool:
    """By its first bytes, as Ollama's have no suffix; or by its name, as it may be yet to come."""
    if path.suffix == ".gguf":
        return True
    with suppress(OSError), path.open("rb") as file:
        return file.read(4) == b"GGUF"
    return False


def parts_of(name: str) -> list[str]:
    """All the parts of the file that this is one of."""
    if not (found := _PART.search(name)) or not int(found[1]):
        return [name]
    numbers = range(1, int(found[1]) + 1)
    return [f"{name[: found.start()]}-{number:05}-of-{found[1]}.gguf" for number in numbers]


def gguf_models(names: Iterable[str]) -> list[str]:
    """The first part of each."""
    files = (name for name in names if name.endswith(".gguf"))
    return sorted({parts_of(x)[0] for x in files if not _HELPERS.search(x.rpartition("/")[2])})


def choose_gguf(model: str, names: Iterable[str], quantisation: str = "") -> str:
    """The first part of the one model that has this quantisation, or this name."""
    models = gguf_models(names)
    tag = re.escape(quantisation.removesuffix(".gguf"))
    pattern = re.compile(rf"(^|[-._/]){tag}(-\d{{5}}-of-\d{{5}})?\.gguf$", re.IGNORECASE)
    chosen = [name for name in models if not quantisation or pattern.search(name)]
    plain = [name for name in chosen if not re.search(f"UD-{tag}", name, re.IGNORECASE)]
    if len(chosen) == 1 or (quantisation and len(plain) == 1):
        return (plain or chosen)[0]
    trouble = "several GGUF models" if chosen else f"no GGUF model of {quantisation or 'text'}"
    raise CheckpointError(
        f"{model} has {trouble}; name one by its path, or on the hub as {model}:Q4_K_M. "
        f"It has: {', '.join(chosen or models) or 'none'}"
    )


def shortest_tag(name: str, models: Sequence[str]) -> str:
    """The quantisation that `choose_gguf` takes for this one of them."""
    stem = _PART.sub("", name).removesuffix(".gguf")
    for start in reversed([found.end() for found in re.finditer("[-./]", stem)]):
        with suppress(CheckpointError):
            if choose_gguf("", models, stem[start:]) == name:
                return stem[start:]
    return stem
