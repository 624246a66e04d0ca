"""What every command shares."""

import contextlib
import importlib.metadata
import io
import sys
from collections.abc import Iterator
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


_EXTRAS = dict.fromkeys(("aiohttp", "yarl", "fastapi", "starlette", "uvicorn"), "server")
_EXTRAS |= dict.fromkeys(("accelerate", "jsonschema", "matplotlib", "sentencepiece"), "perf")
_EXTRAS["playwright"] = "dev"


def to_install(extra: str) -> str:
    return f'install the `{extra}` extra: pip install ".[{extra}]" in a clone'


@contextlib.contextmanager
def explaining_extras() -> Iterator[None]:
    """An import that fails for lack of an extra ends the program with one line."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (package := (error.name or "").partition(".")[0]) not in _EXTRAS:
            raise
        sys.exit(f"error: {package} is missing; {to_install(_EXTRAS[package])}")


def duration(seconds: float) -> str:
    """Roughly."""
    return f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
