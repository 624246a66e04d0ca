"""`moe-store`"""

import datetime
from pathlib import Path
from typing import Annotated

import typer

from moe_client.terminal import Version, new_app
from moe_converter.options import MODEL_HELP, explaining_errors, with_config_flags
from moe_infinity.checkpoint.locate import find
from moe_infinity.config import Config, default_stores
from moe_infinity.errors import ConfigError
from moe_infinity.loading.load import load
from moe_infinity.memory.units import mib
from moe_infinity.storage.store_folder import Entry, entries

Folder = Annotated[Path | None, typer.Option(help="Default: the one in your cache folder.")]

app = new_app()


@app.callback()
def main(version: Version = False) -> None:
    """Make, show and free the packed copies of models' weights."""


@app.command()
@explaining_errors
@with_config_flags
def build(config: Config, model: Annotated[str, typer.Argument(help=MODEL_HELP)]) -> None:
    """Build a model's store now, and check that the model loads from it."""
    load(model, Config.parse(config, offload_path=config.offload_path or default_stores())).close()


def _entries(folder: Path | None) -> list[Entry]:
    return entries((folder or default_stores()).expanduser())


@app.command("list")
@explaining_errors
def show(offload_path: Folder = None) -> None:
    """Each store's size, last use, and checkpoints."""
    for entry in _entries(offload_path):
        found, day = entry.checkpoints(), datetime.date.fromtimestamp(entry.last_used)
        origin = "unknown checkpoint" if found is None else ", ".join(str(x.folder) for x in found)
        size = mib(entry.file.stat().st_size) + ", unfinished" * (entry.file != entry.path)
        print(f"{entry.path.name}  {size}  {day}  {origin or 'its checkpoint is gone'}")


@app.command()
@explaining_errors
def remove(
    name: Annotated[str, typer.Argument(help="A store's name, or a model.")],
    offload_path: Folder = None,
) -> None:
    """Remove a store, or all of a model's. The checkpoint stays."""
    found = _entries(offload_path)
    if not (chosen := [entry for entry in found if entry.path.name == Path(name).name]):
        files = find(name).files
        chosen = [x for x in found if any(user.files == files for user in x.checkpoints() or ())]
    if not chosen:
        raise ConfigError(f"{name} has no store here; see `moe-store list`")
    _remove(chosen)


@app.command()
@explaining_errors
def prune(offload_path: Folder = None) -> None:
    """Remove the stores whose checkpoints have all gone or changed."""
    _remove([entry for entry in _entries(offload_path) if entry.checkpoints(read=True) == []])


def _remove(chosen: list[Entry]) -> None:
    for entry in chosen:
        size = entry.file.stat().st_size
        entry.remove()
        print(f"Removed {entry.path.name}, {mib(size)}")
