"""The flags of the gateway, inside `moe-serve` and alone."""

from typing import Annotated

import typer

ApiKey = Annotated[
    str | None, typer.Option(envvar="MOE_API_KEY", help="Required of the gateway's clients.")
]
Origins = Annotated[
    list[str] | None,
    typer.Option(help="Let pages from this origin call the gateway. May be repeated."),
]
CheckpointDefaults = Annotated[
    bool, typer.Option(help="Sample as the checkpoint says, where a gateway request is silent.")
]
