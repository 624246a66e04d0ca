"""From a hub name, a folder or a file to the files of a checkpoint. Needs no torch."""

import functools
import glob
import hashlib
import json
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils.tqdm import tqdm

from moe_infinity.checkpoint.gguf.file_names import (
    choose_gguf,
    gguf_models,
    is_gguf,
    parts_of,
    shortest_tag,
)
from moe_infinity.errors import CheckpointError

# In order of preference.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "*.index.json",
    "tokenizer*",
    "vocab.*",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "*.model",
    "*.tiktoken",
    "chat_template.*",
)


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path  # holds config.json, unless the files are GGUF
    files: tuple[Path, ...]  # the weights
    repository: str | None = None  # on the hub
    ref: Path | None = None  # in the hub's cache, to point here once the weights have come

    @functools.cached_property
    def is_gguf(self) -> bool:
        return is_gguf(self.files[0])

    @property
    def missing(self) -> list[Path]:
        return [file for file in self.files if not file.exists()]

    def on_hub(self, file: Path) -> str:
        return str(file.relative_to(self.folder))

    def config_bytes(self) -> bytes:
        return b"" if self.is_gguf else (self.folder / "config.json").read_bytes()

    def fingerprint(self) -> str:
        """Of each file's name, size, time and sampled bytes: a hint, as fine-tunes can share it."""
        digest = hashlib.sha256(self.config_bytes())
        for path in self.files:
            stat = path.stat()
            digest.update(repr((path.name, stat.st_size, stat.st_mtime_ns)).encode())
            with path.open("rb", buffering=0) as file:
                for offset in range(0, stat.st_size, max(4096, stat.st_size // 16)):
                    digest.update(os.pread(file.fileno(), 4096, offset))
        return digest.hexdigest()


def from_hub_url(model: str, revision: str | None = None) -> tuple[str, str | None]:
    """The name and revision in an address copied from a browser. Anything else stays as it is."""
    page = r"(?:/(?:tree|blob|resolve)/(?P<revision>[^/?#]+)(?:/(?P<file>[^?#]*))?)?/?(?:[?#].*)?"
    site = r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/"
    if not (match := re.fullmatch(rf"{site}(?P<name>[^/?#]+(?:/[^/?#]+)?){page}", model)):
        return model, revision
    file = unquote(match["file"] or "")
    name = f"{match['name']}:{Path(file).name}" if file.endswith(".gguf") else match["name"]
    return name, revision or (None if match["revision"] == "main" else match["revision"])


def local_path(model: str | os.PathLike[str]) -> Path | None:
    """The folder or file that `model` names, or None if it is a hub name."""
    path = Path(model).expanduser()
    if str(model) and os.path.exists(path):
        return Path(os.path.abspath(path))
    if isinstance(model, str) and model[:1] not in "./~":
        repository = model.partition(":")[0]
        if repository.count("/") < 2 and not repository.endswith(".gguf"):
            return None
    raise CheckpointError(f"no checkpoint at {str(model)!r}: the path does not exist")


def locate(
    model: str | os.PathLike[str], revision: str | None = None, *, with_code: bool = False
) -> Checkpoint:
    """The checkpoint that `model` names, downloaded first if need be."""
    return download(find(model, revision, with_code=with_code))


def find(
    model: str | os.PathLike[str], revision: str | None = None, *, with_code: bool = False
) -> Checkpoint:
    """The same, but weights that are still on the hub stay there."""
    if isinstance(model, str):
        model, revision = from_hub_url(model, revision)
    path = local_path(model)
    if path is None:
        return _find_on_hub(str(model), revision, with_code)
    folder = path if path.is_dir() else path.parent
    entry = _entry_file(str(model), os.listdir(folder)) if path.is_dir() else path.name
    if not is_gguf(folder / entry) and not (folder / "config.json").is_file():
        raise CheckpointError(f"{folder} has no config.json; copy the model's beside its weights")
    files = tuple(folder / name for name in weight_files(folder, entry))
    for file in files:
        if not file.is_file():
            raise CheckpointError(f"the shard {file} is missing; download the checkpoint again")
    return Checkpoint(str(model), folder, files)


def quantisations(model: str, revision: str | None = None) -> list[str]:
    """What to call each GGUF model of a folder or a repository that holds no other weights."""
    model, revision = from_hub_url(model, revision)
    path, names = local_path(model), list[str]()
    if path is not None and path.is_dir():
        names = os.listdir(path)
    elif path is None and ":" not in model:
        with suppress(Exception):  # `find` says why, or has it cached
            names = hub.list_repo_files(model, revision=revision)
    if any(name in WEIGHT_FILES for name in names):
        return []
    found = gguf_models(names)
    return [str(path / x) if path else f"{model}:{shortest_tag(x, found)}" for x in found]


def _find_on_hub(name: str, revision: str | None, with_code: bool) -> Checkpoint:
    repository, _, quantisation = name.partition(":")
    with hub_errors_explained(repository):
        home = repo_folder_name(repo_id=repository, repo_type="model")
        ref = Path(hub.constants.HF_HUB_CACHE, home, "refs", revision or "main").expanduser()
        before = ref.read_text() if ref.is_file() else None
        folder = _snapshot(repository, revision, [*_SMALL_FILES, *["*.py"] * with_code])
        entry = hub_entry_file(repository, revision, folder, quantisation)
        files = tuple(folder / file for file in weight_files(folder, entry))
    checkpoint = Checkpoint(name, folder, files, repository)
    _link_cached(repository, checkpoint)
    if not checkpoint.missing or before is None or before == folder.name:
        return checkpoint
    _point(ref, before)  # the new weights may never come, and offline the old ones still serve
    return replace(checkpoint, ref=ref)


def _link_cached(repository: str, checkpoint: Checkpoint) -> None:
    """A new commit's snapshot starts empty, even if it has changed only the README."""
    commit = checkpoint.folder.name
    with suppress(Exception):  # offline, in any of the HTTP client's ways
        for name in map(checkpoint.on_hub, checkpoint.missing):
            if hub.hf_hub_download(repository, name, revision=commit, dry_run=True).is_cached:
                hub.hf_hub_download(repository, name, revision=commit)


def _point(ref: Path, commit: str) -> None:
    """In one step, as other processes read it."""
    with suppress(OSError):  # a read-only cache
        new = ref.with_name(f".{ref.name}.{os.getpid()}")
        new.write_text(commit)
        new.replace(ref)


def download(checkpoint: Checkpoint) -> Checkpoint:
    """Fetch the files that are needed and no others. A cached model needs no network."""
    if checkpoint.repository and checkpoint.missing:
        names = [glob.escape(checkpoint.on_hub(file)) for file in checkpoint.missing]
        with hub_errors_explained(checkpoint.repository):
            _snapshot(checkpoint.repository, checkpoint.folder.name, names, shown=True)
    if checkpoint.ref:
        _point(checkpoint.ref, checkpoint.folder.name)
    return checkpoint


def hub_entry_file(name: str, revision: str | None, snapshot: Path, quantisation: str = "") -> str:
    """The file that a repository is read from. The hub is asked only when in doubt."""
    cached = [str(path.relative_to(snapshot)) for path in snapshot.rglob("*")]
    if quantisation:
        with suppress(CheckpointError):
            return choose_gguf(name, cached, quantisation)
        return choose_gguf(name, hub.list_repo_files(name, revision=revision), quantisation)
    if any(entry in cached for entry in WEIGHT_FILES[:3]):
        return _entry_file(name, cached)
    try:
        listed = hub.list_repo_files(name, revision=revision)
    except Exception:  # offline, in any of the HTTP client's ways
        with suppress(CheckpointError):
            return _entry_file(name, cached)
        raise
    return _entry_file(name, listed)


class Quiet(tqdm):
    """A progress bar that is never drawn, for steps too quick to need one."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]


def _snapshot(name: str, revision: str | None, patterns: list[str], *, shown: bool = False) -> Path:
    options: dict[str, Any] = {} if shown else {"ignore_patterns": ["*/*"], "tqdm_class": Quiet}
    return Path(hub.snapshot_download(name, revision=revision, allow_patterns=patterns, **options))


@contextmanager
def hub_errors_explained(name: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except hub_errors.GatedRepoError:
        raise CheckpointError(
            f"{name} is a gated repository: accept its terms at https://huggingface.co/{name}, "
            "then run `hf auth login` or set HF_TOKEN"
        ) from None
    except hub_errors.RevisionNotFoundError:
        raise CheckpointError(f"{name} has no such revision on the hub") from None
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise CheckpointError(
            f"no checkpoint named {name!r}: it is not a local path, and it could not be fetched "
            f"from the hub ({reason}). Check the name, the network and, if it is private, HF_TOKEN"
        ) from error


def _entry_file(model: str, names: Collection[str]) -> str:
    for entry in WEIGHT_FILES:
        if entry in names:
            return entry
    others = [name for name in names if name.endswith(".safetensors") and "/" not in name]
    if len(others) == 1 and "-of-" not in others[0]:
        return others[0]
    if any(name.endswith(".gguf") for name in names):
        return choose_gguf(model, names)
    raise CheckpointError(f"{model} holds no weights: expected one of {', '.join(WEIGHT_FILES)}")


def weight_files(folder: Path, entry: str) -> list[str]:
    """The shards that an index names, or the single file itself."""
    if not entry.endswith(".index.json"):
        return parts_of(entry)
    try:
        names = sorted(set(json.loads((folder / entry).read_bytes())["weight_map"].values()))
        outside = [name for name in names if Path(name).is_absolute() or ".." in Path(name).parts]
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise CheckpointError(f"cannot read the index {folder / entry}: {error!r}") from None
    if outside:
        raise CheckpointError(f"the index {folder / entry} points outside its folder: {outside[0]}")
    return names
