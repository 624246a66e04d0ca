"""What every command shares."""

import importlib.metadata
import io
import sys
from typing import Annotated

import typer


def new_app() -> typer.Typer:
    return typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"moe-infinity-triton {importlib.metadata.version('moe-infinity-triton')}")
        raise typer.Exit


Version = Annotated[
    bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print it.")
]


def tolerate_encoding() -> None:
    """What the terminal cannot show is printed as an escape."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
