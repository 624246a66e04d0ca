"""`moe-convert`"""

from pathlib import Path
from typing import Annotated

import typer

from moe_client.names import STREAM_SUFFIX
from moe_client.terminal import new_app
from moe_converter.options import MODEL_HELP, explaining_errors, one_model, with_config_flags
from moe_converter.repository import convert
from moe_infinity.checkpoint.locate import find
from moe_infinity.config import Config
from moe_infinity.errors import ConfigError
from moe_infinity.loading.preflight import check

app = new_app()


@app.command()
@explaining_errors
@with_config_flags
def main(
    config: Config,
    checkpoint: Annotated[str | None, typer.Argument(metavar="[MODEL]", help=MODEL_HELP)] = None,
    model: Annotated[str | None, typer.Option(help="The same as MODEL.")] = None,
    output: Annotated[Path, typer.Option(help="The repository.")] = Path("model_repository"),
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Write nothing: say if it would run, and how fast.")
    ] = False,
) -> None:
    """Write the Triton models that serve a checkpoint."""
    if (model := one_model(checkpoint, model)) is None:
        raise ConfigError("name a model")
    if dry_run:
        from moe_converter.dry_run import describe  # imports torch, which converting does not need

        describe(model, config)
        return
    if (found := find(model, config.revision, with_code=config.trust_remote_code)).missing:
        check(found, config, on_this_machine=False)
    name = convert(model, config, output.expanduser())
    print(f"Wrote {name} and {name}{STREAM_SUFFIX} to {output}")
