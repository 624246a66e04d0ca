"""The gateway alone, in front of a Triton that runs elsewhere."""

from typing import Annotated

import typer
import uvicorn

from moe_server.gateway.app import create_app
from moe_server.gateway.flags import ApiKey, CheckpointDefaults, Origins


def main(
    url: Annotated[str, typer.Option(help="Triton's gRPC address.")] = "localhost:8001",
    host: str = "127.0.0.1",
    port: int = 9000,
    api_key: ApiKey = None,
    allowed_origin: Origins = None,
    checkpoint_defaults: CheckpointDefaults = True,
) -> None:
    """Serve OpenAI's and Anthropic's APIs in front of a Triton server."""
    app = create_app(url, api_key, allowed_origin or (), checkpoint_defaults)
    uvicorn.run(app, host=host, port=port)


typer.run(main)
