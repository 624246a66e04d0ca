"""What the commands share: a flag for each config key, and errors as one line."""

import functools
import inspect
import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from moe_client.terminal import Version, explaining_extras, tolerate_encoding
from moe_infinity.config import Config
from moe_infinity.errors import ConfigError, MoEError

MODEL_HELP = "A hub name or address, a folder, or a GGUF or state-dict file."

Command = Callable[..., None]


def one_model(argument: str | None, flag: str | None) -> str | None:
    if argument is not None and flag is not None:
        raise ConfigError("name the model once: as MODEL, or with --model")
    return flag if argument is None else argument


def log_to_stderr() -> None:
    log_with(logging.StreamHandler())


def log_with(handler: logging.Handler) -> None:
    for package in ("moe_infinity", "moe_server", "moe_perf"):
        logger = logging.getLogger(package)
        logger.setLevel(logging.INFO)
        logger.handlers, logger.propagate = [handler], False


def explaining_errors(command: Command) -> Command:
    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        log_to_stderr()
        tolerate_encoding()
        try:
            with explaining_extras():
                command(**arguments)
        except MoEError as error:
            print(f"error: {error}", file=sys.stderr)
            raise typer.Exit(1) from None

    return run


def with_config_flags(command: Command) -> Command:
    """Replace a command's `config: Config` with `--config FILE` and a flag for each key."""

    @functools.wraps(command)
    def run(config: Path | None, version: bool, **arguments: Any) -> None:
        flags = {key: arguments.pop(key) for key in Config.model_fields}
        if paths := flags["offload_path"]:
            flags["offload_path"] = paths if len(paths) > 1 else paths[0]
        given = {key: None if v == "none" else v for key, v in flags.items() if v is not None}
        command(config=Config.parse(config, **given), **arguments)

    def option(name: str, kind: Any, text: str | None) -> inspect.Parameter:
        annotation = Annotated[kind | None, typer.Option(help=text, show_default=False)]
        return inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
        )

    parameters = [p for p in inspect.signature(command).parameters.values() if p.name != "config"]
    parameters.append(option("config", Path, "A JSON file of config keys. Flags override it."))
    for key, field in Config.model_fields.items():
        kind = list[str] if key == "offload_path" else bool if field.annotation is bool else str
        parameters.append(option(key, kind, field.description))
    parameters.append(
        inspect.Parameter(
            "version", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=Version
        )
    )
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
