"""The flags of the gateway, inside `moe-serve` and alone."""

from typing import Annotated

import typer

from moe_client.names import KEY_VARIABLE

ApiKey = Annotated[
    str | None, typer.Option(envvar=KEY_VARIABLE, help="Required of every client, on every port.")
]
Origins = Annotated[
    list[str] | None,
    typer.Option(help="Let pages from this origin call the gateway. May be repeated."),
]
Hosts = Annotated[
    list[str] | None,
    typer.Option(help="Answer to this host name too, as behind a proxy. May be repeated."),
]
CheckpointDefaults = Annotated[
    bool, typer.Option(help="Sample as the checkpoint says, where a gateway request is silent.")
]
